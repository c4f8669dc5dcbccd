//! The binary form of a record, as docs/stored-format.md lays it out.

use std::time::Duration;

use bytes::{Buf, Bytes};
use smallvec::SmallVec;

use super::{
    assignment::Assignment,
    origin::Origin,
    response::Response,
    state::{FIRST_OF_ATTEMPT, Record, Remark, Revision, State, Step},
};
use crate::{
    request::{
        checks::{Checks, Marks},
        note::Note,
    },
    wire::{Reader, put_bytes, put_number},
};

const VERSION: u8 = 1;
const SEALED_VERSION: u8 = 2;
/// For an entry that C# wrote.
const NO_FINGERPRINT: u8 = 0;
const FINGERPRINT_SCHEME: u8 = 1;

const RUNNING: u8 = 0;
const RELEASED: u8 = 1;
const UNKNOWN: u8 = 2;
const FINISHED: u8 = 3;
const STATE_BITS: u8 = 0x0F;
const HOLD: u8 = 0x10;
const FOLLOWS_UNKNOWN: u8 = 0x20;

const LOGIN: u8 = 1;
const ATTEMPT: u8 = 2;
const BUSINESS_KEY: u8 = 3;
const STEP: u8 = 4;
const HEAD: u8 = 5;
// Each record ends with one of these four, so a record that was cut short is never accepted.
const RETENTION: u8 = 6;
const BODY: u8 = 7;
const BODY_LZ4: u8 = 8;
const BODY_UNAVAILABLE: u8 = 9;
const CALLER_MARK: u8 = 10;
const HANDLER_MARK: u8 = 11;
const EARLIER_CREDENTIALS_MARK: u8 = 12;
const PARAMETERS_MARK: u8 = 13;
const PARENT: u8 = 14;
const CREDENTIALS_MARK: u8 = 15;
const DECLARED_CREDENTIALS_MARK: u8 = 16;
const SIGNAL_TAKEN: u8 = 17;
const REMARK: u8 = 18;
const ORIGIN: u8 = FIRST_OF_ATTEMPT;
const SETTLED_FOR: u8 = 0x41;
const NOTE: u8 = 0x42;
const RECOVERS: u8 = 0x43;
/// The parent, in a result. A release that knows no parents carries the other tag over when it ends
/// a task, and gives that result no longer expiry.
const KEPT_FOR_PARENT: u8 = 0x44;
/// It is no lasting field, so that an older release's erasure drops it too.
const PAST_STEP: u8 = 0x45;
const PAST_PAUSES: u8 = 0x46;
/// A reader keeps the unknown fields below this tag, and refuses the record for any other.
const FIRST_CRITICAL: u8 = 0x80;
/// A release that knows no tasks must neither run nor free one.
const TASK: u8 = FIRST_CRITICAL;

/// The start of a record, up to the end of its caller's mark.
pub(crate) const HEAD_BYTES: usize = 39;

/// Encryption hides a record's kind. A finished record needs no retention, so in one of the library's
/// own that field has this value, and an erasure can pass it by unopened.
const SEALED_AND_OWN: Duration = Duration::from_millis(1);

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

pub(crate) fn encode(record: &Record) -> Vec<u8> {
    let mut out = Vec::with_capacity(record.size().min(2 * MIN_COMPRESSED_BODY));
    match &record.sealed {
        Some(bytes) => out.extend_from_slice(bytes),
        None => write(record, &mut out),
    }
    out
}

fn write_state(record: &Record, version: u8, out: &mut Vec<u8>) {
    out.push(version);
    out.extend_from_slice(&record.revision.to_bytes());
    let state = match record.state {
        State::Running => RUNNING,
        State::Released => RELEASED,
        State::Unknown => UNKNOWN,
        State::Finished(_) => FINISHED,
    };
    out.push(state | flag(record.hold, HOLD) | flag(record.follows_unknown, FOLLOWS_UNKNOWN));
}

/// What an encrypted record has in clear text.
#[cfg(feature = "encryption")]
pub(super) fn write_sealed_head(record: &Record, out: &mut Vec<u8>) {
    write_state(record, SEALED_VERSION, out);
    let is_own = record.kind() == super::state::Kind::Own;
    out.extend_from_slice(&millis(if is_own { SEALED_AND_OWN } else { record.retention }));
}

pub(super) fn write(record: &Record, out: &mut Vec<u8>) {
    write_state(record, VERSION, out);
    out.push(flag(record.checks.is_some(), FINGERPRINT_SCHEME));
    out.extend_from_slice(&record.checks.map(|checks| checks.fingerprint).unwrap_or_default());

    let Marks { caller, handler, credentials, parameters } = record.marks;
    let marks = [
        (CALLER_MARK, caller),
        (HANDLER_MARK, handler),
        (EARLIER_CREDENTIALS_MARK, credentials.earlier),
        (CREDENTIALS_MARK, credentials.current),
        (DECLARED_CREDENTIALS_MARK, credentials.declared),
    ];
    for (tag, mark) in marks {
        if let Some(mark) = mark {
            put_short(out, tag, &mark);
        }
    }
    if let Some(mark) = parameters {
        put_short(out, PARAMETERS_MARK, &mark);
    }
    if let Some(credentials) = record.checks.and_then(|checks| checks.credentials) {
        put_short(out, LOGIN, &credentials);
    }
    if let Some(parent) = &record.parent {
        put_short(out, if record.response().is_some() { KEPT_FOR_PARENT } else { PARENT }, parent);
    }
    for name in &record.signals {
        put_field(out, SIGNAL_TAKEN, &[name.as_bytes()]);
    }
    if let Some(remark) = record.remark {
        put_short(out, REMARK, &[remark as u8]);
    }
    if record.attempt != 1 {
        put_short(out, ATTEMPT, &record.attempt.to_be_bytes());
    }
    if let Some(business_key) = &record.business_key {
        put_short(out, BUSINESS_KEY, business_key);
    }
    for step in &record.steps {
        let mut name = Vec::new();
        put_bytes(&mut name, step.name.as_bytes());
        put_field(out, STEP, &[&name, &step.json]);
    }
    if let Some(origin) = &record.origin {
        put_written(out, ORIGIN, |out| origin.write(out));
    }
    if let Some(time) = record.settled_for {
        put_short(out, SETTLED_FOR, &millis(time));
    }
    if let Some(Note(json)) = &record.note {
        put_field(out, NOTE, &[json.as_bytes()]);
    }
    if record.past_pauses > 0 {
        put_short(out, PAST_PAUSES, &record.past_pauses.to_be_bytes());
    }
    for name in &record.past_steps {
        put_field(out, PAST_STEP, &[name.as_bytes()]);
    }
    if record.recovers {
        put_field(out, RECOVERS, &[]);
    }
    if let Some(task) = &record.task {
        put_written(out, TASK, |out| task.write(out));
    }
    for (tag, field) in &record.later {
        put_field(out, *tag, &[field]);
    }
    match record.response() {
        Some(response) => put_response(out, response),
        None => put_short(out, RETENTION, &millis(record.retention)),
    }
}

/// `None` for any bytes that [`encode`] did not write.
pub(crate) fn decode(bytes: Bytes) -> Option<Box<Record>> {
    if bytes.first() != Some(&SEALED_VERSION) {
        return decode_clear(bytes);
    }
    let Glimpse { revision, state, hold, retention, .. } = Glimpse::of(&bytes)?;
    let state = state_of(state, || Some(Response::unavailable(200)))?;
    let (retention, sealed) = (retention?, Some(Box::new(bytes)));
    Some(Box::new(Record { hold, retention, sealed, ..Record::new(revision, None, state) }))
}

/// What can be told from a record's first bytes, or from one that cannot be read whole.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Glimpse {
    pub revision: Revision,
    state: u8,
    hold: bool,
    retention: Option<Duration>,
    pub is_sealed: bool,
    /// The caller's mark, with the fingerprint that salts it.
    pub caller_mark: Option<([u8; 6], [u8; 16])>,
}

impl Glimpse {
    /// The version, the revision and the state.
    pub const STATE_BYTES: usize = 14;

    #[cfg(feature = "memcached")]
    pub fn revision_of(bytes: &[u8]) -> Option<Revision> {
        read_revision(&mut Reader(bytes.get(1..)?))
    }

    pub fn says_finished(bytes: &[u8]) -> bool {
        bytes.get(Self::STATE_BYTES - 1) == Some(&FINISHED)
    }

    /// The revision, state, hold and retention of a record that is not finished. If its retention
    /// cannot be read, only a running one counts, and as live for as long as it exists.
    pub fn outline(bytes: &[u8]) -> Option<Record> {
        let Self { revision, state, hold, retention, .. } = Self::of(bytes)?;
        if state == FINISHED {
            return None;
        }
        let retention = retention.or((state == RUNNING).then_some(Duration::ZERO))?;
        Some(Record { hold, retention, ..Record::new(revision, None, state_of(state, || None)?) })
    }

    pub fn of(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader(bytes);
        let is_sealed = reader.byte()? == SEALED_VERSION;
        let (revision, flags) = (read_revision(&mut reader)?, reader.byte()?);
        let (state, hold) = (flags & STATE_BITS, flags & HOLD != 0);
        let mut glimpse =
            Self { revision, state, hold, retention: None, is_sealed, caller_mark: None };
        if is_sealed {
            glimpse.retention = read_millis(reader);
        } else if let Some((_scheme, fingerprint)) = reader.byte().zip(reader.array()) {
            while let Some((tag, mut field)) = reader.byte().zip(reader.bytes().map(Reader)) {
                match tag {
                    RETENTION => glimpse.retention = read_millis(field),
                    CALLER_MARK => glimpse.caller_mark = field.array().zip(Some(fingerprint)),
                    _ => {}
                }
            }
        }
        Some(glimpse)
    }

    pub fn has_retention(&self) -> bool {
        self.retention.is_some()
    }

    /// Whether it is encrypted, and the library's own.
    pub fn is_sealed_and_own(&self) -> bool {
        self.is_sealed && self.is_finished() && self.retention == Some(SEALED_AND_OWN)
    }

    pub fn is_finished(&self) -> bool {
        self.state == FINISHED
    }
}

fn read_revision(reader: &mut Reader<'_>) -> Option<Revision> {
    let token = u64::from_be_bytes(reader.array()?);
    Some(Revision { token, sequence: u32::from_be_bytes(reader.array()?) })
}

fn millis(time: Duration) -> [u8; 8] {
    u64::try_from(time.as_millis()).unwrap_or(u64::MAX).to_be_bytes()
}

fn read_millis(mut reader: Reader<'_>) -> Option<Duration> {
    reader.array().map(u64::from_be_bytes).map(Duration::from_millis)
}

fn state_of(flags: u8, response: impl FnOnce() -> Option<Response>) -> Option<State> {
    match flags & STATE_BITS {
        RUNNING => Some(State::Running),
        RELEASED => Some(State::Released),
        UNKNOWN => Some(State::Unknown),
        FINISHED => response().map(State::Finished),
        _ => None,
    }
}

fn flag(set: bool, bit: u8) -> u8 {
    if set { bit } else { 0 }
}

/// For a field whose length takes one byte.
fn put_short<const N: usize>(out: &mut Vec<u8>, tag: u8, field: &[u8; N]) {
    const { assert!(N < 0x80) };
    out.extend_from_slice(&[tag, N as u8]);
    out.extend_from_slice(field);
}

fn put_field(out: &mut Vec<u8>, tag: u8, pieces: &[&[u8]]) {
    out.push(tag);
    put_number(out, pieces.iter().map(|piece| piece.len() as u64).sum());
    for piece in pieces {
        out.extend_from_slice(piece);
    }
}

/// For a field whose length is known only once it is written.
fn put_written(out: &mut Vec<u8>, tag: u8, write: impl FnOnce(&mut Vec<u8>)) {
    out.extend_from_slice(&[tag, 0]);
    let start = out.len();
    write(out);
    match out.len() - start {
        short @ ..0x80 => out[start - 1] = short as u8,
        _ => {
            let field = out.split_off(start);
            out.pop();
            put_bytes(out, &field);
        }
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

fn decode_clear(mut bytes: Bytes) -> Option<Box<Record>> {
    let mut reader = Reader(&bytes);
    let version = reader.byte()?;
    let revision = read_revision(&mut reader)?;
    let [flags, scheme] = reader.array()?;
    let mut checks = Checks { fingerprint: reader.array()?, credentials: None };
    let is_from_csharp = scheme == NO_FINGERPRINT
        && (revision.to_bytes(), checks.fingerprint, flags) == ([0; 12], [0; 16], FINISHED);
    if version != VERSION || (scheme != FINGERPRINT_SCHEME && !is_from_csharp) {
        return None;
    }
    let mut record = Box::new(Record::new(revision, None, State::Running));
    let (mut head, mut body, mut retention) = (None, None, None);
    while let Some(tag) = reader.byte() {
        let mut field = Reader(reader.bytes()?);
        match tag {
            LOGIN => checks.credentials = Some(field.array()?),
            ATTEMPT => record.attempt = u32::from_be_bytes(field.array()?),
            BUSINESS_KEY => record.business_key = Some(Box::new(field.array()?)),
            STEP => {
                let name = field.text()?.to_owned();
                record.steps.push(Step { name, json: bytes.slice_ref(field.0) });
            }
            HEAD => {
                head = Some((u16::from_be_bytes(field.array()?), SmallVec::from_slice(field.0)))
            }
            RETENTION => retention = Some(read_millis(field)?),
            BODY if reader.0.is_empty() => {
                // The body takes the buffer over, which costs less than sharing it.
                bytes.advance(bytes.len() - field.0.len());
                body = Some(Some(bytes));
                break;
            }
            BODY => body = Some(Some(bytes.slice_ref(field.0))),
            BODY_LZ4 => body = Some(Some(decompress(field)?)),
            BODY_UNAVAILABLE => body = Some(None),
            CALLER_MARK if field.0.len() == 6 => record.marks.caller = field.array(),
            HANDLER_MARK if field.0.len() == 6 => record.marks.handler = field.array(),
            EARLIER_CREDENTIALS_MARK => record.marks.credentials.earlier = Some(field.array()?),
            CREDENTIALS_MARK => record.marks.credentials.current = Some(field.array()?),
            DECLARED_CREDENTIALS_MARK if field.0.len() == 6 => {
                record.marks.credentials.declared = field.array();
            }
            PARAMETERS_MARK => record.marks.parameters = Some(field.array()?),
            PARENT if flags & STATE_BITS == FINISHED => {}
            PARENT | KEPT_FOR_PARENT if field.0.len() == 16 => record.parent = field.array(),
            SIGNAL_TAKEN => record.signals.push(str::from_utf8(field.0).ok()?.to_owned()),
            REMARK => match Remark::ALL.into_iter().find(|it| field.0 == [*it as u8]) {
                Some(remark) => record.remark = Some(remark),
                None => record.later.push((tag, bytes.slice_ref(field.0))),
            },
            PAST_PAUSES => record.past_pauses = u32::from_be_bytes(field.array()?),
            PAST_STEP => record.past_steps.push(str::from_utf8(field.0).ok()?.to_owned()),
            SETTLED_FOR => record.settled_for = Some(read_millis(field)?),
            // One that cannot be read is kept as it is, since the work can do without it.
            ORIGIN => match Origin::read(field.clone()) {
                Some(origin) => record.origin = Some(origin),
                None => record.later.push((tag, bytes.slice_ref(field.0))),
            },
            NOTE => match str::from_utf8(field.0) {
                Ok(json) => record.note = Some(Note(json.into())),
                Err(_) => record.later.push((tag, bytes.slice_ref(field.0))),
            },
            RECOVERS if field.0.is_empty() => record.recovers = true,
            TASK => record.task = Some(Box::new(Assignment::read(field, &bytes)?)),
            _ if tag > FIRST_CRITICAL => return None,
            _ => record.later.push((tag, bytes.slice_ref(field.0))),
        }
    }
    record.state = state_of(flags, || {
        let (status, headers) = head?;
        Some(Response { status, headers, body: body? }).filter(Response::is_well_formed)
    })?;
    if record.response().is_none() {
        record.retention = retention?;
    }
    record.checks = (!is_from_csharp).then_some(checks);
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
