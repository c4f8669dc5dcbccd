//! What says who is calling, on a route that declares no caller.
//!
//! Counting too much refuses an honest retry, and counting too little replays someone else's
//! response. Two callers meet by accident only on a key that is guessable. So there whatever is in
//! doubt counts, and with a random key only what is known to name a caller.

mod certificates;
mod common;
mod earlier;
mod hosts;
mod names;
mod signatures;

use std::borrow::Cow;

use actix_web::{
    HttpRequest,
    http::header::{AUTHORIZATION, HeaderName, HeaderValue},
};
use idempotent_core::{
    Refusal,
    adapter::{
        refuse,
        request::{Fingerprint, Key},
    },
};
use smallvec::SmallVec;

use self::{common::CLIENT_CERTIFICATES, hosts::Hosts, names::Kind};

/// Which headers count.
#[derive(Clone)]
pub(crate) enum Rule {
    ByName,
    /// Empty if the service gave none, or one that is no header's name.
    Exactly(Vec<HeaderName>),
}

/// What the rule needs to know of a request's key.
#[derive(Clone, Copy)]
pub(crate) struct KeyFacts<'a> {
    pub is_guessable: bool,
    /// The header that the route reads it from, unless that is one of the usual ones.
    pub header: Option<&'a str>,
    /// The key, if the route's own expression gave it. That may have read any header.
    pub own: Option<&'a Key>,
}

/// Each is a header's name, and a part of it that counts.
type Parts<'a> = SmallVec<[(&'a str, Cow<'a, [u8]>); 4]>;

impl Rule {
    pub fn exactly(names: impl IntoIterator<Item: AsRef<str>>) -> Self {
        let names = names.into_iter().map(|name| name.as_ref().trim().parse().ok());
        Self::Exactly(names.collect::<Option<_>>().unwrap_or_default())
    }

    pub fn check(&self) -> Result<(), Refusal> {
        if matches!(self, Self::Exactly(names) if names.is_empty()) {
            return Err(refuse::not_configured(
                "give `credentials` the names of one or more headers",
            ));
        }
        Ok(())
    }

    /// By today's rule, and by that of 0.2.0.
    pub fn of(
        &self,
        request: &HttpRequest,
        key: KeyFacts<'_>,
    ) -> Result<[Fingerprint; 2], Refusal> {
        self.check()?;
        let hosts = Hosts::of(request);
        let parts = self.parts(request, &hosts, key);
        Ok([
            Fingerprint::of_headers(parts.iter().map(|(name, value)| (*name, &**value))),
            earlier::of(request.headers(), &hosts, key.header, |name| self.declares(name)),
        ])
    }

    pub fn warn_of_mismatch(&self, request: &HttpRequest, key: KeyFacts<'_>) {
        let mut names =
            Vec::from_iter(self.parts(request, &Hosts::of(request), key).iter().map(|it| it.0));
        names.dedup();
        let why = match self {
            Self::ByName if key.is_guessable => {
                ". Nearly every header was compared, because the key holds no random GUID or the \
                 request has a business key"
            }
            Self::ByName => "",
            Self::Exactly(_) => ", or take that header out of the service's list",
        };
        tracing::warn!(
            compared = names.join(", "),
            "a key came back from another caller, or with other credentials; if a header changes \
             between honest retries, declare `credentials`, as in `credentials = user.id`, which is \
             safe to add to a live route{why}"
        );
    }

    /// Whether the service's list has this header. `None` if there is no list.
    fn declares(&self, name: &str) -> Option<bool> {
        match self {
            Self::ByName => None,
            Self::Exactly(names) => Some(names.iter().any(|it| it.as_str() == name)),
        }
    }

    /// In an order that does not depend on the request's.
    fn parts<'a>(
        &self,
        request: &'a HttpRequest,
        hosts: &Hosts<'_>,
        key: KeyFacts<'_>,
    ) -> Parts<'a> {
        let headers = request.headers();
        let is_strict = key.is_guessable && matches!(self, Self::ByName);
        let mut parts = Parts::new();
        for (name, value) in headers {
            let (name, line) = (name.as_str(), value.as_bytes());
            let kind = match self.declares(name) {
                _ if matches!(name, "cookie" | "host") => continue,
                Some(true) => Kind::Caller,
                Some(false) => continue,
                None if key.header.is_some_and(|it| it.eq_ignore_ascii_case(name)) => continue,
                None => names::of_header(name, headers),
            };
            let is_key =
                || key.own.zip(value.to_str().ok()).is_some_and(|(key, it)| key.is_spelled(it));
            let mut count = |part: Cow<'a, [u8]>| parts.push((name, part));
            match kind {
                Kind::Caller if name == "authorization" => {
                    count(signatures::without_signature(line))
                }
                Kind::Caller if name == CLIENT_CERTIFICATES => {
                    certificates::fields(line, is_strict).for_each(|it| count(it.into()));
                }
                Kind::Caller
                    if matches!(self, Self::ByName)
                        && certificates::is_left_out(name, headers, is_strict) => {}
                Kind::Caller => count(line.into()),
                Kind::InDoubt if !is_strict => {}
                // A business key comes back under another key.
                Kind::InDoubt if is_key() => count(Cow::default()),
                Kind::InDoubt => count(line.into()),
                Kind::Signature => signatures::key_ids(line).for_each(|it| count(it.into())),
                Kind::Passing => {}
            }
        }
        if self.declares("cookie") != Some(false) {
            let counts = |name: &str| match names::of_cookie(name, headers) {
                Kind::Caller => true,
                // With no token, any cookie may be the session's.
                Kind::InDoubt => {
                    is_strict || self.declares("cookie").is_some() || !common::has_bearer(headers)
                }
                Kind::Passing | Kind::Signature => false,
            };
            parts.extend(
                common::cookies(headers, counts).into_iter().map(|it| ("cookie", it.into())),
            );
        }
        if self.declares("host") != Some(false) {
            parts.extend(hosts.names().into_iter().map(|it| ("host", it.into())));
        }
        parts.sort_by_key(|(name, _)| *name);
        parts
    }
}

/// The credentials that derived keys rest on, whatever the rule.
pub(crate) fn login(request: &HttpRequest) -> Option<Fingerprint> {
    let lines = |name| request.headers().get_all(name).map(HeaderValue::as_bytes);
    Fingerprint::of_login(
        lines(AUTHORIZATION),
        lines(const { HeaderName::from_static("x-api-key") }),
    )
}
