//! Rewrites JSON so that equal values have equal bytes.
//!
//! `serde_json` rounds long numbers unless a feature is on that would change the service's own
//! parsing, so the structure is read here.

use super::canonical::{Canonical, END_OF_TEXT};
use crate::{Refusal, RefusalCode};

const MAX_DEPTH: usize = 128;
const MAX_VALUE_BYTES: usize = 512 << 20;

/// A longer object is replaced by its hash, so that sorting its parents never moves it again.
const MAX_INLINE_OBJECT: usize = 1024;

enum Fault {
    Malformed,
    TooDeep,
}

/// Appends the canonical form. Returns false, with the output in disarray, if this is not JSON.
pub(super) fn write(text: &str, canonical: &mut Canonical<'_>) -> Result<bool, Refusal> {
    match value(text.as_bytes(), 0, canonical) {
        Ok(rest) => Ok(skip_space(rest).is_empty()),
        Err(Fault::Malformed) => Ok(false),
        Err(Fault::TooDeep) => Err(Refusal::explained(
            RefusalCode::RequestTooLarge,
            "The JSON is nested more than 128 levels deep. Send a flatter document.",
        )),
    }
}

/// Appends the canonical form of what `serde_json` wrote.
pub(crate) fn write_value(json: &str, out: &mut Vec<u8>) -> Result<(), Refusal> {
    if json.len() > MAX_VALUE_BYTES {
        return Err(Refusal::new(RefusalCode::RequestTooLarge));
    }
    if !write(json, &mut Canonical::new(out, None))? {
        out.extend_from_slice(json.as_bytes());
    }
    Ok(())
}

/// Most strings are short, and end before a vector search has got going. So the first words are
/// searched as numbers: subtracting one from a byte that was made zero sets its top bit.
#[inline(always)]
fn quote_or_escape(bytes: &[u8]) -> Option<usize> {
    const ONES: u64 = u64::MAX / 255;
    let mut at = 0;
    for word in bytes.as_chunks().0.iter().take(5) {
        let find = |byte: u8| {
            let zeroed = u64::from_le_bytes(*word) ^ (ONES * u64::from(byte));
            zeroed.wrapping_sub(ONES) & !zeroed & (ONES << 7)
        };
        match find(b'"') | find(b'\\') {
            0 => at += 8,
            found => return Some(at + found.trailing_zeros() as usize / 8),
        }
    }
    Some(at + memchr::memchr2(b'"', b'\\', &bytes[at..])?)
}

/// Appends the first `length` bytes. Most texts are short, and a copy of a fixed size needs no call.
#[inline(always)]
fn copy(out: &mut Vec<u8>, from: &[u8], length: usize) {
    let end = out.len() + length;
    match from.first_chunk::<32>() {
        Some(chunk) if length <= 32 => out.extend_from_slice(chunk),
        _ => return copy_long(out, &from[..length]),
    }
    out.truncate(end);
}

/// Apart, or the compiler makes one call of both copies.
#[inline(never)]
fn copy_long(out: &mut Vec<u8>, from: &[u8]) {
    out.extend_from_slice(from);
}

/// What is left of the input after the part that was read.
type Rest<'a> = Result<&'a [u8], Fault>;

#[inline(always)]
fn skip_space(mut input: &[u8]) -> &[u8] {
    while let [b' ' | b'\t' | b'\r' | b'\n', rest @ ..] = input {
        input = rest;
    }
    input
}

/// What follows `byte`, if that is next after any white space.
#[inline(always)]
fn after(input: &[u8], byte: u8) -> Rest<'_> {
    let rest = input.strip_prefix(&[byte]).or_else(|| skip_space(input).strip_prefix(&[byte]));
    rest.ok_or(Fault::Malformed)
}

#[inline(always)]
fn value<'a>(input: &'a [u8], depth: usize, canonical: &mut Canonical<'_>) -> Rest<'a> {
    let input = skip_space(input);
    match input {
        [b'"', ..] => string(input, true, canonical),
        [b'-' | b'0'..=b'9', ..] => number(input, canonical),
        [b'{' | b'[', ..] if depth == MAX_DEPTH => Err(Fault::TooDeep),
        [b'{', rest @ ..] => object(rest, depth + 1, canonical),
        [b'[', rest @ ..] => array(rest, depth + 1, canonical),
        _ => {
            let words = [&b"true"[..], b"false", b"null"];
            let rest = words.iter().find_map(|word| input.strip_prefix(*word));
            rest.inspect(|_| canonical.out.push(input[0])).ok_or(Fault::Malformed)
        }
    }
}

/// Reads items and the commas between them, from after the opening bracket.
#[inline(always)]
fn list<'a>(
    mut input: &'a [u8],
    close: u8,
    mut item: impl FnMut(&'a [u8]) -> Rest<'a>,
) -> Rest<'a> {
    if let Ok(rest) = after(input, close) {
        return Ok(rest);
    }
    loop {
        input = item(input)?;
        match after(input, b',') {
            Ok(rest) => input = rest,
            Err(_) => return after(input, close),
        }
    }
}

fn array<'a>(input: &'a [u8], depth: usize, canonical: &mut Canonical<'_>) -> Rest<'a> {
    canonical.out.push(b'[');
    let rest = list(input, b']', |input| value(input, depth, canonical))?;
    canonical.out.push(b']');
    Ok(rest)
}

fn object<'a>(input: &'a [u8], depth: usize, canonical: &mut Canonical<'_>) -> Rest<'a> {
    let (start, first) = (canonical.out.len(), canonical.open_members());
    canonical.out.push(b'{');
    let rest = list(input, b'}', |input| {
        let start = canonical.out.len();
        let rest = string(input, false, canonical)?;
        let name_end = canonical.out.len();
        let rest = value(after(rest, b':')?, depth, canonical)?;
        canonical.end_member(start, name_end);
        Ok(rest)
    })?;
    canonical.close_members(first);
    let out = &mut *canonical.out;
    out.push(b'}');
    if out.len() - start > MAX_INLINE_OBJECT {
        let hash = blake3::hash(&out[start..]);
        out.truncate(start);
        out.push(b'#');
        out.extend_from_slice(hash.as_bytes());
    }
    Ok(rest)
}

/// Writes a string. A value, unlike a name, may be the key.
#[inline(always)]
fn string<'a>(input: &'a [u8], is_value: bool, canonical: &mut Canonical<'_>) -> Rest<'a> {
    let inside = after(input, b'"')?;
    let (text, rest) = inside.split_at(quote_or_escape(inside).ok_or(Fault::Malformed)?);
    let [b'"', rest @ ..] = rest else {
        return escaped_string(skip_space(input), is_value, canonical);
    };
    if !(is_value && canonical.mask(text)) {
        let out = &mut *canonical.out;
        out.push(b'"');
        copy(out, inside, text.len());
        out.push(END_OF_TEXT);
    }
    Ok(rest)
}

#[inline(never)]
fn escaped_string<'a>(input: &'a [u8], is_value: bool, canonical: &mut Canonical<'_>) -> Rest<'a> {
    let mut end = 1;
    loop {
        end += input.get(end..).and_then(quote_or_escape).ok_or(Fault::Malformed)?;
        if input[end] == b'"' {
            break;
        }
        end += 2;
    }
    let (quoted, rest) = input.split_at(end + 1);
    let text: String = serde_json::from_slice(quoted).map_err(|_| Fault::Malformed)?;
    if !(is_value && canonical.mask(text.as_bytes())) {
        canonical.out.push(b'"');
        canonical.out.extend_from_slice(text.as_bytes());
        canonical.out.push(END_OF_TEXT);
    }
    Ok(rest)
}

#[inline(always)]
fn digits(input: &[u8]) -> Result<(&[u8], &[u8]), Fault> {
    let count = input.iter().take_while(|byte| byte.is_ascii_digit()).count();
    (count > 0).then(|| input.split_at(count)).ok_or(Fault::Malformed)
}

/// Writes the exact value, as significant digits and a power of ten.
#[inline(always)]
fn number<'a>(input: &'a [u8], canonical: &mut Canonical<'_>) -> Rest<'a> {
    let (sign, unsigned) = input.strip_prefix(b"-").map_or((b'+', input), |rest| (b'-', rest));
    let (whole, rest) = digits(unsigned)?;
    if let [b'0', _, ..] = whole {
        return Err(Fault::Malformed);
    }
    let (fraction, mut rest) = rest.strip_prefix(b".").map_or(Ok((&[][..], rest)), digits)?;
    let mut power = 0_i64;
    if let [b'e' | b'E', signed @ ..] = rest {
        let has_sign = matches!(signed, [b'+' | b'-', ..]);
        rest = digits(&signed[usize::from(has_sign)..])?.1;
        let text = str::from_utf8(&signed[..signed.len() - rest.len()]).ok();
        power = text.and_then(|it| it.parse::<i32>().ok()).ok_or(Fault::Malformed)?.into();
    }
    if canonical.mask(&input[..input.len() - rest.len()]) {
        return Ok(rest);
    }
    let out = &mut *canonical.out;
    out.push(sign);
    let first = out.len();
    if whole == b"0" {
        out.extend(fraction.iter().skip_while(|&&digit| digit == b'0'));
    } else {
        copy(out, unsigned, whole.len());
        if !fraction.is_empty() {
            out.extend_from_slice(fraction);
        }
    }
    if out.len() == first {
        out[first - 1] = b'0';
        return Ok(rest);
    }
    power -= fraction.len() as i64;
    while out.pop_if(|digit| *digit == b'0').is_some() {
        power += 1;
    }
    if power == 0 {
        out.push(b';');
    } else {
        out.push(b'e');
        out.extend_from_slice(&power.to_le_bytes());
    }
    Ok(rest)
}
