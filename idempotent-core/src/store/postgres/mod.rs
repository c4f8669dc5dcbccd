//! Records in PostgreSQL: one row each.

mod address;
mod commit;
mod errors;
mod idle;
mod index;
mod pools;
mod queue;
mod slice;
mod sql;
pub(crate) mod transaction;

use std::{
    fmt, io,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use sqlx::{Connection, FromRow, PgConnection, PgPool, Row};
use tokio::time::Instant;

use self::{
    address::Handshake,
    errors::{HIDDEN_ROWS, explain, is_version_1_certificate},
    pools::{Lane, Pools},
    queue::{Queues, Statement},
    slice::Slice,
    sql::Write,
    transaction::Transactions,
};
use super::{
    Action, Call, Listed, Listing, Reply, Store, StoreError, Terms, Wanted, address::AddressError,
    async_trait, within,
};
use crate::runtime;

/// Each time this many rows have been added, one batch of expired ones is deleted.
const PURGE_EVERY: u32 = 256;
const PURGE_BATCH: u32 = 4 * PURGE_EVERY;
const PURGE_LIMIT: Duration = Duration::from_secs(600);

/// The advisory lock that keeps two servers from migrating at once: "idempote" in ASCII.
const MIGRATION_LOCK: i64 = 0x6964_656d_706f_7465;

/// Keeps records in PostgreSQL, where a handler's own writes can commit with its result.
///
/// It uses the tables `idempotent_records`, `idempotent_index` and `idempotent_schema` on the pool's
/// search path. For its own calls it opens up to as many connections again as the pool has, and at most 16, with
/// the pool's settings and hooks. A `Transaction` takes one of the pool's.
///
/// - Its own connections live on the library's own thread, so neither a busy pool nor a blocked worker
///   starves a lease. A row that an open transaction has locked delays only its own key.
/// - A connection that has been idle for a second is tested before it is used, since a firewall may have
///   dropped it. After a failover, those to a server that has become read-only are replaced.
/// - It deletes up to 1024 expired rows for each 256 that it adds.
///
/// # Addresses
///
/// `connect` reads an address as libpq or Npgsql does. Where that leaves a setting out, libpq's variable
/// has the same effect, or gives the same error: `PGSSLMODE`, `PGREQUIRESSL`, `PGSSLCRL`, `PGSERVICE` and the like.
///
/// | Settings | Effect |
/// |---|---|
/// | `sslmode=require` or `no-verify`, `ssl=true` | TLS, with any certificate |
/// | `sslrootcert` or `Root Certificate`, with `require`, `verify-ca` or `verify-full` | Only that file's issuers are trusted. The default is `~/.postgresql/root.crt`, if it exists. It needs Unix |
/// | `verify-full` with no such file, `sslrootcert=system` | The system's issuers, and the host's name |
/// | `channel_binding=require`, as in Neon's URLs | The same as `verify-full`, which keeps out the same impostor |
/// | `options`, `Search Path`, `Timezone`, `application_name` | Set on each connection |
/// | `keepalives_idle`, `Keepalive` and their kin | The server sends the probes |
/// | `connect_timeout`, `Timeout`, and Npgsql's pool sizes and lifetimes | Set on the pool |
/// | Those that tune the other client, such as `Multiplexing` | Ignored |
/// | Several hosts, revocation lists (also `~/.postgresql/root.crl` beside a root certificate), an encrypted key, GSS, `require_auth`, `service`, `passfile`, or a name that is unknown | An error that names the setting |
///
/// To be verified, a server's certificate must be of X.509 version 3, and for `verify-full` it must have the
/// host's name in `subjectAltName`. Otherwise the error says what to reissue. Where nothing is verified,
/// version 1 connects too, on Unix.
///
/// A pool of your own is sqlx's, which reads fewer of these settings, takes no version 1 certificate, and
/// trusts the system's issuers beside yours.
#[derive(Clone)]
pub struct PostgresStore(Arc<Inner>);

struct Inner {
    queues: Arc<Queues>,
    transactions: Transactions,
    added: AtomicU32,
}

impl PostgresStore {
    /// The SQL of each migration, in order, for a migration tool of your own. Later
    /// releases only append to it. The files are in this crate's `migrations` folder.
    pub const MIGRATIONS: &[&str] = &[
        include_str!("../../../migrations/0001_idempotent_records.sql"),
        include_str!("../../../migrations/0002_idempotent_index.sql"),
        include_str!("../../../migrations/0003_private_tables.sql"),
    ];

    /// A store on the service's own pool. Call [`migrate`](Self::migrate) before its first use.
    pub fn new(pool: PgPool) -> Self {
        let queues = Queues::new(Pools::new(pool));
        let transactions = Transactions::new(queues.clone());
        Self(Arc::new(Inner { queues, transactions, added: AtomicU32::new(0) }))
    }

    /// Applies the [`MIGRATIONS`](Self::MIGRATIONS) that are missing. Every server may call it
    /// at start-up.
    ///
    /// # Errors
    /// If PostgreSQL cannot be reached or refuses the change.
    pub async fn migrate(&self) -> Result<(), sqlx::Error> {
        migrate(&mut *self.0.queues.pools.service.acquire().await?).await
    }

    /// sqlx refuses a version 1 certificate even where it verifies nothing, which the relay does not.
    pub(super) async fn connect(address: &str) -> Result<Self, AddressError> {
        match Self::connect_by(address, Handshake::BySqlx).await {
            Err(error) if is_version_1_certificate(&error) => {
                Self::connect_by(address, Handshake::ByRelay).await
            }
            connected => connected,
        }
    }

    /// Migrates on a connection of its own, so that no cause is hidden behind the pool's timeout.
    async fn connect_by(address: &str, handshake: Handshake) -> Result<Self, AddressError> {
        let (pool, session) = address::pool(address, handshake)?;
        let set_up = async {
            let connect = async {
                PgConnection::connect_with(&pool.connect_options()).await.map_err(explain)
            };
            let mut connection = within(pool.options().get_acquire_timeout(), connect).await?;
            session.start(&mut connection).await.map_err(explain)?;
            migrate(&mut connection).await.map_err(StoreError::unavailable)?;
            connection.close().await.map_err(explain)
        };
        set_up.await.map_err(AddressError::unreachable)?;
        Ok(Self::new(pool))
    }

    /// Deletes up to `limit` expired rows, and returns how many. Expired rows are ignored at once.
    ///
    /// The store does this by itself as it adds rows. Call it from a schedule if responses must
    /// also leave the disk while the service is idle.
    ///
    /// # Errors
    /// If PostgreSQL cannot be reached.
    pub async fn purge(&self, limit: u32) -> Result<u64, sqlx::Error> {
        self.purge_within(limit, PURGE_LIMIT).await.map_err(|it| io::Error::other(it).into())
    }

    async fn purge_within(&self, most: u32, limit: Duration) -> Result<u64, StoreError> {
        let query = move || sqlx::query(sql::PURGE).bind(i64::from(most));
        let rows = self.0.queues.query(Lane::NewWork, limit, query).await?;
        rows.first().map_or(Ok(0), |row| row.try_get(0)).map(i64::cast_unsigned).map_err(explain)
    }

    fn purge_if_due(&self, limit: Duration) {
        if self.0.added.fetch_add(1, Relaxed).is_multiple_of(PURGE_EVERY)
            && let Ok(keeper) = runtime::keeper()
        {
            let store = self.clone();
            keeper.spawn(async move {
                if let Err(error) = store.purge_within(PURGE_BATCH, limit.saturating_mul(5)).await {
                    tracing::warn!(error = error.to_string(), "could not purge expired records");
                }
            });
        }
    }
}

async fn migrate(connection: &mut PgConnection) -> Result<(), sqlx::Error> {
    // At a stricter level, a server that waited for the lock would not see what the first one made.
    let mut transaction = connection.begin_with("BEGIN ISOLATION LEVEL READ COMMITTED").await?;
    let lock = sqlx::query("SELECT pg_advisory_xact_lock($1)").bind(MIGRATION_LOCK);
    lock.execute(&mut *transaction).await?;
    let exists = sqlx::query_scalar("SELECT to_regclass('idempotent_schema') IS NOT NULL");
    let mut applied = 0_i32;
    if exists.fetch_one(&mut *transaction).await? {
        let latest = "SELECT coalesce(max(version), 0), row_security_active('idempotent_schema')
            FROM idempotent_schema";
        let has_row_security: bool;
        (applied, has_row_security) = sqlx::query_as(latest).fetch_one(&mut *transaction).await?;
        if applied == 0 && has_row_security {
            return Err(sqlx::Error::Configuration(HIDDEN_ROWS.into()));
        }
    }
    for sql in PostgresStore::MIGRATIONS.iter().skip(applied.try_into().unwrap_or(0)) {
        match sqlx::raw_sql(*sql).execute(&mut *transaction).await {
            // A service that may not change its schema still works, without an index.
            Err(error) if applied > 0 && errors::has_code(&error, "42501") => {
                tracing::warn!(
                    "this user may not migrate: apply `PostgresStore::MIGRATIONS` as the owner"
                );
                return transaction.rollback().await;
            }
            applied => applied?,
        };
    }
    transaction.commit().await
}

#[async_trait]
impl Store for PostgresStore {
    async fn call(&self, call: Call<'_>) -> Result<Reply, StoreError> {
        let lane = if call.purpose.is_of_running_work() { Lane::Owners } else { Lane::NewWork };
        if let Action::Index(op) = call.action {
            let statement = index::statement(call.id.prefix(), op);
            let rows = self.0.queues.run(lane, statement, call.terms.limit, call.send_by()).await?;
            return Ok(Reply::indexed(index::reply(op, &rows).map_err(explain)?));
        }
        let statement = Write::of(&call).map(Statement::Shared).unwrap_or_else(|| {
            let name = call.id.name();
            Statement::Alone(Box::new(move || sqlx::query(sql::GET).bind(&name)))
        });
        let rows = self.0.queues.run(lane, statement, call.terms.limit, call.send_by()).await?;
        let reply = rows.first().map(|row| sql::reply(row)).transpose()?.unwrap_or_default();
        if reply.changed && matches!(call.action, Action::Insert(..)) {
            self.purge_if_due(call.terms.limit);
        }
        Ok(reply)
    }

    async fn ping(&self) -> Result<(), StoreError> {
        let query = || sqlx::query(sql::PING);
        if self.0.queues.query(Lane::NewWork, Terms::DEFAULT.limit, query).await?.is_empty() {
            Ok(())
        } else {
            Err(StoreError::misconfigured(format!("PostgreSQL: {HIDDEN_ROWS}")))
        }
    }

    fn list<'a>(&'a self, listing: &'a Listing) -> Listed<'a> {
        listing.pages(Slice::FIRST, move |slice| async move {
            let ([from, before], start) = (slice.bounds(listing.prefix()), Instant::now());
            let (prefix, head) = (listing.prefix().to_owned(), listing.head_bytes() as i32);
            let takes_finished = listing.wanted != Wanted::Unfinished;
            let query = move || {
                // A plan that was kept would suit only one width of slice.
                let query = sqlx::query(sql::LIST).persistent(false).bind(&from).bind(&before);
                query.bind(&prefix).bind(head).bind(takes_finished)
            };
            let limit = listing.limit.saturating_mul(5);
            let rows = self.0.queues.query(Lane::NewWork, limit, query).await?;
            let mut ids = Vec::new();
            for row in &rows {
                let (name, head): (&str, &[u8]) = FromRow::from_row(&**row).map_err(explain)?;
                ids.extend(listing.pick(name, head));
            }
            Ok((ids, slice.next(rows.len(), start.elapsed(), listing.limit)))
        })
    }

    fn transactions(&self) -> Option<&Transactions> {
        Some(&self.0.transactions)
    }
}

impl fmt::Debug for PostgresStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresStore").finish_non_exhaustive()
    }
}
