//! The result of finished work.

use bytes::Bytes;
use smallvec::SmallVec;

use crate::{
    Refusal,
    wire::{Reader, put_bytes},
};

/// Headers that are stored as their position here, plus one. Those without a value are followed
/// by theirs. The table is part of the stored format.
const COMMON: [(&str, Option<&str>); 14] = [
    ("content-type", Some("application/json")),
    ("content-type", Some("application/json; charset=utf-8")),
    ("content-type", Some("application/problem+json")),
    ("content-type", Some("text/plain; charset=utf-8")),
    ("content-type", Some("text/html; charset=utf-8")),
    ("cache-control", Some("no-store")),
    ("content-type", None),
    ("cache-control", None),
    ("location", None),
    ("etag", None),
    ("link", None),
    ("last-modified", None),
    ("set-cookie", None),
    ("vary", None),
];

/// The result of finished work: an HTTP response, or a job's value as a JSON body.
#[derive(Clone, PartialEq, Eq)]
pub struct Response {
    pub(super) status: u16,
    /// In their stored form, which a replay reads in place.
    pub(super) headers: SmallVec<[u8; 16]>,
    /// `None` if the body could not be kept.
    pub(super) body: Option<Bytes>,
}

impl Response {
    /// Header names must be in lower case. A `body` of `None` makes it `response-unavailable`.
    pub fn new<'a>(
        status: u16,
        headers: impl IntoIterator<Item = (&'a str, &'a [u8])>,
        body: Option<Bytes>,
    ) -> Self {
        let (mut encoded, mut rest) = (SmallVec::new(), Vec::new());
        for (name, value) in headers {
            let common = COMMON.iter().position(|(known, fixed)| {
                *known == name && fixed.is_none_or(|fixed| fixed.as_bytes() == value)
            });
            rest.clear();
            if common.is_none() {
                put_bytes(&mut rest, name.as_bytes());
            }
            if common.is_none_or(|index| COMMON[index].1.is_none()) {
                put_bytes(&mut rest, value);
            }
            encoded.push(common.map_or(0, |index| index as u8 + 1));
            encoded.extend_from_slice(&rest);
        }
        Self { status, headers: encoded, body }
    }

    /// Only the status, which makes a retry `response-unavailable`.
    pub(crate) fn unavailable(status: u16) -> Self {
        Self::new(status, [], None)
    }

    /// Only the status and the `Location`, for a response that is too large to keep.
    pub fn without_body(&self) -> Self {
        Self::new(self.status, self.headers().filter(|(name, _)| *name == "location"), None)
    }

    /// The HTTP status.
    pub fn status(&self) -> u16 {
        self.status
    }

    /// The headers, with repeats in their order.
    pub fn headers(&self) -> impl Iterator<Item = (&str, &[u8])> {
        let mut reader = Reader(&self.headers);
        std::iter::from_fn(move || next_header(&mut reader))
    }

    /// The body, or the refusal that stands in for one that was not kept.
    pub fn body(&self) -> Result<&Bytes, Refusal> {
        self.body.as_ref().ok_or_else(|| {
            let location = self.header("location").and_then(|value| str::from_utf8(value).ok());
            Refusal::response_unavailable(self.status, location)
        })
    }

    /// As [`body`](Self::body), but leaves an empty one behind. Sharing it would cost more.
    pub fn take_body(&mut self) -> Result<Bytes, Refusal> {
        self.body()?;
        Ok(self.body.as_mut().map(std::mem::take).unwrap_or_default())
    }

    pub(crate) fn header(&self, name: &str) -> Option<&[u8]> {
        self.headers().find_map(|(other, value)| (other == name).then_some(value))
    }

    /// The bytes of its headers and body.
    pub fn size(&self) -> usize {
        self.headers.len() + self.body.as_ref().map_or(0, Bytes::len)
    }

    pub(super) fn is_well_formed(&self) -> bool {
        let mut reader = Reader(&self.headers);
        while !reader.0.is_empty() {
            if next_header(&mut reader).is_none() {
                return false;
            }
        }
        (200..1000).contains(&self.status)
    }
}

fn next_header<'a>(reader: &mut Reader<'a>) -> Option<(&'a str, &'a [u8])> {
    let (name, fixed) = match reader.byte()? {
        0 => (reader.text()?, None),
        code => *COMMON.get(usize::from(code) - 1)?,
    };
    Some((name, fixed.map(str::as_bytes).or_else(|| reader.bytes())?))
}
