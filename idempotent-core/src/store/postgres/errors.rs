//! What each of PostgreSQL's errors means for a call.

use sqlx::postgres::PgDatabaseError;

use crate::{Refusal, store::error::StoreError};

const READ_ONLY: &str = "25006";
/// Our own code, for a pinned connection that the relay could not make.
pub(super) const TLS_FAILED: &str = "IDTLS";
pub(super) const NOT_SERIALIZABLE: &str = "40001";

/// The fix for a table whose rows the user may not read or write, whatever its rights.
pub(super) const HIDDEN_ROWS: &str = "row-level security hides the store's rows: turn it off on \
    the `idempotent_` tables, or add a policy `USING (true)` for this user";

/// How one of the store's own statements failed.
#[derive(Clone)]
pub(super) enum Failure {
    /// It met a row of an open transaction, and changed nothing.
    Locked,
    /// Another connection, or another isolation level, may do.
    Connection(StoreError),
    Final(StoreError),
}

impl Failure {
    pub fn of(error: sqlx::Error) -> Self {
        if has_code(&error, "55P03") {
            Self::Locked
        } else if needs_new_connection(&error) || has_code(&error, NOT_SERIALIZABLE) {
            Self::Connection(explain(error))
        } else {
            Self::Final(explain(error))
        }
    }
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        Self::Final(error)
    }
}

pub(super) fn has_code(error: &sqlx::Error, code: &str) -> bool {
    error.as_database_error().and_then(|it| it.code()).is_some_and(|it| it == code)
}

/// Whether the connection has broken, was ended by the server, or leads to one that is read-only.
pub(super) fn needs_new_connection(error: &sqlx::Error) -> bool {
    matches!(error, sqlx::Error::Io(_))
        || [READ_ONLY, "57P01", "57P02", "57P05"].iter().any(|code| has_code(error, code))
}

/// Such an error has the code of a missing right, and its message is in the server's language.
fn is_from_a_policy(error: &sqlx::Error) -> bool {
    let answer = error.as_database_error().and_then(|it| it.try_downcast_ref::<PgDatabaseError>());
    let routine = answer.and_then(PgDatabaseError::routine);
    matches!(routine, Some("ExecWithCheckOptions" | "check_enable_rls"))
}

/// rustls has no error of its own for this, and the relay passes on only the text.
pub(super) fn is_version_1_certificate(error: &impl ToString) -> bool {
    error.to_string().contains("UnsupportedCertVersion")
}

fn tls_fix(error: &sqlx::Error) -> &'static str {
    if is_version_1_certificate(error) {
        "the server's certificate, or the one in `sslcert`, is of X.509 version 1: \
         reissue it as version 3, with the host's name in `subjectAltName`"
    } else if error.to_string().contains("not valid for any names") {
        "the server's certificate has no `subjectAltName`, and its common name does not count: \
         reissue it with the host's name there"
    } else {
        "check the TLS settings"
    }
}

/// It names the fix, if the fault is one that no retry mends.
pub(super) fn explain(error: sqlx::Error) -> StoreError {
    let answer = error.as_database_error();
    let code = answer.and_then(|it| it.code()).unwrap_or_default();
    let fix = match (&*code, &error) {
        ("42P01", _) => {
            let fix = "the table `idempotent_records` or `idempotent_index` is missing: \
                       call `PostgresStore::migrate`";
            return StoreError::unsupported(fix);
        }
        ("42501", _) if is_from_a_policy(&error) => HIDDEN_ROWS,
        ("22P05", _) => "choose a `prefix` that the database's encoding can hold",
        ("42501", _) => {
            "grant SELECT, INSERT, UPDATE and DELETE on `idempotent_records` and `idempotent_index`"
        }
        ("28000" | "28P01" | "3D000" | "3F000", _) => "check the user, password and database",
        ("26000" | "42P05", _) => "the pooler must support prepared statements: see docs/stores.md",
        ("08P01", _) if error.to_string().contains("startup parameter") => {
            "add `extra_float_digits` to the pooler's `ignore_startup_parameters`, \
             and give other settings with `ALTER ROLE`"
        }
        (TLS_FAILED, _) | (_, sqlx::Error::Tls(_) | sqlx::Error::Configuration(_)) => {
            tls_fix(&error)
        }
        (_, sqlx::Error::Io(io)) if io.to_string().contains("certificate") => tls_fix(&error),
        (_, sqlx::Error::PoolTimedOut | sqlx::Error::PoolClosed)
        | (READ_ONLY | NOT_SERIALIZABLE, _) => {
            return StoreError::unavailable(error).unapplied();
        }
        _ => return StoreError::unavailable(error),
    };
    StoreError::misconfigured(format!("PostgreSQL: {error}: {fix}"))
}

/// For a failure to commit a handler's transaction. An error that PostgreSQL raises over a statement
/// rolls it back for certain. One that ends the session may come after the commit.
pub(super) fn explain_commit(error: sqlx::Error) -> StoreError {
    let code = error.as_database_error().and_then(|it| it.code()).unwrap_or_default().into_owned();
    let fault = match (&*code, code.get(..2).unwrap_or_default()) {
        (_, "" | "08" | "57" | "58" | "XX") => return explain(error),
        ("25P02", _) => "an earlier statement failed, and the handler ignored its error".to_owned(),
        // The store's own save, a conflict with another transaction, or a server that is short.
        ("42P01" | "42501", _) | (_, "25" | "26" | "40" | "53" | "55") => return unsent(error),
        _ => format!("a deferred check failed: {error}"),
    };
    let fix = format!("the transaction was rolled back, so mend the handler's SQL: {fault}");
    StoreError::refusing(Refusal::not_configured(fix))
}

/// For a failure before any statement was sent.
pub(super) fn unsent(error: sqlx::Error) -> StoreError {
    explain(error).unapplied()
}
