//! The five forms in which .NET prints a GUID, and which GUIDs are random.

use uuid::{Uuid, Variant};

/// The X form, with `#` for a hexadecimal digit.
const X_FORM: &[u8] = b"{0x########,0x####,0x####,{0x##,0x##,0x##,0x##,0x##,0x##,0x##,0x##}}";

pub(crate) fn parse(text: &str) -> Option<Uuid> {
    match text.as_bytes() {
        // N and D, then B and P, then X.
        bytes if matches!(bytes.len(), 32 | 36) => Uuid::try_parse_ascii(bytes).ok(),
        [b'{', inner @ .., b'}'] | [b'(', inner @ .., b')'] if inner.len() == 36 => {
            Uuid::try_parse_ascii(inner).ok()
        }
        bytes if bytes.len() == X_FORM.len() => {
            let mut digits = Vec::with_capacity(32);
            for (&byte, expected) in bytes.iter().zip(X_FORM) {
                match expected {
                    b'#' => digits.push(byte),
                    _ if byte.eq_ignore_ascii_case(expected) => {}
                    _ => return None,
                }
            }
            Uuid::try_parse_ascii(&digits).ok()
        }
        _ => None,
    }
}

/// Whether a hyphenated GUID of version 4 or 7 is anywhere in `text`.
pub(crate) fn has_random(text: &str) -> bool {
    let mut guids = text.as_bytes().windows(36).filter_map(|part| Uuid::try_parse_ascii(part).ok());
    guids.any(|it| matches!(it.get_version_num(), 4 | 7) && it.get_variant() == Variant::RFC4122)
}
