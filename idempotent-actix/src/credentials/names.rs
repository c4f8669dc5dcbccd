//! Which headers and cookies say who is calling, by their names.

use std::sync::LazyLock;

use actix_web::http::header::HeaderMap;
use aho_corasick::AhoCorasick;
use compact_str::CompactString;

/// Finds any of some words, in any letter case.
type Words = LazyLock<Option<AhoCorasick>>;

fn words(list: &str) -> Option<AhoCorasick> {
    AhoCorasick::builder().ascii_case_insensitive(true).build(list.split_whitespace()).ok()
}

fn has(words: &Words, name: &str) -> bool {
    words.as_ref().is_some_and(|words| words.is_match(name))
}

static WHO: Words = Words::new(|| {
    words(
        "user tenant account customer org principal identity consumer subscription session auth \
         token apikey accesskey functionskey secret credential login email subject jwt oidc \
         clientid clientcert sslclient merchant workspace",
    )
});

static EACH_REQUEST: Words =
    Words::new(|| words("useragent signature nonce timestamp captcha verificationtoken idempoten"));

static CSRF: Words = Words::new(|| words("csrf xsrf antiforgery"));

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

/// `name` is in lower case.
pub(super) fn is_credential(name: &str, headers: &HeaderMap) -> bool {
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

pub(super) fn is_credential_cookie(name: &str, headers: &HeaderMap) -> bool {
    !(is_among(OTHERS_COOKIES.iter().copied(), name)
        || has(&CSRF, name)
        || is_beside_stable_id(name, headers))
}

fn joined(name: &str) -> CompactString {
    name.split(['-', '_', '.']).collect()
}

/// A pattern may have one `*`.
fn is_among<'a>(patterns: impl Iterator<Item = &'a str>, name: &str) -> bool {
    let mut likely = patterns.filter(|pattern| pattern.get(..2) == name.get(..2));
    likely.any(|pattern| match pattern.split_once('*') {
        Some((start, end)) => name.strip_prefix(start).is_some_and(|rest| rest.ends_with(end)),
        None => name == pattern,
    })
}

fn is_beside_stable_id(name: &str, headers: &HeaderMap) -> bool {
    let has_id = |id| headers.get(id).is_some_and(|value| !value.is_empty());
    GATEWAYS.iter().any(|(id, fresh)| is_among(fresh.iter().copied(), name) && has_id(*id))
}

/// A certificate's hash, serial number and dates rotate. They count only where nothing names it.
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
