//! Reads the lines of an export that a person has pasted, from the file or from a spreadsheet.
//!
//! Each line is read alone, so that a stray quote in one hides no other. A spreadsheet may have split
//! a user's text into several cells, so a line is read only at its start, and after its `end` cell.

use actix_web::http::StatusCode;
use csv::ReaderBuilder;
use idempotent_core::{Lookup, adapter::Desk};

/// A spreadsheet copies with tabs, and saves with one of the others.
const SEPARATORS: [char; 3] = ['\t', ';', ','];

/// The last cell that an export fills. It has the attempt's random token, so no user's text does.
pub(super) fn end_of(mark: &str) -> String {
    format!("end-{}", mark.get(..16).unwrap_or_default())
}

pub(super) struct Line<'a> {
    /// Its place among all that was pasted, from 1.
    pub number: usize,
    pub text: &'a str,
}

/// What a person has filled in.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Answer {
    Blank,
    Done {
        status: u16,
        body: String,
    },
    /// It may mean that the work was done, as a body with no status does.
    Unclear,
}

/// Leaves out empty lines, and the one with the columns' names.
pub(super) fn of(pasted: &str) -> impl Iterator<Item = Line<'_>> {
    all_of(pasted).filter(Line::counts)
}

/// The lines with only what is read of them, so with no caller, key or note. Each keeps its number.
pub(super) fn bare(pasted: &str) -> String {
    Vec::from_iter(all_of(pasted).map(|line| line.bare())).join("\n")
}

fn all_of(pasted: &str) -> impl Iterator<Item = Line<'_>> {
    pasted.lines().enumerate().map(|(index, text)| Line { number: index + 1, text })
}

impl Line<'_> {
    fn counts(&self) -> bool {
        self.text.contains(char::is_alphanumeric) && !self.is_head()
    }

    fn bare(&self) -> String {
        let Some((mark, _)) = self.outcome() else {
            return if self.counts() { "damaged".into() } else { String::new() };
        };
        let answer = match self.answer() {
            Answer::Blank => String::new(),
            Answer::Unclear => "unclear".into(),
            Answer::Done { status, body } => format!("{status},\"{}\"", body.replace('"', "\"\"")),
        };
        format!("{mark},{},{answer}", end_of(&mark))
    }

    fn is_head(&self) -> bool {
        self.first_word() == "outcome" && !self.text.contains('@')
    }

    fn first_word(&self) -> String {
        let start = self.text.trim_start_matches(|it: char| !it.is_ascii_alphanumeric());
        start
            .split(|it: char| !it.is_ascii_alphanumeric() && it != '@')
            .next()
            .unwrap_or_default()
            .to_lowercase()
    }

    /// The outcome that it names, with its mark.
    pub fn outcome(&self) -> Option<(String, Lookup)> {
        let mark = self.first_word();
        Desk::from_mark(&mark).map(|lookup| (mark, lookup))
    }

    fn after(&self, word: &str) -> Option<&str> {
        let at = self.text.to_ascii_lowercase().find(word)?;
        self.text.get(at + word.len()..)
    }

    /// What follows its `end` cell, or in a line without one its first.
    pub fn answer(&self) -> Answer {
        let mark = self.first_word();
        let after_end = self.after(&end_of(&mark));
        let rest = after_end.or(self.after(&mark)).unwrap_or_default();
        let is_filled = |it: char| !(it == '"' || it.is_whitespace() || SEPARATORS.contains(&it));
        let Some(start) = rest.find(is_filled) else { return Answer::Blank };
        let gap = &rest[..start];
        let Some(at) = gap.rfind(SEPARATORS) else { return Answer::Unclear };
        let separator = gap.as_bytes()[at];
        let mut reader = ReaderBuilder::new();
        let reader =
            reader.has_headers(false).delimiter(separator).from_reader(&rest.as_bytes()[at + 1..]);
        let cells = reader.into_records().flatten().next().unwrap_or_default();
        if let Some(status) = cells.get(0).and_then(status_in) {
            return Answer::Done { status, body: cells.get(1).unwrap_or_default().trim().into() };
        }
        // Right of `status` and `body`, a person may have columns of their own.
        let is_their_own = after_end.is_some()
            && gap.matches(char::from(separator)).count() > 2
            && !cells.iter().any(|cell| status_in(cell).is_some() || cell.starts_with("end-"));
        if is_their_own { Answer::Blank } else { Answer::Unclear }
    }
}

/// As people and spreadsheets write one: `201`, `201 Created` or `201.00`.
fn status_in(cell: &str) -> Option<u16> {
    let (digits, rest) = cell.trim().split_at_checked(3)?;
    let status =
        digits.parse::<StatusCode>().ok().filter(|it| (200..600).contains(&it.as_u16()))?;
    let is_reason =
        status.canonical_reason().is_some_and(|it| it.eq_ignore_ascii_case(rest.trim()));
    let is_zeros = rest.strip_prefix(['.', ',']).is_some_and(|it| it.bytes().all(|it| it == b'0'));
    (rest.is_empty() || is_reason || is_zeros).then_some(status.as_u16())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_is_read_from_the_file_and_from_a_spreadsheet() {
        const MARK: &str = "0123456789abcdef00000000@0123456789abcdef0123456789abcdef";
        let done = |status, body: &str| Answer::Done { status, body: body.into() };
        let paid = || done(201, r#"{"id":"a;b,c"}"#);
        for (text, expected) in [
            (r#""MARK","27"" monitor","END","201","{""id"":""a;b,c""}""#, paid()),
            ("MARK\t27\" monitor\t\tEND\t201\t{\"id\":\"a;b,c\"}\t", paid()),
            (r#""MARK,""END"","""",""""";201;"{""id"":""a;b,c""}""#, paid()),
            ("MARK\tEND\t201 Created\t{}\tasked on Monday", done(201, "{}")),
            ("MARK;END;201,00;{};499;1", done(201, "{}")),
            ("MARK,204,", done(204, "")),
            ("MARK", Answer::Blank),
            (r#""MARK","note","3","END","","""#, Answer::Blank),
            ("MARK\tLamp, 250, blue\torder;404;x\tEND\t\t", Answer::Blank),
            ("MARK\tEND\t\t\tnot at the provider", Answer::Blank),
            ("MARK\tEND\t\t{}", Answer::Unclear),
            ("MARK\tEND\tpaid\t", Answer::Unclear),
            ("MARK\tEND\t250.50\t{}", Answer::Unclear),
            ("MARK\tEND\t\t\tpaid\t201", Answer::Unclear),
            ("MARK\tEND\t\t\tMARK\tEND", Answer::Unclear),
            ("MARK\ta note\t201\t{}", Answer::Unclear),
        ] {
            let text = &text.replace("MARK", MARK).replace("END", &end_of(MARK));
            assert_eq!(Line { number: 1, text }.answer(), expected, "{text}");
            assert_eq!(Line { number: 1, text: &bare(text) }.answer(), expected, "bare {text}");
        }
    }
}
