//! The binary form of a record, as docs/stored-format.md lays it out.

use std::time::Duration;

use anyhow::anyhow;
use bytes::{Buf, Bytes};

use super::{
    Checks, Record, Response, Revision, State, Step,
    wire::{Reader, put_bytes, put_number},
};
use crate::store::StoreError;

const VERSION: u8 = 1;
const FINGERPRINT_SCHEME: u8 = 1;

const RUNNING: u8 = 0;
const RELEASED: u8 = 1;
const UNKNOWN: u8 = 2;
const FINISHED: u8 = 3;
const STATE_BITS: u8 = 0x0F;
const HOLD: u8 = 0x10;
const FOLLOWS_UNKNOWN: u8 = 0x20;

const CREDENTIALS: u8 = 1;
const ATTEMPT: u8 = 2;
const BUSINESS_KEY: u8 = 3;
const STEP: u8 = 4;
const HEAD: u8 = 5;
// Each record ends with one of these four, so a record that was cut short is never accepted.
const RETENTION: u8 = 6;
const BODY: u8 = 7;
const BODY_LZ4: u8 = 8;
const BODY_UNAVAILABLE: u8 = 9;
/// A reader skips the unknown fields below this tag, and refuses the record for any other.
const FIRST_CRITICAL: u8 = 0x80;

const MIN_COMPRESSED_BODY: usize = 1024;
/// No LZ4 block expands by more than this.
const MAX_LZ4_RATIO: usize = 255;

impl Revision {
    /// The bytes that follow the version in a record.
    pub(crate) fn to_bytes(self) -> [u8; 12] {
        let mut bytes = [0; 12];
        bytes[..8].copy_from_slice(&self.token.to_be_bytes());
        bytes[8..].copy_from_slice(&self.sequence.to_be_bytes());
        bytes
    }
}

impl Record {
    /// Encodes the record in a form that every later release reads.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(self.size().min(2 * MIN_COMPRESSED_BODY));
        self.write(&mut out);
        out
    }

    pub(crate) fn write(&self, out: &mut Vec<u8>) {
        out.push(VERSION);
        out.extend_from_slice(&self.revision.to_bytes());
        let state = match self.state {
            State::Running => RUNNING,
            State::Released => RELEASED,
            State::Unknown => UNKNOWN,
            State::Finished(_) => FINISHED,
        };
        let flag = |set, bit| if set { bit } else { 0 };
        out.push(state | flag(self.hold, HOLD) | flag(self.follows_unknown, FOLLOWS_UNKNOWN));
        out.push(flag(self.checks.is_some(), FINGERPRINT_SCHEME));
        out.extend_from_slice(&self.checks.map(|checks| checks.fingerprint).unwrap_or_default());

        if let Some(credentials) = self.checks.and_then(|checks| checks.credentials) {
            put_field(out, CREDENTIALS, &[&credentials]);
        }
        if self.attempt != 1 {
            put_field(out, ATTEMPT, &[&self.attempt.to_be_bytes()]);
        }
        if let Some(business_key) = &self.business_key {
            put_field(out, BUSINESS_KEY, &[&**business_key]);
        }
        for step in &self.steps {
            let mut name = Vec::new();
            put_bytes(&mut name, step.name.as_bytes());
            put_field(out, STEP, &[&name, &step.json]);
        }
        match self.response() {
            Some(response) => put_response(out, response),
            None => {
                let millis = u64::try_from(self.retention.as_millis()).unwrap_or(u64::MAX);
                put_field(out, RETENTION, &[&millis.to_be_bytes()]);
            }
        }
    }

    /// Decodes what [`to_bytes`](Self::to_bytes) wrote.
    ///
    /// # Errors
    /// Any other bytes give an error that clients see as `record-unreadable`.
    pub fn from_bytes(bytes: impl Into<Bytes>) -> Result<Self, StoreError> {
        decode(bytes.into()).ok_or_else(|| {
            StoreError::unreadable(anyhow!(
                "the record is damaged or was written by a later release: \
                 upgrade this service, or check the work and `forget` the key"
            ))
        })
    }
}

fn put_field(out: &mut Vec<u8>, tag: u8, pieces: &[&[u8]]) {
    out.push(tag);
    put_number(out, pieces.iter().map(|piece| piece.len() as u64).sum());
    for piece in pieces {
        out.extend_from_slice(piece);
    }
}

fn put_response(out: &mut Vec<u8>, response: &Response) {
    put_field(out, HEAD, &[&response.status.to_be_bytes(), &response.headers]);
    let Some(body) = &response.body else {
        return put_field(out, BODY_UNAVAILABLE, &[]);
    };
    if body.len() >= MIN_COMPRESSED_BODY
        && let Ok(length) = u32::try_from(body.len())
    {
        let block = lz4_flex::block::compress(body);
        if block.len() <= body.len() - body.len() / 8 {
            return put_field(out, BODY_LZ4, &[&length.to_be_bytes(), &block]);
        }
    }
    put_field(out, BODY, &[body]);
}

fn decode(mut bytes: Bytes) -> Option<Record> {
    let mut reader = Reader(&bytes);
    let version = reader.byte()?;
    let revision = Revision {
        token: u64::from_be_bytes(reader.array()?),
        sequence: u32::from_be_bytes(reader.array()?),
    };
    let [flags, scheme] = reader.array()?;
    if version != VERSION || scheme != FINGERPRINT_SCHEME {
        return None;
    }
    let mut checks = Checks { fingerprint: reader.array()?, credentials: None };
    let mut record = Record::new(revision, None, State::Running);
    let (mut head, mut body, mut retention) = (None, None, None);
    while let Some(tag) = reader.byte() {
        let mut field = Reader(reader.bytes()?);
        match tag {
            CREDENTIALS => checks.credentials = Some(field.array()?),
            ATTEMPT => record.attempt = u32::from_be_bytes(field.array()?),
            BUSINESS_KEY => record.business_key = Some(Box::new(field.array()?)),
            STEP => {
                let name = field.text()?.to_owned();
                record.steps.push(Step { name, json: bytes.slice_ref(field.0) });
            }
            HEAD => head = Some((u16::from_be_bytes(field.array()?), field.0.into())),
            RETENTION => retention = Some(u64::from_be_bytes(field.array()?)),
            BODY if reader.0.is_empty() => {
                // The body takes the buffer over, which costs less than sharing it.
                bytes.advance(bytes.len() - field.0.len());
                body = Some(Some(bytes));
                break;
            }
            BODY => body = Some(Some(bytes.slice_ref(field.0))),
            BODY_LZ4 => body = Some(Some(decompress(field)?)),
            BODY_UNAVAILABLE => body = Some(None),
            FIRST_CRITICAL.. => return None,
            _ => {}
        }
    }
    record.state = match flags & STATE_BITS {
        RUNNING => State::Running,
        RELEASED => State::Released,
        UNKNOWN => State::Unknown,
        FINISHED => {
            let (status, headers) = head?;
            let response = Response { status, headers, body: body? };
            State::Finished(Some(response).filter(Response::is_well_formed)?)
        }
        _ => return None,
    };
    if record.response().is_none() {
        record.retention = Duration::from_millis(retention?);
    }
    record.checks = Some(checks);
    record.hold = flags & HOLD != 0;
    record.follows_unknown = flags & FOLLOWS_UNKNOWN != 0;
    Some(record)
}

fn decompress(mut field: Reader<'_>) -> Option<Bytes> {
    let length = usize::try_from(u32::from_be_bytes(field.array()?)).ok()?;
    if length / MAX_LZ4_RATIO > field.0.len() {
        return None;
    }
    let body = lz4_flex::block::decompress(field.0, length).ok()?;
    (body.len() == length).then(|| body.into())
}
