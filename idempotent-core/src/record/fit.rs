//! Whether this server's type reads a stored value whole. Another version of the service may have
//! written it, and serde drops in silence a field that it does not know.

use std::{
    collections::{HashMap, HashSet},
    hash::{BuildHasher, Hash, RandomState},
};

use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::results;

/// Each costs one more reading of the whole value. A renamed map has a path for each of its keys.
const MOST_PATHS_TRIED: usize = 64;

/// What is known of whether the servers' type can read a value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Fit {
    #[default]
    Whole,
    /// A server could not read it, and has left it to the others.
    Unreadable,
    /// A server would have dropped a part of it, and has left it to the others.
    Partial,
    /// A person has released it, knowing that a part may be dropped.
    PartialAccepted,
}

impl Fit {
    /// From its stored number.
    pub(super) fn numbered(number: u8) -> Self {
        let all = [Self::Whole, Self::Unreadable, Self::Partial, Self::PartialAccepted];
        all.get(usize::from(number)).copied().unwrap_or_default()
    }

    pub fn is_misfit(self) -> bool {
        matches!(self, Self::Unreadable | Self::Partial)
    }

    /// Reads the value, writes it again, and looks for what is gone. A null says nothing, and may go.
    pub fn of<T: Serialize + DeserializeOwned>(stored: &[u8]) -> Self {
        let Ok(value) = results::read::<T>(stored) else { return Self::Unreadable };
        let write = || serde_json::to_vec(&value).unwrap_or_default();
        let (written, hasher) = (write(), RandomState::new());
        if written == stored {
            return Self::Whole;
        }
        let (Some(before), Some(after)) = (leaves(stored, &hasher), leaves(&written, &hasher))
        else {
            return Self::Partial;
        };
        let (lost, gained) = (without(&before, &after, |it| it), without(&after, &before, |it| it));
        // A field that is gone may have had, by chance, the value that another has by default.
        let has_new_names = || {
            let paths = HashSet::<_>::from_iter(lost.iter().map(|it| it.path));
            let is_read = |path| is_read::<T>(stored, path, &after, &hasher);
            without(&lost, &gained, |it| it.value).is_empty()
                && paths.into_iter().take(MOST_PATHS_TRIED).all(is_read)
        };
        // As a field that encrypts itself is.
        let is_written_afresh =
            || without(&lost, &gained, |it| it.path).is_empty() && write() != written;
        if lost.is_empty() || has_new_names() || is_written_afresh() {
            Self::Whole
        } else {
            Self::Partial
        }
    }
}

/// A string, a number, a boolean, or that a field is there, as two hashes. Its path has no positions, since a set's order varies.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Leaf {
    path: u64,
    value: u64,
}

/// Whether another value at `path` makes the type fail, or give more than its `usual` leaves.
fn is_read<T>(stored: &[u8], path: u64, usual: &[Leaf], hasher: &RandomState) -> bool
where
    T: Serialize + DeserializeOwned,
{
    let read_with_another_value = || {
        let mut json = serde_json::from_slice(stored).ok()?;
        spoil(&mut json, 0, path, hasher);
        leaves(&serde_json::to_vec(&serde_json::from_value::<T>(json).ok()?).ok()?, hasher)
    };
    read_with_another_value().is_none_or(|read| !without(&read, usual, |it| it).is_empty())
}

/// Replaces all that is at `path`. `json` itself is at `own_path`.
fn spoil(json: &mut Value, own_path: u64, path: u64, hasher: &RandomState) {
    match json {
        _ if own_path == path => *json = "another value".into(),
        Value::Array(items) => items.iter_mut().for_each(|it| spoil(it, own_path, path, hasher)),
        Value::Object(fields) => {
            for (name, field) in fields {
                spoil(field, hasher.hash_one((own_path, name)), path, hasher);
            }
        }
        _ => {}
    }
}

fn leaves(json: &[u8], hasher: &RandomState) -> Option<Vec<Leaf>> {
    let (mut leaves, mut to_visit) = (Vec::new(), vec![(0, serde_json::from_slice(json).ok()?)]);
    while let Some((path, value)) = to_visit.pop() {
        match value {
            Value::Null => {}
            Value::Array(items) => to_visit.extend(items.into_iter().map(|item| (path, item))),
            Value::Object(fields) => {
                for (name, field) in fields.into_iter().filter(|(_, field)| !field.is_null()) {
                    let path = hasher.hash_one((path, name));
                    leaves.push(Leaf { path, value: 0 });
                    to_visit.push((path, field));
                }
            }
            // An integer that is read as a float is the same number.
            plain => {
                let value = hasher.hash_one(plain.to_string().trim_end_matches(".0"));
                leaves.push(Leaf { path, value });
            }
        }
    }
    Some(leaves)
}

/// What is left of `leaves`, once each of `others` has taken away one that has the same `key`.
fn without<K: Eq + Hash>(leaves: &[Leaf], others: &[Leaf], key: fn(Leaf) -> K) -> Vec<Leaf> {
    let mut counts = HashMap::<K, usize>::new();
    for &other in others {
        *counts.entry(key(other)).or_default() += 1;
    }
    let is_left = |leaf: &Leaf| match counts.get_mut(&key(*leaf)) {
        Some(count @ 1..) => {
            *count -= 1;
            false
        }
        _ => true,
    };
    leaves.iter().copied().filter(is_left).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde::Deserialize;

    use super::*;

    #[derive(Deserialize, Serialize)]
    struct Order {
        #[serde(alias = "price")]
        cents: f64,
        #[serde(default)]
        tip: u32,
        #[serde(default)]
        seats: BTreeSet<u32>,
        pay: Option<Pay>,
    }

    #[derive(Deserialize, Serialize)]
    #[serde(tag = "by")]
    enum Pay {
        Card {
            #[serde(alias = "digits")]
            last: u32,
            #[serde(default)]
            refunded: bool,
        },
        #[serde(other)]
        Other,
    }

    #[test]
    fn a_value_fits_if_nothing_that_it_says_is_lost() {
        for (stored, expected) in [
            (r#"{"cents":5}"#, Fit::Whole),
            (r#"{"price":5}"#, Fit::Whole),
            (r#"{"cents":5,"seats":[2,1]}"#, Fit::Whole),
            (r#"{"cents":5,"discount":null}"#, Fit::Whole),
            (r#"{"cents":5,"pay":{"by":"Card","last":7}}"#, Fit::Whole),
            (r#"{"cents":5,"pay":{"by":"Card","digits":0}}"#, Fit::Whole),
            (r#"{"cents":5,"pay":{"by":"Card","last":7,"disputed":false}}"#, Fit::Partial),
            (r#"{"cents":5,"hold":{"Fraud":{}}}"#, Fit::Partial),
            (r#"{"cents":5,"allowed":[]}"#, Fit::Partial),
            (r#"{"cents":5,"discount":10}"#, Fit::Partial),
            (r#"{"cents":5,"discount":0}"#, Fit::Partial),
            (r#"{"cents":5,"seats":[1,1]}"#, Fit::Partial),
            (r#"{"cents":5,"pay":{"by":"Card","last":7,"limit":9}}"#, Fit::Partial),
            (r#"{"cents":5,"pay":{"by":"Voucher"}}"#, Fit::Partial),
            (r#"{"cents":"5"}"#, Fit::Unreadable),
        ] {
            assert_eq!(Fit::of::<Order>(stored.as_bytes()), expected, "{stored}");
        }
    }
}
