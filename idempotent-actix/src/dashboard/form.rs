//! What a page sends.

use idempotent_core::adapter::request::Key;
use serde::Deserialize;

use super::page::{Query, Visit};

#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Action {
    Resolve,
    Release,
    Stop,
    /// Shows what would be released.
    #[default]
    Review,
    /// 0.2.0 takes `release-all`, and would release the lines that the review left out too.
    #[serde(rename = "release-reviewed")]
    ReleaseAll,
    /// Shows what would be resolved.
    ReviewResults,
    ResolveAll,
    Retry,
    RetryAll,
    Erase,
}

impl Action {
    pub fn name(self) -> &'static str {
        match self {
            Self::Resolve => "resolve",
            Self::Release => "release",
            Self::Stop => "stop",
            Self::Review => "review",
            Self::ReleaseAll => "release-reviewed",
            Self::ReviewResults => "review-results",
            Self::ResolveAll => "resolve-all",
            Self::Retry => "retry",
            Self::RetryAll => "retry-all",
            Self::Erase => "erase",
        }
    }

    /// Whether it may do work twice, or leave it half done.
    pub fn needs_reason(self) -> bool {
        matches!(self, Self::Release | Self::ReleaseAll | Self::Stop)
    }

    pub fn is_review(self) -> bool {
        matches!(self, Self::Review | Self::ReviewResults)
    }

    pub fn resolves_several(self) -> bool {
        matches!(self, Self::ReviewResults | Self::ResolveAll)
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct Form {
    pub action: Action,
    pub token: String,
    /// Set on a form that a failure gave back. Another site may have written that one.
    pub is_resent: bool,
    /// The address of the record's page, or of the list.
    pub place: String,
    /// The marks of the outcomes that were shown, each at the start of a line.
    #[serde(skip)]
    pub outcome: String,
    /// The numbers of the lines that a review said that it would settle.
    pub approved: String,
    /// If the page showed a task, how many steps it had saved.
    pub task_steps: Option<usize>,
    pub why: String,
    /// Whether a release also has the failed steps run again.
    pub failed_steps: bool,
    pub status: String,
    pub content_type: String,
    pub location: String,
    pub body: String,
    /// As JSON.
    pub caller: String,
    /// Tells a second click from a second action.
    pub once: String,
}

impl Form {
    pub async fn new(visit: &Visit<'_>, action: Action, place: &Query) -> Self {
        let (token, once) = (visit.token().await, Key::random().as_str().to_owned());
        Self { action, token, once, place: place.link(), ..Self::default() }
    }
}
