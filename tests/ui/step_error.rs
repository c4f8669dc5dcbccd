use actix_web::Result;
use idempotent_actix::{Attempt, idempotent};

async fn read() -> std::io::Result<u32> {
    Ok(1)
}

#[idempotent]
async fn book(attempt: Attempt) -> Result<String> {
    let seat = attempt.step("reserve", read()).await?;
    Ok(seat.to_string())
}
