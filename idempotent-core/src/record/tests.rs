use super::*;
use crate::{RefusalCode, fingerprint::Fingerprint, key::Key, store::RecordId, value::Caller};

fn id() -> RecordId {
    let key = Key::new("1817D553-4E2F-4D26-AC45-C9BC3FD54646").unwrap();
    RecordId::new("idem".into(), "POST /api/orders".into(), Caller::from_value(&7).unwrap(), key)
}

fn checks(credentials: Option<&[u8]>) -> Checks {
    let credentials = credentials.map(|it| Fingerprint(it.to_vec()));
    id().checks(&Fingerprint(b"R".to_vec()), credentials.as_ref())
}

fn samples() -> [Record; 4] {
    let revision = Revision { token: 0x0102_0304_0506_0708, sequence: 2 };
    let record = |state| Record::new(revision, Some(checks(None)), state);
    let headers: [(_, &[u8]); 3] =
        [("content-type", b"application/json"), ("location", b"/1"), ("x-a", b"b")];
    let finished = |body: Option<Bytes>| record(State::Finished(Response::new(201, headers, body)));
    let running = Record {
        checks: Some(checks(Some(b"A"))),
        attempt: 2,
        hold: true,
        follows_unknown: true,
        retention: Duration::from_secs(1),
        business_key: Some(Box::new([3; 32])),
        steps: vec![Step { name: "s".into(), json: "1".into() }],
        ..record(State::Running)
    };
    [running, finished(Some("{}".into())), finished(None), finished(Some(vec![b'a'; 1024].into()))]
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// What version 1 stored. Every later release must read these.
const GOLDEN: [&str; 4] = [
    "010102030405060708000000023001e28fa066900983711efd22bd189f6a8e\
     010c6fe33bd4fff4cfc8b6d744700204000000020320030303030303030303030303030303030303\
     03030303030303030303030303030403017331060800000000000003e8",
    "010102030405060708000000020301e28fa066900983711efd22bd189f6a8e\
     050e00c90109022f310003782d61016207027b7d",
    "010102030405060708000000020301e28fa066900983711efd22bd189f6a8e\
     050e00c90109022f310003782d6101620900",
    "010102030405060708000000020301e28fa066900983711efd22bd189f6a8e\
     050e00c90109022f310003782d6101620813000004001f610100ffffffe960616161616161",
];

#[test]
fn golden_records_are_read_and_written() {
    for (record, golden) in samples().iter().zip(GOLDEN) {
        // A compressor may improve, so its output is pinned only for reading.
        assert!(
            record.size() > 1024 || hex(&record.to_bytes()) == golden,
            "{}",
            hex(&record.to_bytes())
        );
        let byte = |at| u8::from_str_radix(&golden[at..at + 2], 16).unwrap();
        let bytes: Vec<_> = (0..golden.len()).step_by(2).map(byte).collect();
        assert_eq!(&Record::from_bytes(bytes).unwrap(), record);
    }
}

#[test]
fn names_and_derived_keys_are_pinned() {
    let derived = id().derive(blake3::hash(b"charge").as_bytes(), &checks(Some(b"A")));
    assert_eq!(
        format!(
            "{} {} {derived} {}",
            id().name(),
            id().business(&[3; 32]).name(),
            hex(&id().mask(&[3; 32])[..4])
        ),
        "idem:GvYpKVwezFpEZbuOwz5cRA idem:AFANe_baqGgMPdGaBlGXQQ 679434ff-612a-4a3b-8e31-25a221083caf 53cd232c"
    );
}

#[test]
fn parts_of_an_identity_cannot_run_into_each_other() {
    let name = |operation: &str, key| {
        RecordId::new("p".into(), operation.into(), Caller::default(), Key::new(key).unwrap())
            .name()
    };
    assert_ne!(name("ab", "c"), name("a", "bc"));
}

#[test]
fn later_fields_are_skipped_unless_critical() {
    let [record, ..] = samples();
    let with = |field: &[u8]| {
        Record::from_bytes([&record.to_bytes()[..31], field, &record.to_bytes()[31..]].concat())
    };
    assert_eq!(with(&[0x7F, 2, 9, 9]).unwrap(), record);
    assert!(with(&[0x80, 0]).is_err());
}

#[test]
fn a_later_version_or_scheme_or_a_cut_record_is_unreadable() {
    for record in samples() {
        let bytes = record.to_bytes();
        for length in 0..bytes.len() {
            assert!(
                Record::from_bytes(bytes[..length].to_vec()).is_err(),
                "{length} of {record:?}"
            );
        }
        for (at, byte) in [(0, 2), (14, 2), (14, 0)] {
            let mut changed = bytes.clone();
            changed[at] = byte;
            assert!(Record::from_bytes(changed).is_err());
        }
    }
}

#[test]
fn any_bytes_give_a_record_that_survives_rewriting_or_an_error() {
    let mut random = fastrand::Rng::with_seed(4);
    let samples = samples().map(|record| record.to_bytes());
    for _ in 0..50_000 {
        let mut bytes = random.choice(&samples).unwrap().clone();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..bytes.len());
            let noise: Vec<_> = (0..random.usize(..3)).map(|_| random.u8(..)).collect();
            bytes.splice(at..=at, noise);
        }
        match Record::from_bytes(bytes) {
            Ok(record) => assert_eq!(Record::from_bytes(record.to_bytes()).unwrap(), record),
            Err(error) => assert_eq!(error.code(), RefusalCode::RecordUnreadable),
        }
    }
}
