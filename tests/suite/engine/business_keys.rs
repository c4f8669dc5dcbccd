//! The same work under a new key.

use std::{
    collections::{BTreeSet, BinaryHeap, HashMap, HashSet, VecDeque},
    time::Duration,
};

use actix_web::{HttpResponse, post, web};
use futures::future::join_all;
use idempotent_actix::{
    Attempt, Idempotency, KeyState, Lookup, OnUnknown, RefusalCode, idempotent, testing::TestStore,
};
use idempotent_core::{Engine, Job, Outcome};
use idempotent_tests::{
    app::{Runs, Server},
    client::Reply,
    jobs::summary,
    new_key,
};
use serde::Serialize;
use serde_json::value::RawValue;

#[derive(serde::Deserialize)]
struct Payment {
    id: Option<String>,
    invoice: Option<String>,
    /// The handler runs until its server has had this many requests.
    crowd: Option<usize>,
}

#[post("/pay")]
#[idempotent(business_key = payment.invoice, business_ttl_days = 2, required = false)]
async fn pay(payment: web::Json<Payment>, attempt: Attempt, runs: Runs) -> HttpResponse {
    let run = runs.add();
    runs.sees_requests(payment.crowd.unwrap_or(0)).await;
    HttpResponse::Created().json((run, attempt.derived_key("charge")))
}

#[post("/by-body")]
#[idempotent(key = payment.id, business_key = payment.invoice)]
async fn by_body(payment: web::Json<Payment>, runs: Runs) -> HttpResponse {
    HttpResponse::Created().json(runs.add())
}

pub fn serve(idempotency: Idempotency) -> Server {
    Server::start(idempotency.wait_ms(60_000), |app| _ = app.service((pay, by_body)))
}

async fn send(server: &Server, key: &str, invoice: &str, cents: u32) -> Reply {
    server
        .post("/pay")
        .key(key)
        .json(format!(r#"{{"invoice":"{invoice}","cents":{cents}}}"#))
        .send()
        .await
}

/// Many keys for one invoice at once, half of them for another amount.
pub async fn one_invoice_is_paid_once(server: &Server) {
    let (invoice, runs) = (format!("{{{}}} invoice", new_key()), server.runs.count());
    let keys: Vec<_> = (0..20).map(|_| new_key()).collect();
    let crowd = server.runs.requests() + 60;
    let calls = (0..60).map(|n| {
        let body = serde_json::json!({ "invoice": invoice, "cents": n % 2, "crowd": crowd });
        server.post("/pay").key(&keys[n % 20]).json(body.to_string()).send()
    });
    let (paid, refused): (Vec<_>, Vec<_>) =
        join_all(calls).await.into_iter().partition(|it| it.status == 201);
    assert!(paid.len() == 30 && paid.iter().all(|reply| reply.body == paid[0].body), "{refused:?}");
    assert!(
        refused.iter().all(|reply| reply.summary() == "409 business-key-conflict"),
        "{refused:?}"
    );
    assert_eq!(server.runs.count() - runs, 1);
}

#[tokio::test]
async fn it_holds_under_concurrency() {
    one_invoice_is_paid_once(&serve(Idempotency::memory())).await;
}

#[tokio::test]
async fn the_same_work_replays_and_other_work_conflicts_without_using_up_its_key() {
    let server = serve(Idempotency::memory());
    let first = send(&server, "a", "i-1", 5).await.is("201");
    send(&server, "b", "i-1", 5).await.replays(&first);
    send(&server, "b", "i-2", 5).await.is("422 request-mismatch");
    send(&server, "c", "i-1", 6).await.is("409 business-key-conflict");
    send(&server, "c", "i-2", 6).await.is("201");
    send(&server, "d", "", 5).await.is("400 key-invalid");
    let same = r#"{"invoice":"i-1","cents":5}"#;
    server.post("/pay").json(same).send().await.replays(&first);
    server
        .post("/pay")
        .key("e")
        .header("Authorization", "other")
        .json(same)
        .send()
        .await
        .is("422 caller-mismatch");
    for key in ["f", "g"] {
        server.post("/pay").key(key).json("{}").send().await.is("201");
    }
}

#[tokio::test]
async fn a_new_key_inside_the_body_is_still_the_same_work() {
    let server = serve(Idempotency::memory());
    let send = |id, cents| {
        server
            .post("/by-body")
            .json(format!(r#"{{"id":"{id}","invoice":"i","cents":{cents}}}"#))
            .send()
    };
    let first = send("a", 5).await.is("201");
    send("b", 5).await.replays(&first);
    send("c", 6).await.is("409 business-key-conflict");
}

#[tokio::test]
async fn it_has_a_ttl_of_its_own() {
    let store = TestStore::new();
    let server = serve(Idempotency::new(store.clone()));
    for expected in ["201", "201 replay", "201"] {
        send(&server, "k", "i", 5).await.is(expected);
        store.advance(Duration::from_secs(25 * 3600));
    }
}

#[tokio::test]
async fn a_crash_is_seen_under_every_key_and_settled_for_all() {
    let store = TestStore::new();
    let idempotency = Idempotency::new(store.clone()).on_unknown(OnUnknown::Hold);
    let server = serve(idempotency.clone());
    store.abandon_next_attempt();
    let lost = send(&server, "a", "i", 5).await.is("201");
    for key in ["a", "b", "a"] {
        send(&server, key, "i", 5).await.is("409 outcome-unknown");
    }
    let lookup = Lookup::new("POST /pay", "a");
    assert!(idempotency.resolve(&lookup, HttpResponse::Accepted().finish()).await.unwrap());
    send(&server, "b", "i", 5).await.is("202 replay");
    assert!(idempotency.forget(&lookup).await.unwrap());
    // The provider sees one derived key for the invoice, whichever key it comes under.
    assert_eq!(send(&server, "c", "i", 5).await.is("201").json()[1], lost.json()[1]);
}

#[tokio::test]
async fn a_held_business_key_is_found_after_its_key_has_expired() {
    let store = TestStore::new();
    let idempotency = Idempotency::new(store.clone()).on_unknown(OnUnknown::Hold);
    let server = serve(idempotency.clone());
    store.abandon_next_attempt();
    send(&server, "a", "i", 5).await.is("201");
    store.advance(Duration::from_secs(25 * 3600));
    send(&server, "a", "i", 5).await.is("409 outcome-unknown");
    let lookup = Lookup::business_key("POST /pay", "i");
    assert_eq!(idempotency.status(&lookup).await.unwrap().unwrap().state, KeyState::Unknown);
    assert!(idempotency.resolve(&lookup, HttpResponse::Accepted().finish()).await.unwrap());
    send(&server, "a", "i", 5).await.is("202 replay");
}

#[tokio::test]
async fn a_corrected_request_gets_a_new_derived_key() {
    let store = TestStore::new();
    let server = serve(Idempotency::new(store.clone()));
    let first = send(&server, "a", "i", 5).await.is("201");
    store.advance(Duration::from_secs(72 * 3600));
    assert_ne!(send(&server, "a", "i", 6).await.is("201").json()[1], first.json()[1]);
}

#[tokio::test]
async fn a_value_with_a_part_missing_identifies_nothing() {
    let engine = Engine::new(TestStore::new());
    let (job, partial) = (Job::new("pay", "k"), (7, None::<u32>));
    for (job, code) in [
        (Job::new("pay", partial), RefusalCode::NotConfigured),
        (job.clone().caller(partial), RefusalCode::NotConfigured),
        (job.clone().business_key(partial), RefusalCode::NotConfigured),
        (job.business_key(uuid::Uuid::nil()), RefusalCode::KeyInvalid),
    ] {
        let outcome = engine.run(job, async |_| anyhow::Ok(())).await;
        assert!(matches!(&outcome, Outcome::Refused(it) if it.code() == code), "{outcome:?}");
    }
}

/// What becomes of a job with `value` as its key, caller, fingerprint and business key in turn.
async fn in_each_place(engine: &Engine, value: impl Serialize) -> [&'static str; 4] {
    let run = async |job| summary(&engine.run(job, async |_| anyhow::Ok(())).await);
    [
        run(Job::new("key", &value)).await,
        run(Job::new("caller", 1).caller(&value)).await,
        run(Job::new("fingerprint", 1).fingerprint(&value)).await,
        run(Job::new("business", new_key()).business_key(&value)).await,
    ]
}

const ANOTHER_VALUE: [&str; 4] = ["ran", "ran", "request-mismatch", "ran"];

fn shuffled<C: FromIterator<u32>>(first: u32) -> C {
    let mut seats = Vec::from_iter(first..first + 6);
    fastrand::shuffle(&mut seats);
    C::from_iter(seats)
}

#[tokio::test]
async fn a_collection_with_no_order_is_one_value_wherever_it_is() {
    async fn check<T: Serialize>(make: impl Fn(u32) -> T) {
        let engine = Engine::new(TestStore::new());
        assert_eq!(in_each_place(&engine, make(7)).await, ["ran"; 4]);
        for _ in 0..20 {
            let kind = std::any::type_name::<T>();
            assert_eq!(in_each_place(&engine, make(7)).await, ["replayed"; 4], "{kind}");
        }
        assert_eq!(in_each_place(&engine, make(8)).await, ANOTHER_VALUE);
    }
    #[derive(Serialize)]
    enum Booking {
        Seats { seats: Option<HashSet<u32>> },
    }
    #[derive(Serialize)]
    struct Order {
        #[serde(flatten)]
        by_show: HashMap<u8, HashSet<u32>>,
    }
    struct Labels(HashSet<u32>);
    impl Serialize for Labels {
        fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            serializer.collect_seq(self.0.iter().map(|seat| format!("\"{seat}],")))
        }
    }
    check(shuffled::<HashSet<_>>).await;
    check(shuffled::<BinaryHeap<_>>).await;
    check(|n| ("show", vec![shuffled::<HashSet<_>>(n), shuffled(1)])).await;
    check(|n| Booking::Seats { seats: Some(shuffled(n)) }).await;
    check(|n| Order { by_show: [(1, shuffled(n)), (2, shuffled(1))].into() }).await;
    check(|n| Labels(shuffled(n))).await;
}

#[tokio::test]
async fn a_set_of_seats_is_booked_once() {
    #[post("/book")]
    #[idempotent(business_key = seats.0, caller = seats.0, fingerprint = seats.0)]
    async fn book(seats: web::Json<HashSet<u32>>, runs: Runs) -> String {
        runs.add().to_string()
    }
    let server = Server::in_memory(|app| _ = app.service(book));
    for _ in 0..20 {
        let call = server.post("/book").key(&new_key()).json("[1,2,3,4,5,6]");
        assert_eq!(call.send().await.text(), "1");
    }
}

#[tokio::test]
async fn every_other_value_is_named_by_its_own_json() {
    /// Raw JSON holds no set that could be sorted, so it is named as it is written.
    async fn check(value: impl Serialize) {
        let (engine, json) =
            (Engine::new(TestStore::new()), serde_json::to_string(&value).unwrap());
        in_each_place(&engine, RawValue::from_string(json.clone()).unwrap()).await;
        assert_eq!(in_each_place(&engine, value).await, ["replayed"; 4], "{json}");
    }
    async fn check_also_beside_a_set(value: impl Serialize) {
        check(&value).await;
        check((&value, BinaryHeap::from([1, 1]))).await;
    }
    #[derive(Serialize)]
    enum Kind {
        Unit,
        One(char),
        Two(u8, ()),
        Named { b: Option<u8>, a: [u8; 0] },
    }
    check_also_beside_a_set(vec![3, 1, 2]).await;
    check_also_beside_a_set((VecDeque::from([3, 1]), BTreeSet::from([9, 10]))).await;
    check_also_beside_a_set(vec![HashSet::from([2]), HashSet::new(), HashSet::from([1])]).await;
    check_also_beside_a_set((0.1_f32, 1e21, -0.0, u128::MAX, i128::MIN, "\"\n\u{e9}", c"ba")).await;
    check_also_beside_a_set(RawValue::from_string("[2, 1.10]".into()).unwrap()).await;
    check_also_beside_a_set([Kind::Two(1, ()), Kind::One('"'), Kind::Unit]).await;
    check_also_beside_a_set(Kind::Named { b: None, a: [] }).await;
    check_also_beside_a_set((HashMap::from([(2, 1), (10, 2)]), HashMap::from([(true, 1)]))).await;

    let engine = Engine::new(TestStore::new());
    in_each_place(&engine, [vec![1, 2]]).await;
    assert_eq!(in_each_place(&engine, [vec![2, 1]]).await, ANOTHER_VALUE);
}
