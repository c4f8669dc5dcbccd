//! Hashes a multipart body part by part as it arrives, leaving out its boundary.

use memchr::memmem;

use crate::{Refusal, RefusalCode};

type Digest = [u8; 32];

const MAX_PARTS: usize = 10_000;

/// How much of a part's start is searched for its field name.
const HEAD_BYTES: usize = 512;

pub(super) struct Multipart {
    delimiter: memmem::Finder<'static>,
    is_form: bool,
    /// Bytes that may turn out to start a delimiter.
    pending: Vec<u8>,
    head: Vec<u8>,
    hasher: blake3::Hasher,
    /// The preamble, then each part, with its field name.
    parts: Vec<(Option<Vec<u8>>, Digest)>,
}

impl Multipart {
    pub fn new(boundary: &str, is_form: bool) -> Self {
        Self {
            delimiter: memmem::Finder::new(&format!("\r\n--{boundary}")).into_owned(),
            is_form,
            // The first delimiter may come without a line break before it.
            pending: b"\r\n".to_vec(),
            head: Vec::new(),
            hasher: blake3::Hasher::new(),
            parts: Vec::new(),
        }
    }

    pub fn update(&mut self, chunk: &[u8]) {
        let mut pending = std::mem::take(&mut self.pending);
        pending.extend_from_slice(chunk);
        let width = self.delimiter.needle().len();
        let mut rest = pending.as_slice();
        while let Some(at) = self.delimiter.find(rest) {
            if self.is_over_limit() {
                return;
            }
            self.absorb(&rest[..at]);
            self.parts.push((field_name(&self.head), self.hasher.finalize().into()));
            self.head.clear();
            self.hasher.reset();
            rest = &rest[at + width..];
        }
        let (certain, uncertain) = rest.split_at(rest.len().saturating_sub(width - 1));
        self.absorb(certain);
        // A copy, so that an upload that stalls does not keep room for a whole chunk.
        self.pending = uncertain.to_vec();
    }

    fn is_over_limit(&self) -> bool {
        self.parts.len() > MAX_PARTS + 1
    }

    fn absorb(&mut self, bytes: &[u8]) {
        let room = HEAD_BYTES - self.head.len();
        self.head.extend_from_slice(&bytes[..bytes.len().min(room)]);
        self.hasher.update(bytes);
    }

    pub fn finish(&mut self) -> Result<Digest, Refusal> {
        if self.is_over_limit() {
            return Err(Refusal::explained(
                RefusalCode::RequestTooLarge,
                "The body has more than 10,000 parts. Send fewer.",
            ));
        }
        if let [_preamble, parts @ ..] = self.parts.as_mut_slice()
            && self.is_form
            && parts.iter().all(|(name, _)| name.is_some())
        {
            parts.sort_by(|a, b| a.0.cmp(&b.0));
        }
        // Some clients end the closing delimiter with a line break, and some do not.
        let mut epilogue = self.hasher.clone();
        epilogue.update(self.pending.strip_suffix(b"\r\n").unwrap_or(&self.pending));
        let mut whole = blake3::Hasher::new();
        for (_, digest) in &self.parts {
            whole.update(digest);
        }
        Ok(whole.update(epilogue.finalize().as_bytes()).finalize().into())
    }
}

/// The `name` of a part's `Content-Disposition`. It decides only the order of the parts.
fn field_name(head: &[u8]) -> Option<Vec<u8>> {
    const HEADER: &[u8] = b"content-disposition:";
    let lines = head.strip_prefix(b"\r\n")?.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
    let line = lines
        .take_while(|line| !line.is_empty())
        .find(|line| line.get(..HEADER.len()).is_some_and(|it| it.eq_ignore_ascii_case(HEADER)))?;
    let name =
        line.split(|&byte| byte == b';').find_map(|it| it.trim_ascii().strip_prefix(b"name="))?;
    Some(name.iter().copied().filter(|&byte| byte != b'"').collect())
}
