use fastrand::Rng;

use super::*;
use crate::{
    RefusalCode,
    request::{key::Key, value},
};

const JSON: &str = "application/json";
const FORM: &str = "application/x-www-form-urlencoded";

fn in_chunks(
    media: &str,
    body: &[u8],
    size: usize,
    key: Option<&str>,
) -> Result<Fingerprint, Refusal> {
    let mut hasher = BodyHasher::new(Some(media.as_bytes()), None);
    body.chunks(size).for_each(|chunk| hasher.update(chunk));
    let is_key: &dyn Fn(&str) -> bool = &|text| Key::new(key.unwrap()).unwrap().is_spelled(text);
    Fingerprint::of_request(&["/"], "", hasher, key.map(|_| is_key))
}

fn of(media: &str, body: &str) -> Fingerprint {
    in_chunks(media, body.as_bytes(), usize::MAX, None).unwrap()
}

/// Bodies in one group are the same request, and those in different groups are not.
#[track_caller]
fn assert_groups(media: &str, groups: &[&[&str]]) {
    let all =
        || groups.iter().enumerate().flat_map(|(n, group)| group.iter().map(move |it| (n, it)));
    for (a, left) in all() {
        for (b, right) in all() {
            assert_eq!(of(media, left) == of(media, right), a == b, "{left} and {right}");
        }
    }
}

#[test]
fn json_is_compared_by_value() {
    assert_groups(
        "Application/Vnd.Shop+JSON; charset=UTF-8",
        &[
            &[
                r#"{"a":1,"b":{"c":[],"d":"é/"}}"#,
                "{ \"b\": {\"d\":\"\\u00E9\\/\",\r\n\"c\":[ ]}, \"\\u0061\":1 }\n",
            ],
            &[r#"{"a":1,"a":2}"#],
            &[r#"{"a":2,"a":1}"#],
            &[r#"{"A":1}"#],
            &[r#"{"a":1}"#],
            &[r#"{"a":"1"}"#],
            &[r#"{"a":1,"b":null}"#],
            &["[1,2]"],
            &["[2,1]"],
            &["[12]"],
            &["[[1],2]"],
            &[r#"["a","b"]"#],
            &[r#"["a\",\"b"]"#],
            &["\"😀\"", r#""\ud83d\uDE00""#],
            &["{broken"],
            &["{ broken"],
            &[""],
        ],
    );
}

#[test]
fn numbers_are_compared_without_rounding() {
    assert_groups(
        JSON,
        &[
            &["1.1", "1.10", "11e-1", "0.011E+2"],
            &["100", "1e2", "100.0"],
            &["0", "-0", "0.00", "0e9"],
            &["-1.1"],
            &["0.1"],
            &["0.10000000000000000001"],
            &["9007199254740992"],
            &["9007199254740993"],
            &["1e400"],
            &["1e401"],
            &["1e99999999999"],
        ],
    );
}

#[test]
fn forms_keep_the_order_of_fields_with_one_name() {
    assert_groups(
        FORM,
        &[
            &["a=1&b=x+y&a=2", "b=x%20y&a=1&%61=2&"],
            &["a=2&b=x+y&a=1"],
            &["a=x%2By"],
            &["a=x+y"],
            &["a=%FE", "a=%fe"],
            &["a=%FF"],
            &["a=1%26b%3D2"],
            &["a=1&b=2"],
            &["a", "a="],
        ],
    );
}

fn multipart(boundary: &str, parts: &[(&str, &str)], end: &str) -> (String, String) {
    let part = |(name, text): &(&str, &str)| {
        format!("--{boundary}\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{text}\r\n")
    };
    let body = format!("{}--{boundary}--{end}", parts.iter().map(part).collect::<String>());
    (format!("multipart/form-data; boundary=\"{boundary}\""), body)
}

#[test]
fn multipart_ignores_its_boundary_and_the_order_of_names() {
    let hash = |boundary, parts: &[_], end| {
        let (media, body) = multipart(boundary, parts, end);
        of(&media, &body)
    };
    let first = hash("x", &[("a", "1"), ("a", "2"), ("b", "3\r\n-")], "\r\n");
    assert_eq!(first, hash("Much-Longer", &[("b", "3\r\n-"), ("a", "1"), ("a", "2")], ""));
    assert_ne!(first, hash("x", &[("a", "2"), ("a", "1"), ("b", "3\r\n-")], "\r\n"));
    assert_ne!(first, hash("x", &[("a", "1"), ("a", "2"), ("b", "3\r\n")], "\r\n"));
}

#[test]
fn a_compressed_body_is_compared_as_sent() {
    let hash = |body: &'static str| {
        let mut hasher = BodyHasher::new(Some(JSON.as_bytes()), Some(b"gzip"));
        hasher.update(body.as_bytes());
        Fingerprint::of_request(&[], "", hasher, None).unwrap()
    };
    assert_ne!(hash("[1]"), hash("[ 1]"));
}

#[test]
fn a_key_in_the_body_is_left_out_only_where_it_is_unambiguous() {
    let hash = |body: &str, key| in_chunks(JSON, body.as_bytes(), 99, Some(key)).unwrap();
    assert_eq!(hash(r#"{"id":"a","n":5}"#, "a"), hash(r#"{"id":"b","n":5}"#, "b"));
    assert_ne!(hash(r#"{"id":5,"n":5}"#, "5"), hash(r#"{"id":6,"n":6}"#, "6"));
}

#[test]
fn nesting_and_parts_have_limits() {
    let nested = |depth| ["[".repeat(depth), "]".repeat(depth)].concat();
    let code = |media: &str, body: &str| {
        in_chunks(media, body.as_bytes(), 4096, None).err().map(|it| it.code())
    };
    assert_eq!(code(JSON, &nested(128)), None);
    assert_eq!(code(JSON, &nested(129)), Some(RefusalCode::RequestTooLarge));
    assert_eq!(code(JSON, &"{\"a\":".repeat(1 << 18)), Some(RefusalCode::RequestTooLarge));
    for (parts, expected) in [(10_000, None), (10_001, Some(RefusalCode::RequestTooLarge))] {
        let (media, body) = multipart("x", &vec![("a", ""); parts], "");
        assert_eq!(code(&media, &body), expected);
    }
}

/// Spells the value of `seed` in a way that `style` picks.
fn spell(seed: u64, depth: u32, style: &mut Rng) -> String {
    let mut value = Rng::with_seed(seed);
    let space = *style.choice(&["", " ", "\r\n\t"]).unwrap();
    match value.u8(..if depth == 0 { 3 } else { 6 }) {
        0 => format!("{}{}", value.i8(..), style.choice(["", ".0", "e0"]).unwrap()),
        1 => format!(
            "\"{}{}\"",
            style.choice(["a", "\\u0061"]).unwrap(),
            "b".repeat(value.usize(..400))
        ),
        2 => value.choice(["true", "false", "null"]).unwrap().to_owned(),
        kind => {
            let mut items: Vec<_> =
                (0..value.u8(..5)).map(|_| spell(value.u64(..), depth - 1, style)).collect();
            if kind == 3 {
                return format!("[{space}{}]", items.join(","));
            }
            items =
                items.iter().enumerate().map(|(n, it)| format!("\"m{n}\"{space}:{it}")).collect();
            style.shuffle(&mut items);
            format!("{{{}{space}}}", items.join(","))
        }
    }
}

#[test]
fn json_has_one_fingerprint_exactly_when_it_has_one_value() {
    let mut style = Rng::with_seed(2);
    let value = |text: &str| {
        let plain = text.replace(".0", "").replace("e0", "");
        serde_json::from_str::<serde_json::Value>(&plain).unwrap()
    };
    for seed in 0..1500 {
        let [first, same, next] = [seed, seed, seed + 1].map(|seed| spell(seed, 4, &mut style));
        assert_eq!(of(JSON, &first), of(JSON, &same), "seed {seed}");
        assert_eq!(
            of(JSON, &first) == of(JSON, &next),
            value(&first) == value(&next),
            "seed {seed}"
        );
    }
}

#[test]
fn any_bytes_give_one_fingerprint_however_they_are_chunked() {
    let mut random = Rng::with_seed(3);
    let (multipart_type, parts) = multipart("b", &[("z", "1"), ("a", "\r\n--")], "\r\n");
    let samples = [
        (JSON, r#"{"b":[1.50e-3,"\u00e9é\\",true],"a":{"c":null}}"#),
        (FORM, "b=%C3%A9+&a=%"),
        (&multipart_type, &parts),
        ("text/plain", "text"),
    ];
    for _ in 0..20_000 {
        let (media, sample) = *random.choice(&samples).unwrap();
        let mut body = sample.as_bytes().to_vec();
        for _ in 0..random.usize(..4) {
            let (at, other) = (random.usize(..body.len()), random.usize(..body.len()));
            body[at] = if random.bool() { random.u8(..) } else { body[other] };
        }
        body.truncate(random.usize(..body.len() * 2));
        let whole = in_chunks(media, &body, usize::MAX, None).unwrap();
        assert_eq!(in_chunks(media, &body, random.usize(1..9), None).unwrap(), whole, "{body:?}");
    }
}

#[test]
fn credentials_differ_by_everything_but_the_case_of_the_scheme() {
    let hash = |bearer: &[&str], api_key: &[&str]| {
        Fingerprint::of_login(
            bearer.iter().map(|it| it.as_bytes()),
            api_key.iter().map(|it| it.as_bytes()),
        )
    };
    assert_eq!(hash(&["Bearer a"], &[]), hash(&["bearer a"], &[]));
    assert_ne!(hash(&["Bearer a"], &[]), hash(&["Bearer A"], &[]));
    assert_ne!(hash(&["a"], &[]), hash(&["A"], &[]));
    assert_ne!(hash(&["a"], &[]), hash(&[], &["a"]));
    assert_eq!(hash(&[], &[]), None);
}

/// Stored records hold these. If this fails, the change needs a new fingerprint scheme.
#[test]
fn fingerprints_are_pinned() {
    let (media, parts) = multipart("x", &[("b", "2"), ("a", "1")], "\r\n");
    let long =
        format!(r#"{{"z":{{"text":"{}"}},"a":[-1.50,0,100,true,false,null]}}"#, "é".repeat(600));
    let map = std::collections::HashMap::from([("a", 1), ("b", 2)]);
    let fingerprints = [
        of(JSON, &long),
        of(FORM, "b=2&a=x+y"),
        of(&media, &parts),
        of("text/plain", "text"),
        in_chunks(JSON, br#"{"id":"k"}"#, 9, Some("k")).unwrap(),
        Fingerprint::of_request(&["id", "7"], "b=2&a=1", BodyHasher::new(None, None), None)
            .unwrap(),
        Fingerprint::of_login([&b"Bearer t"[..]].into_iter(), [&b"k"[..]].into_iter()).unwrap(),
        Fingerprint::of_value(&(1.5, &map)).unwrap(),
    ];
    let business_key = value::business_key_of(&("invoice", &map)).unwrap().unwrap();
    let hashes = fingerprints.iter().map(|it| blake3::hash(&it.0)).chain([business_key.into()]);
    let starts: Vec<_> = hashes.map(|hash| hash.to_hex()[..16].to_owned()).collect();
    assert_eq!(
        starts.join(" "),
        "fb2b3839ba0cd1ad 989df135ca6075d6 23d0aceea80c2baf b976a1e547d1e87f ae7f8adc91c47137 \
         eb517ee6ab475fc2 bd497981bbed6aaf 78b9dbb78cacf5eb f04f371b794c69ad"
    );
}

#[test]
fn a_huge_body_is_compared_as_sent_whatever_its_chunks() {
    let body = format!("1{}", " ".repeat(MAX_NORMALISED_BYTES)).into_bytes();
    let digest = |content_type: &[u8], cut| {
        let mut hasher = BodyHasher::new(Some(content_type), None);
        hasher.update(&body[..cut]);
        hasher.update(&body[cut..]);
        Fingerprint::of_request(&[], "", hasher, None).unwrap()
    };
    assert_eq!(digest(b"application/json", 9), digest(b"text/plain", 0));
}
