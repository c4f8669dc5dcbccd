//! A download that a spreadsheet opens safely, whichever separator it is set to.

use actix_web::{HttpResponse, http::header};
use csv::{QuoteStyle, Terminator, WriterBuilder};

const FORMULA_STARTS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];

/// A spreadsheet would run a cell that starts like a formula, and round one that is a long number.
/// One that splits at `;` starts a cell after each of those, even within quotes. With no line breaks,
/// each line that is pasted back is one key.
fn cell(text: &str) -> String {
    let guarded = |part: &str| {
        let is_formula = part.trim_start_matches([' ', '"']).starts_with(FORMULA_STARTS);
        if is_formula { format!("'{part}") } else { part.to_owned() }
    };
    let is_number = text.parse::<f64>().is_ok();
    if is_number && !text.parse::<u32>().is_ok_and(|it| it.to_string() == text) {
        return format!("'{text}");
    }
    let line = text.replace(|it: char| it.is_control() || it.is_whitespace(), " ");
    Vec::from_iter(line.split(';').map(guarded)).join(";")
}

/// The first of the `lines` has the columns' names.
pub(super) fn download(file: &str, lines: impl IntoIterator<Item = Vec<String>>) -> HttpResponse {
    // The mark tells a spreadsheet that this is UTF-8.
    let mut sheet = WriterBuilder::new()
        .quote_style(QuoteStyle::Always)
        .terminator(Terminator::CRLF)
        .from_writer(Vec::from("\u{FEFF}"));
    let written =
        lines.into_iter().try_for_each(|line| sheet.write_record(line.iter().map(|it| cell(it))));
    let (Ok(()), Ok(csv)) = (written, sheet.into_inner()) else {
        return HttpResponse::InternalServerError().finish();
    };
    let as_file = (header::CONTENT_DISPOSITION, format!("attachment; filename=\"{file}\""));
    HttpResponse::Ok().content_type("text/csv; charset=utf-8").insert_header(as_file).body(csv)
}
