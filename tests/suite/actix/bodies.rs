//! Extractors see the body as they would without the attribute.

use std::io::Write;

use actix_multipart::Multipart;
use actix_web::{HttpResponse, Responder, Result, error::InternalError, post, web};
use futures::TryStreamExt;
use idempotent_actix::idempotent;
use idempotent_tests::{
    app::{Runs, Server},
    new_key,
};

#[post("/json")]
#[idempotent]
async fn json(body: web::Json<String>, runs: Runs) -> impl Responder {
    format!("{} {}", runs.add(), body.len())
}

#[post("/maybe")]
#[idempotent]
async fn maybe(body: Option<web::Json<String>>, runs: Runs) -> impl Responder {
    format!("{} {}", runs.add(), body.is_some())
}

#[post("/form")]
#[idempotent]
async fn form(body: web::Form<Vec<(String, String)>>) -> impl Responder {
    body.len().to_string()
}

#[post("/bytes")]
#[idempotent]
async fn bytes(body: web::Bytes) -> impl Responder {
    body
}

#[post("/string")]
#[idempotent]
async fn string(body: String) -> impl Responder {
    body
}

#[post("/payload")]
#[idempotent(max_request_bytes = 1 << 20)]
async fn payload(body: web::Payload, runs: Runs) -> Result<impl Responder> {
    runs.add();
    Ok(body.to_bytes().await?.iter().map(|&byte| u64::from(byte)).sum::<u64>().to_string())
}

#[post("/untouched")]
#[idempotent(fingerprint = (), max_request_bytes = 1)]
async fn untouched(body: web::Payload) -> Result<impl Responder> {
    Ok(body.to_bytes().await?.len().to_string())
}

#[post("/multipart")]
#[idempotent]
async fn multipart(mut body: Multipart) -> Result<impl Responder> {
    let mut length = 0;
    while let Some(mut field) = body.try_next().await? {
        while let Some(chunk) = field.try_next().await? {
            length += chunk.len();
        }
    }
    Ok(length.to_string())
}

fn routes(app: &mut web::ServiceConfig) {
    let config = web::JsonConfig::default().limit(10 << 20).error_handler(|error, _| {
        InternalError::from_response(error, HttpResponse::ImATeapot().finish()).into()
    });
    app.service((json, maybe, form, bytes, string, payload, untouched, multipart, crate::order))
        .service(web::scope("/roomy").app_data(config).service(json));
}

fn json_text(length: usize) -> String {
    format!("\"{}\"", "a".repeat(length))
}

#[tokio::test]
async fn every_extractor_gets_the_body_and_the_body_is_compared() {
    let server = Server::in_memory(routes);
    for (path, media, body, other, answer) in [
        ("/json", "application/json", "\"abc\"", "\"abd\"", "1 3"),
        ("/form", "application/x-www-form-urlencoded", "a=1&b=2", "a=1&b=3", "2"),
        ("/bytes", "application/octet-stream", "abc", "abd", "abc"),
        ("/string", "text/plain", "abc", "abc ", "abc"),
        ("/payload", "text/plain", "abc", "", "294"),
    ] {
        let send = |body| server.post(path).key("k").body(media, body).send();
        let first = send(body).await.is("200");
        assert_eq!(first.text(), answer);
        send(other).await.is("422 request-mismatch");
        send(body).await.replays(&first);
    }
}

#[tokio::test]
async fn multipart_replays_with_a_new_boundary() {
    let server = Server::in_memory(routes);
    let send = |boundary: &str, fill: &str| {
        let head = "Content-Disposition: form-data; name=\"file\"; filename=\"a\"";
        let body =
            format!("--{boundary}\r\n{head}\r\n\r\n{}\r\n--{boundary}--\r\n", fill.repeat(1 << 20));
        server
            .post("/multipart")
            .key("k")
            .body(&format!("multipart/form-data; boundary={boundary}"), body)
            .send()
    };
    let first = send("one", "a").await.is("200");
    assert_eq!(first.text(), "1048576");
    send("another", "a").await.replays(&first);
    send("one", "b").await.is("422 request-mismatch");
}

#[tokio::test]
async fn the_extractors_own_limits_and_errors_stand_and_use_up_no_key() {
    let server = Server::in_memory(routes);
    let send = |path, key, body| server.post(path).key(key).json(body).send();
    send("/json", "a", "{".to_owned()).await.is("400");
    send("/json", "a", json_text(1 << 20)).await.is("200");
    send("/roomy/json", "b", "{".to_owned()).await.is("418");
    send("/roomy/json", "b", json_text(5 << 20)).await.is("200");
    // Over `max_request_bytes`, which limits only what no extractor has read.
    send("/roomy/json", "c", json_text(9 << 20)).await.is("200");
    let raw =
        server.raw("/json", "d", "Content-Type: application/json\r\nContent-Length: 3000000\r\n");
    assert!(raw.await.unwrap().read_to_end().await.starts_with("HTTP/1.1 413"));
    assert_eq!(server.runs.count(), 3);
}

#[tokio::test]
async fn a_gzipped_body_reaches_its_extractor_and_replays() {
    let server = Server::in_memory(routes);
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(json_text(5000).as_bytes()).unwrap();
    let packed = encoder.finish().unwrap();
    let send =
        || server.post("/json").key("k").header("Content-Encoding", "gzip").json(&packed).send();
    let first = send().await;
    assert_eq!(first.text(), "1 5000");
    send().await.replays(&first);
}

#[tokio::test]
async fn chunking_changes_nothing() {
    let server = Server::in_memory(routes);
    for path in ["/json", "/payload", "/orders"] {
        for (length, chunk) in [(1 << 10, 7), (40 << 10, 999), ((1 << 20) - 2, 70_001)] {
            let (key, body) = (new_key(), json_text(length));
            let first = server.post(path).key(&key).json(&body).send().await;
            let head = "Content-Type: application/json\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n";
            let mut raw = server.raw(path, &key, head).await.unwrap();
            for piece in body.as_bytes().chunks(chunk) {
                raw.write([format!("{:x}\r\n", piece.len()).as_bytes(), piece, b"\r\n"].concat())
                    .await;
            }
            raw.write("0\r\n\r\n").await;
            let replay = raw.read_to_end().await;
            assert!(
                replay.contains("idempotent-replayed") && replay.ends_with(&first.text()),
                "{replay}"
            );
        }
    }
}

#[tokio::test]
async fn an_upload_that_is_cut_short_claims_nothing() {
    use tokio::io::AsyncWriteExt;
    let server = Server::in_memory(routes);
    for (round, path) in ["/json", "/maybe", "/payload", "/orders"].into_iter().enumerate() {
        let head = "Content-Type: application/json\r\nContent-Length: 100\r\n";
        let mut closed = server.raw(path, "k", head).await.unwrap();
        closed.write("\"ab").await;
        closed.0.shutdown().await.unwrap();
        assert!(!closed.read_to_end().await.starts_with("HTTP/1.1 2"));
        let mut reset = server.raw(path, "k", head).await.unwrap();
        reset.write("\"ab").await;
        server.runs.sees_requests(3 * round + 2).await;
        reset.reset();
        server.runs.sees_requests_end(3 * round + 2).await;
        let whole = server.post(path).key("k").json("\"abc\"").send().await;
        assert!(whole.status < 300 && !whole.is_replay(), "{whole:?}");
    }
    assert_eq!(server.runs.count(), 4);
}

#[tokio::test]
async fn an_oversized_body_is_refused_before_it_is_sent_and_nothing_hangs() {
    let server = Server::in_memory(routes);
    let declared = server.raw("/orders", "k", "Content-Length: 99999999999\r\n").await.unwrap();
    assert!(declared.read_to_end().await.contains("request-too-large"));

    let mut chunked = server.raw("/payload", "k", "Transfer-Encoding: chunked\r\n").await.unwrap();
    chunked.write(format!("100001\r\n{}\r\n0\r\n\r\n", "a".repeat(0x100001))).await;
    // The server either answers the next request or closes the connection.
    let _ = chunked.head("/orders", "next", "Content-Length: 0\r\nConnection: close\r\n").await;
    assert!(chunked.read_to_end().await.contains("request-too-large"));

    server.post("/payload").key("k").json("1").send().await.is("200");
    assert_eq!(server.post("/untouched").key("k").json(json_text(98)).send().await.text(), "100");
}

#[tokio::test]
async fn json_that_is_too_deep_is_refused_and_harms_no_record() {
    let server = Server::in_memory(routes);
    let send = |body: String| server.post("/orders").key("k").json(body).send();
    let first = send("[]".into()).await.is("201");
    let refusal = send("[".repeat(1 << 20)).await.is("413 request-too-large");
    assert!(refusal.text().contains("128 levels"));
    send("[ ]".into()).await.replays(&first);
}
