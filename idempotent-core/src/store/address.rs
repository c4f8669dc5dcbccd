//! Why an address cannot be used.

use std::{error::Error, fmt, io};

/// A store's address that cannot be used. Its message never holds a password.
///
/// It converts into [`io::Error`], so `?` works in an actix `main`.
#[derive(Clone, Debug)]
pub struct AddressError(String);

impl AddressError {
    /// `store` is the kind that the address was taken for.
    pub(super) fn invalid(store: &str, problem: impl fmt::Display) -> Self {
        Self(format!("invalid {store} address: {problem}"))
    }

    pub(super) fn needs_feature(store: &str, what: &str, feature: &str) -> Self {
        Self::invalid(store, format_args!("{what} needs the cargo feature `{feature}`"))
    }

    #[cfg(feature = "postgres")]
    pub(super) fn unreachable(cause: impl fmt::Display) -> Self {
        Self(format!("cannot set up the PostgreSQL store: {cause}"))
    }
}

impl fmt::Display for AddressError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Error for AddressError {}

impl From<AddressError> for io::Error {
    fn from(error: AddressError) -> Self {
        Self::new(io::ErrorKind::InvalidInput, error)
    }
}

/// The text without the spaces and the quotes that come along when it is pasted.
pub(super) fn unwrapped(text: &str) -> &str {
    let text = text.trim();
    let inside = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).unwrap_or(text).trim()
}

/// A URL's scheme in lower case. A password in a connection string may hold `://` too.
pub(super) fn scheme(text: &str) -> Option<String> {
    let (scheme, _) = text.split_once("://")?;
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"+-.:".contains(&byte);
    scheme.bytes().all(is_plain).then(|| scheme.to_ascii_lowercase())
}

/// Whether it has libpq's `name=value` between spaces. The other clients end their first value with
/// a semicolon or a comma.
pub(super) fn is_libpq(text: &str) -> bool {
    let Some((name, value)) = text.split_once('=') else { return false };
    let is_keyword = name.trim().bytes().all(|it| it.is_ascii_alphabetic() || it == b'_');
    let value = value.trim_start();
    let rest = match value.strip_prefix('\'') {
        Some(quoted) => quoted.split_once('\'').map(|(_, rest)| rest),
        None => value.find([' ', '\t', '\n', ';']).map(|end| &value[end..]),
    };
    let next = rest.and_then(|rest| rest.split_once('=')).map(|(next, _)| next);
    let is_named =
        |word: &str| ["host", "hostaddr", "dbname"].contains(&&*word.to_ascii_lowercase());
    is_keyword
        && next.is_none_or(|next| !next.contains([';', ',']))
        && (next.is_some() || !text.contains(';'))
        && text.split(|it: char| it == '=' || it.is_whitespace()).any(is_named)
}

/// .NET's `True` and `False`, and the other ways in which people write them.
pub(super) fn flag(value: &str) -> Option<bool> {
    match value.to_ascii_lowercase().as_str() {
        "true" | "1" | "yes" | "on" => Some(true),
        "false" | "0" | "no" | "off" => Some(false),
        _ => None,
    }
}
