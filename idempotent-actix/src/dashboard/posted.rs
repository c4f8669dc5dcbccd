//! Reads a form that was posted, and checks that it came from a page of the dashboard.

use actix_web::{FromRequest, http::StatusCode, web};

use super::{failure::Failure, form::Form, page::Visit};

pub(super) async fn read_form(visit: &Visit<'_>, payload: web::Payload) -> Result<Form, Failure> {
    let malformed = || Failure::malformed(StatusCode::BAD_REQUEST);
    let pairs =
        web::Form::<Vec<(String, String)>>::from_request(visit.request, &mut payload.into_inner())
            .await;
    let (marks, rest): (Vec<_>, Vec<_>) =
        pairs.map_err(|_| malformed())?.0.into_iter().partition(|it| it.0 == "outcome");
    let rest = serde_urlencoded::to_string(rest).map_err(|_| malformed())?;
    let outcome = Vec::from_iter(marks.into_iter().map(|(_, mark)| mark)).join("\n");
    Ok(Form { outcome, ..serde_urlencoded::from_str(&rest).map_err(|_| malformed())? })
}

/// Browsers say where a form was sent from, and a page cannot make them say otherwise. Over plain
/// HTTP they give only the origin, which a proxy may hide from us. Then the token decides.
pub(super) async fn check_origin(form: &Form, visit: &Visit<'_>) -> Result<(), Failure> {
    let headers = visit.request.headers();
    let header = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let is_own = |url: &str| {
        url.split('/')
            .nth(2)
            .is_some_and(|it| it.eq_ignore_ascii_case(visit.request.connection_info().host()))
    };
    let (is_foreign, is_known) = match header("sec-fetch-site") {
        Some(site) => (site != "same-origin", true),
        None => (false, header("origin").or(header("referer")).is_none_or(is_own)),
    };
    if !is_foreign && is_known && !form.is_resent {
        return Ok(());
    }
    let token = visit.directory().await?.token_for(visit.staff.unwrap_or_default());
    if !is_foreign && form.token.parse().ok() == Some(token) {
        return Ok(());
    }
    let advice = "The form came from another site or another sign-in, so nothing was changed.";
    Err(Failure::new(StatusCode::FORBIDDEN, "Not from this page", advice).for_good())
}
