//! libpq's variables and files do what the same settings do in an address.

use std::{fs, process::Command};

use idempotent_tests::{
    postgres::Postgres,
    process::{Process, Service},
    until,
};
use tempfile::TempDir;

use crate::LEDGER_SERVICE;

fn service(address: &str, home: &TempDir) -> Command {
    let (mut command, ledger) = (Command::new(LEDGER_SERVICE), home.path().join("ledger"));
    fs::write(&ledger, "").unwrap();
    command.env("STORE_URL", address).env("LEDGER", ledger).env("HOME", home.path());
    command
}

/// Why the service did not start. It is empty if it did.
async fn refusal(command: &mut Command) -> String {
    let process = Process::start(command);
    let said = |text| process.lines_with(text).concat();
    until("it starts or ends", async || !(said("Listening") + &said("Error")).is_empty()).await;
    said("Error")
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_variable_that_asks_for_protection_is_never_ignored() {
    let (postgres, home) = (Postgres::start().await, TempDir::new().unwrap());
    let mut ignored = Vec::new();
    for (variable, value, cause) in [
        ("PGREQUIRESSL", "1", "TLS"),
        ("PGSSLMODE", "require", "TLS"),
        ("PGSSLCRL", "revoked.pem", "`PGSSLCRL`"),
        ("PGSSLCRLDIR", "revoked", "`PGSSLCRLDIR`"),
        ("PGREQUIREAUTH", "scram-sha-256", "`PGREQUIREAUTH`"),
        ("PGREQUIREPEER", "postgres", "`PGREQUIREPEER`"),
        ("PGGSSENCMODE", "require", "`PGGSSENCMODE`"),
        ("PGSERVICE", "shop", "`PGSERVICE`"),
        ("PGSSLCERTMODE", "require", "`PGSSLCERTMODE`"),
        ("PGSSLMINPROTOCOLVERSION", "TLSv1.3", "`PGSSLMINPROTOCOLVERSION`"),
        ("PGTARGETSESSIONATTRS", "standby", "`PGTARGETSESSIONATTRS`"),
    ] {
        let shown = refusal(service(&postgres.url(), &home).env(variable, value)).await;
        if !shown.contains(cause) {
            ignored.push((variable, shown));
        }
    }
    assert!(ignored.is_empty(), "{ignored:?}");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_variable_that_is_harmless_empty_or_overruled_by_the_address_stops_nothing() {
    let (postgres, home) = (Postgres::start().await, TempDir::new().unwrap());
    let mut command = service(&(postgres.url() + "?gssencmode=disable&ssl-mode=prefer"), &home);
    command.envs([
        ("PGGSSENCMODE", "require"),
        ("PGSSLMODE", "require"),
        ("PGREQUIRESSL", "0"),
        ("PGSERVICE", ""),
        ("PGTARGETSESSIONATTRS", "read-write"),
    ]);
    Service::of(&mut command).await.client.keyed("/hold/0", "k").await.is("201");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_revocation_list_in_its_usual_place_is_not_ignored() {
    let (postgres, home) = (Postgres::with("ssl = on").await, TempDir::new().unwrap());
    let folder = home.path().join(".postgresql");
    fs::create_dir(&folder).unwrap();
    fs::write(folder.join("root.crl"), "").unwrap();
    let refusal_of = async |mode| {
        refusal(&mut service(&format!("{}?sslmode={mode}", postgres.url()), &home)).await
    };
    assert_eq!(refusal_of("require").await, "", "libpq reads the list only beside an issuer");

    fs::copy(postgres.certificate(), folder.join("root.crt")).unwrap();
    for mode in ["prefer", "require", "verify-ca"] {
        assert!(refusal_of(mode).await.contains("root.crl"), "{mode}");
    }
    assert_eq!(refusal_of("disable").await, "");
}
