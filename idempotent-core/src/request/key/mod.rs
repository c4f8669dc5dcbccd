//! Keys, and how they are read from headers and values.

#[cfg(test)]
mod tests;

use std::{borrow::Cow, fmt};

use arrayvec::ArrayString;
use serde::Serialize;
use uuid::Uuid;

use super::{guid, value};
use crate::{Refusal, RefusalCode};

const MAX_KEY_BYTES: usize = 255;

/// A validated key. Every spelling of one GUID gives the same key.
#[derive(Clone, PartialEq, Eq)]
pub struct Key(Form);

#[derive(Clone, PartialEq, Eq)]
enum Form {
    /// In lower case and hyphenated.
    Guid(ArrayString<36>),
    Text(Box<str>),
}

impl Key {
    pub(crate) fn new(text: &str) -> Result<Self, Refusal> {
        match guid::parse(text) {
            Some(guid) if guid.is_nil() => {
                Err(invalid("The all-zero GUID is an unset one. Generate a new GUID as the key."))
            }
            Some(guid) => Ok(Self::from_guid(guid)),
            None if text.trim().is_empty() => Err(invalid("The key is empty. Send a new GUID.")),
            None if text.len() > MAX_KEY_BYTES => {
                Err(invalid("The key is longer than 255 bytes. Send a shorter one."))
            }
            None => Ok(Self(Form::Text(text.into()))),
        }
    }

    fn from_guid(guid: Uuid) -> Self {
        let mut text = ArrayString::new();
        text.push_str(guid.hyphenated().encode_lower(&mut [0; 36]));
        Self(Form::Guid(text))
    }

    /// A key that no other request has.
    pub fn random() -> Self {
        Self::from_guid(Uuid::new_v4())
    }

    /// Reads a key from a value. `None` is a missing key.
    pub fn from_value(value: &(impl Serialize + ?Sized)) -> Result<Option<Self>, Refusal> {
        value::text("key", value)?.map(|text| Self::new(&text)).transpose()
    }

    /// Reads the one key among a request's key header lines, given as name and value.
    pub fn from_headers<'a>(
        lines: impl IntoIterator<Item = (&'a str, &'a [u8])>,
    ) -> Result<Option<Self>, Refusal> {
        let keys = lines.into_iter().map(|(name, value)| Self::from_line(name, value));
        only_one(keys)
    }

    fn from_line(name: &str, value: &[u8]) -> Result<Self, Refusal> {
        // Nearly every key is a GUID in this form.
        if value.len() == 36
            && let Ok(guid) = Uuid::try_parse_ascii(value)
            && !guid.is_nil()
        {
            return Ok(Self::from_guid(guid));
        }
        let text = str::from_utf8(value.trim_ascii())
            .ok()
            .filter(|text| text.bytes().all(|byte| matches!(byte, b' '..=b'~')))
            .ok_or_else(|| invalid("The key must be printable ASCII."))?;
        let guid_only = name.eq_ignore_ascii_case("idempotence-key");
        let item = |text: &str| {
            let key = Self::new(&if guid_only { text.into() } else { unquote(text)? })?;
            if guid_only && !key.is_guid() {
                return Err(invalid("Idempotence-Key must hold a GUID."));
            }
            Ok(key)
        };
        // Proxies and .NET's HttpClient join repeated lines with commas. A comma may also be
        // part of one bare key, so only what cannot be such a key counts as a list.
        if text.contains(',') {
            let items = list_items(text);
            let typed = |item: &&str| item.starts_with('"') || guid::parse(item).is_some();
            let repeated = text.contains(", ") && items.windows(2).all(|two| two[0] == two[1]);
            if (repeated || items.iter().all(typed))
                && let Some(key) = only_one(items.into_iter().map(item))?
            {
                return Ok(key);
            }
        }
        item(text)
    }

    /// Whether `text` is a spelling of this key.
    pub fn is_spelled(&self, text: &str) -> bool {
        match &self.0 {
            Form::Guid(_) => guid::parse(text).is_some_and(|guid| Self::from_guid(guid) == *self),
            Form::Text(own) => text == &**own,
        }
    }

    /// Its text, with a GUID in lower case and hyphenated.
    pub fn as_str(&self) -> &str {
        match &self.0 {
            Form::Guid(text) => text,
            Form::Text(text) => text,
        }
    }

    pub(crate) fn is_guid(&self) -> bool {
        matches!(self.0, Form::Guid(_))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

fn invalid(detail: &'static str) -> Refusal {
    Refusal::explained(RefusalCode::KeyInvalid, detail)
}

fn only_one(mut keys: impl Iterator<Item = Result<Key, Refusal>>) -> Result<Option<Key>, Refusal> {
    let first = keys.next().transpose()?;
    for other in keys {
        if Some(other?) != first {
            return Err(invalid("The request has two different keys. Send one."));
        }
    }
    Ok(first)
}

/// Splits at the commas that are outside quotes and braces.
fn list_items(text: &str) -> Vec<&str> {
    let (mut depth, mut quoted, mut escaped) = (0_usize, false, false);
    let is_separator = |c| {
        match c {
            _ if escaped => escaped = false,
            '\\' if quoted => escaped = true,
            '"' => quoted = !quoted,
            '{' if !quoted => depth += 1,
            '}' if !quoted => depth = depth.saturating_sub(1),
            ',' => return !quoted && depth == 0,
            _ => {}
        }
        false
    };
    text.split(is_separator).map(str::trim).collect()
}

fn has_only_parameters(item: &str) -> bool {
    sfv::Parser::new(item).parse_item_with_visitor(sfv::visitor::Ignored).is_ok()
}

/// Reads an RFC 9651 string without its parameters, and leaves bare text as it is.
fn unquote(text: &str) -> Result<Cow<'_, str>, Refusal> {
    let Some(rest) = text.strip_prefix('"') else {
        return Ok(text.into());
    };
    let (mut chars, mut plain) = (rest.chars(), String::new());
    while let Some(c) = chars.next() {
        match c {
            '"' if chars.as_str().is_empty() || has_only_parameters(text) => {
                return Ok(plain.into());
            }
            '"' => break,
            '\\' => match chars.next() {
                Some(escaped @ ('"' | '\\')) => plain.push(escaped),
                _ => break,
            },
            _ => plain.push(c),
        }
    }
    Err(invalid("A key that starts with a quote must be one RFC 9651 string. Send it bare."))
}
