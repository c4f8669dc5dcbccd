//! The results of steps and jobs as JSON, so that a retry gets exactly what the first run gave.

use std::{
    any::type_name,
    collections::{BTreeMap, HashMap},
    mem::discriminant,
};

use bytes::BufMut;
use compact_str::CompactString;
use parking_lot::RwLock;
use serde::{Serialize, de::DeserializeOwned};

use super::Response;
use crate::{
    Refusal, RefusalCode,
    policy::Policy,
    shape::{Shape, View},
};

/// Why a value cannot be stored.
pub(crate) enum Unfit {
    TooLarge,
    Other(Refusal),
}

impl Unfit {
    fn because(fix: impl Into<String>) -> Self {
        Self::Other(Refusal::not_configured(fix))
    }

    pub fn or_too_large(self, fix: &str) -> Refusal {
        match self {
            Self::TooLarge => Refusal::not_configured(fix),
            Self::Other(refusal) => refusal,
        }
    }
}

const RESULT_TOO_LARGE: &str = "a result may have at most 1 MiB as JSON: return ids, not data";

/// For a result whose type cannot be asked to read it back.
pub(crate) fn of_person(value: &impl Serialize) -> Result<Response, Refusal> {
    match to_json(value, Policy::MAX_RESPONSE_BYTES) {
        Ok((_, true)) => Err(Refusal::not_configured(
            "a result holds a `Some` of null, such as `Some(None)`, which would come back as `None`",
        )),
        Ok((json, false)) => Ok(response(json)),
        Err(unfit) => Err(unfit.or_too_large(RESULT_TOO_LARGE)),
    }
}

/// Fails for a value that would not come back as the same, or takes more than `limit` bytes.
pub(crate) fn write_readable<T>(value: &T, limit: usize) -> Result<Vec<u8>, Unfit>
where
    T: Serialize + DeserializeOwned,
{
    let (kind, (json, _)) = (type_name::<T>(), to_json(value, limit)?);
    let again = read::<T>(&json)
        .map_err(|_| Unfit::because(format!("a `{kind}` cannot be read back from its own JSON")))?;
    if !is_same(value, &again) {
        return Err(Unfit::because(format!(
            "a `{kind}` comes back from its JSON as another value: look for a `Some` of null, \
             such as `Some(None)` or `Some(())`, an untagged enum, or a field that is not read"
        )));
    }
    Ok(json)
}

/// Also tells whether the value holds a `Some` that is written as `null`. It stops at the limit, so
/// that a value of any size is refused at no cost.
fn to_json(value: &impl Serialize, limit: usize) -> Result<(Vec<u8>, bool), Unfit> {
    let refuse = |error: serde_json::Error| match error.is_io() {
        true => Unfit::TooLarge,
        false => Unfit::because(format!("a result must serialize as JSON: {error}")),
    };
    let mut writer = Vec::with_capacity(128).limit(limit).writer();
    serde_json::to_writer(&mut writer, value).map_err(refuse)?;
    let json = writer.into_inner().into_inner();
    if memchr::memmem::find(&json, b"null").is_none() {
        return Ok((json, false));
    }
    let shape = Shape::of(value, View::Json).map_err(refuse)?;
    if shape.has_nan {
        return Err(Unfit::because("a result holds NaN or an infinity, which JSON lacks"));
    }
    Ok((json, shape.has_some_null))
}

/// Whether the two look alike to a serializer, which never sees a skipped field.
fn is_same<T: Serialize>(value: &T, again: &T) -> bool {
    // Nor does it see an untagged enum's variant. A `Cow`'s is no part of its value.
    let is_cow = || type_name::<T>().starts_with("alloc::borrow::Cow<");
    if discriminant(value) != discriminant(again) && !is_cow() {
        return false;
    }
    let matches = |other: &T, view| match (Shape::of(value, view), Shape::of(other, view)) {
        (Ok(one), Ok(other)) => one.text == other.text,
        _ => false,
    };
    // One that is written differently each time, as by encryption, keeps only its outline.
    matches(again, View::Typed)
        || matches(again, View::Sorted)
        || (!matches(value, View::Sorted) && matches(again, View::Outline))
}

/// The error leaves out serde's message, which may quote the data.
pub(crate) fn read<T: Serialize + DeserializeOwned>(json: &[u8]) -> Result<T, Refusal> {
    let value = serde_json::from_slice(json).map_err(|_| {
        let kind = type_name::<T>();
        let fix = format!("a saved result is not a `{kind}`: keep the type able to read it");
        Refusal::caused(RefusalCode::RecordUnreadable, anyhow::Error::msg(fix))
    })?;
    // `serde_json` may be a digit off in a float, unless a feature is on that would also change
    // the service's own parsing. Its fork has that feature, but not its raw values.
    if serde_json::to_vec(&value).is_ok_and(|again| again == json) {
        return Ok(value);
    }
    Ok(serde_json_lenient::from_slice(json).unwrap_or(value))
}

pub(crate) fn response(json: Vec<u8>) -> Response {
    Response::new(200, [("content-type", b"application/json".as_slice())], Some(json.into()))
}

/// What is stored for work that gave `value`.
pub(crate) fn of_work<T: Serialize + DeserializeOwned>(value: &T) -> Result<Response, Refusal> {
    let json = write_readable(value, Policy::MAX_RESPONSE_BYTES);
    json.map(response).map_err(|unfit| unfit.or_too_large(RESULT_TOO_LARGE))
}

/// Whether some JSON is a value of one type.
type Reader = fn(&[u8]) -> bool;

/// The types of the results of the jobs and tasks that this server knows, by operation.
#[derive(Default)]
pub(crate) struct Readers(RwLock<HashMap<CompactString, BTreeMap<&'static str, Reader>>>);

impl Readers {
    /// A service may make up its operations' names, so there is an end.
    const MOST: usize = 1024;

    pub fn learn<T: DeserializeOwned>(&self, operation: &str) {
        let is_new = |all: &HashMap<_, BTreeMap<_, _>>| match all.get(operation) {
            Some(known) => !known.contains_key(type_name::<T>()),
            None => all.len() < Self::MOST,
        };
        if is_new(&self.0.read()) {
            let reader: Reader = |json| serde_json::from_slice::<T>(json).is_ok();
            self.0.write().entry(operation.into()).or_default().insert(type_name::<T>(), reader);
        }
    }

    pub fn knows(&self, operation: &str) -> bool {
        self.0.read().contains_key(operation)
    }

    /// Fails for a result that repeats could not read.
    pub fn check(&self, operation: &str, result: &Response) -> Result<(), Refusal> {
        let known = self.0.read().get(operation).cloned().unwrap_or_default();
        let json = result.body().cloned().unwrap_or_default();
        match known.keys().next().filter(|_| !known.values().any(|reads| reads(&json))) {
            Some(kind) => {
                Err(Refusal::not_configured(format!("the result must be a `{kind}` as JSON")))
            }
            None => Ok(()),
        }
    }
}
