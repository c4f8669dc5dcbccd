//! Walks valid JSON as text, so that its numbers and escapes stay as they were written.

/// Cuts JSON into pieces that are, by turns, outside a string and a whole string with its quotes.
fn pieces(json: &str) -> impl Iterator<Item = &str> {
    let mut rest = json;
    std::iter::from_fn(move || {
        let length = match rest.as_bytes() {
            [] => return None,
            [b'"', inner @ ..] => {
                let mut escaped = false;
                let is_closing = |&byte: &u8| {
                    let closes = byte == b'"' && !escaped;
                    escaped = byte == b'\\' && !escaped;
                    closes
                };
                inner.iter().position(is_closing).map_or(rest.len(), |at| at + 2)
            }
            _ => rest.find('"').unwrap_or(rest.len()),
        };
        let piece;
        (piece, rest) = rest.split_at(length);
        Some(piece)
    })
}

pub(super) fn depth(json: &str) -> usize {
    let (mut depth, mut deepest) = (0_usize, 0);
    for byte in pieces(json).filter(|piece| !piece.starts_with('"')).flat_map(str::bytes) {
        match byte {
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth = depth.saturating_sub(1),
            _ => {}
        }
        deepest = deepest.max(depth);
    }
    deepest
}

/// Renames every member as `JsonNamingPolicy.CamelCase` would.
pub(super) fn camel_cased(json: &str) -> String {
    let mut out = String::with_capacity(json.len());
    let mut pieces = pieces(json).peekable();
    while let Some(piece) = pieces.next() {
        let is_name = pieces.peek().is_some_and(|next| next.trim_start().starts_with(':'));
        match is_name.then(|| serde_json::from_str::<String>(piece)) {
            Some(Ok(name)) => out.push_str(&serde_json::Value::from(camel_case(&name)).to_string()),
            _ => out.push_str(piece),
        }
    }
    out
}

/// Lowers the leading capitals, but for one that starts the next word: `URLValue` is `urlValue`.
fn camel_case(name: &str) -> String {
    let capitals = name.chars().take_while(|c| c.is_uppercase()).count();
    let starts_word = capitals > 1 && name.chars().nth(capitals).is_some_and(|c| c != ' ');
    let lowered = capitals - usize::from(starts_word);
    name.chars()
        .take(lowered)
        .flat_map(char::to_lowercase)
        .chain(name.chars().skip(lowered))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_member_names_change_case() {
        assert_eq!(
            camel_cased(
                r#"{"OrderId":1.10,"ID":["Aa\":"],"URLValue" :{"\u015Eehir":"B\\"},"x":0}"#
            ),
            r#"{"orderId":1.10,"id":["Aa\":"],"urlValue" :{"şehir":"B\\"},"x":0}"#
        );
    }

    #[test]
    fn brackets_in_strings_are_not_depth() {
        assert_eq!(depth(r#"[{"[[\"[":"{{"},[]]"#), 2);
    }
}
