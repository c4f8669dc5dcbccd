//! Decides whether two requests are the same, by hashing a canonical form of each.
//!
//! Stored records hold these hashes. Any change to the canonical form is a new scheme.

mod canonical;
mod form;
pub(crate) mod json;
mod multipart;
#[cfg(test)]
mod tests;

use self::{
    canonical::{Canonical, IsKey},
    multipart::Multipart,
};
use crate::{Refusal, wire::put_bytes};

/// A larger JSON or form body is compared as sent, so that it need not be kept in memory.
const MAX_NORMALISED_BYTES: usize = 32 << 20;

/// The canonical form of something that a retry must repeat. A record keeps only a keyed hash of
/// it. Its first byte says what it is of.
#[derive(Clone, Default, PartialEq)]
#[cfg_attr(test, derive(Debug))]
pub struct Fingerprint(pub(crate) Vec<u8>);

/// Takes in a request body, chunk by chunk.
pub struct BodyHasher(Body);

enum Body {
    Json(Vec<u8>),
    Form(Vec<u8>),
    Multipart(Box<Multipart>),
    Raw(Option<Box<blake3::Hasher>>),
}

impl BodyHasher {
    /// Starts on a body with these `Content-Type` and `Content-Encoding` headers.
    pub fn new(content_type: Option<&[u8]>, content_encoding: Option<&[u8]>) -> Self {
        if content_encoding.is_some_and(|coding| !coding.eq_ignore_ascii_case(b"identity")) {
            return Self(Body::Raw(None));
        }
        if content_type == Some(b"application/json") {
            return Self(Body::Json(Vec::new()));
        }
        Self(match content_type.and_then(media_type) {
            Some(media) if is_json(&media) => Body::Json(Vec::new()),
            Some(media) if media.subtype() == mime::WWW_FORM_URLENCODED => Body::Form(Vec::new()),
            Some(media) if media.type_() == mime::MULTIPART => {
                media.get_param(mime::BOUNDARY).map_or(Body::Raw(None), |boundary| {
                    let is_form = media.subtype() == mime::FORM_DATA;
                    Body::Multipart(Box::new(Multipart::new(boundary.as_str(), is_form)))
                })
            }
            _ => Body::Raw(None),
        })
    }

    /// Whether it would hold this many bytes of the body, and hash them only at the end.
    pub fn holds(&self, bytes: usize) -> bool {
        matches!(self.0, Body::Json(_) | Body::Form(_)) && bytes <= MAX_NORMALISED_BYTES
    }

    /// Takes in the next chunk.
    pub fn update(&mut self, chunk: &[u8]) {
        match &mut self.0 {
            _ if chunk.is_empty() => {}
            Body::Json(buffer) | Body::Form(buffer)
                if buffer.len() + chunk.len() > MAX_NORMALISED_BYTES =>
            {
                let mut hasher = Box::<blake3::Hasher>::default();
                hasher.update(buffer).update(chunk);
                self.0 = Body::Raw(Some(hasher));
            }
            Body::Json(buffer) | Body::Form(buffer) => buffer.extend_from_slice(chunk),
            Body::Multipart(multipart) => multipart.update(chunk),
            Body::Raw(hasher) => {
                hasher.get_or_insert_default().update(chunk);
            }
        }
    }

    /// As [`update`](Self::update), but a body that comes in one piece is not copied.
    pub fn take(&mut self, chunk: Vec<u8>) {
        let holds = self.holds(chunk.len());
        match &mut self.0 {
            Body::Json(buffer) | Body::Form(buffer) if holds && buffer.is_empty() => {
                *buffer = chunk
            }
            _ => self.update(&chunk),
        }
    }

    fn held(&self) -> usize {
        if let Body::Json(buffer) = &self.0 { buffer.len() } else { 0 }
    }

    /// Appends the canonical body, and returns how many of its values were `key`.
    fn write(&mut self, key: IsKey<'_>, out: &mut Vec<u8>) -> Result<usize, Refusal> {
        let start = out.len();
        let (kind, digest) = match &mut self.0 {
            Body::Raw(None) => return Ok(0),
            Body::Json(buffer) | Body::Form(buffer) if buffer.is_empty() => return Ok(0),
            Body::Json(buffer) => {
                out.push(b'J');
                let mut canonical = Canonical::new(out, key);
                if let Ok(text) = str::from_utf8(buffer)
                    && json::write(text, &mut canonical)?
                {
                    return Ok(canonical.masked);
                }
                (b'R', *blake3::hash(buffer).as_bytes())
            }
            Body::Form(buffer) => {
                out.push(b'F');
                let mut canonical = Canonical::new(out, key);
                form::write(buffer, &mut canonical);
                return Ok(canonical.masked);
            }
            Body::Multipart(multipart) => (b'M', multipart.finish()?),
            Body::Raw(Some(hasher)) => (b'R', hasher.finalize().into()),
        };
        out.truncate(start);
        out.push(kind);
        out.extend_from_slice(&digest);
        Ok(0)
    }
}

pub(crate) fn media_type(header: &[u8]) -> Option<mime::Mime> {
    str::from_utf8(header).ok()?.parse().ok()
}

pub(crate) fn is_json(media: &mime::Mime) -> bool {
    media.subtype() == mime::JSON || media.suffix() == Some(mime::JSON)
}

impl Fingerprint {
    /// The fingerprint of a whole request. `path` is the path, or its parameters' names and values.
    ///
    /// Pass `key` if it was taken from the request's own data. Where exactly one value is that key,
    /// the value is left out, so that the same work under a new key has the same fingerprint.
    pub fn of_request(
        path: &[&str],
        query: &str,
        mut body: BodyHasher,
        key: IsKey<'_>,
    ) -> Result<Self, Refusal> {
        let mut out = Vec::with_capacity(256 + body.held());
        out.push(b'R');
        for part in path {
            out.push(b'/');
            put_bytes(&mut out, part.as_bytes());
        }
        let start = out.len();
        for key in [key, None] {
            out.truncate(start);
            let mut canonical = Canonical::new(&mut out, key);
            form::write(query.as_bytes(), &mut canonical);
            if canonical.masked + body.write(key, &mut out)? <= 1 {
                break;
            }
        }
        Ok(Self(out))
    }

    /// The fingerprint of these texts, in this order.
    pub fn of_parts<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut out = Vec::with_capacity(128);
        out.push(b'P');
        parts.into_iter().for_each(|part| put_bytes(&mut out, part));
        Self(out)
    }

    /// As [`of_parts`](Self::of_parts), for headers' names and values.
    pub fn of_headers<'a>(headers: impl IntoIterator<Item = (&'a str, &'a [u8])>) -> Self {
        let Self(mut out) = Self::of_parts([]);
        for (name, value) in headers {
            put_bytes(&mut out, name.as_bytes());
            match name {
                "authorization" => put_authorization(&mut out, value),
                _ => put_bytes(&mut out, value),
            }
        }
        Self(out)
    }

    /// The fingerprint of a request's `Authorization` and `X-Api-Key` lines, if it has any.
    pub fn of_login<'a>(
        authorization: impl Iterator<Item = &'a [u8]>,
        api_keys: impl Iterator<Item = &'a [u8]>,
    ) -> Option<Self> {
        let mut out = Vec::with_capacity(128);
        for line in authorization {
            out.push(b'A');
            put_authorization(&mut out, line);
        }
        for line in api_keys {
            out.push(b'K');
            put_bytes(&mut out, line);
        }
        (!out.is_empty()).then_some(Self(out))
    }
}

/// The scheme is case-insensitive. A line without a space is all secret.
fn put_authorization(out: &mut Vec<u8>, line: &[u8]) {
    put_bytes(out, line);
    let start = out.len() - line.len();
    out[start..][..line.iter().position(|&byte| byte == b' ').unwrap_or(0)].make_ascii_lowercase();
}
