//! What a page sends.

use serde::Deserialize;

use super::page::{Query, Visit};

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
    pub is_resent: bool,
    /// The address of the record's page, or of the list.
    pub place: String,
    /// The marks of the outcomes that were shown, each at the start of a line.
    #[serde(skip)]
    pub outcome: String,
    pub why: String,
    /// Whether a release also has the failed steps run again.
    pub failed_steps: bool,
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
}
