//! A signature is made afresh for each try. Who signed stays the same.

use std::borrow::Cow;

use super::common::split_outside_quotes;

/// The parameters of SigV4, OAuth 1, HTTP signatures, Hawk and Digest, by what they hold.
const SIGNER: &str = "credential keyid oauth_consumer_key id username";
const PROOF: &str = "signature oauth_signature mac response";
const FRESH: &str = "signedheaders headers created expires timestamp ts nonce cnonce nc opaque hash \
                     uri oauth_nonce oauth_timestamp oauth_body_hash";

struct Parameter<'a> {
    name: &'a [u8],
    value: &'a [u8],
}

impl Parameter<'_> {
    fn is_in(&self, names: &str) -> bool {
        names.split(' ').any(|name| self.name.eq_ignore_ascii_case(name.as_bytes()))
    }
}

/// A value with no name comes as a name with no value.
fn parameters(text: &[u8]) -> impl Iterator<Item = Parameter<'_>> {
    let items = split_outside_quotes(text, b',').flat_map(|it| split_outside_quotes(it, b'&'));
    items.map(|item| {
        let (name, value) = split_once(item, b'=').unwrap_or((item, b""));
        Parameter { name, value }
    })
}

fn split_once(text: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = text.iter().position(|&byte| byte == separator)?;
    Some((&text[..at], &text[at + 1..]))
}

/// An `Authorization` line without what is signed afresh. One that names no signer stays whole.
pub(super) fn without_signature(line: &[u8]) -> Cow<'_, [u8]> {
    signer(line).map_or(line.into(), Cow::Owned)
}

fn signer(line: &[u8]) -> Option<Vec<u8>> {
    let (scheme, rest) = split_once(line, b' ')?;
    let is = |name: &str| scheme.eq_ignore_ascii_case(name.as_bytes());
    if is("bearer") || is("basic") {
        return None;
    }
    if is("aws") || is("sharedkey") || is("sharedkeylite") {
        return Some([scheme, b" ", split_once(rest, b':')?.0].concat());
    }
    let mut all = Vec::from_iter(parameters(rest));
    let has = |names| all.iter().any(|it| it.is_in(names) && !matches!(it.value, b"" | b"\"\""));
    // OAuth's PLAINTEXT method sends the secret itself as the signature.
    let is_plain = all.iter().any(|it| it.value.eq_ignore_ascii_case(b"\"plaintext\""));
    if !has(SIGNER) || !has(PROOF) || is_plain {
        return None;
    }
    all.retain(|it| !it.is_in(PROOF) && !it.is_in(FRESH));
    all.sort_by_key(|it| it.name);
    let mut out = [scheme, b" "].concat();
    for parameter in all {
        let mut value = parameter.value;
        // SigV4 follows the key's id with the day.
        if parameter.is_in("credential") && value.ends_with(b"_request") {
            value = split_once(value, b'/')?.0;
        }
        out.extend([parameter.name, b"=", value, b","].concat());
    }
    Some(out)
}

/// Each `keyid` in a `Signature` or `Signature-Input` line.
pub(super) fn key_ids(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    let all = split_outside_quotes(line, b';').flat_map(parameters);
    all.filter(|it| it.is_in("keyid")).map(|it| it.value)
}
