use actix_web::{HttpResponse, Result, cookie::Cookie, error::ErrorInternalServerError, post, web};
use idempotent_actix::{Idempotency, Job, Outcome};
use uuid::Uuid;

#[derive(serde::Deserialize, serde::Serialize)]
struct Checkout {
    form_id: String,
    cart: u64,
}

#[post("/checkout")]
async fn check_out(
    user: web::ReqData<u64>,
    idempotency: web::Data<Idempotency>,
    form: web::Form<Checkout>,
) -> Result<HttpResponse> {
    let job = Job::new("checkout", &form.form_id).caller(*user).fingerprint(&*form);
    let place_order = async |_| anyhow::Ok(Uuid::new_v4());
    let order = match idempotency.run(job, place_order).await {
        Outcome::Ran(order) | Outcome::Replayed(order) => order,
        Outcome::Refused(refusal) => return Err(refusal.into()),
        _ => return Err(ErrorInternalServerError("the order failed")),
    };
    // Every try gets here. With actix-session: `session.insert("last_order", order)?`.
    let last_order = Cookie::build("last_order", order.to_string()).http_only(true).finish();
    Ok(HttpResponse::SeeOther().insert_header(("Location", "/thanks")).cookie(last_order).finish())
}

#[tokio::test]
async fn a_retry_changes_the_session_as_the_first_try_did() {
    let server = super::serve(|app| _ = app.service(check_out));
    let send = |user: &str, cookie: &str, cart: u8| {
        let call = server.post("/checkout").header("User", user).header("Cookie", cookie);
        call.body("application/x-www-form-urlencoded", format!("form_id=f&cart={cart}")).send()
    };
    let first = send("1", "a=1", 1).await.is("303");
    let cookie = first.header("set-cookie").unwrap();
    for sent in ["a=1", cookie.split(';').next().unwrap()] {
        assert_eq!(send("1", sent, 1).await.is("303").header("set-cookie"), Some(cookie));
    }
    assert_ne!(send("2", "a=1", 1).await.is("303").header("set-cookie"), Some(cookie));
    send("1", "a=1", 2).await.is("422 request-mismatch");
}
