//! What an answer says about the work. Nothing here reads a clock or sends a request.

use super::answer::Answer;
use crate::header::{DECLINED, UNKNOWN};

#[derive(Debug)]
pub(super) enum Verdict {
    Done(Answer),
    Declined(Answer),
    /// No retry would tell more.
    Unknown,
    /// Nothing was done by this try. Send it again.
    Wait,
    /// The work may be under way or done. Send it again.
    Doubt,
    /// It counts only if the other service has stored it, which a replay would show.
    Confirm,
}

/// `is_in_doubt` if an earlier try under this key may have done the work.
pub(super) fn on_answer(answer: &Answer, is_in_doubt: bool) -> Verdict {
    let stored = |first: Answer| match first.status() {
        _ if first.has_outcome(UNKNOWN) => Verdict::Unknown,
        200..=306 | 309..=399 if first.has_outcome(DECLINED) => Verdict::Declined(first),
        200..=306 | 309..=399 => Verdict::Done(first),
        400..=499 if !matches!(first.status(), 408 | 425 | 429) => Verdict::Declined(first),
        _ => Verdict::Unknown,
    };
    if answer.is_replay() {
        return stored(answer.clone());
    }
    if let Some(problem) = answer.problem() {
        match (&*problem.code, problem.original_status) {
            // Of an error that is gone, nobody knows whether it was a no.
            ("response-unavailable", Some(status @ ..400)) => {
                return stored(Answer::original(status, problem.location));
            }
            ("in-progress", _) => return Verdict::Doubt,
            (
                "outcome-unknown"
                | "business-key-conflict"
                | "request-mismatch"
                | "caller-mismatch"
                | "response-unavailable"
                | "stopped"
                | "step-failed"
                | "not-configured"
                | "record-unreadable",
                _,
            ) => return Verdict::Unknown,
            _ => {}
        }
    }
    let is_handlers_no = answer.has_outcome(DECLINED);
    match answer.status() {
        _ if answer.has_outcome(UNKNOWN) => Verdict::Doubt,
        200..=306 | 309..=399 if is_handlers_no && !is_in_doubt => {
            Verdict::Declined(answer.clone())
        }
        200..=299 if !is_handlers_no => Verdict::Done(answer.clone()),
        // A gateway's redirect to its login looks the same as a handler's to its result.
        200..=306 | 309..=399 => Verdict::Confirm,
        425 | 429 => Verdict::Wait,
        // A proxy that gives up may answer 408 or 499. The 409 is `in-progress` in a service's own words.
        408 | 499 | 500.. => Verdict::Doubt,
        409 if answer.retry_after().is_some() => Verdict::Doubt,
        // An expired token or "already paid" says nothing of what the earlier try did.
        400..=499 if is_in_doubt => Verdict::Confirm,
        // A gateway gives these without asking the service, and so does the end of a redirect.
        401 | 403..=405 if !is_handlers_no => Verdict::Confirm,
        400..=499 => Verdict::Declined(answer.clone()),
        _ => Verdict::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_each_answer_means() {
        let plain = |status| Answer::new(status, [("", ""); 0], "");
        let replay = |status| Answer::new(status, [("Idempotent-Replayed", "true")], "");
        let judged = |status, outcome| Answer::new(status, [("Idempotent-Outcome", outcome)], "");
        let refusal = |status, members: &str| {
            let kind = [("Content-Type", "Application/Problem+JSON; charset=utf-8")];
            Answer::new(status, kind, format!("{{\"code\": {members}}}"))
        };
        let gone = |status| {
            refusal(410, &format!(r#""response-unavailable", "original_status": {status}"#))
        };
        #[rustfmt::skip]
        let table = [
            // The answer                                    On a first try, and after one in doubt
            (plain(201),                                     ["Done", "Done"]),
            (plain(303),                                     ["Confirm", "Confirm"]),
            (replay(303),                                    ["Done", "Done"]),
            (plain(307),                                     ["Unknown", "Unknown"]),
            (plain(401),                                     ["Confirm", "Confirm"]),
            (plain(404),                                     ["Confirm", "Confirm"]),
            (judged(404, "declined"),                        ["Declined", "Confirm"]),
            (judged(303, "declined"),                        ["Declined", "Confirm"]),
            (judged(400, "unknown"),                         ["Doubt", "Doubt"]),
            (plain(402),                                     ["Declined", "Confirm"]),
            (replay(402),                                    ["Declined", "Declined"]),
            (plain(409),                                     ["Declined", "Confirm"]),
            (Answer::new(409, [("retry-after", "1")], ""),   ["Doubt", "Doubt"]),
            (plain(429),                                     ["Wait", "Wait"]),
            (plain(502),                                     ["Doubt", "Doubt"]),
            (replay(500),                                    ["Unknown", "Unknown"]),
            (refusal(400, r#""key-invalid""#),               ["Declined", "Confirm"]),
            (refusal(400, r#""out-of-stock""#),              ["Declined", "Confirm"]),
            (refusal(409, r#""in-progress""#),               ["Doubt", "Doubt"]),
            (refusal(409, r#""outcome-unknown""#),           ["Unknown", "Unknown"]),
            (refusal(409, r#""business-key-conflict""#),     ["Unknown", "Unknown"]),
            (refusal(422, r#""caller-mismatch""#),           ["Unknown", "Unknown"]),
            (refusal(422, r#""request-mismatch""#),          ["Unknown", "Unknown"]),
            (refusal(410, r#""stopped""#),                   ["Unknown", "Unknown"]),
            (refusal(424, r#""step-failed""#),               ["Unknown", "Unknown"]),
            (refusal(503, r#""store-unavailable""#),         ["Doubt", "Doubt"]),
            (gone(201),                                      ["Done", "Done"]),
            (gone(402),                                      ["Unknown", "Unknown"]),
        ];
        for (row, (answer, verdicts)) in table.into_iter().enumerate() {
            let name = |is_in_doubt| {
                let verdict = format!("{:?}", on_answer(&answer, is_in_doubt));
                verdict.split('(').next().unwrap().to_owned()
            };
            assert_eq!([false, true].map(name), verdicts, "row {row}");
        }
    }
}
