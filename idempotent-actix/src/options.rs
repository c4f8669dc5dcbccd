//! The options that a route sets and a service gives defaults for.

use std::time::Duration;

use actix_web::http::StatusCode;
use idempotent_core::adapter::Policy;

const DEFAULT_MAX_REQUEST_BYTES: usize = 8 << 20;
const DEFAULT_MAX_RESPONSE_TIME: Duration = Duration::from_secs(5);

/// Which responses are stored. Of the others, a 5xx is an unknown outcome and the rest free
/// their key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Remember {
    /// 2xx and 3xx, except 307 and 308, which ask for the request to be sent again.
    #[default]
    Success,
    /// Every response that the handler gives, errors too.
    All,
}

/// What happens when the store fails before the handler has run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnStoreError {
    /// Answer `store-unavailable`.
    #[default]
    Reject,
    /// Run the handler unprotected, and log a warning. A retry may then run it twice.
    Run,
}

pub(crate) fn is_success(status: StatusCode) -> bool {
    matches!(status.as_u16(), 200..=306 | 309..=399)
}

idempotent_macros::options_struct!();

/// How a response is collected.
#[derive(Clone, Copy)]
pub(crate) struct Keeping {
    pub max_bytes: usize,
    pub max_time: Duration,
    pub cookies: bool,
}

impl Options {
    pub(crate) fn is_required(&self, service: &Self) -> bool {
        self.required.or(service.required).unwrap_or(true)
    }

    pub(crate) fn key_header<'a>(&'a self, service: &'a Self) -> Option<&'a str> {
        self.header.as_deref().or(service.header.as_deref())
    }

    pub(crate) fn request_limit(&self, service: &Self) -> usize {
        self.max_request_bytes.or(service.max_request_bytes).unwrap_or(DEFAULT_MAX_REQUEST_BYTES)
    }

    pub(crate) fn policy(&self, service: &Self, recovers: bool) -> Policy {
        let default = Policy::DEFAULT;
        Policy {
            ttl: self.ttl.or(service.ttl).unwrap_or(default.ttl),
            business_ttl: self.business_ttl.or(service.business_ttl),
            lease: self.lease.or(service.lease).unwrap_or(default.lease),
            max_run: self.max_run.or(service.max_run),
            overdue_after: self
                .overdue_after
                .or(service.overdue_after)
                .unwrap_or(default.overdue_after),
            max_hold: self.max_hold.or(service.max_hold).unwrap_or(default.max_hold),
            wait: self.wait.or(service.wait).unwrap_or(default.wait),
            on_unknown: self.on_unknown.or(service.on_unknown).unwrap_or_default(),
            recovers,
            run_on_store_error: self.on_store_error.or(service.on_store_error)
                == Some(OnStoreError::Run),
            remembers_errors: self.remember.or(service.remember) == Some(Remember::All),
            ..default
        }
    }

    pub(crate) fn keeping(&self, service: &Self) -> Keeping {
        let max_bytes = self.max_response_bytes.or(service.max_response_bytes);
        let max_time = self.max_response_time.or(service.max_response_time);
        Keeping {
            max_bytes: max_bytes.unwrap_or(Policy::MAX_RESPONSE_BYTES),
            max_time: max_time.unwrap_or(DEFAULT_MAX_RESPONSE_TIME),
            cookies: self.replay_cookies.or(service.replay_cookies).unwrap_or(false),
        }
    }
}
