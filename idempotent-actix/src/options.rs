//! The options that a route sets and a service gives defaults for.

use std::{borrow::Cow, time::Duration};

use actix_web::http::StatusCode;
use idempotent_core::{__private::Policy, OnUnknown};

const DEFAULT_MAX_REQUEST_BYTES: usize = 8 << 20;
pub(crate) const DEFAULT_MAX_RESPONSE_TIME: Duration = Duration::from_secs(5);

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

/// Each option, where it is set.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the attribute documents them")]
pub struct Options {
    pub ttl: Option<Duration>,
    pub business_ttl: Option<Duration>,
    pub required: Option<bool>,
    pub header: Option<Cow<'static, str>>,
    pub operation: Option<Cow<'static, str>>,
    pub remember: Option<Remember>,
    pub on_unknown: Option<OnUnknown>,
    pub wait: Option<Duration>,
    pub lease: Option<Duration>,
    pub max_run: Option<Duration>,
    pub max_request_bytes: Option<usize>,
    pub max_response_bytes: Option<usize>,
    pub max_response_time: Option<Duration>,
    pub replay_cookies: Option<bool>,
    pub on_store_error: Option<OnStoreError>,
}

/// How a response is judged and collected.
#[derive(Clone, Copy)]
pub(crate) struct Keeping {
    pub remember: Remember,
    pub max_bytes: usize,
    pub max_time: Duration,
    pub cookies: bool,
}

impl Options {
    /// Nothing set.
    pub const UNSET: Self = Self {
        ttl: None,
        business_ttl: None,
        required: None,
        header: None,
        operation: None,
        remember: None,
        on_unknown: None,
        wait: None,
        lease: None,
        max_run: None,
        max_request_bytes: None,
        max_response_bytes: None,
        max_response_time: None,
        replay_cookies: None,
        on_store_error: None,
    };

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
            max_run: self.max_run.or(service.max_run).unwrap_or(default.max_run),
            wait: self.wait.or(service.wait).unwrap_or(default.wait),
            on_unknown: self.on_unknown.or(service.on_unknown).unwrap_or_default(),
            recovers,
            run_on_store_error: self.on_store_error.or(service.on_store_error)
                == Some(OnStoreError::Run),
        }
    }

    pub(crate) fn keeping(&self, service: &Self) -> Keeping {
        let max_bytes = self.max_response_bytes.or(service.max_response_bytes);
        let max_time = self.max_response_time.or(service.max_response_time);
        Keeping {
            remember: self.remember.or(service.remember).unwrap_or_default(),
            max_bytes: max_bytes.unwrap_or(Policy::MAX_RESPONSE_BYTES),
            max_time: max_time.unwrap_or(DEFAULT_MAX_RESPONSE_TIME),
            cookies: self.replay_cookies.or(service.replay_cookies).unwrap_or(false),
        }
    }
}

/// The setters that `Idempotency` and `IdempotencyFilter` share, for a type with `options_mut`.
macro_rules! setters {
    () => {
        $crate::options::setters! { @times
            /// How long a response replays, from its completion. Default: 60 minutes.
            /// Storage grows with it, so cover the longest time that a client retries for.
            ttl_seconds(seconds * 1000) => ttl;
            /// [`ttl_seconds`](Self::ttl_seconds), in minutes.
            ttl_minutes(minutes * 60_000) => ttl;
            /// [`ttl_seconds`](Self::ttl_seconds), in hours.
            ttl_hours(hours * 3_600_000) => ttl;
            /// [`ttl_seconds`](Self::ttl_seconds), in days.
            ttl_days(days * 86_400_000) => ttl;
            /// How long a business key replays. Default: the longer of the TTL and a day.
            business_ttl_seconds(seconds * 1000) => business_ttl;
            /// [`business_ttl_seconds`](Self::business_ttl_seconds), in minutes.
            business_ttl_minutes(minutes * 60_000) => business_ttl;
            /// [`business_ttl_seconds`](Self::business_ttl_seconds), in hours.
            business_ttl_hours(hours * 3_600_000) => business_ttl;
            /// [`business_ttl_seconds`](Self::business_ttl_seconds), in days.
            business_ttl_days(days * 86_400_000) => business_ttl;
            /// How long a duplicate waits for the first response before it gets `in-progress`.
            /// Default: 5000. Its connection stays open meanwhile.
            wait_ms(milliseconds * 1) => wait;
            /// How long a silent owner keeps its claim. Default: 20. A shorter lease notices a
            /// crash sooner, and mistakes a shorter pause for one.
            lease_seconds(seconds * 1000) => lease;
            /// How long a running handler renews its lease. Default: 600. After that its lease
            /// lapses, so that a handler that hangs cannot block its key for good.
            max_run_seconds(seconds * 1000) => max_run;
            /// How long a streamed response is collected before it is sent on unstored, and
            /// retries get `response-unavailable`. Default: 5000. Its client waits meanwhile.
            max_response_ms(milliseconds * 1) => max_response_time;
        }
        $crate::options::setters! { @values
            /// With `false`, a request without a key runs unprotected. Default: `true`.
            required: bool;
            /// Which responses are stored. Default: [`Remember::Success`](crate::Remember).
            remember: $crate::Remember;
            /// What follows a crash, a panic or a 5xx that is not stored.
            /// Default: [`OnUnknown::Rerun`](crate::OnUnknown).
            on_unknown: $crate::OnUnknown;
            /// What happens when the store fails.
            /// Default: [`OnStoreError::Reject`](crate::OnStoreError).
            on_store_error: $crate::OnStoreError;
            /// The most that is buffered of a body that no extractor has read. Default: 8 MiB.
            max_request_bytes: usize;
            /// The largest response that is stored, with its headers. Default: 1 MiB. A larger
            /// one is sent, and retries get `response-unavailable`.
            max_response_bytes: usize;
            /// Whether `Set-Cookie` is stored and replayed. Default: `false`, because it puts
            /// session cookies in the store.
            replay_cookies: bool;
        }

        /// Reads the key from this header only. Default: [these three](crate::header::KEY_HEADERS).
        pub fn header(mut self, name: impl AsRef<str>) -> Self {
            self.options_mut().header = Some(name.as_ref().to_owned().into());
            self
        }
    };
    (@times $($(#[$doc:meta])* $name:ident($unit:ident * $millis:literal) => $field:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $unit: u64) -> Self {
            let time = std::time::Duration::from_millis($unit.saturating_mul($millis));
            self.options_mut().$field = Some(time);
            self
        }
    )*};
    (@values $($(#[$doc:meta])* $name:ident: $kind:ty;)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $name: $kind) -> Self {
            self.options_mut().$name = Some($name);
            self
        }
    )*};
}

pub(crate) use setters;
