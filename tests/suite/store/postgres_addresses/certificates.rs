//! Certificates as the recipe in PostgreSQL's manual makes them.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use idempotent_core::{Engine, PostgresStore};
use idempotent_tests::{jobs::fix_for, postgres::Postgres};
use rcgen::{CertificateParams, KeyPair, PublicKeyData, SigningKey};
use sqlx::PgPool;

use super::{HAS_TLS, error_for, seen};

fn der(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    let length = match u16::try_from(body.len()).unwrap().to_be_bytes() {
        [0, short @ ..128] => vec![short],
        [0, low] => vec![0x81, low],
        [high, low] => vec![0x82, high, low],
    };
    [vec![tag], length, body].concat()
}

/// A self-signed certificate for `localhost`. rcgen makes only version 3.
fn version_1(key: &KeyPair) -> String {
    let sequence = |parts: &[&[u8]]| der(0x30, parts);
    let ecdsa_with_sha256 = sequence(&[&der(6, &[b"\x2a\x86\x48\xce\x3d\x04\x03\x02"])]);
    let common_name = sequence(&[&der(6, &[b"\x55\x04\x03"]), &der(12, &[b"localhost"])]);
    let name = sequence(&[&der(0x31, &[&common_name])]);
    let valid = sequence(&[&der(23, &[b"200101000000Z"]), &der(24, &[b"29990101000000Z"])]);
    let (serial, public_key) = (der(2, &[&[1]]), key.subject_public_key_info());
    let signed = sequence(&[&serial, &ecdsa_with_sha256, &name, &valid, &name, &public_key]);
    let signature = der(3, &[&[0], &key.sign(&signed).unwrap()]);
    let text = BASE64_STANDARD.encode(sequence(&[&signed, &ecdsa_with_sha256, &signature]));
    let lines = Vec::from_iter(text.as_bytes().chunks(64).map(String::from_utf8_lossy)).join("\n");
    format!("-----BEGIN CERTIFICATE-----\n{lines}\n-----END CERTIFICATE-----\n")
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_version_1_certificate_connects_unless_it_is_to_be_verified() {
    let key = KeyPair::generate().unwrap();
    let settings = "ssl = on\nssl_ca_file = 'server.crt'";
    let postgres = Postgres::with_certificate(settings, version_1(&key), &key).await;
    let (url, file) = (postgres.url(), postgres.certificate());
    for mode in ["prefer", "require"] {
        assert_eq!(seen(&format!("{url}?sslmode={mode}"), HAS_TLS).await, "true");
    }
    let (file, key_file) = (file.display(), file.with_extension("key"));
    let as_client = format!("{url}?sslmode=require&sslcert={file}&sslkey={}", key_file.display());
    let client = "SELECT client_dn FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
    assert_eq!(seen(&as_client, client).await, "/CN=localhost");

    for settings in [format!("sslmode=require&sslrootcert={file}"), "sslmode=verify-full".into()] {
        let shown = error_for(&format!("{url}?{settings}")).await;
        assert!(shown.contains("reissue it as version 3"), "{shown}");
    }
    let own_pool = Engine::new(PostgresStore::new(PgPool::connect_lazy(&url).unwrap()));
    assert!(fix_for(&own_pool, 0).await.contains("reissue it as version 3"));
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn a_certificate_with_no_san_connects_unless_its_name_is_to_be_verified() {
    let key = KeyPair::generate().unwrap();
    let certificate = CertificateParams::default().self_signed(&key).unwrap().pem();
    let postgres = Postgres::with_certificate("ssl = on", certificate, &key).await;
    let url = format!("{}?sslrootcert={}", postgres.url(), postgres.certificate().display());
    for mode in ["prefer", "require", "verify-ca"] {
        assert_eq!(seen(&format!("{url}&sslmode={mode}"), HAS_TLS).await, "true");
    }
    let shown = error_for(&format!("{url}&sslmode=verify-full")).await;
    assert!(shown.contains("reissue it with the host's name"), "{shown}");
}
