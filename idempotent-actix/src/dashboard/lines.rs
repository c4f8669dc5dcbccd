//! Reads the lines of an export that a person has pasted, from the file or from a spreadsheet.
//!
//! Each line is read alone, so that a stray quote in one hides no other.

use csv::ReaderBuilder;
use idempotent_core::{Lookup, adapter::Desk};

/// A spreadsheet copies with tabs, and saves with one of the others.
const SEPARATORS: [u8; 3] = *b"\t;,";

pub(super) struct Line<'a> {
    /// Its place among all that was pasted, from 1.
    pub number: usize,
    pub text: &'a str,
}

/// Leaves out empty lines, and the one with the columns' names.
pub(super) fn of(pasted: &str) -> impl Iterator<Item = Line<'_>> {
    let lines = pasted.lines().enumerate().map(|(index, text)| Line { number: index + 1, text });
    lines.filter(|line| line.text.contains(char::is_alphanumeric) && line.first_word() != "outcome")
}

impl Line<'_> {
    fn first_word(&self) -> String {
        let start = self.text.trim_start_matches(|it: char| !it.is_ascii_alphanumeric());
        start
            .split(|it: char| !it.is_ascii_alphanumeric() && it != '@')
            .next()
            .unwrap_or_default()
            .to_lowercase()
    }

    /// The outcome that it names. Only its start counts, since the rest may be a user's text.
    pub fn outcome(&self) -> Option<(String, Lookup)> {
        let mark = self.first_word();
        Desk::from_mark(&mark).map(|lookup| (mark, lookup))
    }

    /// The status and the body in its last cells.
    pub fn result(&self) -> Option<(String, String)> {
        let is_status = |cell: &str| cell.parse().is_ok_and(|it: u16| (200..600).contains(&it));
        SEPARATORS.into_iter().find_map(|separator| {
            let mut reader = ReaderBuilder::new();
            let reader =
                reader.has_headers(false).delimiter(separator).from_reader(self.text.as_bytes());
            let cells = reader.into_records().next()?.ok()?;
            let mut filled = cells.iter().rev().map(str::trim).skip_while(|cell| cell.is_empty());
            match (filled.next()?, filled.next()?) {
                (body, status) if is_status(status) => Some((status.to_owned(), body.to_owned())),
                (status, _) => is_status(status).then(|| (status.to_owned(), String::new())),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_result_is_read_from_the_file_and_from_a_spreadsheet() {
        let paid = Some(("201", r#"{"id":"a;b,c"}"#));
        for (text, expected) in [
            (r#""m","27"" monitor","201","{""id"":""a;b,c""}""#, paid),
            ("m\t27\" monitor\t\t201\t{\"id\":\"a;b,c\"}\t", paid),
            (r#""m,""x""";201;"{""id"":""a;b,c""}""#, paid),
            ("m,204,", Some(("204", ""))),
            (r#""m","note","3","2026-01-01 10:00:00 UTC","","","""#, None),
        ] {
            let result = Line { number: 1, text }.result();
            assert_eq!(
                result.as_ref().map(|(status, body)| (&**status, &**body)),
                expected,
                "{text}"
            );
        }
    }
}
