//! One try, through reqwest or awc.

use std::error::Error;

/// Why a try has no answer.
pub(super) enum Failure {
    /// It never reached the other service, and may next time.
    #[cfg_attr(not(any(feature = "reqwest", feature = "awc")), expect(dead_code))]
    Unsent(String),
    /// It may have reached it.
    Lost(String),
    /// No retry would help.
    #[cfg_attr(not(any(feature = "reqwest", feature = "awc")), expect(dead_code))]
    Final(String),
}

/// An error with its causes.
pub(super) fn text_of(error: &(dyn Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    Vec::from_iter(chain.map(ToString::to_string)).join(": ")
}

#[cfg(any(feature = "reqwest", feature = "awc"))]
const MAX_BODY_BYTES: usize = 8 << 20;

#[cfg(feature = "reqwest")]
pub(super) async fn by_reqwest(
    request: &reqwest::RequestBuilder,
    key: &str,
) -> Result<super::Answer, Failure> {
    // A URL may hold a secret.
    let failure = |error: reqwest::Error| match error.without_url() {
        error if error.is_builder() => Failure::Final(text_of(&error)),
        error if error.is_connect() => Failure::Unsent(text_of(&error)),
        error => Failure::Lost(text_of(&error)),
    };
    let unrepeatable =
        || Failure::Final("the request is malformed, or its body is a stream".into());
    let request = request.try_clone().ok_or_else(unrepeatable)?.header("idempotency-key", key);
    let (client, request) = request.build_split();
    let request = request.map_err(failure)?;
    let url = request.url().clone();
    let mut response = client.execute(request).await.map_err(failure)?;
    if *response.url() != url {
        return Err(Failure::Final("the client followed a redirect: turn that off".into()));
    }
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(failure)? {
        body.extend_from_slice(&chunk);
        if body.len() > MAX_BODY_BYTES {
            return Err(Failure::Final("the answer has more than 8 MiB".into()));
        }
    }
    Ok(super::Answer::new(response.status().as_u16(), response.headers(), body))
}

#[cfg(feature = "awc")]
pub(super) async fn by_awc(
    request: &awc::FrozenClientRequest,
    body: actix_web::web::Bytes,
    key: &str,
) -> Result<super::Answer, Failure> {
    use awc::error::{PayloadError, SendRequestError};

    let sent = request.extra_header(("idempotency-key", key)).send_body(body).await;
    let mut response = sent.map_err(|error| match error {
        SendRequestError::Connect(cause) => Failure::Unsent(cause.to_string()),
        SendRequestError::Url(_) | SendRequestError::Http(_) => Failure::Final(error.to_string()),
        error => Failure::Lost(error.to_string()),
    })?;
    let body = response.body().limit(MAX_BODY_BYTES).await.map_err(|error| match error {
        PayloadError::Overflow => Failure::Final("the answer has more than 8 MiB".into()),
        error => Failure::Lost(error.to_string()),
    })?;
    Ok(super::Answer::new(response.status().as_u16(), response.headers(), body))
}
