//! What says who is calling, on a route that declares no caller.
//!
//! Counting too much refuses an honest retry, and counting too little replays someone else's
//! response. So whatever is in doubt counts.

mod names;

use std::borrow::Cow;

use actix_web::{
    HttpRequest,
    http::header::{AUTHORIZATION, COOKIE, HeaderName, HeaderValue},
};
use idempotent_core::{__private::request::Fingerprint, Refusal};
use smallvec::SmallVec;

const CLIENT_CERTIFICATES: &str = "x-forwarded-client-cert";

/// Which headers count.
#[derive(Clone)]
pub(crate) enum Rule {
    ByName,
    /// Empty if the service gave none, or one that is no header's name.
    Exactly(Vec<HeaderName>),
}

/// Each is a header's name, and a part of it that counts.
type Parts<'a> = SmallVec<[(&'a str, Cow<'a, [u8]>); 4]>;

impl Rule {
    pub fn exactly(names: impl IntoIterator<Item: AsRef<str>>) -> Self {
        let names = names.into_iter().map(|name| name.as_ref().trim().parse().ok());
        Self::Exactly(names.collect::<Option<_>>().unwrap_or_default())
    }

    pub fn of(
        &self,
        request: &HttpRequest,
        key_header: Option<&str>,
    ) -> Result<Fingerprint, Refusal> {
        if matches!(self, Self::Exactly(names) if names.is_empty()) {
            return Err(Refusal::not_configured(
                "give `credentials` the names of one or more headers",
            ));
        }
        let parts = self.parts(request, key_header);
        Ok(Fingerprint::of_headers(parts.iter().map(|(name, value)| (*name, &**value))))
    }

    pub fn warn_of_mismatch(&self, request: &HttpRequest, key_header: Option<&str>) {
        let mut names = Vec::from_iter(self.parts(request, key_header).iter().map(|it| it.0));
        names.dedup();
        tracing::warn!(
            compared = names.join(", "),
            "a key came back from another caller, or with other credentials; if one of these \
             headers changes between honest retries, declare `credentials` or `caller`"
        );
    }

    /// In an order that does not depend on the request's.
    fn parts<'a>(&self, request: &'a HttpRequest, key_header: Option<&str>) -> Parts<'a> {
        let headers = request.headers();
        let counts = |name: &str| match (self, name) {
            (Self::Exactly(names), _) => names.iter().any(|it| it.as_str() == name),
            (_, "cookie") => !headers.get_all(AUTHORIZATION).any(is_bearer),
            (_, "host") => true,
            _ => {
                names::is_credential(name, headers)
                    && !key_header.is_some_and(|key| key.eq_ignore_ascii_case(name))
            }
        };
        let (mut parts, mut has_cookies, mut hosts) = (Parts::new(), false, Hosts::default());
        for (name, line) in headers {
            let name = name.as_str();
            hosts.note(name, line);
            let line = line.as_bytes();
            match name {
                "cookie" => has_cookies = true,
                _ if name == "host" || !counts(name) => {}
                CLIENT_CERTIFICATES => parts.extend(subjects(line).map(|it| (name, it.into()))),
                _ => parts.push((name, line.into())),
            }
        }
        if has_cookies && counts("cookie") {
            parts.extend(cookies(request).into_iter().map(|cookie| ("cookie", cookie.into())));
        }
        if counts("host")
            && let Some(name) = hosts.name(request)
        {
            parts.push(("host", name.into()));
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

/// A script that has no token sends the word for that.
fn is_bearer(line: &HeaderValue) -> bool {
    line.as_bytes().split_at_checked(7).is_some_and(|(scheme, token)| {
        scheme.eq_ignore_ascii_case(b"bearer ")
            && !matches!(token.trim_ascii(), b"" | b"null" | b"undefined" | b"None")
    })
}

fn cookies(request: &HttpRequest) -> Vec<&[u8]> {
    fn name(cookie: &[u8]) -> &[u8] {
        cookie.split(|&byte| byte == b'=').next().unwrap_or_default()
    }
    let lines = request.headers().get_all(COOKIE).map(HeaderValue::as_bytes);
    let all = lines.flat_map(|line| line.split(|&byte| byte == b';')).map(<[u8]>::trim_ascii);
    let counts = |cookie: &&[u8]| {
        !cookie.is_empty()
            && names::is_credential_cookie(
                &String::from_utf8_lossy(name(cookie)),
                request.headers(),
            )
    };
    let mut cookies = Vec::from_iter(all.filter(counts));
    cookies.sort_by_key(|cookie| name(cookie));
    cookies
}

/// The first line of each header that may name the host.
#[derive(Default)]
struct Hosts<'a> {
    has_forwarded: bool,
    /// In the order in which they count.
    lines: [Option<&'a str>; 3],
}

impl<'a> Hosts<'a> {
    fn note(&mut self, header: &str, line: &'a HeaderValue) {
        let at = match header {
            "forwarded" => return self.has_forwarded |= line.to_str().is_ok(),
            "x-forwarded-host" => 0,
            "x-original-host" => 1,
            "host" => 2,
            _ => return,
        };
        self.lines[at] = self.lines[at].or(line.to_str().ok());
    }

    /// The name that the client asked for. `None` for an address, which names a server and no tenant.
    fn name(self, request: &HttpRequest) -> Option<Vec<u8>> {
        let info = self.has_forwarded.then(|| request.connection_info());
        let host = info.as_ref().map(|info| info.host());
        let [forwarded, original, own] = self.lines;
        let host = host.or(forwarded).or(original).or(own).or_else(|| request.uri().host())?;
        let end = host.bytes().position(|byte| matches!(byte, b':' | b',')).unwrap_or(host.len());
        let name = host.get(..end)?.trim_ascii().trim_end_matches('.');
        let is_address = name.starts_with('[')
            || name.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'.'))
            || name.eq_ignore_ascii_case("localhost");
        (!is_address).then(|| name.to_ascii_lowercase().into())
    }
}

/// The subject and URIs of each certificate in Envoy's header. One that has neither counts whole.
fn subjects(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    split_outside_quotes(line, b',').flat_map(|certificate| {
        let names = |field: &&[u8]| {
            let mut halves = field.splitn(2, |&byte| byte == b'=');
            let name = halves.next().unwrap_or_default();
            (name.eq_ignore_ascii_case(b"subject") || name.eq_ignore_ascii_case(b"uri"))
                && !matches!(halves.next(), None | Some(b"" | b"\"\""))
        };
        let names = Vec::from_iter(split_outside_quotes(certificate, b';').filter(names));
        if names.is_empty() { vec![certificate] } else { names }
    })
}

fn split_outside_quotes(text: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let (mut is_quoted, mut is_escaped) = (false, false);
    let is_separator = move |&byte: &u8| {
        is_quoted ^= byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        byte == separator && !is_quoted
    };
    text.split(is_separator).map(<[u8]>::trim_ascii)
}
