//! Turns the values of `key`, `caller`, `fingerprint` and `business_key` into stable forms.

use serde::{Serialize, de::IgnoredAny};

use super::{
    fingerprint::{Fingerprint, json},
    guid,
};
use crate::{
    Refusal, RefusalCode,
    shape::{Shape, View},
};

/// A 256-bit BLAKE3 hash.
pub type Digest = [u8; 32];

/// A set's order differs each time that it is built, so its items are sorted.
fn to_json(option: &str, value: &(impl Serialize + ?Sized)) -> Result<String, Refusal> {
    let refuse = |error| {
        Refusal::not_configured(format!("the value of `{option}` must serialize as JSON: {error}"))
    };
    let json = serde_json::to_string(value).map_err(refuse)?;
    if !json.starts_with(['[', '{']) || !json.contains('[') {
        return Ok(json);
    }
    let shape = Shape::of(value, View::Json).map_err(refuse)?;
    Ok(if shape.has_set { String::from_utf8_lossy(&shape.text).into_owned() } else { json })
}

/// As [`to_json`], for a value that identifies something. Everything with one part missing would
/// count as the same.
fn identifying(option: &str, value: &(impl Serialize + ?Sized)) -> Result<String, Refusal> {
    let json = to_json(option, value)?;
    let parts = || serde_json::from_str::<Vec<Option<IgnoredAny>>>(&json).unwrap_or_default();
    if json.starts_with('[') && parts().iter().any(Option::is_none) {
        return Err(Refusal::not_configured(format!(
            "a part of `{option}` is None: make the whole value None with `zip`, \
             or give the part a default"
        )));
    }
    Ok(json)
}

fn has_objects(json: &str) -> bool {
    json.contains('{') && !json.starts_with('"')
}

/// A map's order differs between servers, so JSON with objects becomes its canonical hash.
fn in_order(json: String) -> Result<String, Refusal> {
    if !has_objects(&json) {
        return Ok(json);
    }
    let mut canonical = Vec::new();
    json::write_value(&json, &mut canonical)?;
    Ok(format!("#{}", blake3::hash(&canonical)))
}

/// A string's own text, or any other value's JSON. `None` for null.
pub(crate) fn text(
    option: &str,
    value: &(impl Serialize + ?Sized),
) -> Result<Option<String>, Refusal> {
    let json = identifying(option, value)?;
    serde_json::from_str(&json).or_else(|_| in_order(json).map(Some))
}

/// Whose key it is, as JSON. Empty when keys are shared by all callers.
#[derive(Clone, Default)]
pub struct Caller {
    name: String,
    /// As the route gave it, where its name is a hash.
    json: Option<Box<str>>,
}

impl Caller {
    /// Reads a caller from a value. `()` is shared; `None` and `""` are refused.
    pub fn from_value<T: Serialize + ?Sized>(value: &T) -> Result<Self, Refusal> {
        let json = identifying("caller", value)?;
        match json.as_str() {
            // `()` and `None` are both null in JSON, but only `()` takes no space.
            "null" if size_of_val(value) == 0 => Ok(Self::default()),
            "null" | "\"\"" => Err(Refusal::not_configured(
                "`caller` is None or empty: turn away anonymous requests first, \
                 or write `caller = ()` to share keys between all callers",
            )),
            _ => Self::from_json(json),
        }
    }

    /// Reads the value of `credentials`. One that is the same for everyone is refused.
    pub fn from_credentials<T: Serialize + ?Sized>(value: &T) -> Result<Self, Refusal> {
        let json = identifying("credentials", value)?;
        if matches!(json.as_str(), "null" | "\"\"") {
            return Err(Refusal::not_configured(
                "`credentials` is None, empty or `()`: turn away anonymous requests first, \
                 or write `caller = ()` to share keys between all callers",
            ));
        }
        Self::from_json(json)
    }

    pub(crate) fn from_json(json: String) -> Result<Self, Refusal> {
        let original = has_objects(&json).then(|| json.as_str().into());
        Ok(Self { name: in_order(json)?, json: original })
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn json(&self) -> &str {
        self.json.as_deref().unwrap_or(&self.name)
    }
}

impl Fingerprint {
    /// The fingerprint that a `fingerprint` value gives.
    pub fn of_value(value: &(impl Serialize + ?Sized)) -> Result<Self, Refusal> {
        let mut canonical = vec![b'V'];
        json::write_value(&to_json("fingerprint", value)?, &mut canonical)?;
        Ok(Self(canonical))
    }
}

/// The digest of a `business_key` value. `None` means that this request has no business key.
pub fn business_key_of(value: &(impl Serialize + ?Sized)) -> Result<Option<Digest>, Refusal> {
    match text("business_key", value)? {
        Some(text)
            if text.trim().is_empty() || guid::parse(&text).is_some_and(|it| it.is_nil()) =>
        {
            Err(Refusal::explained(
                RefusalCode::KeyInvalid,
                "The value that identifies this work (its business key) is empty or all zeros.",
            ))
        }
        Some(text) => {
            // A GUID is one business key in any spelling; any other text is taken as it is.
            let text = guid::parse(&text).map_or(text, |guid| guid.to_string());
            Ok(Some(blake3::hash(text.as_bytes()).into()))
        }
        None => Ok(None),
    }
}
