//! What the name of a header or a cookie says about it.

use actix_web::http::header::HeaderMap;
use compact_str::CompactString;

use super::common::{
    CSRF, WHO, Words, has, is_among, is_beside_stable_id, is_credential_cookie, joined, words,
};

pub(super) enum Kind {
    /// It says who is calling.
    Caller,
    /// It belongs to one try, or to the way that the try came.
    Passing,
    /// It is made afresh for each try, and may name who signed.
    Signature,
    /// Nothing is known of it. It counts where the key is guessable.
    InDoubt,
}

// These lists are searched for in a name's `dashed` form, so a dash in them is the edge of a word.

static MORE_WHO: Words = Words::new(|| {
    words(
        "-team- teamid company -uid- -key- appkey clientkey keyid -app-id- appid application-id \
         applicationid -shop- shopid shopdomain -store- storeid -site- siteid -domain- project \
         partner vendor seller member employee realm issuer spiffe",
    )
});

/// Words that hold whatever else the name says.
static NEVER_WHO: Words = Words::new(|| {
    words(
        "user-agent useragent captcha turnstile verificationtoken verification-token idempoten \
         waf-token datadome -x-px- -x-kpsdk- appcheck -x-vercel-oidc- -x-site-deployment-",
    )
});

/// Words that hold unless one for a caller follows, as in `X-Signature-Account`.
static ONE_TRY: Words = Words::new(|| {
    words(
        "signature -sig- hmac nonce -digest- checksum -dpop- \
         timestamp time- timezone time-zone timeout deadline -date- -expires- -expiry- \
         request-id requestid request-uuid request-guid -req-id- correlation invocation-id \
         -trace- traceid traceparent tracestate tracing -span- spanid telemetry \
         retry retries retried -attempt- -attempts- redeliver receive-count delivery-count \
         -ip- clientip socketip remote-addr",
    )
});

/// Headers of the protocol, of tracing, and of proxies and queues.
#[rustfmt::skip]
const OF_THE_WAY: &[&str] = &[
    "accept-*", "content-*", "connection", "keep-alive", "proxy-connection", "te", "trailer",
    "transfer-encoding", "expect", "upgrade", "upgrade-insecure-requests", "http2-settings",
    "early-data", "priority", "cache-control", "pragma", "dnt", "referer", "x-requested-with",
    "b3", "x-b3-*", "baggage", "x-datadog-*", "newrelic", "x-newrelic-*", "x-dynatrace*",
    "x-instana-*", "sw8*", "request-context", "x-request-start", "x-queue-start",
    "via", "forwarded", "max-forwards", "cdn-loop", "x-forwarded-for", "x-forwarded-host",
    "x-forwarded-port", "x-forwarded-proto", "x-forwarded-scheme", "x-forwarded-server",
    "x-forwarded-ssl", "x-forwarded-tlsversion", "x-original-for", "x-original-forwarded-for",
    "x-original-host", "x-original-proto", "x-scheme", "x-real-port", "x-client-port", "x-varnish",
    "x-envoy-internal", "x-envoy-external-address", "x-envoy-decorator-operation",
    "x-envoy-peer-metadata*", "cf-ray", "cf-visitor", "cf-ip*", "cf-connecting-*", "cf-region*",
    "cloudfront-*", "x-amz-cf-id", "x-amzn-tls-*", "x-azure-ref", "x-azure-requestchain*",
    "x-azure-ja4-*", "x-arr-log-id", "x-arr-ssl", "x-appservice-proto", "x-appengine-city*",
    "x-appengine-country", "x-appengine-region", "x-appengine-request-log-id", "x-vercel-id",
    "x-vercel-forwarded-for", "fly-region", "fly-forwarded-*", "fastly-ff", "x-timer",
    "akamai-origin-hop", "x-akamai-edgescape",
    "amz-sdk-request", "x-amz-content-sha256", "x-goog-api-client", "x-stainless-*",
    "x-cloudtasks-tasketa", "x-cloudtasks-taskexecutioncount", "x-cloudtasks-taskpreviousresponse",
    "x-shopify-triggered-at", "paypal-transmission-id",
];

/// Beside those in `common.rs`.
#[rustfmt::skip]
const MORE_OTHERS_COOKIES: &[&str] = &[
    "acaAffinity", "GAESA", "route", "srv_id", "SRVNAME", "ROUTEID", "NSC_*", "heroku-session-affinity",
    "_dd_s_*", "_dd_r", "dtCookie", "dtPC", "rxvt", "AMP_*", "amp_*", "_px", "_pxde", "bm_s", "bm_so",
    "reese84", "KP_UIDz*",
];

/// What a session's cookie is called, beside the words for a caller.
static SESSION: Words = Words::new(|| words("sess sid- -id- cookies remember"));

/// `name` is in lower case.
pub(super) fn of_header(name: &str, headers: &HeaderMap) -> Kind {
    // Nearly every request has these, so they are spared the search.
    match name {
        "authorization" => return Kind::Caller,
        "accept" | "accept-encoding" | "content-length" | "content-type" | "idempotency-key"
        | "user-agent" => return Kind::Passing,
        // Cloud Run's own token. It is issued afresh, but may be all that tells two services apart.
        "x-serverless-authorization" => return Kind::InDoubt,
        _ => {}
    }
    let passing = if name.contains("signature") { Kind::Signature } else { Kind::Passing };
    let dashed = dashed(name);
    if name.starts_with("sec-")
        || has(&NEVER_WHO, &dashed)
        || has(&CSRF, name)
        || is_beside_stable_id(name, headers)
    {
        return passing;
    }
    match after_one_try(&dashed) {
        Some(rest) if rest != "-token-" && says_who(rest) => Kind::Caller,
        Some(_) => passing,
        None if says_who(&dashed) => Kind::Caller,
        None if is_among(OF_THE_WAY.iter().copied(), name) => passing,
        None => Kind::InDoubt,
    }
}

pub(super) fn of_cookie(name: &str, headers: &HeaderMap) -> Kind {
    if !is_credential_cookie(name, headers) || is_among(MORE_OTHERS_COOKIES.iter().copied(), name) {
        return Kind::Passing;
    }
    let dashed = dashed(name);
    if says_who(&dashed) || has(&SESSION, &dashed) { Kind::Caller } else { Kind::InDoubt }
}

/// `x_user.id` as `-x-user-id-`.
fn dashed(name: &str) -> CompactString {
    let mut dashed = CompactString::const_new("-");
    for word in name.split(['-', '_', '.']) {
        dashed.push_str(word);
        dashed.push('-');
    }
    dashed
}

fn says_who(dashed: &str) -> bool {
    has(&WHO, &joined(dashed)) || has(&MORE_WHO, dashed)
}

/// The words that follow the last one for one try, if there is such a word.
fn after_one_try(dashed: &str) -> Option<&str> {
    let end = ONE_TRY.as_ref()?.find_overlapping_iter(dashed).map(|it| it.end()).max()?;
    let rest = dashed.get(end..)?;
    // The dash that ends one word also begins the next.
    if rest.starts_with('-') { Some(rest) } else { dashed.get(end - 1..) }
}
