//! Why a page cannot be shown, or an action was not taken.

use std::error::Error;

use actix_web::{HttpResponse, http::StatusCode};
use askama::Template;
use idempotent_core::{Refusal, RefusalCode};

use super::{
    form::{Action, Form},
    page::{Query, View, Visit, html},
};

pub(super) struct Failure(Box<Parts>);

struct Parts {
    status: StatusCode,
    title: &'static str,
    advice: String,
    /// The page that shows how things stand.
    next: Option<(String, &'static str)>,
    /// What the store said that it is not set up for.
    unsupported: Option<Refusal>,
    /// What was sent.
    form: Option<Form>,
    can_resend: bool,
}

#[derive(Template)]
#[template(path = "failure.html")]
struct Page<'a> {
    visit: &'a Visit<'a>,
    failure: &'a Parts,
}

impl Failure {
    pub fn new(status: StatusCode, title: &'static str, advice: impl Into<String>) -> Self {
        Self(Box::new(Parts {
            status,
            title,
            advice: advice.into(),
            next: None,
            unsupported: None,
            form: None,
            can_resend: true,
        }))
    }

    pub fn malformed(status: StatusCode) -> Self {
        Self::new(status, "That request makes no sense here", "Start again from the list.")
            .for_good()
    }

    pub fn not_staff(advice: &str) -> Self {
        Self::new(StatusCode::FORBIDDEN, "For staff only", advice)
    }

    /// For an action that the store may have taken before it failed.
    pub fn of_action(refusal: Refusal) -> Self {
        let is_in_doubt = refusal.code() == RefusalCode::StoreUnavailable;
        let advice =
            "It may or may not have been done. Send the form again to find out: it acts only once.";
        Self::from(refusal).after(if is_in_doubt { advice } else { "Nothing was changed." })
    }

    /// For a page that lists. Staff cannot mend a store that has no list, so that advice goes to the log.
    pub fn of_listing(self) -> Self {
        let Some(refusal) = &self.0.unsupported else { return self };
        tracing::warn!(cause = cause_of(refusal), "the dashboard cannot list");
        let advice = "This service's store cannot list that, as it is set up. You can still find a key, \
                      and settle it. The service's log tells its programmers more.";
        let mut failure = Self::new(StatusCode::NOT_IMPLEMENTED, "There is no list here", advice);
        failure.0.next = Some((Query::of(View::Search).link(), "Search for a key"));
        failure.for_good()
    }

    /// Puts a sentence before the advice.
    pub fn after(mut self, sentence: &str) -> Self {
        self.0.advice = format!("{sentence} {}", self.0.advice);
        self
    }

    /// Sending the form again would not help.
    pub fn for_good(mut self) -> Self {
        self.0.can_resend = false;
        self
    }

    pub fn leading_to(mut self, link: String) -> Self {
        self.0.next = Some((link, "See how it stands"));
        self
    }

    pub fn with(mut self, form: Form) -> Self {
        self.0.form = Some(form);
        self
    }

    pub fn page(&self, visit: &Visit<'_>) -> HttpResponse {
        html(self.0.status, &Page { visit, failure: &self.0 })
    }
}

/// Staff are told the cause, which a client is not.
pub(super) fn cause_of(refusal: &Refusal) -> String {
    refusal.source().map_or(refusal.detail().into(), |cause| format!("The cause: {cause}."))
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        let title = match refusal.code() {
            RefusalCode::StoreUnavailable => "The store is not answering",
            RefusalCode::RecordUnreadable => "This record cannot be read",
            RefusalCode::NotConfigured => "This cannot be done here",
            _ => "That did not work",
        };
        let status = StatusCode::from_u16(refusal.code().status()).unwrap_or_default();
        let mut failure = Self::new(status, title, cause_of(&refusal));
        if refusal.code() == RefusalCode::NotConfigured {
            (failure.0.can_resend, failure.0.unsupported) = (false, Some(refusal));
        }
        failure
    }
}

/// For a part of a page that a store without an index does not have.
pub(super) fn if_kept<T: Default>(read: Result<T, Refusal>) -> Result<T, Refusal> {
    read.or_else(
        |it| if it.code() == RefusalCode::NotConfigured { Ok(T::default()) } else { Err(it) },
    )
}
