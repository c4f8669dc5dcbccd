//! A refusal as a short page, for a person who has sent a form.

use actix_web::{
    HttpRequest, HttpResponse, ResponseError,
    http::header::{ACCEPT, ContentType},
};
use idempotent_core::RefusalCode;

use super::refusal::Refusal;

/// Whether a browser will show the answer. `text/html` alone does not tell, since Java's HTTP client
/// asks for that by default.
pub(crate) fn is_wanted(request: &HttpRequest) -> bool {
    let accepted = request.headers().get(ACCEPT).and_then(|line| line.to_str().ok());
    accepted.is_some_and(|types| types.starts_with("text/html") && types.contains("xhtml+xml"))
}

/// It has only fixed text.
pub(crate) fn of(refusal: &Refusal) -> HttpResponse {
    let (title, advice) = words(refusal);
    let code = refusal.code().as_str();
    let page = format!(
        "<!doctype html>\n<html lang=\"en\">\n<meta charset=\"utf-8\">\n\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
         <title>{title}</title>\n<main>\n<h1>{title}</h1>\n<p>{advice}</p>\n\
         <p><small>Reference: {code}</small></p>\n</main>\n</html>\n"
    );
    let response =
        HttpResponse::build(refusal.status_code()).insert_header(ContentType::html()).body(page);
    refusal.with_headers(response)
}

/// A person knows nothing of keys. Reloading sends the same one, and a new form has a new one.
fn words(refusal: &Refusal) -> (&'static str, &'static str) {
    const RELOAD: &str = "Wait a few seconds, then reload this page. Do not fill in a new form.";
    const ASK: &str = "Do not fill in a new form. Reload this page later, or contact support.";
    let is_malformed = refusal.is_of_malformed_request();
    match refusal.code() {
        RefusalCode::KeyMissing | RefusalCode::KeyInvalid if is_malformed => (
            "This form is incomplete",
            "Nothing was sent. Open the form afresh, and fill it in again.",
        ),
        RefusalCode::RequestTooLarge if is_malformed => {
            ("This is too large", "Nothing was sent. Go back, and send less.")
        }
        RefusalCode::InProgress => ("We are still working on this", RELOAD),
        RefusalCode::StoreUnavailable | RefusalCode::TimedOut => {
            ("We could not finish this just now", RELOAD)
        }
        RefusalCode::ResponseUnavailable => {
            ("This was already sent", "We no longer have its answer. Do not send it again.")
        }
        RefusalCode::RequestMismatch | RefusalCode::BusinessKeyConflict => (
            "This was already sent, with other details",
            "Your changes were not applied. Check what became of the first one before you send another.",
        ),
        RefusalCode::CallerMismatch => (
            "This was already sent, from another session",
            "Check what became of it before you send another.",
        ),
        RefusalCode::StepFailed => {
            ("This could not be completed", "Contact support if you need help.")
        }
        _ => ("We cannot tell whether this went through", ASK),
    }
}
