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

impl From<serde_json::Error> for Unfit {
    fn from(error: serde_json::Error) -> Self {
        // The only writer that can fail is the one that is full.
        if error.is_io() {
            return Self::TooLarge;
        }
        Self::because(format!("a result must serialize as JSON: {error}"))
    }
}

const RESULT_TOO_LARGE: &str = "a result may have at most 1 MiB as JSON: return ids, not data";

/// For a result whose type cannot be asked to read it back.
pub(crate) fn of_person(value: &impl Serialize) -> Result<Response, Refusal> {
    let checked = || {
        let json = to_json(value, Policy::MAX_RESPONSE_BYTES)?;
        if shape_of(value, View::Json)?.has_some_null {
            return Err(Unfit::because(
                "a result holds a `Some` of null, such as `Some(None)`, which would come back as `None`",
            ));
        }
        Ok(response(json))
    };
    checked().map_err(|unfit| unfit.or_too_large(RESULT_TOO_LARGE))
}

/// Fails for a value that would not come back as the same, or takes more than `limit` bytes.
pub(crate) fn write_readable<T>(value: &T, limit: usize) -> Result<Vec<u8>, Unfit>
where
    T: Serialize + DeserializeOwned,
{
    let (kind, json) = (type_name::<T>(), to_json(value, limit)?);
    let shape = shape_of(value, View::Typed)?;
    let again = read::<T>(&json)
        .map_err(|_| Unfit::because(format!("a `{kind}` cannot be read back from its own JSON")))?;
    if !is_same(value, &shape, &again) {
        return Err(Unfit::because(format!(
            "a `{kind}` comes back from its JSON as another value: look for a `Some` of null, \
             such as `Some(None)` or `Some(())`, an untagged enum, or a field that is not read"
        )));
    }
    Ok(json)
}

/// It stops at the limit, so that a value of any size is refused at no cost.
fn to_json(value: &impl Serialize, limit: usize) -> Result<Vec<u8>, Unfit> {
    let mut writer = Vec::with_capacity(128).limit(limit).writer();
    serde_json::to_writer(&mut writer, value)?;
    Ok(writer.into_inner().into_inner())
}

fn shape_of(value: &impl Serialize, view: View) -> Result<Shape, Unfit> {
    let shape = Shape::of(value, view)?;
    if shape.has_nan {
        return Err(Unfit::because("a result holds NaN or an infinity, which JSON lacks"));
    }
    Ok(shape)
}

/// Whether the two look alike to a serializer, which never sees a skipped field.
fn is_same<T: Serialize>(value: &T, typed: &Shape, again: &T) -> bool {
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
    Shape::of(again, View::Typed).is_ok_and(|again| again.text == typed.text)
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
