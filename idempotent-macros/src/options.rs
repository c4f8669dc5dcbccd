//! Parses the attribute's arguments.

use proc_macro2::Span;
use syn::{
    Error, Expr, Ident, Token,
    ext::IdentExt,
    parse::{Parse, ParseStream},
};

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
    Function,
}

const SECOND: u64 = 1000;
const MINUTE: u64 = 60 * SECOND;
const HOUR: u64 = 60 * MINUTE;
pub const DAY: u64 = 24 * HOUR;

const fn time(field: &'static str, millis: u64) -> Kind {
    Kind::Time { field, millis, least: 1 }
}

/// Each option, with a value to show in messages.
const OPTIONS: [(&str, Kind, &str); 26] = [
    ("ttl_seconds", time("ttl", SECOND), "3600"),
    ("ttl_minutes", time("ttl", MINUTE), "60"),
    ("ttl_hours", time("ttl", HOUR), "24"),
    ("ttl_days", time("ttl", DAY), "7"),
    ("required", Kind::Flag, "false"),
    ("header", Kind::Text, "\"X-Request-Id\""),
    ("key", Kind::Value, "body.request_id"),
    ("caller", Kind::Value, "user.id"),
    ("operation", Kind::Text, "\"create-order\""),
    ("fingerprint", Kind::Value, "body.amount"),
    ("business_key", Kind::Value, "body.invoice"),
    ("business_ttl_seconds", time("business_ttl", SECOND), "3600"),
    ("business_ttl_minutes", time("business_ttl", MINUTE), "60"),
    ("business_ttl_hours", time("business_ttl", HOUR), "24"),
    ("business_ttl_days", time("business_ttl", DAY), "30"),
    ("remember", Kind::Choice { of: "Remember", words: ["Success", "All"] }, "\"all\""),
    ("on_unknown", Kind::Choice { of: "OnUnknown", words: ["Rerun", "Hold"] }, "\"hold\""),
    ("recover", Kind::Function, "ask_provider"),
    ("wait_ms", Kind::Time { field: "wait", millis: 1, least: 0 }, "5000"),
    ("lease_seconds", time("lease", SECOND), "20"),
    ("max_run_seconds", Kind::Time { field: "max_run", millis: SECOND, least: 0 }, "600"),
    ("max_request_bytes", Kind::Bytes, "8 << 20"),
    ("max_response_bytes", Kind::Bytes, "1 << 20"),
    ("max_response_ms", time("max_response_time", 1), "5000"),
    ("replay_cookies", Kind::Flag, "true"),
    ("on_store_error", Kind::Choice { of: "OnStoreError", words: ["Reject", "Run"] }, "\"run\""),
];

/// Names from .NET and from other libraries, as [`squash`] gives them, with ours.
const SYNONYMS: [(&str, &str); 16] = [
    ("cachetimeinminutes", "ttl_minutes"),
    ("cachetime", "ttl_minutes"),
    ("ttl", "ttl_minutes"),
    ("expirehours", "ttl_hours"),
    ("expiresinmilliseconds", "ttl_seconds"),
    ("headerkeyname", "header"),
    ("headername", "header"),
    ("isidempotencyoptional", "required"),
    ("optional", "required"),
    ("cacheonlysuccessresponses", "remember"),
    ("distributedlocktimeoutmilli", "wait_ms"),
    ("wait", "wait_ms"),
    ("lease", "lease_seconds"),
    ("businessttl", "business_ttl_days"),
    ("scope", "caller"),
    ("user", "caller"),
];

pub struct Setting {
    pub name: Ident,
    pub kind: Kind,
    pub example: &'static str,
    pub value: Expr,
}

impl Setting {
    /// The field or method that it sets. Options that differ only in their unit share one.
    pub fn target(&self) -> Ident {
        match self.kind {
            Kind::Time { field, .. } => Ident::new(field, Span::call_site()),
            _ => self.name.clone(),
        }
    }
}

pub struct Options(pub Vec<Setting>);

impl Options {
    pub fn find(&self, target: &str) -> Option<&Setting> {
        self.0.iter().find(|setting| setting.target() == target)
    }
}

impl Parse for Options {
    fn parse(input: ParseStream<'_>) -> syn::Result<Self> {
        Ok(Self(input.parse_terminated(Setting::parse, Token![,])?.into_iter().collect()))
    }
}

impl Parse for Setting {
    fn parse(input: ParseStream<'_>) -> syn::Result<Self> {
        let name = Ident::parse_any(input).map_err(|error| {
            Error::new(error.span(), "name the option, as in `ttl_minutes = 60`")
        })?;
        let Some(&(_, kind, example)) = OPTIONS.iter().find(|(known, ..)| name == known) else {
            return Err(unknown(&name));
        };
        let usage = |span| Error::new(span, format!("write `{name} = {example}`"));
        let value = if input.peek(Token![=]) {
            let equals: Token![=] = input.parse()?;
            if input.is_empty() || input.peek(Token![,]) {
                return Err(usage(equals.spans[0]));
            }
            input.parse()?
        } else if !input.is_empty() && !input.peek(Token![,]) {
            return Err(usage(input.span()));
        } else if matches!(kind, Kind::Flag) {
            syn::parse_quote!(true)
        } else {
            return Err(usage(name.span()));
        };
        Ok(Self { name, kind, example, value })
    }
}

fn squash(name: &str) -> String {
    name.replace('_', "").to_lowercase()
}

fn unknown(name: &Ident) -> Error {
    let wanted = squash(&name.to_string());
    let names = || OPTIONS.iter().map(|(known, ..)| *known);
    let synonym = SYNONYMS.iter().find(|(theirs, _)| *theirs == wanted).map(|(_, ours)| *ours);
    let misspelt = || {
        let distances = names().map(|known| (strsim::osa_distance(&squash(known), &wanted), known));
        distances.min().filter(|(distance, _)| *distance <= 2).map(|(_, known)| known)
    };
    let fix = match synonym.or_else(misspelt) {
        Some(ours) => format!("use `{ours}`"),
        None if wanted.ends_with("prefix") => "set `Idempotency::prefix` instead".to_owned(),
        None => format!("the options are {}", names().collect::<Vec<_>>().join(", ")),
    };
    Error::new(name.span(), format!("unknown option `{name}`: {fix}"))
}
