use std::{panic::AssertUnwindSafe, rc::Rc};

use actix_web::{FromRequest, Handler, HttpRequest, HttpResponse, dev::Payload};
use futures::{FutureExt, future::LocalBoxFuture};

/// What a `recover` function found out about an attempt whose outcome is unknown.
///
/// The function is async, and takes any extractors that do not read the body. It runs for the
/// retry that meets the unknown outcome, under that retry's lease, and again for each retry after
/// a [`Hold`](Self::Hold). If it panics or an extractor fails, the key is held.
///
/// ```
/// # use actix_web::{HttpResponse, Responder, web};
/// # use idempotent_actix::{Attempt, Recovery, idempotent};
/// # struct Provider;
/// # impl Provider { async fn find(&self, _: &str) -> Result<Option<String>, ()> { Ok(None) } }
/// async fn ask_provider(attempt: Attempt, provider: web::Data<Provider>) -> Recovery {
///     match provider.find(&attempt.derived_key("charge")).await {
///         Ok(Some(receipt)) => Recovery::Replay(HttpResponse::Created().body(receipt)),
///         Ok(None) => Recovery::Rerun,
///         Err(_) => Recovery::Hold,
///     }
/// }
///
/// #[idempotent(on_unknown = "hold", recover = ask_provider)]
/// async fn pay(attempt: Attempt) -> impl Responder {
///     format!("charged with reference {}", attempt.derived_key("charge"))
/// }
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub enum Recovery {
    /// The work was done. Store this response, and give it to every retry.
    Replay(HttpResponse),
    /// The work was not done, or is safe to do again. Run the handler.
    Rerun,
    /// It is still unknown. Answer `outcome-unknown`.
    Hold,
}

type Ask = dyn Fn(HttpRequest) -> LocalBoxFuture<'static, Recovery>;

#[derive(Clone)]
pub(crate) struct Recover(Rc<Ask>);

impl Recover {
    pub fn new<Args: FromRequest + 'static>(
        function: impl Handler<Args, Output = Recovery>,
    ) -> Self {
        Self(Rc::new(move |request| {
            let function = function.clone();
            Box::pin(async move {
                match Args::from_request(&request, &mut Payload::None).await {
                    Ok(arguments) => function.call(arguments).await,
                    Err(error) => {
                        let status = error.into().as_response_error().status_code().as_u16();
                        tracing::error!(status, "an extractor of `recover` failed");
                        Recovery::Hold
                    }
                }
            })
        }))
    }

    pub async fn ask(&self, request: &HttpRequest) -> Recovery {
        AssertUnwindSafe(self.0(request.clone())).catch_unwind().await.unwrap_or(Recovery::Hold)
    }
}
