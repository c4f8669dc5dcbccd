//! The credentials as 0.2.0 reads them. It may run beside this version, and compares only these.
//! Its own records hold no others.

use actix_web::http::header::HeaderMap;
use idempotent_core::adapter::request::Fingerprint;
use smallvec::SmallVec;

use super::{
    common::{
        CLIENT_CERTIFICATES, CSRF, WHO, Words, cookies, has, has_bearer, is_beside_stable_id,
        is_credential_cookie, joined, split_outside_quotes, words,
    },
    hosts::Hosts,
};

static EACH_REQUEST: Words =
    Words::new(|| words("useragent signature nonce timestamp captcha verificationtoken idempoten"));

/// `declared` says whether the service's own list has a header, and is `None` where it has no list.
pub(super) fn of(
    headers: &HeaderMap,
    hosts: &Hosts<'_>,
    key_header: Option<&str>,
    declared: impl Fn(&str) -> Option<bool>,
) -> Fingerprint {
    let is_key = |name: &str| key_header.is_some_and(|key| key.eq_ignore_ascii_case(name));
    let host = if declared("host").unwrap_or(true) { hosts.earlier_name() } else { None };
    let mut parts = SmallVec::<[(&str, &[u8]); 4]>::new();
    for (name, line) in headers {
        let (name, line) = (name.as_str(), line.as_bytes());
        let counts =
            || declared(name).unwrap_or_else(|| is_credential(name, headers) && !is_key(name));
        match name {
            "cookie" | "host" => {}
            _ if !counts() => {}
            CLIENT_CERTIFICATES => parts.extend(subjects(line).map(|it| (name, it))),
            _ => parts.push((name, line)),
        }
    }
    if declared("cookie").unwrap_or_else(|| !has_bearer(headers)) {
        let cookies = cookies(headers, |name| is_credential_cookie(name, headers));
        parts.extend(cookies.into_iter().map(|cookie| ("cookie", cookie)));
    }
    parts.extend(host.as_deref().map(|host| ("host", host)));
    parts.sort_by_key(|(name, _)| *name);
    Fingerprint::of_headers(parts.iter().copied())
}

fn is_credential(name: &str, headers: &HeaderMap) -> bool {
    // Nearly every request has these, so they are spared the search.
    match name {
        "authorization" => return true,
        "accept" | "accept-encoding" | "content-length" | "content-type" | "idempotency-key"
        | "user-agent" => return false,
        _ => {}
    }
    let joined = joined(name);
    if !has(&WHO, &joined) {
        return false;
    }
    let is_time = |word| matches!(word, "time" | "date" | "expires" | "expiry");
    let is_of_one_request = name.starts_with("sec-")
        || has(&EACH_REQUEST, &joined)
        || has(&CSRF, &joined)
        || joined.ends_with("time")
        || name.split(['-', '_']).any(is_time);
    !(is_of_one_request
        || is_beside_stable_id(name, headers)
        || is_beside_subject(&joined, headers))
}

fn is_beside_subject(name: &str, headers: &HeaderMap) -> bool {
    let is_certificates = |name: &str| name.contains("clientcert") || name.contains("sslclient");
    let is_subject = |name: &str| name.contains("subject") || name.ends_with("clientsdn");
    let names_it =
        |name: &str| is_subject(name) || name.ends_with("uri") || name == "xforwardedclientcert";
    is_certificates(name)
        && !names_it(name)
        && headers.iter().any(|(other, value)| {
            let other = joined(other.as_str());
            is_certificates(&other) && is_subject(&other) && !value.is_empty()
        })
}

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
