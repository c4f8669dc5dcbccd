//! The results of steps and jobs as JSON, so that a retry gets exactly what the first run gave.

use std::{
    any::type_name,
    collections::{BTreeMap, HashMap},
    mem::discriminant,
};

use compact_str::CompactString;
use parking_lot::RwLock;
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Refusal, RefusalCode,
    policy::Policy,
    record::Response,
    shape::{Shape, View},
};

/// For a result whose type cannot be asked to read it back.
pub(super) fn write(value: &impl Serialize) -> Result<Vec<u8>, Refusal> {
    match to_json(value)? {
        (_, true) => Err(Refusal::not_configured(
            "a result holds a `Some` of null, such as `Some(None)`, which would come back as `None`",
        )),
        (json, false) => Ok(json),
    }
}

/// Fails for a result that would not come back as the same value.
pub(super) fn write_readable<T>(value: &T) -> Result<Vec<u8>, Refusal>
where
    T: Serialize + DeserializeOwned,
{
    let (kind, (json, _)) = (type_name::<T>(), to_json(value)?);
    let again = read::<T>(&json).map_err(|_| {
        Refusal::not_configured(format!("a `{kind}` cannot be read back from its own JSON"))
    })?;
    if !is_same(value, &again) {
        return Err(Refusal::not_configured(format!(
            "a `{kind}` comes back from its JSON as another value: look for a `Some` of null, \
             such as `Some(None)` or `Some(())`, an untagged enum, or a field that is not read"
        )));
    }
    Ok(json)
}

/// Also tells whether the value holds a `Some` that is written as `null`.
fn to_json(value: &impl Serialize) -> Result<(Vec<u8>, bool), Refusal> {
    let refuse =
        |error| Refusal::not_configured(format!("a result must serialize as JSON: {error}"));
    let json = serde_json::to_vec(value).map_err(refuse)?;
    if memchr::memmem::find(&json, b"null").is_none() {
        return Ok((json, false));
    }
    let shape = Shape::of(value, View::Json).map_err(refuse)?;
    if shape.has_nan {
        return Err(Refusal::not_configured("a result holds NaN or an infinity, which JSON lacks"));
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
pub(super) fn read<T: Serialize + DeserializeOwned>(json: &[u8]) -> Result<T, Refusal> {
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

/// A job's result. Past the limit, repeats get `response-unavailable`.
pub(super) fn response(json: Vec<u8>) -> Response {
    let body = (json.len() <= Policy::MAX_RESPONSE_BYTES).then(|| json.into());
    Response::new(200, [("content-type", b"application/json".as_slice())], body)
}

/// What is stored for work that gave `value`.
pub(super) fn of_work<T: Serialize + DeserializeOwned>(value: &T) -> Response {
    write_readable(value).map(response).unwrap_or_else(|refusal| {
        tracing::error!(?refusal, "the work is done, but its result cannot be stored");
        Response::unavailable(200)
    })
}

/// Whether some JSON is a value of one type.
type Reader = fn(&[u8]) -> bool;

/// The types of the results of the jobs and tasks that this server knows, by operation.
#[derive(Default)]
pub(super) struct Readers(RwLock<HashMap<CompactString, BTreeMap<&'static str, Reader>>>);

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
