//! Works out a request's key, caller, operation and fingerprint.

use std::rc::Rc;

use actix_web::{HttpRequest, HttpResponse};
use compact_str::CompactString;
use idempotent_core::{
    Refusal,
    adapter::{
        identify, refuse,
        request::{
            BodyHasher, Caller, Digest, Fingerprint, Identity, Key, Note, Request, business_key_of,
        },
    },
};
use serde::Serialize;

use crate::{
    credentials::{self, KeyFacts},
    formerly,
    handlers::Handler,
    http::{
        keys,
        refusal::Stop,
        tap::{Body, Tap},
    },
    idempotency::Settings,
    options::Options,
};

pub(crate) type OnSuccess = dyn Fn(&HttpRequest, &HttpResponse);

/// The values that a route's expressions or closures gave for one request.
#[derive(Default)]
#[must_use]
pub struct RouteValues {
    /// `None` for a filter, which sees no handler and may run before routing.
    pub(crate) handler: Option<&'static Handler>,
    /// Boxed, because most routes have none and every request carries this.
    values: Option<Box<Values>>,
}

#[derive(Default)]
struct Values {
    key: Option<Result<Option<Key>, Refusal>>,
    caller: Option<Result<Caller, Refusal>>,
    credentials: Option<Result<Caller, Refusal>>,
    fingerprint: Option<Result<Fingerprint, Refusal>>,
    business_key: Option<Result<Option<Digest>, Refusal>>,
    note: Option<Note>,
    on_success: Option<Rc<OnSuccess>>,
}

#[expect(missing_docs, reason = "the attribute documents them")]
impl RouteValues {
    pub fn key<T: Serialize + ?Sized>(mut self, value: &T) -> Self {
        self.values.get_or_insert_default().key = Some(Key::from_value(value));
        self
    }

    pub fn caller<T: Serialize + ?Sized>(mut self, value: &T) -> Self {
        self.values.get_or_insert_default().caller = Some(Caller::from_value(value));
        self
    }

    pub fn credentials<T: Serialize + ?Sized>(mut self, value: &T) -> Self {
        self.values.get_or_insert_default().credentials = Some(Caller::from_credentials(value));
        self
    }

    pub fn on_success(mut self, hook: impl Fn(&HttpRequest, &HttpResponse) + 'static) -> Self {
        self.values.get_or_insert_default().on_success = Some(Rc::new(hook));
        self
    }

    pub fn fingerprint<T: Serialize + ?Sized>(mut self, value: &T) -> Self {
        self.values.get_or_insert_default().fingerprint = Some(Fingerprint::of_value(value));
        self
    }

    pub fn business_key<T: Serialize + ?Sized>(mut self, value: &T) -> Self {
        self.values.get_or_insert_default().business_key = Some(business_key_of(value));
        self
    }

    pub fn note<T: Serialize + ?Sized>(mut self, value: &T) -> Self {
        self.values.get_or_insert_default().note = Some(Note::of(value));
        self
    }
}

impl RouteValues {
    pub(crate) fn take_on_success(&mut self) -> Option<Rc<OnSuccess>> {
        self.values.as_mut()?.on_success.take()
    }

    pub(crate) fn has_fingerprint(&self) -> bool {
        self.values.as_ref().is_some_and(|values| values.fingerprint.is_some())
    }

    /// `None` if the request has no key and needs none.
    pub(crate) async fn identify(
        mut self,
        request: &HttpRequest,
        options: &Options,
        service: &Settings,
        tap: Option<Tap>,
    ) -> Result<Option<Identity>, Stop> {
        let has_own_key = self.values.as_ref().is_some_and(|values| values.key.is_some());
        let Some(mut named) = self.name(request, options, service)? else { return Ok(None) };
        let own_key = has_own_key.then(|| named.key.clone());
        let former_path =
            options.formerly.as_ref().map(|_| formerly::path(&named.operation, request));
        let former_path = former_path.transpose()?;
        if let Some(fingerprint) = self.values.as_mut().and_then(|values| values.fingerprint.take())
        {
            named.fingerprint = fingerprint?;
            named.parameters = parameters(request, own_key.as_ref());
            return Ok(Some(identify(&service.engine, named)));
        }

        let tap = tap.ok_or_else(|| refuse::not_configured("the body was not tapped"))?;
        let body = tap.finish(request, options.request_limit(&service.options)).await?;
        let mut parameters = Vec::new();
        let whole = [
            request.method().as_str(),
            former_path.as_deref().unwrap_or(request.match_info().as_str()),
        ];
        let path = match (&options.operation, self.handler) {
            (None, _) => &whole[1..],
            (Some(_), None) => &whole,
            (Some(_), Some(_)) => {
                parameters.extend(request.match_info().iter().map(<[&str; 2]>::from));
                parameters.sort_by_key(|[name, _]| *name);
                parameters.as_flattened()
            }
        };
        let query = request.query_string();
        Ok(Some(match body {
            Body::Hashed(body) => {
                named.fingerprint = fingerprint(own_key.as_ref(), path, query, body)?;
                identify(&service.engine, named)
            }
            Body::Large(body) => {
                let path = Vec::from_iter(path.iter().map(ToString::to_string));
                let (engine, query) = (service.engine.clone(), query.to_owned());
                let finish = move |body| {
                    let path = Vec::from_iter(path.iter().map(String::as_str));
                    named.fingerprint = fingerprint(own_key.as_ref(), &path, &query, body)?;
                    Ok(identify(&engine, named))
                };
                Box::pin(body.reduce(finish)).await?
            }
        }))
    }

    /// Everything but the fingerprint.
    fn name(
        &mut self,
        request: &HttpRequest,
        options: &Options,
        service: &Settings,
    ) -> Result<Option<Request>, Refusal> {
        let (own_key, caller, business_key) = match &mut self.values {
            Some(values) => (values.key.take(), values.caller.take(), values.business_key.take()),
            None => (None, None, None),
        };
        let (header, has_own_key) = (options.key_header(&service.options), own_key.is_some());
        let key = match own_key.unwrap_or_else(|| keys::from_headers(request, header))? {
            Some(key) => key,
            None if options.is_required(&service.options) => {
                return Err(keys::missing(header, has_own_key));
            }
            None if matches!(business_key, None | Some(Ok(None))) => return Ok(None),
            // The business key still protects it, behind a key that nobody else has.
            None => Key::random(),
        };
        let business_key = business_key.transpose()?.flatten();

        let (operation, handler) = match (&options.operation, &options.formerly) {
            (Some(name), None) => (name.as_ref().into(), None),
            (Some(_), Some(_)) => {
                return Err(refuse::not_configured("set `operation` or `formerly`, not both"));
            }
            (None, former) => {
                let own = method_and_pattern(request);
                let handler = self.handler.map(|handler| handler.mark(request, &own));
                (former.as_deref().map_or(Ok(own), formerly::operation)?, handler)
            }
        };
        #[cfg(feature = "dashboard")]
        service.operations.add(&operation, &service.engine);

        let caller = caller.or_else(|| Some(service.caller.as_ref()?(request))).transpose()?;
        let has_caller = caller.is_some();
        let of_service =
            || Some(service.credentials_from.as_ref().filter(|_| !has_caller)?(request));
        let declared = self.values.as_mut().and_then(|values| values.credentials.take());
        let mut named = Request {
            declared_credentials: declared.or_else(of_service).transpose()?,
            business_key,
            handler,
            note: self.values.as_mut().and_then(|values| values.note.take()),
            ..Request::new(operation, caller.unwrap_or_default(), key, Fingerprint::default())
        };
        // Also beside declared credentials, for the servers that do not declare them yet.
        if !has_caller {
            let own = has_own_key.then_some(&named.key);
            let key = KeyFacts { is_guessable: named.is_guessable(), header, own };
            let [current, earlier] = service.credentials.of(request, key)?;
            (named.credentials, named.earlier_credentials) = (Some(current), Some(earlier));
            named.login = credentials::login(request);
        }
        Ok(Some(named))
    }
}

/// The names and the values of the path's parameters, if it has any. `own_key` is left out.
fn parameters(request: &HttpRequest, own_key: Option<&Key>) -> Option<[Fingerprint; 2]> {
    let (route, path) = (method_and_pattern(request), request.match_info());
    let pattern = route.split_once(' ').map_or("", |(_, pattern)| pattern);
    let mut all = Vec::from_iter(path.iter());
    if !path.unprocessed().is_empty() && pattern != path.as_str() {
        // Routing is still ahead, so the path's segments stand in for its parameters.
        all = path.as_str().split('/').map(|segment| (pattern, segment)).collect();
    }
    all.sort_by_key(|(name, _)| *name);
    let names = all.iter().map(|(name, _)| name.as_bytes());
    let is_key = |value| own_key.is_some_and(|key| key.is_spelled(value));
    let values = all.iter().map(|(_, value)| if is_key(value) { b"" } else { value.as_bytes() });
    (!all.is_empty()).then(|| [Fingerprint::of_parts(names), Fingerprint::of_parts(values)])
}

/// A key from the request's own data is left out of its fingerprint.
fn fingerprint(
    own_key: Option<&Key>,
    path: &[&str],
    query: &str,
    body: BodyHasher,
) -> Result<Fingerprint, Refusal> {
    let is_key = own_key.map(|key| move |text: &str| key.is_spelled(text));
    Fingerprint::of_request(path, query, body, is_key.as_ref().map(|it| it as _))
}

pub(crate) fn method_and_pattern(request: &HttpRequest) -> CompactString {
    // Before routing, `match_pattern` looks at the path as it was sent, not as it is routed.
    let pattern = match request.match_info().unprocessed() {
        "" => request.match_pattern(),
        _ => request.resource_map().match_pattern(request.match_info().as_str()),
    };
    CompactString::new(request.method()) + " " + pattern.as_deref().unwrap_or("*")
}
