//! Bodies that are large, or slow to arrive.

use actix_web::{Result, post, web};
use futures::TryStreamExt;
use idempotent_actix::idempotent;
use idempotent_tests::{
    app::Server,
    client::{Client, Raw},
    ledger::Ledger,
    process::Service,
    until,
};
use sha2::{Digest, Sha256};

use crate::LEDGER_SERVICE;

#[post("/upload")]
#[idempotent(max_request_bytes = 50_000_000)]
async fn upload(body: web::Payload) -> Result<String> {
    let hash = body.try_fold(Sha256::new(), async |hash, chunk| Ok(hash.chain_update(chunk)));
    Ok(hex::encode(hash.await?.finalize()))
}

#[tokio::test]
async fn a_large_upload_reaches_its_handler_whole_and_is_compared_as_a_small_one_is() {
    let server = Server::in_memory(|app| _ = app.service(upload));
    // On either side of where normalising leaves the worker, and of where a file is used.
    for size in [50 << 10, 200 << 10, 300 << 10, 3 << 20] {
        let text = "x".repeat(size);
        let part = |it| {
            format!(
                "--{it}\r\nContent-Disposition: form-data; name=a\r\n\r\n{text}\r\n--{it}--\r\n"
            )
        };
        let same = |kind: &str, first: String, second| {
            [(kind.to_owned(), first), (kind.to_owned(), second)]
        };
        for (number, [(kind, body), (other_kind, other_body)]) in [
            same("text/plain", text.clone(), text.clone()),
            same(
                "application/json",
                format!(r#"{{"a":"{text}","b":1}}"#),
                format!(r#"{{"b": 1.0, "a": "{text}"}}"#),
            ),
            same(
                "application/x-www-form-urlencoded",
                format!("a={text}&b=1"),
                format!("b=%31&a={text}"),
            ),
            ["one", "two"].map(|it| (format!("multipart/form-data; boundary={it}"), part(it))),
        ]
        .into_iter()
        .enumerate()
        {
            let call = || server.post("/upload").key(&format!("{size}-{number}"));
            let first = call().body(&kind, &body).send().await.is("200");
            assert_eq!(first.text(), hex::encode(Sha256::digest(&body)), "{kind}");
            call().body(&other_kind, other_body).send().await.replays(&first);
            let changed = body.replacen("xx", "xy", 1);
            call().body(&kind, changed).send().await.is("422 request-mismatch");
        }
    }
}

/// Sends all of each body but its last byte, a piece of each in turn. Its key is its place.
async fn stall(client: &Client, path: &str, bodies: &[String]) -> Vec<Raw> {
    let (size, mut clients) = (bodies[0].len(), Vec::new());
    let headers = format!(
        "Content-Type: application/json\r\nContent-Length: {size}\r\nConnection: close\r\n"
    );
    for key in 0..bodies.len() {
        clients.push(client.raw(path, &key.to_string(), &headers).await.unwrap());
    }
    for start in (0..size - 1).step_by(25_000) {
        for (client, body) in clients.iter_mut().zip(bodies) {
            client.write(&body[start..(size - 1).min(start + 25_000)]).await;
        }
        idempotent_tests::pause(10).await;
    }
    clients
}

/// JSON objects of one length, no two of which are alike anywhere.
fn objects(count: usize, size: usize) -> Vec<String> {
    let text = |at| String::from_iter((0..size / 16).map(|it| format!("{at:08}{it:08}")));
    (0..count).map(|at| format!(r#"{{"a":"{}","b":1}}"#, text(at))).collect()
}

#[tokio::test]
async fn uploads_that_stall_together_each_keep_their_own_body_and_fingerprint() {
    #[post("/buffered")]
    #[idempotent]
    async fn buffered(body: web::Bytes) -> String {
        hex::encode(Sha256::digest(body))
    }
    // More than the process keeps in memory, and on either side of where normalising moves.
    for bodies in [objects(200, 60 << 10), objects(60, 200 << 10)] {
        let server = Server::in_memory(|app| _ = app.service((upload, buffered)));
        for path in ["/upload", "/buffered"] {
            let clients = stall(&server, path, &bodies).await;
            for (key, (mut client, body)) in clients.into_iter().zip(&bodies).enumerate() {
                client.write("}").await;
                let hash = hex::encode(Sha256::digest(body));
                assert!(client.read_to_end().await.ends_with(&hash), "{path} {key}");
                let retry = server.post(path).key(&key.to_string()).json(format!(" {body}"));
                assert_eq!(retry.send().await.is("200 replay").text(), hash);
            }
        }
    }
}

#[tokio::test]
async fn uploads_that_stall_need_no_disk() {
    let (parent, ledger) = (tempfile::tempdir().unwrap(), Ledger::new(LEDGER_SERVICE));
    let folder = parent.path().join("missing");
    let settings = [("STORE_URL", "memory:"), ("TMPDIR", folder.to_str().unwrap())];
    let service = ledger.service_with(&settings).await;
    for mut client in stall(&service.client, "/hold/0", &objects(60, 200 << 10)).await {
        client.write("}").await;
        assert_eq!(&client.read_to_end().await[9..12], "201");
    }
}

#[tokio::test]
async fn uploads_do_not_take_a_file_descriptor_each() {
    let ledger = tempfile::NamedTempFile::new().unwrap();
    let mut command = std::process::Command::new("sh");
    command.args(["-c", "ulimit -n 180; exec \"$0\"", LEDGER_SERVICE]);
    command.env("STORE_URL", "memory:").env("LEDGER", ledger.path());
    let service = Service::of(&mut command).await;
    for mut client in stall(&service.client, "/hold/0", &objects(100, 400 << 10)).await {
        client.write("}").await;
        assert_eq!(&client.read_to_end().await[9..12], "201");
    }
}

/// The permissions of each file that the service has open in `folder`.
#[cfg(target_os = "linux")]
fn open_files(service: &Service, folder: &str) -> Vec<u32> {
    use std::os::unix::fs::MetadataExt;
    let files = std::fs::read_dir(format!("/proc/{}/fd", service.process.id())).unwrap().flatten();
    let is_there =
        |path: &std::path::PathBuf| path.read_link().is_ok_and(|it| it.starts_with(folder));
    let files = files.map(|file| file.path()).filter(is_there).flat_map(std::fs::metadata);
    files.inspect(|file| assert_eq!(file.nlink(), 0, "it has a name")).map(|it| it.mode()).collect()
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn the_file_has_no_name_and_is_gone_on_every_path() {
    let (folder, ledger) = (tempfile::tempdir().unwrap(), Ledger::new(LEDGER_SERVICE));
    let folder = folder.path().to_str().unwrap();
    let service = ledger.service_with(&[("STORE_URL", "memory:"), ("TMPDIR", folder)]).await;
    let chunk = |letter: &str| format!("100000\r\n{}\r\n", letter.repeat(1 << 20));
    for (letter, rest, status) in [
        ("a", Some("0\r\n\r\n".to_owned()), "201"),
        ("a", Some("0\r\n\r\n".to_owned()), "201"),
        ("b", Some("0\r\n\r\n".to_owned()), "422"),
        ("a", Some(chunk("a").repeat(7) + "1\r\na\r\n0\r\n\r\n"), "413"),
        ("a", None, "a reset"),
    ] {
        let headers = "Transfer-Encoding: chunked\r\nConnection: close\r\n";
        let mut client = service.client.raw("/hold/0", "k", headers).await.unwrap();
        client.write(chunk(letter)).await;
        // It is empty until its permissions are set.
        let is_private =
            async || matches!(open_files(&service, folder)[..], [mode] if mode & 0o077 == 0);
        until("it is in a file that others may not read", is_private).await;
        match rest {
            Some(rest) => {
                client.write(rest).await;
                assert_eq!(&client.read_to_end().await[9..12], status);
            }
            None => client.reset(),
        }
        until("the file is gone", async || open_files(&service, folder).is_empty()).await;
    }
    assert_eq!((ledger.count("k"), std::fs::read_dir(folder).unwrap().count()), (1, 0));
}

#[tokio::test]
async fn a_disk_that_takes_no_file_is_a_refusal_that_uses_up_no_key() {
    let (parent, ledger) = (tempfile::tempdir().unwrap(), Ledger::new(LEDGER_SERVICE));
    let folder = parent.path().join("missing");
    let settings = [("STORE_URL", "memory:"), ("TMPDIR", folder.to_str().unwrap())];
    let service = ledger.service_with(&settings).await;
    let send =
        |key| service.client.post("/hold/0").key(key).body("text/plain", [0; 257 << 10]).send();
    send("k").await.is("503 store-unavailable");
    service.process.says("make room in TMPDIR").await;
    std::fs::create_dir(folder).unwrap();
    send("k").await.is("201");
}

/// A limit on file sizes fails a write half-way, as a full disk does.
#[tokio::test]
async fn so_is_a_disk_that_fills_during_the_upload() {
    let ledger = tempfile::NamedTempFile::new().unwrap();
    let mut command = std::process::Command::new("sh");
    command.args(["-c", "trap '' XFSZ; ulimit -f 100; exec \"$0\"", LEDGER_SERVICE]);
    command.env("STORE_URL", "memory:").env("LEDGER", ledger.path());
    let service = Service::of(&mut command).await;
    let send =
        |size| service.client.post("/hold/0").key("k").body("text/plain", vec![0; size]).send();
    send(257 << 10).await.is("503 store-unavailable");
    send(1).await.is("201");
}
