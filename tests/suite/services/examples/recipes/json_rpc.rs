use actix_web::{Responder, post, web};
use idempotent_actix::{Idempotency, Job, OnUnknown, Outcome};
use serde_json::{Value, json};

/// Stands in for your methods. `Ok` is a `result` or a final `error`, and `Err` is a breakdown.
async fn dispatch(method: Value, params: Value) -> anyhow::Result<Value> {
    anyhow::ensure!(method == "pay");
    Ok(json!({ "result": { "receipt": uuid::Uuid::new_v4(), "cents": params["cents"] } }))
}

#[post("/rpc")]
async fn rpc(
    user: web::ReqData<u64>,
    idempotency: web::Data<Idempotency>,
    call: web::Json<Value>,
) -> impl Responder {
    let (method, params) = (call["method"].clone(), call["params"].clone());
    let job = Job::new("rpc", &params["key"]).caller(*user).fingerprint((&method, &params));
    let job = job.on_unknown(OnUnknown::Hold);
    let error = |message| json!({ "error": { "code": -32000, "message": message } });
    let mut reply = match idempotency.run(job, async |_| dispatch(method, params).await).await {
        Outcome::Ran(reply) | Outcome::Replayed(reply) => reply,
        Outcome::Refused(refusal) => error(refusal.code().as_str()),
        _ => error("outcome-unknown"),
    };
    reply["jsonrpc"] = "2.0".into();
    reply["id"] = call["id"].clone();
    web::Json(reply)
}

#[tokio::test]
async fn a_retry_gets_the_first_result_under_its_own_id() {
    let server = super::serve(|app| _ = app.service(rpc));
    let call = async |user: &str, id: u8, method: &str, params: Value| {
        let body = json!({ "jsonrpc": "2.0", "id": id, "method": method, "params": params });
        let reply = server.post("/rpc").header("User", user).json(body.to_string()).send().await;
        assert_eq!(reply.json()["id"], id);
        reply.json()
    };
    let params = |cents: u8| json!({ "key": "k", "cents": cents });
    let first = call("1", 1, "pay", params(5)).await;
    assert_eq!(first["result"]["cents"], 5);
    assert_eq!(call("1", 2, "pay", params(5)).await["result"], first["result"]);
    assert_ne!(call("2", 3, "pay", params(5)).await["result"], first["result"]);
    assert_eq!(call("1", 4, "pay", params(6)).await["error"]["message"], "request-mismatch");
    assert_eq!(call("1", 5, "pay", json!({})).await["error"]["message"], "key-missing");
    assert_eq!(call("3", 6, "break", params(5)).await["error"]["message"], "outcome-unknown");
}
