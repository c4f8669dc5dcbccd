//! A service's store and defaults.

use std::{fmt, sync::Arc, time::Duration};

use actix_web::{HttpRequest, HttpResponse, ResponseError, http::StatusCode, web};
use idempotent_core::{
    AddressError, Engine, MemoryStore,
    adapter::{Trace, refuse, request::Caller},
    store::Store,
};
use serde::Serialize;

#[cfg(feature = "dashboard")]
use crate::seen::Seen;
use crate::{
    credentials::Rule,
    http::{keys, page, refusal::Refusal},
    options::Options,
};

type CallerOf = dyn Fn(&HttpRequest) -> Result<Caller, idempotent_core::Refusal> + Send + Sync;
type Judge = dyn Fn(&HttpResponse) -> StatusCode + Send + Sync;
type Render = dyn Fn(&Refusal, &HttpRequest) -> HttpResponse + Send + Sync;

/// A service's store, and the defaults that its routes override.
///
/// Make one **outside** the `HttpServer::new` closure, so that all workers share it, and give
/// each app a clone as `app_data`, bare or in `web::Data`. A scope may have its own.
///
/// # Panics
/// A [task](Self::task) keeps the store's settings that it was declared with: the prefix, the
/// timeout, encryption, a move, and what is allowed. So a method that changes one panics after that.
#[derive(Clone)]
#[must_use]
pub struct Idempotency {
    pub(crate) settings: Arc<Settings>,
}

#[derive(Clone)]
pub(crate) struct Settings {
    pub engine: Engine,
    pub options: Options,
    pub caller: Option<Arc<CallerOf>>,
    pub credentials_from: Option<Arc<CallerOf>>,
    judge: Option<Arc<Judge>>,
    render: Option<Arc<Render>>,
    pub credentials: Rule,
    /// Those of [`guarding_keys`](Self::guarding_keys) that the value given to `moving_from` had.
    set_on_the_old: Vec<&'static str>,
    /// Where the dashboard looks for a key.
    #[cfg(feature = "dashboard")]
    pub operations: Arc<Seen>,
}

impl Settings {
    /// The names of the settings that are given, and without which a key could run again.
    fn guarding_keys(&self) -> impl Iterator<Item = &'static str> {
        let Options { ttl, business_ttl, on_unknown, remember, .. } = &self.options;
        let settings = [
            ("caller", self.caller.is_some()),
            ("credentials_from", self.credentials_from.is_some()),
            ("judge_by", self.judge.is_some()),
            ("ttl", ttl.is_some()),
            ("business_ttl", business_ttl.is_some()),
            ("on_unknown", on_unknown.is_some()),
            ("remember", remember.is_some()),
        ];
        settings.into_iter().filter_map(|(name, is_set)| is_set.then_some(name))
    }

    /// The status by which a handler's response is taken.
    pub fn status_of(&self, response: &HttpResponse) -> StatusCode {
        match &self.judge {
            Some(judge) if !response.status().is_informational() => judge(response),
            _ => response.status(),
        }
    }

    /// Fails for a default that no request could pass.
    fn check_defaults(&self) -> Result<(), idempotent_core::Refusal> {
        self.options.policy(&Options::UNSET, false).validate()?;
        keys::header_named(self.options.header.as_deref())?;
        self.credentials.check()
    }

    pub fn check_move(&self) -> Result<(), idempotent_core::Refusal> {
        let is_missing = |name: &&&str| self.guarding_keys().all(|own| own != **name);
        match self.set_on_the_old.iter().find(is_missing) {
            Some(name) => Err(refuse::only_on_the_old(name)),
            None => Ok(()),
        }
    }
}

impl Idempotency {
    /// Keeps records in `store`.
    pub fn new(store: impl Store) -> Self {
        Self::on(Engine::new(store))
    }

    fn on(engine: Engine) -> Self {
        let settings = Settings {
            engine,
            options: Options::UNSET,
            caller: None,
            credentials_from: None,
            judge: None,
            render: None,
            set_on_the_old: Vec::new(),
            credentials: Rule::ByName,
            #[cfg(feature = "dashboard")]
            operations: Arc::default(),
        };
        Self { settings: Arc::new(settings) }
    }

    /// Keeps records in the store at `address`: `memory:`, a `redis://`, `postgres://` or
    /// `memcached://` URL, or a StackExchange.Redis or Npgsql connection string. On PostgreSQL it
    /// migrates, and the other stores connect on first use.
    ///
    /// # Errors
    /// If the address is malformed or needs a cargo feature that is off, or the migration fails.
    /// The error names the cause, and never the password.
    pub async fn connect(address: impl AsRef<str>) -> Result<Self, AddressError> {
        Engine::connect(address).await.map(Self::on)
    }

    /// Keeps records in this process, in a [`MemoryStore`].
    pub fn memory() -> Self {
        Self::new(MemoryStore::new())
    }

    /// Keeps records in the Redis at `address`: a URL or a StackExchange.Redis connection
    /// string. It connects on first use.
    ///
    /// # Errors
    /// As [`RedisStore::from_url`](crate::RedisStore::from_url).
    #[cfg(feature = "redis")]
    pub fn redis(address: impl AsRef<str>) -> Result<Self, AddressError> {
        idempotent_core::RedisStore::from_url(address.as_ref()).map(Self::new)
    }

    pub(crate) fn settings_mut(&mut self) -> &mut Settings {
        Arc::make_mut(&mut self.settings)
    }

    fn options_mut(&mut self) -> &mut Options {
        &mut self.settings_mut().options
    }

    /// Keeps services on one store apart, and starts each record's name. Default: `idem`.
    ///
    /// Records made under another prefix are not found, so their keys run again.
    pub fn prefix(mut self, prefix: &str) -> Self {
        self.settings_mut().engine = self.settings.engine.clone().prefix(prefix);
        self
    }

    /// How long one store call may take before it counts as failed. Default: 2000.
    pub fn store_timeout_ms(mut self, milliseconds: u64) -> Self {
        let timeout = Duration::from_millis(milliseconds);
        self.settings_mut().engine = self.settings.engine.clone().store_timeout(timeout);
        self
    }

    /// Accepts a store that may evict records, and with it that an evicted key runs again.
    /// Default: new work on such a store is `not-configured`, and [`ping`](Self::ping) fails.
    pub fn allow_eviction(mut self) -> Self {
        self.settings_mut().engine = self.settings.engine.clone().allow_eviction();
        self
    }

    /// Accepts a store that may lose accepted tasks: a Redis with neither an append-only file nor a
    /// replica, or one that cannot list its keys. Default: `submit` is `not-configured` there.
    pub fn allow_data_loss(mut self) -> Self {
        self.settings_mut().engine = self.settings.engine.clone().allow_data_loss();
        self
    }

    /// Encrypts responses, step results, callers and keys before they reach the store.
    /// Default: off.
    ///
    /// Records in clear text still replay. One that no key opens is `record-unreadable`. The
    /// ASP.NET layout, which C# must read, then answers `not-configured`.
    #[cfg(feature = "encryption")]
    pub fn encrypt_with(mut self, keyring: idempotent_core::Keyring) -> Self {
        self.settings_mut().engine = self.settings.engine.clone().encrypt_with(keyring);
        self
    }

    /// Serves on this store and on `old`'s together, so that the service can move with no second run.
    /// Of `old`, only its store is used. Default: no move.
    ///
    /// 1. Deploy this on every server. That deploy can be rolled back.
    /// 2. Call [`finish_move`](Self::finish_move), until it succeeds.
    /// 3. Deploy the new store alone.
    ///
    /// ```no_run
    /// # use idempotent_actix::Idempotency;
    /// # async fn example() -> anyhow::Result<()> {
    /// let old = Idempotency::connect("redis://cache:6379").await?;
    /// let idempotency = Idempotency::connect("postgres://shop@db/shop").await?.moving_from(old);
    /// # Ok(()) }
    /// ```
    ///
    /// If either store is down, nothing new runs. A step that is skipped, two names for one store, or a
    /// setting on `old` alone is `not-configured`.
    pub fn moving_from(mut self, old: Self) -> Self {
        self.settings_mut().set_on_the_old = old.settings.guarding_keys().collect();
        self.settings_mut().engine =
            self.settings.engine.clone().moving_from(old.settings.engine.clone());
        self
    }

    /// Closes the old store, and brings over all that only it has, each with the time that it has
    /// left. Returns how many records that was. Call it once no server has the old store alone: one
    /// that does refuses new work from then on. The new store serves alone only after this.
    ///
    /// It takes some seconds at least. It can be dropped and called again, also on several servers at once.
    ///
    /// # Errors
    /// If a store fails or a record is unreadable, so that one may be missing, or if work on the old
    /// store alone has not ended within a minute. `not-configured` if the old store cannot list: see
    /// [`finish_move_after_waiting`](Self::finish_move_after_waiting).
    pub async fn finish_move(&self) -> Result<u64, Refusal> {
        self.settings.check_move()?;
        Ok(self.settings.engine.finish_move().await?)
    }

    /// As [`finish_move`](Self::finish_move), for an old store that cannot list. With it you say that
    /// its held keys are settled, and that all its other records have expired.
    ///
    /// # Errors
    /// As `finish_move`, except that the store need not list.
    pub async fn finish_move_after_waiting(&self) -> Result<u64, Refusal> {
        self.settings.check_move()?;
        Ok(self.settings.engine.finish_move_after_waiting().await?)
    }

    /// Takes [`finish_move`](Self::finish_move) back, so that servers may have the old store alone again.
    ///
    /// # Errors
    /// `not-configured` once a server has had the new store alone. Otherwise if a store fails.
    pub async fn reopen_old_store(&self) -> Result<(), Refusal> {
        Ok(self.settings.engine.reopen_old_store().await?)
    }

    /// Says whose key it is, on every route without a `caller` of its own. A `None` or an empty
    /// string is refused. `()` shares keys between all callers, so mind a stray semicolon.
    ///
    /// It is part of each record's name, so keys that were used before it was declared run again. On
    /// live routes, use [`credentials_from`](Self::credentials_from).
    pub fn caller<T: Serialize>(
        mut self,
        caller: impl Fn(&HttpRequest) -> T + Send + Sync + 'static,
    ) -> Self {
        self.settings_mut().caller = Some(Arc::new(move |it| Caller::from_value(&caller(it))));
        self
    }

    /// Says who is calling, on every route that has neither a `caller` nor `credentials` of its own. A
    /// retry with another value is `caller-mismatch`, whatever its headers. A `None`, an empty string or
    /// `()` is refused. Default: a retry must repeat the first request's [headers](Self::credentials).
    ///
    /// Declare it if tokens or cookies refresh between retries. It renames no record, so it is safe to
    /// add to a live service.
    pub fn credentials_from<T: Serialize>(
        mut self,
        value: impl Fn(&HttpRequest) -> T + Send + Sync + 'static,
    ) -> Self {
        let of = move |request: &HttpRequest| Caller::from_credentials(&value(request));
        self.settings_mut().credentials_from = Some(Arc::new(of));
        self
    }

    /// Takes each handler's response as if it had the status that `judge` gives. The client still gets
    /// the real one. Default: its own status.
    ///
    /// A 4xx frees its key, so a service that answers every error with 400 must say which of them may have
    /// done the work.
    ///
    /// ```
    /// # use actix_web::http::StatusCode;
    /// # use idempotent_actix::Idempotency;
    /// let idempotency = Idempotency::memory().judge_by(|response| {
    ///     match response.error().and_then(|error| error.as_error::<std::io::Error>()) {
    ///         Some(_) => StatusCode::INTERNAL_SERVER_ERROR,
    ///         None => response.status(),
    ///     }
    /// });
    /// ```
    pub fn judge_by(
        mut self,
        judge: impl Fn(&HttpResponse) -> StatusCode + Send + Sync + 'static,
    ) -> Self {
        self.settings_mut().judge = Some(Arc::new(judge));
        self
    }

    /// Compares exactly these headers, where a route has no [`caller`](Self::caller). A retry in
    /// which they differ is `caller-mismatch`.
    ///
    /// Default: `Authorization`, cookies, the host name, a forwarded client certificate, and each
    /// header whose name says who is calling, such as `X-User-Id`. With a key that holds no random
    /// GUID, or a business key, every header that is not known to belong to one try.
    pub fn credentials(mut self, headers: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.settings_mut().credentials = Rule::exactly(headers);
        self
    }

    /// Renders refusals your own way. `Retry-After` and `Idempotent-Outcome` are added where they
    /// are due. Default: a short page for a browser, and otherwise `refusal.error_response()`, which
    /// is `application/problem+json`.
    pub fn on_refusal(
        mut self,
        render: impl Fn(&Refusal, &HttpRequest) -> HttpResponse + Send + Sync + 'static,
    ) -> Self {
        self.settings_mut().render = Some(Arc::new(render));
        self
    }

    idempotent_macros::option_setters!();

    /// Checks that new requests can be protected, for a readiness route.
    ///
    /// # Errors
    /// If the store does not take a write in time, or once a drain has begun. `not-configured` for a
    /// setting that no request could pass, such as a TTL of 0.
    pub async fn ping(&self) -> Result<(), Refusal> {
        self.settings.check_defaults()?;
        self.settings.check_move()?;
        Ok(self.settings.engine.ping().await?)
    }

    /// Stops claiming keys and taking tasks, then waits until running work has finished and is saved,
    /// also that whose client has gone. Returns whether they did within `limit`. If not, it cancels the
    /// tasks that do not hold, and takes up to one store timeout more to hand them to other servers.
    ///
    /// Call it **before** the server stops, because actix waits only for connections. From then
    /// on new keys get `store-unavailable`, and finished ones still replay.
    pub async fn drain(&self, limit: Duration) -> bool {
        self.settings.engine.drain(limit).await
    }

    /// Waits for SIGTERM or Ctrl-C, then [drains](Self::drain). Give it to
    /// `HttpServer::shutdown_signal`, with a `limit` below the time that your platform allows.
    pub fn drain_on_signal(&self, limit: Duration) -> impl Future<Output = ()> + Send + use<> {
        let this = self.clone();
        async move {
            if let Err(error) = stop_signal().await {
                tracing::error!(%error, "cannot listen for signals, so nothing will drain");
                return std::future::pending().await;
            }
            this.drain(limit).await;
        }
    }

    pub(crate) fn of(request: &HttpRequest) -> Result<&Self, idempotent_core::Refusal> {
        let wrapped = || request.app_data::<web::Data<Self>>().map(web::Data::get_ref);
        request.app_data().or_else(wrapped).ok_or_else(|| {
            let fix = "add `.app_data(idempotency.clone())` to the App, with an `Idempotency`";
            refuse::not_configured(fix)
        })
    }

    /// The response for a refusal, through the service's hook if it has one.
    pub(crate) fn render(refusal: &Refusal, request: &HttpRequest) -> HttpResponse {
        match Self::of(request).ok().and_then(|this| this.settings.render.as_ref()) {
            Some(render) => refusal.with_headers(render(refusal, request)),
            None if page::is_wanted(request) => page::of(refusal),
            None => refusal.error_response(),
        }
    }

    /// Logs and renders a refusal that leaves through an extractor, where nothing else would.
    pub(crate) fn for_extractor(
        refusal: idempotent_core::Refusal,
        request: &HttpRequest,
    ) -> Refusal {
        Trace { span: tracing::Span::none() }.refused(&refusal);
        let refusal = Refusal::from(refusal);
        let response = Self::render(&refusal, request);
        refusal.rendered_as(response)
    }
}

#[cfg(unix)]
async fn stop_signal() -> std::io::Result<()> {
    use tokio::signal::unix::{SignalKind, signal};
    let mut signals = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
    futures::future::select_all(signals.iter_mut().map(|it| Box::pin(it.recv()))).await;
    Ok(())
}

#[cfg(not(unix))]
async fn stop_signal() -> std::io::Result<()> {
    tokio::signal::ctrl_c().await
}

impl fmt::Debug for Idempotency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Idempotency").field("engine", &self.settings.engine).finish_non_exhaustive()
    }
}
