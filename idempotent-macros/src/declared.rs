//! Every option, declared once. The attribute, the methods of `Idempotency` and
//! `IdempotencyFilter`, and the table in the API docs are all made from this list.

/// What an option takes, and which field or method of the runtime's route it sets.
#[derive(Clone, Copy)]
pub enum Kind {
    /// A whole number of at least `least`, as a count of `millis` milliseconds.
    Time {
        field: &'static str,
        millis: u64,
        least: u8,
    },
    Bytes,
    Flag,
    Text,
    /// One of two words, each a variant of the runtime's type `of`.
    Choice {
        of: &'static str,
        words: [&'static str; 2],
    },
    /// An expression over the handler's arguments.
    Value,
    /// An async function that takes extractors, or a call to one.
    Function,
    /// A function of the request and the response.
    Hook,
}

const SECOND: u64 = 1000;
const MINUTE: u64 = 60 * SECOND;
const HOUR: u64 = 60 * MINUTE;
pub const DAY: u64 = 24 * HOUR;

const fn time(field: &'static str, millis: u64) -> Kind {
    Kind::Time { field, millis, least: 1 }
}

pub struct Declared {
    pub name: &'static str,
    pub kind: Kind,
    /// A value to show in messages.
    pub example: &'static str,
    pub default: &'static str,
    /// Empty for the option before it in another unit.
    pub meaning: &'static str,
}

const fn option(name: &'static str, kind: Kind, example: &'static str) -> Declared {
    Declared { name, kind, example, default: "", meaning: "" }
}

impl Declared {
    const fn means(self, default: &'static str, meaning: &'static str) -> Self {
        Self { default, meaning, ..self }
    }

    /// Whether it can only be set for one route, and has no default for the service.
    pub fn is_for_a_route(&self) -> bool {
        matches!(self.kind, Kind::Value | Kind::Function | Kind::Hook)
            || ["operation", "formerly"].contains(&self.name)
    }
}

#[rustfmt::skip]
pub const OPTIONS: &[Declared] = &[
    option("ttl_seconds", time("ttl", SECOND), "3600").means("60 minutes",
        "How long a response replays, from its completion. A replay never extends it."),
    option("ttl_minutes", time("ttl", MINUTE), "60"),
    option("ttl_hours", time("ttl", HOUR), "24"),
    option("ttl_days", time("ttl", DAY), "7"),
    option("required", Kind::Flag, "false").means("`true`",
        "With `false`, a request without a key runs unprotected. A malformed key is still a 400."),
    option("header", Kind::Text, "\"X-Request-Id\"").means("three common names",
        "Read the key from this header only."),
    option("key", Kind::Value, "body.request_id").means("",
        "Take the key from the handler's arguments."),
    option("credentials", Kind::Value, "user.id").means("the request's headers",
        "Who is calling. A retry must have the same value. It is safe to add to a live route."),
    option("caller", Kind::Value, "user.id").means("",
        "Whose key it is, so that each caller has keys of their own. `()` shares keys between all."),
    option("operation", Kind::Text, "\"create-order\"").means("the method and the route's pattern",
        "A fixed name, so that several routes share their records. Set it before the route goes live."),
    option("formerly", Kind::Text, "\"POST /old/{id}\"").means("",
        "The method and pattern that a renamed route had. It keeps that route's records."),
    option("fingerprint", Kind::Value, "body.amount").means("the whole request",
        "Compare this value in place of the query and the body. The path's parameters still count."),
    option("business_key", Kind::Value, "body.invoice").means("",
        "Catches the same work when it is sent under a new key."),
    option("business_ttl_seconds", time("business_ttl", SECOND), "3600")
        .means("the TTL, and at least a day", "How long a business key replays."),
    option("business_ttl_minutes", time("business_ttl", MINUTE), "60"),
    option("business_ttl_hours", time("business_ttl", HOUR), "24"),
    option("business_ttl_days", time("business_ttl", DAY), "30"),
    option("remember", Kind::Choice { of: "Remember", words: ["Success", "All"] }, "\"all\"")
        .means("`\"success\"`", "Store 2xx and 3xx (not 307 or 308), or all responses. A 5xx that is \
         stored replays, and is neither held nor recovered."),
    option("on_unknown", Kind::Choice { of: "OnUnknown", words: ["Rerun", "Hold"] }, "\"hold\"")
        .means("`\"rerun\"`",
        "After a crash, a panic or a 5xx that is not stored: run again, or hold the key."),
    option("recover", Kind::Function, "ask_provider").means("",
        "A function, or a call to one, that finds out what became of an unknown outcome."),
    option("on_success", Kind::Hook, "|request, response| thank(request)").means("",
        "Runs before each 2xx or 3xx is sent, also a replay. It is the place for a flash message."),
    option("note", Kind::Value, "(&body.invoice, body.cents)").means("",
        "What a person sees beside a held key. At most 512 bytes of its JSON are kept."),
    option("max_hold_hours", time("max_hold", HOUR), "72").means("no limit",
        "How long a held key waits to be settled, and at least the TTL. After that a retry runs."),
    option("max_hold_days", time("max_hold", DAY), "30"),
    option("wait_ms", Kind::Time { field: "wait", millis: 1, least: 0 }, "5000").means("5000",
        "How long a duplicate waits for the first response, before it gets 409."),
    option("lease_seconds", time("lease", SECOND), "20").means("20",
        "How long a silent server keeps its claim. A shorter lease notices a crash sooner, \
         and mistakes a shorter pause for one."),
    option("max_run_seconds", time("max_run", SECOND), "600").means("no limit",
        "Cancels a handler that takes longer, with a 504. Its outcome is then unknown."),
    option("overdue_after_seconds", time("overdue_after", SECOND), "600").means("10 minutes",
        "Under `hold`, a handler is listed as held once it has saved no step for this long. It \
         goes on running until a person ends it."),
    option("overdue_after_minutes", time("overdue_after", MINUTE), "10"),
    option("max_request_bytes", Kind::Bytes, "8 << 20").means("8 MiB",
        "The largest upload that a `web::Payload` or `Multipart` handler, or any behind a filter, \
         can take. It is read in full before the handler starts. With a `fingerprint` it is \
         neither read first nor limited."),
    option("max_response_bytes", Kind::Bytes, "1 << 20").means("1 MiB",
        "The largest response that is stored, with its headers. A larger one is sent once, and \
         retries get `response-unavailable`."),
    option("max_response_ms", time("max_response_time", 1), "5000").means("5000",
        "How long a streamed response may take and still be stored. Its client waits meanwhile."),
    option("replay_cookies", Kind::Flag, "true").means("`false`",
        "Whether `Set-Cookie` is replayed, which puts session cookies in the store."),
    option("on_store_error", Kind::Choice { of: "OnStoreError", words: ["Reject", "Run"] }, "\"run\"")
        .means("`\"reject\"`", "Answer 503, or run unprotected with a warning. A key that is \
         known to be in use is still refused."),
];
