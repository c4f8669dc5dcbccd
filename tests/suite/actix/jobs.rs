//! Jobs on the service's own store, and results that come back bit for bit.

use std::{
    borrow::Cow,
    collections::{HashMap, HashSet},
    fmt::Debug,
    time::Duration,
};

use actix_web::{HttpResponse, Result, post, web};
use idempotent_actix::{
    Advice, Attempt, Idempotency, Job, KeyState, Lookup, MemoryStore, Outcome, RefusalCode,
    idempotent,
};
use idempotent_core::Engine;
use idempotent_tests::{
    app::{Runs, Server},
    jobs::summary,
    logs::Logs,
    until,
};
use serde::{Deserialize, Serialize, Serializer, de::DeserializeOwned};
use serde_json::{Value, json};

#[actix_web::test]
async fn a_job_is_on_the_services_store_and_prefix_and_need_not_be_send() {
    let store = MemoryStore::new();
    let (idempotency, lookup) =
        (Idempotency::new(store.clone()).prefix("shop"), Lookup::new("a", 1));
    assert_eq!(idempotency.result::<u8>(&lookup).await.unwrap(), None);
    let local = std::rc::Rc::new(7_u8);
    let outcome = idempotency.run(Job::new("a", 1), async move |_| anyhow::Ok(*local)).await;
    assert_eq!((summary(&outcome), outcome.advice()), ("ran", Advice::Acknowledge));
    assert_eq!(idempotency.result::<u8>(&lookup).await.unwrap(), Some(7));
    let wrong = idempotency.result::<String>(&lookup).await.unwrap_err();
    assert_eq!(wrong.code(), RefusalCode::RecordUnreadable);
    let engine = Engine::new(store).prefix("shop");
    let repeat = engine.run(Job::new("a", 1), async |_| anyhow::Ok(8_u8)).await;
    assert!(matches!(repeat, idempotent_core::Outcome::Replayed(7)));
}

#[post("/batch")]
async fn batch(idempotency: web::Data<Idempotency>, runs: Runs) -> String {
    let work = async move |_| anyhow::Ok(runs.add_and_wait().await);
    summary(&idempotency.run(Job::new("item", 1), work).await).to_owned()
}

#[post("/accept")]
#[idempotent]
async fn accept(idempotency: web::Data<Idempotency>, runs: Runs) -> HttpResponse {
    runs.add_and_wait().await;
    actix_web::rt::spawn(idempotency.run(Job::new("item", 1), async |_| {
        tokio::task::yield_now().await;
        anyhow::Ok(1)
    }));
    HttpResponse::Accepted().finish()
}

fn serve() -> (Idempotency, Server) {
    let idempotency = Idempotency::memory();
    let data = web::Data::new(idempotency.clone());
    let server =
        Server::bare(true, move |app| _ = app.app_data(data.clone()).service((batch, accept)));
    (idempotency, server)
}

#[tokio::test]
async fn a_job_outlives_its_client_and_a_drain_waits_for_it() {
    let (idempotency, server) = serve();
    let client = server.raw("/batch", "k", "Content-Length: 0\r\n").await.unwrap();
    server.runs.reaches(1).await;
    client.reset();
    server.runs.sees_requests_end(1).await;
    assert!(!idempotency.drain(Duration::from_millis(50)).await);
    server.runs.open_gate();
    assert!(idempotency.drain(Duration::from_secs(60)).await);
    assert_eq!(server.post("/batch").send().await.text(), "replayed");
}

#[tokio::test]
async fn a_drain_admits_the_job_behind_a_202_and_no_other() {
    let (idempotency, server) = serve();
    let drain = async {
        server.runs.reaches(1).await;
        assert!(!idempotency.drain(Duration::ZERO).await);
        assert_eq!(server.post("/batch").send().await.text(), "store-unavailable");
        server.runs.open_gate();
        assert!(idempotency.drain(Duration::from_secs(60)).await);
        idempotency.status(&Lookup::new("item", 1)).await.unwrap().unwrap().state
    };
    let (reply, state) = tokio::join!(server.keyed("/accept", "k"), drain);
    assert_eq!((reply.status, state), (202, KeyState::Succeeded));
}

#[actix_web::test]
async fn floats_come_back_bit_for_bit_from_steps_and_jobs() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut prices = vec![245.44444444444446, -0.0, f64::MIN_POSITIVE, f64::MAX, 5e-324];
    prices.extend((0..1000).map(|_| f64::from(random.u32(..1_000_000)) / 900.0));
    prices.extend((0..1000).map(|_| f64::from_bits(random.u64(..))).filter(|it| it.is_finite()));
    let bits = |prices: &[f64]| Vec::from_iter(prices.iter().map(|price| price.to_bits()));
    let idempotency = Idempotency::memory();
    for (given, expected) in [(prices.clone(), "failed"), (vec![], "ran"), (vec![], "replayed")] {
        let work = async move |attempt: Attempt| {
            let saved: Vec<f64> = attempt.step("price", async { anyhow::Ok(given) }).await?;
            anyhow::ensure!(attempt.number() > 1);
            Ok(saved)
        };
        let outcome = idempotency.run(Job::new("price", 1), work).await;
        assert_eq!(summary(&outcome), expected);
        if let Outcome::Ran(again) | Outcome::Replayed(again) = outcome {
            assert!(bits(&again) == bits(&prices), "{expected} with other bits");
        }
    }
    // A feature of `serde_json` that mended this would also change the service's own parsing.
    assert_ne!(serde_json::from_str::<f64>("245.44444444444446").unwrap(), prices[0]);
}

#[actix_web::test]
async fn a_job_whose_result_cannot_be_read_back_never_runs_again() {
    let (idempotency, logs) = (Idempotency::memory(), Logs::capture());
    for expected in ["ran", "response-unavailable"] {
        let bare = idempotency.run(Job::new("a", 1), async |_| anyhow::Ok(f64::INFINITY)).await;
        let optional =
            idempotency.run(Job::new("b", 1), async |_| anyhow::Ok(Some(f32::NAN))).await;
        assert_eq!([summary(&bare), summary(&optional)], [expected; 2]);
        assert_eq!(bare.advice(), Advice::Acknowledge);
    }
    let is_error = |line: &&str| line.contains("ERROR") && line.contains("NaN or an infinity");
    assert_eq!(logs.text().lines().filter(is_error).count(), 2);
}

#[tokio::test]
async fn a_step_whose_result_cannot_be_read_back_fails_and_holds_its_key() {
    #[post("/price")]
    #[idempotent]
    async fn price(attempt: Attempt, runs: Runs) -> Result<String> {
        let work = async { Result::<_>::Ok(runs.add() as f64 / 0.0) };
        Ok(attempt.step("price", work).await?.to_string())
    }
    let server = Server::in_memory(|app| _ = app.service(price));
    server.keyed("/price", "k").await.is("500 not-configured");
    server.keyed("/price", "k").await.is("409 outcome-unknown");
    assert_eq!(server.runs.count(), 1);
}

/// What becomes of the retry of a job that gave `value`, and of one whose step gave it.
async fn retries<T>(value: T) -> [&'static str; 2]
where
    T: Serialize + DeserializeOwned + Clone + PartialEq + Debug,
{
    let (engine, mut last) = (Engine::new(MemoryStore::new()), [""; 2]);
    for _ in 0..2 {
        let job = engine.run(Job::new("job", 1), async |_| anyhow::Ok(value.clone())).await;
        if let idempotent_core::Outcome::Replayed(again) = &job {
            assert_eq!(*again, value);
        }
        let step = engine.run(Job::new("step", 1), async |attempt| {
            assert_eq!(attempt.step("step", async { anyhow::Ok(value.clone()) }).await?, value);
            anyhow::ensure!(attempt.number() > 1);
            Ok(())
        });
        last = [summary(&job), summary(&step.await)];
    }
    last
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
enum Either<A, B> {
    First(A),
    Second(B),
}

#[tokio::test]
async fn a_result_that_would_come_back_as_another_value_fails_as_nan_does() {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Coupon(Option<u8>);
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Receipt {
        #[serde(skip_deserializing)]
        cents: u8,
    }
    let as_nan = ["response-unavailable", "outcome-unknown"];
    assert_eq!(retries(f64::NAN).await, as_nan);
    assert_eq!(retries(Some(None::<u8>)).await, as_nan);
    assert_eq!(retries(Some(())).await, as_nan);
    assert_eq!(retries(Some(Value::Null)).await, as_nan);
    assert_eq!(retries(HashMap::from([(1, vec![(1, Some(Coupon(None)))])])).await, as_nan);
    assert_eq!(retries(Receipt { cents: 5 }).await, as_nan);
    assert_eq!(retries([Either::<u32, u64>::Second(1)]).await, as_nan);
    assert_eq!(retries([Either::<f64, u64>::Second(1)]).await, as_nan);
    assert_eq!(retries([Either::<Option<u8>, Coupon>::Second(Coupon(Some(1)))]).await, as_nan);
    assert_eq!(retries(Either::<String, String>::Second("declined".into())).await, as_nan);

    let (engine, lookup) = (Engine::new(MemoryStore::new()), Lookup::new("job", 1));
    let refusal = engine.resolve(&lookup, [Some(())]).await.unwrap_err();
    assert_eq!(refusal.code(), RefusalCode::NotConfigured);
}

#[tokio::test]
async fn a_result_that_comes_back_the_same_is_kept() {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Patch {
        #[serde(default, skip_serializing_if = "Option::is_none", deserialize_with = "present")]
        name: Option<Option<u8>>,
        #[serde(serialize_with = "by_hand")]
        seats: HashSet<u32>,
        #[serde(flatten)]
        rest: HashMap<String, Value>,
    }
    fn present<'a, D: serde::Deserializer<'a>>(from: D) -> Result<Option<Option<u8>>, D::Error> {
        Option::deserialize(from).map(Some)
    }
    fn by_hand<S: Serializer>(seats: &HashSet<u32>, to: S) -> Result<S::Ok, S::Error> {
        Vec::from_iter(seats).serialize(to)
    }
    /// Written differently each time, as an encrypted field is.
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[serde(from = "(u64, u8)", into = "(u64, u8)")]
    struct Salted(u8);
    impl From<Salted> for (u64, u8) {
        fn from(salted: Salted) -> Self {
            (fastrand::u64(..), salted.0)
        }
    }
    impl From<(u64, u8)> for Salted {
        fn from((_, value): (u64, u8)) -> Self {
            Self(value)
        }
    }
    let (kept, seats) = (["replayed", "ran"], HashSet::from_iter(0..50));
    let prices = HashMap::<_, _>::from_iter((0..50).map(|n| (n, f64::from(n) * 245.4 / 900.0)));
    let rest = HashMap::from_iter((0..9).map(|n| (n.to_string(), json!([n, -1, 0.5, null]))));
    assert_eq!(retries(((), None::<()>, Some(Some(1)), Value::Null, u128::MAX)).await, kept);
    assert_eq!(retries((seats.clone(), prices, 0.1_f32)).await, kept);
    assert_eq!(retries(Patch { name: Some(None), seats, rest }).await, kept);
    assert_eq!(retries(Either::<u8, String>::Second("null".into())).await, kept);
    assert_eq!(retries(Cow::Borrowed("paid")).await, kept);
    assert_eq!(retries(Salted(1)).await, kept);
    assert_eq!(retries((Salted(1), Some(()))).await[0], "response-unavailable");
}

#[tokio::test]
async fn the_batch_example_repeats_no_item_and_finishes_its_export_after_sigterm() {
    let mut service = crate::start_example("batch", &[]).await;
    let client = service.client.clone();
    let labels = async |parcels| client.post("/api/labels").json(parcels).send().await.json();
    let first = labels(r#"[{"id":"a","grams":1},{"id":"b","grams":2}]"#).await;
    let second = labels(r#"[{"id":"b","grams":2},{"id":"a","grams":9}]"#).await;
    assert!(first[1]["label"].is_string() && second[0] == first[1]);
    assert_eq!(second[1]["error"], "request-mismatch");

    let accepted = client.keyed("/api/exports", "e").await.is("202");
    client.keyed("/api/exports", "e").await.replays(&accepted);
    let status = async || client.get(accepted.header("location").unwrap()).send().await.text();
    until("it runs", async || status().await.contains("running")).await;
    until("it is done", async || status().await.contains(".csv")).await;

    client.keyed("/api/exports", "last").await.is("202");
    drop((accepted, client));
    service.process.signal("TERM");
    until("it exports", async || service.process.lines_with("Exported").len() == 2).await;
    until("it exits", async || service.process.has_exited()).await;
}
