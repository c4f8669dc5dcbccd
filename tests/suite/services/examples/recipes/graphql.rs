use actix_web::{Responder, post, web};
use idempotent_actix::{Attempt, Disposition, idempotent};
use serde_json::Value;

/// Stands in for your schema.
async fn execute(request: &Value) -> Value {
    request["variables"].clone()
}

#[post("/graphql")]
#[idempotent(required = false, on_unknown = "hold")]
async fn graphql(attempt: Attempt, request: web::Json<Value>) -> impl Responder {
    let response = execute(&request).await;
    let mut errors = response["errors"].as_array().into_iter().flatten();
    if errors.any(|error| error["extensions"]["code"] == "INTERNAL_SERVER_ERROR") {
        attempt.overrule(Disposition::Hold); // a resolver broke off, and may have done its work
    } else if response.get("data").is_none() {
        attempt.overrule(Disposition::Free); // it was turned down before any resolver ran
    }
    web::Json(response)
}

#[tokio::test]
async fn an_error_inside_a_200_frees_holds_or_replays() {
    let server = super::serve(|app| _ = app.service(graphql));
    let error = |code| format!(r#""errors":[{{"extensions":{{"code":"{code}"}}}}]"#);
    for (key, response, retry) in [
        ("done", r#""data":{"pay":1}"#.to_owned(), "200 replay"),
        ("invalid", error("GRAPHQL_VALIDATION_FAILED"), "200"),
        ("declined", format!(r#""data":null,{}"#, error("DECLINED")), "200 replay"),
        (
            "broken",
            format!(r#""data":null,{}"#, error("INTERNAL_SERVER_ERROR")),
            "409 outcome-unknown",
        ),
    ] {
        let call = || server.post("/graphql").json(format!(r#"{{"variables":{{{response}}}}}"#));
        call().send().await.is("200");
        call().key(key).send().await.is("200");
        call().key(key).send().await.is(retry);
    }
}
