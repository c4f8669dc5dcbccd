//! `IdempotencyFilter` on a route, a resource, a scope and an app.

use actix_web::{
    App, Error, HttpRequest, HttpResponse,
    body::BoxBody,
    dev::{ServiceRequest, ServiceResponse},
    error::{ErrorBadGateway, ErrorBadRequest},
    middleware::{Next, from_fn},
    test, web,
};
use idempotent_actix::{Attempt, Idempotency, IdempotencyFilter, OnUnknown, Recovery, Remember};
use idempotent_tests::app::{Runs, Server};
use reqwest::Method;

async fn echo(body: String, runs: Runs) -> String {
    assert_ne!(body, "panic");
    format!("{} {body}", runs.add())
}

fn on_route(filter: fn() -> IdempotencyFilter) -> Server {
    Server::in_memory(move |app| _ = app.route("/", web::route().to(echo).wrap(filter())))
}

#[tokio::test]
async fn it_protects_a_route_a_resource_and_a_scope() {
    let server = Server::in_memory(|app| {
        app.route("/route/{id}", web::post().to(echo).wrap(IdempotencyFilter::new()))
            .service(web::resource("/resource/{id}").post(echo).wrap(IdempotencyFilter::new()))
            .service(
                web::scope("/scope")
                    .route("/{id}", web::post().to(echo))
                    .wrap(IdempotencyFilter::new()),
            );
    });
    for (run, place) in (1..).zip(["route", "resource", "scope"]) {
        let send = |id, body| server.post(&format!("/{place}/{id}")).key("k").json(body).send();
        let first = send(1, "[1]").await.is("200");
        assert_eq!(first.text(), format!("{run} [1]"));
        send(1, "[ 1 ]").await.replays(&first);
        send(1, "[2]").await.is("422 request-mismatch");
        send(2, "[1]").await.is("422 request-mismatch");
        server.post(&format!("/{place}/1")).send().await.is("400 key-missing");
    }
}

#[actix_web::test]
async fn on_an_app_it_shares_records_with_the_attribute() {
    let (idempotency, runs) = (Idempotency::memory(), Runs::default());
    let app = || App::new().app_data(idempotency.clone()).app_data(runs.clone());
    let filtered = app().route("/orders", web::post().to(echo)).wrap(IdempotencyFilter::new());
    let filtered = test::init_service(filtered).await;
    let attributed = test::init_service(app().service(crate::order)).await;
    let request = |path| {
        test::TestRequest::post().uri(path).insert_header(("Idempotency-Key", "k")).to_request()
    };
    let first = test::call_and_read_body(&filtered, request("/orders")).await;
    assert_eq!(test::call_and_read_body(&filtered, request("/%6Frders")).await, first);
    assert_eq!(test::call_and_read_body(&attributed, request("/orders")).await, first);
    assert_eq!(test::call_service(&filtered, request("/unknown")).await.status(), 404);
    assert_eq!(runs.count(), 1);
}

#[tokio::test]
async fn safe_methods_and_skipped_requests_pass_through() {
    let server =
        on_route(|| IdempotencyFilter::new().skip(|request| request.query_string() == "skip"));
    for call in
        [server.get("/"), server.get("/").key("k"), server.get("/").key("k"), server.post("/?skip")]
    {
        call.send().await.is("200");
    }
    server.request(Method::DELETE, "/").send().await.is("400 key-missing");
    assert_eq!(server.runs.count(), 4);
}

#[tokio::test]
async fn closures_take_the_place_of_expressions() {
    fn header(name: &'static str) -> impl Fn(&HttpRequest) -> Option<String> {
        move |request| Some(request.headers().get(name)?.to_str().ok()?.to_owned())
    }
    let server = on_route(|| {
        let filter = IdempotencyFilter::new().key(header("id")).caller(header("user"));
        filter.fingerprint(header("sum")).business_key(header("invoice")).operation("pay")
    });
    let send = |[id, user, sum, invoice]: [&str; 4]| {
        let call = server.post("/").header("id", id).header("user", user).header("sum", sum);
        call.header("invoice", invoice).body("text/plain", id).send()
    };
    let first = send(["1", "u", "5", "i"]).await.is("200");
    send(["2", "u", "5", "i"]).await.replays(&first);
    send(["1", "u", "6", "i"]).await.is("422 request-mismatch");
    send(["3", "u", "6", "i"]).await.is("409 business-key-conflict");
    send(["1", "v", "5", "i"]).await.is("200");
}

#[tokio::test]
async fn a_panic_is_a_500_and_goes_to_recover() {
    let server = on_route(|| {
        IdempotencyFilter::new().recover(async |attempt: Attempt| {
            Recovery::Replay(HttpResponse::Accepted().json(attempt.number()))
        })
    });
    let send = || server.post("/").key("k").body("text/plain", "panic").send();
    send().await.is("500");
    assert_eq!(send().await.is("202 replay").text(), "2");
}

#[tokio::test]
async fn an_inner_middleware_error_counts_as_its_status() {
    async fn fails(_: ServiceRequest, _: Next<BoxBody>) -> Result<ServiceResponse, Error> {
        Err(ErrorBadGateway("upstream"))
    }
    let server = Server::in_memory(|app| {
        let route = |filter| web::post().to(echo).wrap(from_fn(fails)).wrap(filter);
        app.route("/hold", route(IdempotencyFilter::new().on_unknown(OnUnknown::Hold)))
            .route("/all", route(IdempotencyFilter::new().remember(Remember::All)));
    });
    for (path, retry) in [("/hold", "409 outcome-unknown"), ("/all", "502 replay")] {
        assert_eq!(server.keyed(path, "k").await.is("502").text(), "upstream");
        server.keyed(path, "k").await.is(retry);
    }
}

#[tokio::test]
async fn an_extractors_error_uses_up_no_key_even_where_errors_are_remembered() {
    use actix_multipart::form::{MultipartForm, text::Text};
    use actix_web::{Route, http::header::Date};
    #[derive(MultipartForm)]
    struct Upload {
        a: Text<u8>,
    }
    #[derive(serde::Deserialize)]
    struct Fields {
        a: u8,
    }
    const FORM: &str = "application/x-www-form-urlencoded";
    const PARTS: &str = "multipart/form-data; boundary=b";
    let part = |name: &str, value: &str| {
        format!("--b\r\nContent-Disposition: form-data; name={name}\r\n\r\n{value}\r\n--b--\r\n")
    };
    let server = Server::in_memory(|app| {
        let mut add = |path, route: Route| {
            app.route(path, route.wrap(IdempotencyFilter::new().remember(Remember::All)));
        };
        add("/json/{id}", web::post().to(async |_: web::Path<u8>, it: web::Json<u8>| it));
        add("/query", web::post().to(async |it: web::Query<Fields>| web::Json(it.a)));
        add("/form", web::post().to(async |it: web::Form<Fields>| web::Json(it.a)));
        add("/text", web::post().to(async |it: String| it));
        add("/date", web::post().to(async |it: web::Header<Date>| it.to_string()));
        add("/parts", web::post().to(async |it: MultipartForm<Upload>| web::Json(*it.a)));
        add("/own", web::post().to(async || Err::<&str, _>(ErrorBadRequest("no"))));
    });
    let (json, text) = ("application/json", "text/plain");
    let good_parts = part("a", "1");
    for (refused, good) in [
        (
            vec![("/json/1", json, "{".into()), ("/json/x", json, "1".into())],
            ("/json/1", json, "1"),
        ),
        (vec![("/query?a=x", text, vec![])], ("/query?a=1", text, "")),
        (vec![("/form", FORM, "a=x".into()), ("/form", text, vec![])], ("/form", FORM, "a=1")),
        (
            vec![
                ("/text", text, vec![0xFF]),
                ("/text", text, vec![b'a'; 300_000]),
                ("/text", "text/plain; charset=none", vec![]),
            ],
            ("/text", text, "a"),
        ),
        (vec![("/date", text, vec![])], ("/date", text, "")),
        (
            vec![
                ("/parts", PARTS, part("b", "1").into()),
                ("/parts", PARTS, part("a", "x").into()),
                ("/parts", "multipart/form-data", vec![]),
                ("/parts", text, vec![]),
            ],
            ("/parts", PARTS, &good_parts),
        ),
    ] {
        for (path, kind, body) in refused {
            let reply = server.post(path).key("k").body(kind, body).send().await;
            assert!(
                matches!(&*reply.summary(), "400" | "404" | "413" | "415"),
                "{path}: {reply:?}"
            );
        }
        let call = server.post(good.0).key("k").header("Date", "Sat, 26 Dec 2026 12:00:00 GMT");
        assert_eq!(call.body(good.1, good.2).send().await.summary(), "200", "{}", good.0);
    }
    server.keyed("/own", "k").await.is("400");
    server.keyed("/own", "k").await.is("400 replay");
}

#[tokio::test]
async fn protecting_a_route_twice_is_refused_and_holds_no_key() {
    let server = Server::in_memory(|app| {
        let inner = web::post().to(echo).wrap(IdempotencyFilter::new());
        let outer = IdempotencyFilter::new().on_unknown(OnUnknown::Hold);
        app.service(web::scope("").service(crate::order).route("/inner", inner).wrap(outer));
    });
    for path in ["/orders", "/orders", "/inner", "/inner"] {
        server.keyed(path, "k").await.is("500 not-configured");
    }
    assert_eq!(server.runs.count(), 0);
}

#[tokio::test]
async fn an_attempt_needs_a_protected_route() {
    let server =
        Server::in_memory(|app| _ = app.route("/", web::post().to(async |_: Attempt| "ran")));
    server.keyed("/", "k").await.is("500 not-configured");
}

#[tokio::test]
async fn a_body_that_a_middleware_took_is_refused_and_not_compared_as_empty() {
    async fn takes(
        _: web::Bytes,
        request: ServiceRequest,
        next: Next<BoxBody>,
    ) -> Result<ServiceResponse, Error> {
        next.call(request).await
    }
    let server = Server::in_memory(|app| {
        app.service(web::scope("").service(crate::order).wrap(from_fn(takes)));
    });
    server.post("/orders").key("k").json("1").send().await.is("500 not-configured");
    server.keyed("/orders", "k").await.is("201");
}
