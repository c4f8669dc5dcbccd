//! A handler finishes, and is saved, however its client goes away.

use std::{
    future::{Ready, ready},
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::Duration,
};

use actix_web::{
    Error, FromRequest, HttpRequest, HttpResponse,
    body::BoxBody,
    dev::{Payload, ServiceRequest, ServiceResponse},
    error::ErrorGatewayTimeout,
    middleware::{Next, from_fn},
    web,
};
use idempotent_actix::{Idempotency, IdempotencyFilter, OnUnknown, idempotent};
use idempotent_tests::app::{Runs, Server};

async fn unprotected(runs: Runs) -> HttpResponse {
    HttpResponse::Created().json(runs.add_and_wait().await)
}

async fn time_out(request: ServiceRequest, next: Next<BoxBody>) -> Result<ServiceResponse, Error> {
    let limit = if request.headers().contains_key("attempt-hasty") { 200 } else { 60_000 };
    let answer = tokio::time::timeout(Duration::from_millis(limit), next.call(request)).await;
    answer.map_err(ErrorGatewayTimeout)?
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Close,
    CloseWithoutHalfClosed,
    Reset,
    Http2Reset,
    Timeout,
}

async fn leaves(way: Way) {
    for path in ["/gated", "/filtered"] {
        let idempotency = Idempotency::memory().on_unknown(OnUnknown::Hold);
        let server = Server::bare(way != Way::CloseWithoutHalfClosed, move |app| {
            let filtered = web::post().to(unprotected).wrap(IdempotencyFilter::new());
            let all = web::scope("").service(crate::gated).route("/filtered", filtered);
            app.app_data(idempotency.clone()).service(all.wrap(from_fn(time_out)));
        });
        let http2 = server.over_http2();
        match way {
            Way::Timeout => {
                drop(server.post(path).key("k").header("attempt-hasty", "1").send().await.is("504"))
            }
            Way::Http2Reset => tokio::select! {
                reply = http2.keyed(path, "k") => panic!("{reply:?}"),
                () = server.runs.reaches(1) => {}
            },
            _ => {
                let raw = server.raw(path, "k", "Content-Length: 0\r\n").await.unwrap();
                server.runs.reaches(1).await;
                if way == Way::Reset {
                    raw.reset();
                }
            }
        }
        // actix goes on with a request whose client has only closed its side, or reset its stream.
        if ![Way::Close, Way::Http2Reset].contains(&way) {
            server.runs.sees_requests_end(1).await;
        }
        server.runs.open_gate();
        assert_eq!(server.keyed(path, "k").await.summary(), "201 replay", "{way:?} at {path}");
        assert_eq!(server.runs.count(), 1);
    }
}

#[tokio::test]
async fn the_handler_runs_once_and_then_replays() {
    let ways = [Way::Close, Way::CloseWithoutHalfClosed, Way::Reset, Way::Http2Reset, Way::Timeout];
    futures::future::join_all(ways.map(leaves)).await;
}

#[tokio::test]
async fn a_guard_that_the_body_never_names_lives_as_long_as_the_body() {
    static DROPPED: AtomicBool = AtomicBool::new(false);
    struct Guard;
    impl Drop for Guard {
        fn drop(&mut self) {
            DROPPED.store(true, SeqCst);
        }
    }
    impl FromRequest for Guard {
        type Error = Error;
        type Future = Ready<Result<Self, Error>>;
        fn from_request(_: &HttpRequest, _: &mut Payload) -> Self::Future {
            ready(Ok(Self))
        }
    }
    #[idempotent]
    async fn guarded(_: Guard, _named: Guard, runs: Runs) -> HttpResponse {
        unprotected(runs).await
    }
    let server = Server::in_memory(|app| _ = app.route("/", web::post().to(guarded)));
    let raw = server.raw("/", "k", "Content-Length: 0\r\n").await.unwrap();
    server.runs.reaches(1).await;
    raw.reset();
    server.runs.sees_requests_end(1).await;
    assert!(!DROPPED.load(SeqCst));
    server.runs.open_gate();
    server.keyed("/", "k").await.is("201 replay");
    assert!(DROPPED.load(SeqCst));
}
