//! Each way to take a body: unprotected, with the attribute, and behind the filter.

use actix_web::{Result, web};
use futures::TryStreamExt;
use idempotent_actix::{IdempotencyFilter, idempotent};
use serde::de::IgnoredAny;

macro_rules! handlers {
    ($module:ident $(, $attribute:meta)?) => {
        mod $module {
            use super::*;

            $(#[$attribute])?
            async fn json(_body: web::Json<IgnoredAny>) -> &'static str {
                "read"
            }

            $(#[$attribute])?
            async fn form(_body: web::Form<IgnoredAny>) -> &'static str {
                "read"
            }

            $(#[$attribute])?
            async fn bytes(_body: web::Bytes) -> &'static str {
                "read"
            }

            $(#[$attribute])?
            async fn payload(body: web::Payload) -> Result<&'static str> {
                Ok(body.try_for_each(async |_| Ok(())).await.map(|()| "read")?)
            }

            $(#[$attribute])?
            async fn nothing() -> &'static str {
                "unread"
            }

            pub fn scope(path: &str) -> actix_web::Scope {
                web::scope(path)
                    .app_data(web::FormConfig::default().limit(2 << 20))
                    .route("/Json", web::post().to(json))
                    .route("/Form", web::post().to(form))
                    .route("/Bytes", web::post().to(bytes))
                    .route("/Payload", web::post().to(payload))
                    .route("/nothing", web::post().to(nothing))
            }
        }
    };
}

handlers!(bare);
handlers!(protected, idempotent);

pub fn routes(app: &mut web::ServiceConfig) {
    app.service(bare::scope("/stalled/none"))
        .service(protected::scope("/stalled/attribute"))
        .service(bare::scope("/stalled/filter").wrap(IdempotencyFilter::new()));
}
