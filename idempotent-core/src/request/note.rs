//! What a person sees beside a held key.

use std::sync::Arc;

use serde::Serialize;

const MAX_BYTES: usize = 512;

/// A value as JSON, of about 512 bytes at most.
#[derive(Clone, PartialEq, Eq)]
pub struct Note(pub(crate) Arc<str>);

impl Note {
    /// A note never fails its work. One that is too long becomes the text of its start.
    pub fn of(value: &(impl Serialize + ?Sized)) -> Self {
        let mut room = [0; MAX_BYTES];
        let mut rest = &mut room[..];
        let is_whole = serde_json::to_writer(&mut rest, value).is_ok();
        let written = MAX_BYTES - rest.len();
        let json = room[..written].utf8_chunks().next().map_or("", |chunk| chunk.valid());
        match is_whole {
            true => Self(json.into()),
            false => Self(serde_json::Value::from(format!("{json}…")).to_string().into()),
        }
    }
}
