use actix_web::{Responder, post, web};
use idempotent_actix::idempotent;

type Fields = Vec<(String, String)>;

fn unsigned(fields: &Fields) -> Fields {
    let mut fields = fields.clone();
    fields.retain(|(name, _)| !["signature", "timestamp", "nonce"].contains(&name.as_str()));
    fields.sort_by(|a, b| a.0.cmp(&b.0));
    fields
}

#[post("/payouts")]
#[idempotent(caller = *merchant, fingerprint = (unsigned(&query), unsigned(&form)))]
async fn pay_out(
    merchant: web::ReqData<u64>, // from the middleware that verified the signature
    query: web::Query<Fields>,
    form: web::Form<Fields>,
) -> impl Responder {
    "paid out"
}

#[tokio::test]
async fn a_retry_may_be_signed_afresh_and_may_change_nothing_else() {
    let server = super::serve(|app| _ = app.service(pay_out));
    for (merchant, query, form, expected) in [
        ("1", "to=a&signature=1", "cents=5&unit=eur&nonce=1", "200"),
        ("1", "signature=2&to=a", "nonce=2&unit=eur&cents=5", "200 replay"),
        ("1", "to=b&signature=1", "cents=5&unit=eur&nonce=1", "422 request-mismatch"),
        ("1", "to=a&signature=1", "cents=6&unit=eur&nonce=1", "422 request-mismatch"),
        ("2", "to=a&signature=1", "cents=5&unit=eur&nonce=1", "200"),
    ] {
        let call = server.post(&format!("/payouts?{query}")).key("k").header("User", merchant);
        call.body("application/x-www-form-urlencoded", form).send().await.is(expected);
    }
}
