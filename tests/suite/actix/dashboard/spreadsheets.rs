//! An export on its way through a spreadsheet, and back.

use std::{path::Path, process::Command};

use super::{
    truth::{open, send, text},
    *,
};

const NOTES: [&str; 6] =
    ["27\" monitor, 250, blue", "=1+1", "x;=1+1;y", "two\n=1+1\nlines", "a\t=1+1", "\"quoted"];

/// A dashboard with one held key for each note, its service, and their export.
async fn with_held_keys() -> (Server, Server, String) {
    #[actix_web::post("/pay")]
    #[idempotent_actix::idempotent(on_unknown = "hold", note = &*note)]
    async fn pay(note: String) -> actix_web::HttpResponse {
        actix_web::HttpResponse::BadGateway().finish()
    }
    let (idempotency, _, dashboard) = start();
    let service = Server::start(idempotency, |app| _ = app.service(pay));
    for key in 0..NOTES.len() {
        retry(&service, key).await.is("502");
        idempotent_tests::pause(2).await;
    }
    let csv = text(&dashboard, &[("view", "export")]).await;
    (dashboard, service, csv)
}

async fn retry(service: &Server, key: usize) -> Reply {
    service.post("/pay").key(&format!("key-{key}")).body("text/plain", NOTES[key]).send().await
}

/// Gives the page that reviews the lines, and the one with the result.
async fn paste(dashboard: &Server, action: &str, lines: &str) -> [String; 2] {
    let form = [("action", action), ("outcome", lines), ("content_type", "application/json")];
    let review = send(dashboard, &encoded(&form)).await.is("200").text();
    let result = send(dashboard, &filled_in(&review, "")).await.is("200").text();
    [review, result]
}

#[tokio::test]
async fn each_pasted_line_gets_a_result_and_select_all_ticks_each_key() {
    let (dashboard, _service, csv) = with_held_keys().await;
    assert_eq!(
        text(&dashboard, &[("ticked", "true")]).await.matches(" checked>").count(),
        NOTES.len()
    );
    let marks = Vec::from_iter(csv.lines().skip(1).map(|line| &line[1..58]));
    let lines = [
        format!("{}\t27\" monitor\tend-{}\t\t\tnot charged", marks[0], &marks[0][..16]),
        format!("{}\t\"unclosed\tend-{}", marks[1], &marks[1][..16]),
        format!("1.5E+24{}", &marks[2][24..]),
        marks[3][..40].to_owned(),
        marks[4].to_uppercase(),
        marks[0].to_owned(),
        format!("{}\t201\t{{}}", marks[5]),
    ];
    let [_, result] = paste(&dashboard, "review", &lines.join("\r\n")).await;
    assert!(result.contains("Released 3 of 7"), "{result}");
    let count = |text| result.matches(text).count();
    assert_eq!(["is damaged", "same key as line 1", "seems to be done"].map(count), [2, 1, 1]);
}

#[tokio::test]
async fn a_line_that_may_say_that_it_was_charged_is_not_released() {
    let (dashboard, service, csv) = with_held_keys().await;
    let answers = ["201,{},asked", "201 Created,{}", "201.00,{}", ",{}", "paid,", ",,,paid,201"];
    let fill = |(line, answer): (&str, _)| {
        format!("{}{answer}\n", line.strip_suffix("\"\",\"\"").unwrap())
    };
    let lines = String::from_iter(csv.lines().skip(1).zip(answers).map(fill));
    let review = send(&dashboard, &encoded(&[("outcome", &lines)])).await.text();
    assert!(review.contains("Release 0 of 6"), "{review}");
    let [_, result] = paste(&dashboard, "review-results", &lines).await;
    assert!(result.contains("Resolved 3 of 6"), "{result}");
    retry(&service, 0).await.is("201 replay");
    retry(&service, 3).await.is("409 outcome-unknown");
}

#[tokio::test]
async fn a_review_has_an_address_that_then_shows_its_result_and_keeps_no_note() {
    let (dashboard, _service, csv) = with_held_keys().await;
    let pasted = dashboard.post(PATH).body(FORM, encoded(&[("outcome", &csv)])).send().await;
    let address = pasted.is("303").header("location").unwrap().to_owned();
    let review = open(&dashboard, &address).await.text();
    assert!(review.contains("Release 6 keys?"), "{review}");
    let kept = after(&review, "name=\"outcome\" value=\"");
    assert!(csv.contains("monitor") && !kept.contains("monitor") && !kept.contains("key-"));
    assert_eq!(after(&review, "name=\"approved\" value=\""), "2 3 4 5 6 7");
    assert!(!review.contains("release-all"), "0.2.0 would take this form, and release each line");
    send(&dashboard, &filled_in(&review, "")).await.is("200");
    assert!(open(&dashboard, &address).await.text().contains("Released 6 of 6"));
}

#[tokio::test]
async fn lines_that_are_too_long_to_keep_are_settled_all_the_same() {
    let (dashboard, service, csv) = with_held_keys().await;
    let body = format!("[{}1]", " ".repeat(300_000));
    let filled = |line: &str| format!("{},201,{body}\n", &line[1..58]);
    let lines = String::from_iter(csv.lines().skip(1).map(filled));
    let [_, result] = paste(&dashboard, "review-results", &lines).await;
    assert!(result.contains("Resolved 6 of 6"), "{result}");
    assert_eq!(retry(&service, 5).await.is("201 replay").text(), body);
}

/// Opens a CSV with one separator, and saves it with another. Both are ASCII codes.
fn through_libreoffice(folder: &Path, csv: &str, [read_at, written_with]: [u8; 2]) -> String {
    std::fs::write(folder.join("held.csv"), csv).unwrap();
    let converted = Command::new("soffice")
        .arg(format!("-env:UserInstallation=file://{}/profile", folder.display()))
        .args(["--headless", &format!("--infilter=CSV:{read_at},34,76,1"), "--convert-to"])
        .arg(format!("csv:Text - txt - csv (StarCalc):{written_with},34,76,1"))
        .args(["--outdir", "saved", "held.csv"])
        .current_dir(folder)
        .output();
    assert!(converted.unwrap().status.success());
    std::fs::read_to_string(folder.join("saved/held.csv")).unwrap()
}

#[tokio::test]
#[ignore = "needs LibreOffice: use tests/run"]
async fn through_libreoffice_no_formula_runs_and_the_lines_settle_their_keys() {
    let folder = tempfile::tempdir().unwrap();
    assert_eq!(
        through_libreoffice(folder.path(), "x;=1+1;y\n", *b";;").split(';').nth(1),
        Some("2")
    );
    for separators in [*b",\t", *b";;"] {
        let (dashboard, service, csv) = with_held_keys().await;
        let saved = through_libreoffice(folder.path(), &csv, separators);
        assert_eq!(saved.matches("=1+1").count(), 4, "{saved}");
        let (lines, between) = (Vec::from_iter(saved.lines()), char::from(separators[1]));
        let [_, released] = paste(&dashboard, "review", &lines[..3].join("\n")).await;
        assert!(released.contains("Released 2 of 2"), "{released}");

        let filled = |(key, line): (usize, &&str)| {
            format!("{line}{between}201{between}{{\"charge\": {key}}}\n")
        };
        let charged = String::from_iter(lines[1..].iter().enumerate().skip(2).map(filled));
        let [review, resolved] = paste(&dashboard, "review-results", &charged).await;
        assert!(
            review.contains("Will get 201") && resolved.contains("Resolved 4 of 4"),
            "{resolved}"
        );
        for key in 2..NOTES.len() {
            assert_eq!(retry(&service, key).await.is("201 replay").json()["charge"], key);
        }
    }
}
