use std::time::Duration;

use bytes::Bytes;

use super::*;
use crate::{
    RefusalCode,
    request::{checks::Checks, fingerprint::Fingerprint, key::Key, source::Secret, value::Caller},
    store::RecordId,
};

fn id() -> RecordId {
    let key = Key::new("1817D553-4E2F-4D26-AC45-C9BC3FD54646").unwrap();
    RecordId::new("idem", "POST /api/orders".into(), Caller::from_value(&7).unwrap(), key)
}

fn secret() -> Secret {
    id().source().unwrap().secret
}

fn business_id() -> RecordId {
    RecordId::of("idem", id().source().unwrap().business("idem", &[3; 32]))
}

fn checks(credentials: Option<&[u8]>) -> Checks {
    let credentials = credentials.map(|it| Fingerprint(it.to_vec()));
    secret().checks(&Fingerprint(b"R".to_vec()), credentials.as_ref())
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
    let derived = secret().derive("charge", &checks(Some(b"A")));
    assert_eq!(
        format!(
            "{} {} {derived} {}",
            id().name(),
            business_id().name(),
            hex(&secret().mask(&[3; 32])[..4])
        ),
        "idem:GvYpKVwezFpEZbuOwz5cRA idem:AFANe_baqGgMPdGaBlGXQQ 679434ff-612a-4a3b-8e31-25a221083caf 53cd232c"
    );
}

#[test]
fn parts_of_an_identity_cannot_run_into_each_other() {
    let name = |operation: &str, key| {
        RecordId::new("p", operation.into(), Caller::default(), Key::new(key).unwrap()).name()
    };
    assert_ne!(name("ab", "c"), name("a", "bc"));
}

#[test]
fn later_fields_are_kept_unless_critical() {
    let [record, ..] = samples();
    let with = |field: &[u8]| {
        Record::from_bytes([&record.to_bytes()[..31], field, &record.to_bytes()[31..]].concat())
    };
    let later = with(&[0x3F, 1, 8, 0x7F, 2, 9, 9]).unwrap();
    assert_eq!(Record { later: Vec::new(), ..later.clone() }, record);
    assert_eq!(Record::from_bytes(later.to_bytes()).unwrap(), later);
    assert_eq!(later.successor(later.revision, State::Unknown).later, [(0x3F, vec![8].into())]);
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
        for (at, byte) in [(0, 3), (14, 2), (14, 0)] {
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

#[test]
fn a_record_from_csharp_survives_its_bytes() {
    let response = Response::new(201, [], Some("{}".into()));
    let record = Record::new(Revision { token: 0, sequence: 0 }, None, State::Finished(response));
    assert_eq!(Record::from_bytes(record.to_bytes()).unwrap(), record);
}

#[test]
fn the_marks_and_the_origin_are_pinned() {
    let [mut record, ..] = samples();
    let holder = Holder { caller: "7".into(), key: "k".into(), checks: checks(None) };
    let (operation, holder) = ("pay".into(), Some(Box::new(holder)));
    record.origin = Some(Origin { operation, started: 300, business: None, holder });
    record.marks.caller = Some(crate::request::source::caller_mark("idem", "7", &[1; 16]));
    record.marks.handler = Some([5; 6]);
    (record.marks.credentials.earlier, record.marks.parameters) = (Some([6; 6]), Some([7; 8]));
    record.marks.credentials.current = Some([8; 6]);
    record.settled_for = Some(Duration::from_secs(1));
    let added = hex(&record.to_bytes());
    assert_eq!(&added[94..146], "0c060606060606060f060808080808080d080707070707070707");
    assert!(added.contains("410800000000000003e8"), "{added}");
    assert_eq!(&added[62..94], "0a0625f42881f8920b06050505050505");
    assert!(added.contains("401cac02037061790001370"), "{added}");
    assert_eq!(Record::from_bytes(record.to_bytes()).unwrap(), record);
}

#[cfg(feature = "encryption")]
#[test]
fn an_encrypted_record_opens_only_whole_and_under_its_own_name() {
    let keyring: crate::Keyring = "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=".parse().unwrap();
    let open =
        |id: &RecordId, bytes: Vec<u8>| keyring.open(id, &codec::decode(bytes.into())?.sealed?);
    for record in samples() {
        let sealed = keyring.seal(&id(), &record).unwrap().unwrap().to_bytes();
        assert_eq!(open(&id(), sealed.clone()), Some(record));
        assert_eq!(open(&business_id(), sealed.clone()), None);
        for (at, flip) in (0..sealed.len()).flat_map(|at| [1, 2, 3, 0x80].map(|flip| (at, flip))) {
            let mut changed = sealed.clone();
            changed[at] ^= flip;
            let is_clear =
                codec::decode(changed.clone().into()).is_some_and(|it| it.sealed.is_none());
            assert!(!is_clear && open(&id(), changed).is_none(), "byte {at}");
        }
    }
    let golden = "0201020304050607080000000203000000000000000091a7e401610743d0e23a9065794522142c7f\
        a4f91f07d4ebdc706a028bf6a1725d3c50f0d2a555c17547e62cdb1a910bc8b0b827ee6cd5ef8045b81a14d21f40\
        8d70ccc94d72ea348719baf645aad7";
    let byte = |at| u8::from_str_radix(&golden[at..at + 2], 16).unwrap();
    let bytes = (0..golden.len()).step_by(2).map(byte).collect();
    assert_eq!(open(&id(), bytes).as_ref(), Some(&samples()[1]));
}

#[test]
fn a_result_is_kept_for_its_parent_only_if_its_writer_knew_of_parents() {
    let checks = crate::request::checks::Checks { fingerprint: [0; 16], credentials: None };
    let finished = State::Finished(Response::unavailable(200));
    let plain = Record::new(Revision { token: 1, sequence: 1 }, Some(checks), finished);
    let kept = Record { parent: Some([7; 16]), ..plain.clone() };
    let carried_over = Record { later: vec![(14, vec![7; 16].into())], ..plain };
    for (record, is_kept) in [(kept, true), (carried_over, false)] {
        assert_eq!(Record::from_bytes(record.to_bytes()).unwrap().is_kept_for_parent(), is_kept);
    }
}
