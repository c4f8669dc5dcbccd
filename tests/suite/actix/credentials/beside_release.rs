//! 0.2.0 compares its own mark of the credentials, and writes no other.

use idempotent_tests::{app::Server, redis::Redis};

use super::{routes, send};

/// A filter's record has no handler's mark, so the credentials' marks are its first fields.
const EARLIER_MARK: std::ops::Range<usize> = 31..39;

/// Requests, with the field that 0.2.0 writes for each.
const PINNED: [(&str, &str); 6] = [
    ("X-Team-Id: 1\nX-Mandant: 1", "0c064809a1de08e5"),
    (
        "X-User-Id: 1\nX-Appengine-User-Ip: 1\nX-Auth-Nonce: 1\nCookie: s=1; _ga=1; _dd_s_v2=1",
        "0c06a5977bb8ee68",
    ),
    ("Authorization: Bearer 1\nCookie: session=1\nHost: Shop.Example:80", "0c062aaac34e0015"),
    (
        "Authorization: Signature keyId=\"a\",signature=\"1\"\nForwarded: for=a\nX-Original-Host: b",
        "0c06704e76cb2f4a",
    ),
    (
        "X-Forwarded-Client-Cert: Hash=1;Subject=\"CN=a\";DNS=a\nX-Forwarded-Host: a\nX-Original-Host: b",
        "0c06fba0b2058c32",
    ),
    (
        "X-SSL-Client-S-DN: a\nX-SSL-Client-I-DN: b\nX-Forwarded-User: a\nX-Forwarded-Access-Token: 1",
        "0c06daa946190977",
    ),
];

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn its_mark_is_written_as_it_writes_it() {
    let redis = Redis::start().await;
    let server = Server::start(redis.idempotency(), routes);
    let mut marks = Vec::new();
    for (lines, _) in PINNED {
        send(&server, "/filtered", "k", lines).await.is("201");
        let name = redis.keys().await.remove(0);
        let record: Vec<u8> = redis.query(&["GET", &name]).await;
        marks.push(String::from_iter(record[EARLIER_MARK].iter().map(|it| format!("{it:02x}"))));
        redis.query::<usize>(&["DEL", &name]).await;
    }
    assert_eq!(marks, PINNED.map(|(_, mark)| mark));
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn its_record_is_replayed_to_those_whom_it_would_replay_it_to() {
    let redis = Redis::start().await;
    let server = Server::start(redis.idempotency(), routes);
    let lines = "X-Mandant: 1\nCookie: s=1\nAuthorization: Signature keyId=a,signature=1";
    let first = send(&server, "/filtered", "k", lines).await.is("201");
    let name = redis.keys().await.remove(0);
    let drop_newer_mark = "local it = redis.call('GET', KEYS[1]) \
        redis.call('SET', KEYS[1], it:sub(1, 39) .. it:sub(48), 'EX', 600) return it:byte(40)";
    assert_eq!(redis.query::<u8>(&["EVAL", drop_newer_mark, "1", &name]).await, 15);

    send(&server, "/filtered", "k", lines).await.replays(&first);
    for (from, to) in [("s=1", "s=2"), ("signature=1", "signature=2")] {
        send(&server, "/filtered", "k", &lines.replace(from, to)).await.is("422 caller-mismatch");
    }
}
