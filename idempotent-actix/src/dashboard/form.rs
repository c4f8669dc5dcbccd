//! What a page sends, and whether it came from a page of the dashboard.

use actix_web::{FromRequest, http::StatusCode, web};
use serde::Deserialize;

use super::{
    failure::Failure,
    page::{Query, Visit},
};

#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Action {
    Resolve,
    Release,
    /// Shows what would be released.
    #[default]
    Review,
    ReleaseAll,
    Erase,
}

impl Action {
    pub fn name(self) -> &'static str {
        ["resolve", "release", "review", "release-all", "erase"][self as usize]
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct Form {
    pub action: Action,
    pub token: String,
    /// Set on a form that a failure gave back. Another site may have written that one.
    is_resent: bool,
    /// The address of the record's page, or of the list.
    pub place: String,
    /// The marks of the outcomes that were shown, each at the start of a line.
    #[serde(skip)]
    pub outcome: String,
    pub why: String,
    pub status: String,
    pub content_type: String,
    pub location: String,
    pub body: String,
    /// As JSON.
    pub caller: String,
    /// Tells a second click on Erase from a second erasure.
    pub once: String,
}

impl Form {
    pub async fn new(visit: &Visit<'_>, action: Action, place: &Query) -> Self {
        Self { action, token: visit.token().await, place: place.link(), ..Self::default() }
    }

    pub async fn read(visit: &Visit<'_>, payload: web::Payload) -> Result<Self, Failure> {
        let malformed = || Failure::malformed(StatusCode::BAD_REQUEST);
        let pairs = web::Form::<Vec<(String, String)>>::from_request(
            visit.request,
            &mut payload.into_inner(),
        )
        .await;
        let (marks, rest): (Vec<_>, Vec<_>) =
            pairs.map_err(|_| malformed())?.0.into_iter().partition(|it| it.0 == "outcome");
        let rest = serde_urlencoded::to_string(rest).map_err(|_| malformed())?;
        let outcome = Vec::from_iter(marks.into_iter().map(|(_, mark)| mark)).join("\n");
        Ok(Self { outcome, ..serde_urlencoded::from_str(&rest).map_err(|_| malformed())? })
    }

    /// Browsers say where a form was sent from, and a page cannot make them say otherwise. Over plain
    /// HTTP they give only the origin, which a proxy may hide from us. Then the token decides.
    pub async fn check_origin(&self, visit: &Visit<'_>) -> Result<(), Failure> {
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
        if !is_foreign && is_known && !self.is_resent {
            return Ok(());
        }
        let token = visit.directory().await?.token_for(visit.staff.unwrap_or_default());
        if !is_foreign && self.token.parse().ok() == Some(token) {
            return Ok(());
        }
        let advice = "The form came from another site or another sign-in, so nothing was changed.";
        Err(Failure::new(StatusCode::FORBIDDEN, "Not from this page", advice).for_good())
    }
}
