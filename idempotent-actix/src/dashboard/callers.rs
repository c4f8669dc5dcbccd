//! The values that a typed caller may stand for. `7` and `"7"` are different callers.

use serde_json::Value;

/// A caller of more parts is found by its JSON.
const MOST_PARTS: usize = 4;

pub(super) fn bare(typed: &str) -> &str {
    typed.trim().trim_matches(['"', '\'']).trim()
}

fn of_one(typed: &str) -> Vec<Value> {
    let as_json =
        serde_json::from_str::<Value>(typed).into_iter().chain(serde_json::from_str(bare(typed)));
    let all = as_json.chain([bare(typed).into()]);
    all.filter(|it| !it.is_null() && it != "").collect()
}

/// The text itself, its JSON, and a tuple of what is between its commas.
pub(super) fn readings(typed: &str) -> Vec<Value> {
    let parts = Vec::from_iter(
        typed.trim().trim_matches(['(', ')', '[', ']']).split(',').take(MOST_PARTS + 1),
    );
    let mut tuples = Vec::from_iter((2..=MOST_PARTS).contains(&parts.len()).then(Vec::new));
    for part in parts {
        let longer = |tuple: &Vec<Value>| {
            Vec::from_iter(
                once_each(of_one(part)).into_iter().map(|it| [&tuple[..], &[it]].concat()),
            )
        };
        tuples = tuples.iter().flat_map(longer).collect();
    }
    once_each(of_one(typed).into_iter().chain(tuples.into_iter().map(Value::Array)))
}

/// As [`readings`], also in lower and in upper case.
pub(super) fn in_each_case(typed: &str) -> Vec<Value> {
    once_each(
        [typed.to_owned(), typed.to_lowercase(), typed.to_uppercase()]
            .iter()
            .flat_map(|it| readings(it)),
    )
}

/// Whether a listed caller is one of the readings, in any letter case.
pub(super) fn is_among(readings: &[Value], caller: Option<&Value>) -> bool {
    let lower = |value: &Value| value.to_string().to_lowercase();
    caller.map(lower).is_some_and(|caller| readings.iter().any(|it| lower(it) == caller))
}

pub(super) fn once_each(all: impl IntoIterator<Item = Value>) -> Vec<Value> {
    all.into_iter().fold(Vec::new(), |mut kept, value| {
        kept.extend((!kept.contains(&value)).then_some(value));
        kept
    })
}
