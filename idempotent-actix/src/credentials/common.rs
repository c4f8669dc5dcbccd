//! What today's rule shares with that of 0.2.0. The mark that 0.2.0 compares rests on all of it, so
//! a further name goes in `names.rs`.

use std::sync::LazyLock;

use actix_web::http::header::{AUTHORIZATION, COOKIE, HeaderMap, HeaderValue};
use aho_corasick::AhoCorasick;
use compact_str::CompactString;

pub(super) const CLIENT_CERTIFICATES: &str = "x-forwarded-client-cert";

/// Finds any of some words, in any letter case.
pub(super) type Words = LazyLock<Option<AhoCorasick>>;

pub(super) fn words(list: &str) -> Option<AhoCorasick> {
    AhoCorasick::builder().ascii_case_insensitive(true).build(list.split_whitespace()).ok()
}

pub(super) fn has(words: &Words, name: &str) -> bool {
    words.as_ref().is_some_and(|words| words.is_match(name))
}

pub(super) static WHO: Words = Words::new(|| {
    words(
        "user tenant account customer org principal identity consumer subscription session auth \
         token apikey accesskey functionskey secret credential login email subject jwt oidc \
         clientid clientcert sslclient merchant workspace",
    )
});

pub(super) static CSRF: Words = Words::new(|| words("csrf xsrf antiforgery"));

/// A gateway's stable ids, and the headers and cookies beside them that it signs or issues afresh.
#[rustfmt::skip]
const GATEWAYS: [(&str, &[&str]); 6] = [
    ("x-ms-client-principal-id", &["x-ms-client-principal", "x-ms-token-*", "AppServiceAuthSession*"]),
    ("x-amzn-oidc-identity", &["x-amzn-oidc-data", "x-amzn-oidc-accesstoken", "AWSELBAuthSessionCookie*"]),
    ("x-goog-authenticated-user-id", &["x-goog-iap-jwt-assertion", "GCP_IAAP_*", "__Host-GCP_IAP_*"]),
    ("cf-access-authenticated-user-email", &["cf-access-jwt-assertion", "CF_Authorization"]),
    ("x-forwarded-user", &["x-forwarded-access-token", "_oauth2_proxy*"]),
    ("x-auth-request-user", &["x-auth-request-access-token", "_oauth2_proxy*"]),
];

/// The cookies of load balancers, bot protection and analytics.
#[rustfmt::skip]
const OTHERS_COOKIES: &[&str] = &[
    "AWSALB*", "AWSELB", "AWSELBCORS", "ARRAffinity*", "ApplicationGatewayAffinity*", "ASLBSA*",
    "TiPMix", "x-ms-routing-name", "GCLB", "GCILB", "__cflb", "BIGipServer*", "INGRESSCOOKIE",
    "SERVERID",
    "__cf_bm", "__cfruid", "_cfuvid", "cf_clearance", "ak_bmsc", "bm_mi", "bm_sv", "bm_sz", "_abck",
    "incap_ses_*", "visid_incap_*", "nlbi_*", "datadome", "_px2", "_px3", "_pxhd", "_pxvid",
    "aws-waf-token",
    "_ga", "_ga_*", "_gid", "_gat", "_gat_*", "_gcl_*", "__utm*", "_fbp", "_fbc", "_hj*", "_clck",
    "_clsk", "_uetsid", "_uetvid", "ai_user", "ai_session", "ajs_*", "mp_*_mixpanel",
    "ph_*_posthog", "_pk_*", "__hssc", "__hssrc", "__hstc", "hubspotutk", "_dd_s", "__stripe_mid",
    "__stripe_sid", "OptanonConsent",
];

pub(super) fn is_credential_cookie(name: &str, headers: &HeaderMap) -> bool {
    !(is_among(OTHERS_COOKIES.iter().copied(), name)
        || has(&CSRF, name)
        || is_beside_stable_id(name, headers))
}

pub(super) fn joined(name: &str) -> CompactString {
    name.split(['-', '_', '.']).collect()
}

/// A pattern may have one `*`.
pub(super) fn is_among<'a>(patterns: impl Iterator<Item = &'a str>, name: &str) -> bool {
    let mut likely = patterns.filter(|pattern| pattern.get(..2) == name.get(..2));
    likely.any(|pattern| match pattern.split_once('*') {
        Some((start, end)) => name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => name == pattern,
    })
}

pub(super) fn is_beside_stable_id(name: &str, headers: &HeaderMap) -> bool {
    let has_id = |id| headers.get(id).is_some_and(|value| !value.is_empty());
    GATEWAYS.iter().any(|(id, fresh)| is_among(fresh.iter().copied(), name) && has_id(*id))
}

/// A script that has no token sends the word for that.
pub(super) fn has_bearer(headers: &HeaderMap) -> bool {
    let mut lines =
        headers.get_all(AUTHORIZATION).filter_map(|it| it.as_bytes().split_at_checked(7));
    lines.any(|(scheme, token)| {
        scheme.eq_ignore_ascii_case(b"bearer ")
            && !matches!(token.trim_ascii(), b"" | b"null" | b"undefined" | b"None")
    })
}

/// The cookies whose names count, in the order of their names.
pub(super) fn cookies(headers: &HeaderMap, counts: impl Fn(&str) -> bool) -> Vec<&[u8]> {
    fn name(cookie: &[u8]) -> &[u8] {
        cookie.split(|&byte| byte == b'=').next().unwrap_or_default()
    }
    let lines = headers.get_all(COOKIE).map(HeaderValue::as_bytes);
    let all = lines.flat_map(|line| line.split(|&byte| byte == b';')).map(<[u8]>::trim_ascii);
    let counts = |it: &&[u8]| !it.is_empty() && counts(&String::from_utf8_lossy(name(it)));
    let mut cookies = Vec::from_iter(all.filter(counts));
    cookies.sort_by_key(|cookie| name(cookie));
    cookies
}

pub(super) fn split_outside_quotes(text: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let (mut is_quoted, mut is_escaped) = (false, false);
    let is_separator = move |&byte: &u8| {
        is_quoted ^= byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        byte == separator && !is_quoted
    };
    text.split(is_separator).map(<[u8]>::trim_ascii)
}
