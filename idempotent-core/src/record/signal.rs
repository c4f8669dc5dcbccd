//! A signal's value, as its mailbox and then its task's step have it.

use std::any::type_name;

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{Fit, results};

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Signal<T> {
    /// The service chose each of its fields, so its task must read them all.
    Typed(T),
    /// It was passed on as plain JSON. A provider may add to that at any time.
    Plain(T),
}

impl<T: Serialize + DeserializeOwned> Signal<T> {
    /// Takes the JSON of a `T`, and gives that of its signal.
    pub fn around(value: &[u8]) -> Vec<u8> {
        let kind = if type_name::<T>().starts_with("serde_json::") { "plain" } else { "typed" };
        [b"{\"", kind.as_bytes(), b"\":", value, b"}"].concat()
    }

    /// `answer` is the result of a wait, in which the signal may be missing.
    pub fn fit(answer: &[u8]) -> Fit {
        match results::read(answer) {
            Ok(Some(Self::Plain(_))) => Fit::Whole,
            _ => Fit::of::<Option<Self>>(answer),
        }
    }

    pub fn into_value(self) -> T {
        let (Self::Typed(value) | Self::Plain(value)) = self;
        value
    }
}
