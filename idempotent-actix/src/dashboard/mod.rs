//! Pages on which staff find and settle held keys.
//!
//! Every page is the mount path with a query, so that its links work under any path and proxy.

mod bulk;
mod callers;
mod erase;
mod export;
mod failure;
mod form;
mod history;
mod lines;
mod list;
mod once;
mod page;
mod posted;
mod record;
mod review;
mod row;
mod search;
mod settle;
mod sheet;
mod tasks;

use std::{fmt, rc::Rc, sync::atomic::Ordering::Relaxed};

use actix_web::{
    HttpRequest, HttpResponse,
    dev::{AppService, HttpServiceFactory},
    http::{Method, StatusCode, header},
    rt, web,
};

use self::{
    failure::Failure,
    form::Action,
    page::{Query, View, Visit},
};
use crate::idempotency::Idempotency;

/// A response of the largest stored size, as a form encodes it.
const MAX_FORM_BYTES: usize = 4 << 20;

/// Nothing is loaded, framed, cached or told to another site.
const HEADERS: [(&str, &str); 5] = [
    ("cache-control", "no-store"),
    (
        "content-security-policy",
        "default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'self'; \
         frame-ancestors 'none'; base-uri 'none'",
    ),
    ("referrer-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("x-frame-options", "DENY"),
];

type Staff = dyn Fn(&HttpRequest) -> Option<String>;

/// Pages on which staff find keys and tasks that are held, settle them, erase a caller, and see
/// who did what. They show callers, keys and notes, and never a stored response or a task's input.
///
/// ```
/// # use actix_web::{App, HttpMessage, HttpRequest};
/// use idempotent_actix::{Dashboard, Idempotency};
///
/// /// Your authentication middleware puts this in the request.
/// struct Staff(String);
///
/// let staff = |request: &HttpRequest| Some(request.extensions().get::<Staff>()?.0.clone());
/// let dashboard = Dashboard::new("/idempotency", Idempotency::memory(), staff);
/// let app = App::new().service(dashboard.reference("POST /api/payments", "charge"));
/// ```
#[must_use]
pub struct Dashboard {
    path: String,
    idempotency: Idempotency,
    staff: Box<Staff>,
    /// Each operation with a label that it gives to `derived_key`.
    references: Vec<(String, String)>,
}

impl Dashboard {
    /// A dashboard at `path`. `staff` gives the name of whoever may use it, which the history
    /// keeps with each action, or `None` for a 403.
    pub fn new(
        path: impl Into<String>,
        idempotency: Idempotency,
        staff: impl Fn(&HttpRequest) -> Option<String> + 'static,
    ) -> Self {
        idempotency.settings.operations.is_shared.store(true, Relaxed);
        Self { path: path.into(), idempotency, staff: Box::new(staff), references: Vec::new() }
    }

    /// Says that `operation` gives a provider `derived_key(label)`. Its records and their export then
    /// show that reference. For any other label, the person must type it.
    pub fn reference(mut self, operation: impl Into<String>, label: impl Into<String>) -> Self {
        self.references.push((operation.into(), label.into()));
        self
    }

    async fn answer(&self, request: &HttpRequest, payload: web::Payload) -> HttpResponse {
        let staff = (self.staff)(request);
        let visit = Visit { dashboard: self, request, staff: staff.as_deref() };
        let served = match request.method() {
            &Method::POST => post(&visit, payload).await,
            method if method.is_safe() => get(&visit).await,
            _ => Err(Failure::malformed(StatusCode::METHOD_NOT_ALLOWED)),
        };
        let mut response = served.unwrap_or_else(|failure| failure.page(&visit));
        for (name, value) in HEADERS {
            let value = header::HeaderValue::from_static(value);
            response.headers_mut().insert(header::HeaderName::from_static(name), value);
        }
        response
    }
}

async fn get(visit: &Visit<'_>) -> Result<HttpResponse, Failure> {
    visit.staff.ok_or_else(|| Failure::not_staff("Sign in, then load this page again."))?;
    let query = serde_urlencoded::from_str::<Query>(visit.request.query_string());
    let query = &query.map_err(|_| Failure::malformed(StatusCode::BAD_REQUEST))?;
    match query.view {
        View::List => list::show(visit, query).await.map_err(Failure::of_listing),
        View::Next => list::go_to_next(visit, query).await.map_err(Failure::of_listing),
        View::Export => export::download(visit, query).await.map_err(Failure::of_listing),
        View::Paste | View::PasteResults => review::ask_for_lines(visit, query).await,
        View::Bulk => bulk::show(visit, query).await,
        View::Tasks => tasks::show(visit, query).await.map_err(Failure::of_listing),
        View::History => history::show(visit, query).await.map_err(Failure::of_listing),
        View::HistoryExport => history::download(visit, query).await.map_err(Failure::of_listing),
        View::Search => search::show(visit, query).await,
        View::Record => record::show(visit, query).await,
        View::Resolve => settle::confirm(visit, query, Action::Resolve).await,
        View::Release => settle::confirm(visit, query, Action::Release).await,
        View::Stop => settle::confirm(visit, query, Action::Stop).await,
        View::Erase => erase::show(visit, query).await,
    }
}

/// Whatever fails, the page gives back what was typed.
async fn post(visit: &Visit<'_>, payload: web::Payload) -> Result<HttpResponse, Failure> {
    let form = posted::read_form(visit, payload).await?;
    let taken = async {
        let advice = "Nothing was changed. Sign in from another tab, then send this form again.";
        visit.staff.ok_or_else(|| Failure::not_staff(advice))?;
        posted::check_origin(&form, visit).await?;
        if form.action.needs_reason() && form.why.trim().is_empty() {
            let advice =
                "Nothing was changed. Say what you know, such as what the provider told you.";
            return Err(Failure::new(StatusCode::BAD_REQUEST, "This needs a reason", advice));
        }
        match form.action {
            Action::Resolve | Action::Release | Action::Stop => settle::take(visit, &form).await,
            Action::Review | Action::ReviewResults => review::propose(visit, &form).await,
            Action::ReleaseAll | Action::ResolveAll => bulk::take(visit, &form).await,
            Action::Retry => tasks::retry_one(visit, &form).await,
            Action::RetryAll => tasks::retry_all(visit, &form).await,
            Action::Erase => erase::take(visit, &form).await,
        }
    };
    taken.await.map_err(|failure| failure.with(form))
}

impl HttpServiceFactory for Dashboard {
    fn register(self, config: &mut AppService) {
        let bare = self.path.trim_end_matches('/');
        let paths = [bare.to_owned(), format!("{bare}/")];
        let dashboard = Rc::new(self);
        let answer = move |request: HttpRequest, payload: web::Payload| {
            let dashboard = dashboard.clone();
            // A second click cancels the first's request, which must not stop its action half-way.
            let answer = rt::spawn(async move { dashboard.answer(&request, payload).await });
            async { answer.await.map_err(actix_web::error::ErrorInternalServerError) }
        };
        let limit = web::FormConfig::default().limit(MAX_FORM_BYTES);
        web::resource(paths).app_data(limit).to(answer).register(config);
    }
}

impl fmt::Debug for Dashboard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Dashboard").field("path", &self.path).finish_non_exhaustive()
    }
}
