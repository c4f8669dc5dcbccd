//! Works out a request's key, caller, operation and fingerprint.

use actix_web::{
    FromRequest, Handler, HttpRequest,
    http::header::{AUTHORIZATION, HeaderName, HeaderValue},
};
use compact_str::CompactString;
use idempotent_core::{
    __private::{
        Caller, Digest, Fingerprint, Key, Request, business_key_of, explained,
        fingerprint_credentials, fingerprint_of, fingerprint_request,
    },
    Refusal, RefusalCode,
};
use serde::Serialize;

use crate::{
    Recovery,
    header::KEY_HEADERS,
    idempotency::Settings,
    options::Options,
    protect::Stop,
    recover::Recover,
    refusal::not_configured,
    tap::{BodyFault, Tap},
};

static DEFAULT_KEY_HEADERS: [HeaderName; 3] = KEY_HEADERS;
static X_API_KEY: HeaderName = HeaderName::from_static("x-api-key");

/// The values that a route's expressions or closures gave for one request.
#[derive(Default)]
#[must_use]
pub struct Route {
    pub(crate) recover: Option<Recover>,
    /// A filter may run before routing, where path parameters are not yet known.
    pub(crate) is_filter: bool,
    /// Boxed, because most routes have none and every request carries this.
    values: Option<Box<Values>>,
}

#[derive(Default)]
struct Values {
    key: Option<Result<Option<Key>, Refusal>>,
    caller: Option<Result<Caller, Refusal>>,
    fingerprint: Option<Result<Fingerprint, Refusal>>,
    business_key: Option<Result<Option<Digest>, Refusal>>,
}

impl Values {
    fn has_business_key(&self) -> bool {
        !matches!(self.business_key, None | Some(Ok(None)))
    }
}

#[expect(missing_docs, reason = "the attribute documents them")]
impl Route {
    pub fn key<T: Serialize + ?Sized>(mut self, value: &T) -> Self {
        self.values.get_or_insert_default().key = Some(Key::from_value(value));
        self
    }

    pub fn caller<T: Serialize + ?Sized>(mut self, value: &T) -> Self {
        self.values.get_or_insert_default().caller = Some(Caller::from_value(value));
        self
    }

    pub fn fingerprint<T: Serialize + ?Sized>(mut self, value: &T) -> Self {
        self.values.get_or_insert_default().fingerprint = Some(fingerprint_of(value));
        self
    }

    pub fn business_key<T: Serialize + ?Sized>(mut self, value: &T) -> Self {
        self.values.get_or_insert_default().business_key = Some(business_key_of(value));
        self
    }

    pub fn recover<Args: FromRequest + 'static>(
        mut self,
        function: impl Handler<Args, Output = Recovery>,
    ) -> Self {
        self.recover = Some(Recover::new(function));
        self
    }
}

impl Route {
    pub(crate) fn has_fingerprint(&self) -> bool {
        self.values.as_ref().is_some_and(|values| values.fingerprint.is_some())
    }

    /// `None` if the request has no key and needs none.
    pub(crate) async fn identify(
        &mut self,
        request: &HttpRequest,
        options: &Options,
        service: &Settings,
        tap: Option<Tap>,
    ) -> Result<Option<Request>, Stop> {
        let mut values = self.values.take();
        let own_key = values.as_mut().and_then(|it| it.key.take()).transpose()?;
        let is_own_key = own_key.is_some();
        let key = match own_key {
            Some(key) => key,
            None => key_from_headers(request, options.key_header(&service.options))?,
        };
        let key = match key {
            Some(key) => key,
            None if options.is_required(&service.options) => {
                return Err(key_missing(options.key_header(&service.options), is_own_key).into());
            }
            // The business key still protects it, behind a key that nobody else has.
            None if values.as_ref().is_some_and(|it| it.has_business_key()) => Key::random(),
            None => return Ok(None),
        };
        let business_key = values.as_mut().and_then(|it| it.business_key.take());
        let business_key = business_key.transpose()?.flatten();

        let caller = values.as_mut().and_then(|it| it.caller.take());
        let caller = caller.or_else(|| Some(service.caller.as_ref()?(request))).transpose()?;
        let lines = |name| request.headers().get_all(name).map(HeaderValue::as_bytes);
        let credentials = match caller {
            Some(_) => None,
            None => fingerprint_credentials(lines(&AUTHORIZATION), lines(&X_API_KEY)),
        };

        let fingerprint = match (values.and_then(|it| it.fingerprint), tap) {
            (Some(fingerprint), _) => fingerprint?,
            (None, Some(tap)) => {
                let limit = options.request_limit(&service.options);
                let body = tap.finish(request, limit).await.map_err(|fault| match fault {
                    BodyFault::TooLarge => Stop::from(too_large(limit)),
                    BodyFault::Taken => Stop::from(not_configured(
                        "a middleware read the body: put it back with `set_payload`, \
                         or declare a `fingerprint`",
                    )),
                    BodyFault::Broken(error) => Stop::Failed(error.into()),
                })?;
                let (query, masked) = (request.query_string(), Some(&key).filter(|_| is_own_key));
                let path = request.match_info().as_str();
                match (&options.operation, self.is_filter) {
                    (None, _) => fingerprint_request(&[path], query, body, masked),
                    (Some(_), true) => {
                        fingerprint_request(&[request.method().as_str(), path], query, body, masked)
                    }
                    (Some(_), false) => {
                        let mut parameters: Vec<_> =
                            request.match_info().iter().map(<[&str; 2]>::from).collect();
                        parameters.sort_by_key(|[name, _]| *name);
                        fingerprint_request(parameters.as_flattened(), query, body, masked)
                    }
                }?
            }
            (None, None) => return Err(not_configured("the body was not tapped").into()),
        };

        let operation = operation(request, options);
        let caller = caller.unwrap_or_default();
        Ok(Some(Request { operation, caller, key, fingerprint, credentials, business_key }))
    }
}

fn operation(request: &HttpRequest, options: &Options) -> CompactString {
    if let Some(name) = &options.operation {
        return name.as_ref().into();
    }
    // Before routing, `match_pattern` looks at the path as it was sent, not as it is routed.
    let pattern = match request.match_info().unprocessed() {
        "" => request.match_pattern(),
        _ => request.resource_map().match_pattern(request.match_info().as_str()),
    };
    [request.method().as_str(), " ", pattern.as_deref().unwrap_or("*")].into_iter().collect()
}

fn key_missing(header: Option<&str>, is_own_key: bool) -> Refusal {
    let place = match header {
        _ if is_own_key => "the request's id field".to_owned(),
        Some(name) => format!("the {name} header"),
        None => "the Idempotency-Key or Idempotence-Key header".to_owned(),
    };
    let detail = format!("Send a new GUID in {place}, and the same one with every retry.");
    explained(RefusalCode::KeyMissing, detail)
}

fn key_from_headers(request: &HttpRequest, only: Option<&str>) -> Result<Option<Key>, Refusal> {
    let custom = only.map(HeaderName::try_from).transpose();
    let custom = custom.map_err(|_| not_configured("`header` must be a valid header name").0)?;
    let names = if custom.is_some() { custom.as_slice() } else { &DEFAULT_KEY_HEADERS };
    Key::from_headers(names.iter().flat_map(|name| {
        request.headers().get_all(name).map(move |value| (name.as_str(), value.as_bytes()))
    }))
}

fn too_large(limit: usize) -> Refusal {
    let detail = format!("The body is larger than {limit} bytes. Send a smaller one.");
    explained(RefusalCode::RequestTooLarge, detail)
}
