//! The alert rules and the board that ship, on a real Prometheus.

use std::process::Command;

use idempotent_actix::{Attempt, Idempotency, Job};
use idempotent_tests::{
    client::Client,
    logs::Logs,
    new_key, pause,
    process::{Process, free_port},
    until,
};
use serde_json::Value;

use crate::actix::dashboard::encoded;

const ALERTS: &str = include_str!("../../../docs/monitoring/alerts.yml");

#[test]
#[ignore = "needs Prometheus: use tests/run"]
fn prometheus_fires_each_documented_alert_and_only_then() {
    let tests = concat!(env!("CARGO_MANIFEST_DIR"), "/monitoring/alerts.yml");
    let output = Command::new("promtool").args(["test", "rules", tests]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let page = include_str!("../../../docs/monitoring.md");
    let documented = Vec::from_iter(
        page.split('`')
            .filter(|it| it.starts_with("Idempotent") && it.chars().all(char::is_alphabetic)),
    );
    let shipped =
        Vec::from_iter(ALERTS.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")));
    assert_eq!(documented, shipped);
    assert!(shipped.iter().all(|name| include_str!("../../monitoring/alerts.yml").contains(name)));
}

#[tokio::test]
#[ignore = "needs Prometheus: use tests/run"]
async fn prometheus_has_data_for_each_query_of_the_board() {
    let service = crate::start_example("observed", &[]).await;
    let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
    let settings = format!(
        "scrape_configs: [{{ job_name: shop, scrape_interval: 500ms, static_configs: [{{ targets: ['{}'] }}] }}]",
        service.client.address
    );
    std::fs::write(folder.path().join("prometheus.yml"), settings).unwrap();
    let mut command = Command::new("prometheus");
    command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=data"]).current_dir(&folder);
    let prometheus = Process::start(command.arg(format!("--web.listen-address=127.0.0.1:{port}")));
    service.client.keyed("/api/refunds", "k").await.is("502");
    prometheus.says("ready to receive").await;
    let client = Client::new(([127, 0, 0, 1], port).into());
    let ask = async |query: &str| {
        service.client.keyed("/api/tickets", &new_key()).await.is("200");
        pause(100).await;
        let query = query.replace("$job", ".*").replace("$__rate_interval", "1m");
        let reply =
            client.get(&format!("/api/v1/query?{}", encoded(&[("query", &query)]))).send().await;
        reply.is("200").json()["data"]["result"][0]["value"][1].clone()
    };
    let board: Value = include_str!("../../../docs/monitoring/grafana.json").parse().unwrap();
    let targets =
        board["panels"].as_array().unwrap().iter().flat_map(|it| it["targets"].as_array().unwrap());
    let named = ALERTS
        .split(|it: char| !it.is_ascii_lowercase() && it != '_')
        .filter(|it| it.starts_with("idempotent_"));
    for query in targets.map(|it| it["expr"].as_str().unwrap()).chain(named) {
        until(query, async || !ask(query).await.is_null()).await;
    }
    until("the held key is counted", async || ask("idempotent_held_keys").await == "1").await;
    assert_eq!(
        ask(r#"idempotent_runs_total{operation="POST /api/refunds",result="5xx"}"#).await,
        "1"
    );
}

/// Grafana makes `$__rate_interval` four times a query's least step, which is 15 s unless it is set.
#[test]
fn each_rate_on_the_board_spans_several_scrapes_of_a_minute() {
    let board: Value = include_str!("../../../docs/monitoring/grafana.json").parse().unwrap();
    for panel in board["panels"].as_array().unwrap() {
        for target in panel["targets"].as_array().unwrap() {
            let query = target["expr"].as_str().unwrap();
            assert_eq!(query.matches('[').count(), query.matches("[$__rate_interval]").count());
            assert!(!query.contains('[') || target["interval"] == "1m", "{query}");
        }
    }
}

#[tokio::test]
async fn each_documented_metric_has_help_and_is_exported_as_its_kind() {
    let service = crate::start_example("observed", &[]).await;
    service.client.keyed("/api/tickets", "k").await.is("200");
    let scrape = async || service.client.get("/metrics").send().await.text();
    until("the gauges are read", async || scrape().await.contains("idempotent_tasks_due")).await;
    let text = scrape().await;
    let mut documented = 0;
    for row in include_str!("../../../docs/monitoring.md").lines() {
        let cells = Vec::from_iter(row.split('|').map(str::trim));
        let ["", names, kind, ..] = cells[..] else { continue };
        for name in names.split('`').filter(|it| it.starts_with("idempotent_")) {
            assert!(text.contains(&format!("# TYPE {name} {kind}\n")), "{name} is no {kind}");
            assert!(text.contains(&format!("# HELP {name} ")), "{name} has no help");
            documented += 1;
        }
    }
    assert_eq!(text.matches("# TYPE idempotent_").count(), documented, "{text}");
}

#[test]
fn runs_are_told_apart_under_a_bounded_set_of_labels() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    actix_web::rt::System::new().block_on(async {
        let idempotency = Idempotency::memory();
        for number in 0..300 {
            let job = Job::new(format!("BREW{number} /tea"), 1);
            let _ = idempotency
                .run(job, async move |_| if number < 100 { Err(()) } else { Ok(()) })
                .await;
        }
    });
    let text = recorder.handle().render();
    let runs = std::collections::BTreeSet::from_iter(
        text.lines().filter_map(|it| it.strip_prefix("idempotent_runs_total")),
    );
    assert_eq!(
        runs,
        [r#"{operation="other",result="5xx"} 100"#, r#"{operation="other",result="success"} 200"#]
            .into()
    );
}

#[actix_web::test]
async fn a_step_has_a_span_and_a_submit_names_its_tasks_record() {
    let (idempotency, logs) = (Idempotency::memory(), Logs::capture());
    let task = idempotency.task("ship", async |_, (): ()| anyhow::Ok(())).concurrency(0).start();
    let work = async move |attempt: Attempt| attempt.step("queue", task.submit(1, &())).await;
    let _ = idempotency.run(Job::new("order", 1), work).await;
    let name = crate::admin::settling::listed(&idempotency).await.remove(0).name().to_owned();
    let spans = format!("step{{step=\"queue\"}}:submit{{operation=\"ship\" record={name}}}");
    assert!(logs.text().contains(&spans), "{}", logs.text());
}
