//! A replay is the first response, exactly, or else a refusal.

use std::io::{self, Read};

use actix_web::{
    HttpRequest, HttpResponse, Responder, body::BoxBody, http::StatusCode, middleware::Compress,
    post, web,
};
use futures::{StreamExt, stream};
use idempotent_actix::{Idempotency, IdempotencyFilter, idempotent};
use idempotent_tests::app::{Runs, Server};

#[post("/status/{status}")]
#[idempotent]
async fn with_status(status: web::Path<u16>, runs: Runs) -> HttpResponse {
    runs.add();
    let mut response = HttpResponse::build(StatusCode::from_u16(*status).unwrap());
    response
        .insert_header(("Location", "/orders/1"))
        .insert_header(("ETag", "\"v1\""))
        .append_header(("Link", "</b>; rel=next, </c>"))
        .append_header(("Link", "</a>"))
        .insert_header(("X-Raw", &b"caf\xE9"[..]));
    if *status == 204 { response.finish() } else { response.body(vec![0xFF, 0, 0xFE]) }
}

#[tokio::test]
async fn status_headers_and_bytes_come_back_whole() {
    let server = Server::in_memory(|app| _ = app.service(with_status));
    for status in ["200", "201", "202", "204", "303"] {
        let path = format!("/status/{status}");
        let first = server.keyed(&path, status).await.is(status);
        assert_eq!(first.headers.get_all("link").iter().count(), 2);
        server.keyed(&path, status).await.replays(&first);
        let over_http2 = server.over_http2().keyed(&path, status).await;
        assert_eq!((over_http2.is_replay(), &over_http2.body), (true, &first.body));
    }
    assert_eq!(server.runs.count(), 5);
}

struct Receipt(usize);

impl Responder for Receipt {
    type Body = BoxBody;

    fn respond_to(self, request: &HttpRequest) -> HttpResponse {
        let text = format!("run {} at {} ", self.0, request.path()).repeat(200);
        HttpResponse::Accepted().insert_header(("Set-Cookie", "session=s")).body(text)
    }
}

async fn plain_receipt(runs: Runs) -> Receipt {
    Receipt(runs.add())
}

#[idempotent]
async fn receipt(runs: Runs) -> Receipt {
    Receipt(runs.add())
}

#[tokio::test]
async fn cookies_are_replayed_only_on_request() {
    for replay_cookies in [false, true] {
        let idempotency = Idempotency::memory().replay_cookies(replay_cookies);
        let server = Server::start(idempotency, |app| _ = app.route("/", web::post().to(receipt)));
        let first = server.keyed("/", "k").await.is("202");
        let replay = server.keyed("/", "k").await.is("202 replay");
        assert_eq!((first.header("set-cookie"), &first.body), (Some("session=s"), &replay.body));
        assert_eq!(replay.header("set-cookie").is_some(), replay_cookies);
    }
}

#[tokio::test]
async fn compression_follows_each_request_and_not_the_first() {
    let server = Server::in_memory(|app| {
        let scope = |path| web::scope(path).route("/x", web::post().to(plain_receipt));
        app.service(web::resource("/attribute/x").post(receipt).wrap(Compress::default()))
            .service(scope("/outside").wrap(IdempotencyFilter::new()).wrap(Compress::default()))
            .service(scope("/inside").wrap(Compress::default()).wrap(IdempotencyFilter::new()));
    });
    for path in ["/attribute/x", "/outside/x", "/inside/x"] {
        let mut first = server.post(path).key("k").header("Accept-Encoding", "gzip").send().await;
        assert_eq!(first.header("content-encoding").is_some(), path != "/inside/x");
        if first.header("content-encoding").is_some() {
            let packed = std::mem::take(&mut first.body);
            flate2::read::GzDecoder::new(&*packed).read_to_end(&mut first.body).unwrap();
        }
        let replay = server.keyed(path, "k").await.is("202 replay");
        assert_eq!((replay.header("content-encoding"), &replay.body), (None, &first.body));
    }
}

#[post("/stream/{kind}")]
#[idempotent(max_response_bytes = 1000)]
async fn streamed(kind: web::Path<String>, runs: Runs) -> HttpResponse {
    runs.add();
    let chunks =
        |count| stream::repeat_with(|| io::Result::Ok(web::Bytes::from("0123456789"))).take(count);
    let mut response = HttpResponse::Created();
    response.insert_header(("Location", "/reports/1"));
    match kind.as_str() {
        "short" => response.streaming(chunks(3)),
        "long" => response.streaming(chunks(5000)),
        "large" => response.body("0123456789".repeat(5000)),
        "sized" => response.body(actix_web::body::SizedStream::new(50_000, chunks(5000))),
        "endless" => response.streaming(chunks(usize::MAX)),
        "stalls" => response.streaming(chunks(1).chain(stream::pending())),
        "breaks" => {
            response.streaming(chunks(1).chain(stream::iter([Err(io::Error::other("no"))])))
        }
        "cut" => response.body(actix_web::body::SizedStream::new(20, chunks(1))),
        _ => response.streaming(chunks(1).chain(stream::poll_fn(|_| panic!("in a stream")))),
    }
}

async fn is_gone(server: &Server, path: &str) {
    let problem = server.keyed(path, path).await.is("410 response-unavailable").json();
    assert_eq!(
        (&problem["original_status"], &problem["location"]),
        (&201.into(), &"/reports/1".into())
    );
}

#[tokio::test]
async fn a_short_stream_replays_and_a_large_body_is_sent_once() {
    let server = Server::in_memory(|app| _ = app.service(streamed));
    let first = server.keyed("/stream/short", "k").await.is("201");
    assert_eq!(first.body.len(), 30);
    server.keyed("/stream/short", "k").await.replays(&first);
    for path in ["/stream/long", "/stream/large", "/stream/sized"] {
        assert_eq!(server.keyed(path, path).await.is("201").text(), "0123456789".repeat(5000));
        is_gone(&server, path).await;
    }
    assert_eq!(server.runs.count(), 4);
}

#[tokio::test]
async fn a_stream_that_never_ends_is_sent_on_and_never_runs_again() {
    let server =
        Server::start(Idempotency::memory().max_response_ms(100), |app| _ = app.service(streamed));
    for path in ["/stream/endless", "/stream/stalls"] {
        let mut response = server.post(path).key(path).0.send().await.unwrap();
        assert!(response.chunk().await.unwrap().unwrap().starts_with(b"0123456789"));
        drop(response);
        is_gone(&server, path).await;
    }
    assert_eq!(server.runs.count(), 2);
}

#[tokio::test]
async fn a_stream_that_breaks_is_never_a_success() {
    let server = Server::in_memory(|app| _ = app.service(streamed));
    for path in ["/stream/breaks", "/stream/cut", "/stream/panics"] {
        assert!(server.post(path).key(path).try_send().await.is_err(), "{path}");
        is_gone(&server, path).await;
    }
    assert_eq!(server.runs.count(), 3);
}
