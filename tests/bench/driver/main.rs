//! Drives the service in `tests/bench/service`. Run it with `tests/bench/run`.

mod chart;
mod growth;
mod listing;
mod rig;
mod speed;
mod tasks;
mod uploads;

const ALL: &str = "stores released small 4kb 100kb shards transaction step-in holding tasks backlog sleeping submitting moving finish encryption latency memory growth limits uploads stalled listing";

/// The worker runs the proxies, while this thread waits for the load.
#[tokio::main(worker_threads = 1)]
async fn main() {
    let chosen = Vec::from_iter(std::env::args().skip(1)).join(" ");
    for part in if chosen.is_empty() { ALL } else { &chosen }.split(' ') {
        match part {
            "stores" => speed::stores().await,
            "released" => speed::beside_the_release().await,
            "small" => speed::on_one_redis(rig::Load::SMALL, 15).await,
            "4kb" => speed::on_one_redis(rig::Load::echoing(4000), 15).await,
            "100kb" => speed::on_one_redis(rig::Load::echoing(100_000), 9).await,
            "shards" => speed::shards().await,
            "transaction" => speed::transaction().await,
            "step-in" => speed::step_in().await,
            "holding" => speed::holding().await,
            "tasks" => speed::tasks().await,
            "backlog" => growth::backlog().await,
            "sleeping" => tasks::sleeping().await,
            "submitting" => tasks::submitting().await,
            "moving" => speed::moving().await,
            "finish" => growth::finish_move().await,
            "encryption" => speed::encryption().await,
            "latency" => speed::latency().await,
            "memory" => growth::memory().await,
            "growth" => growth::growth().await,
            "limits" => growth::limits().await,
            "uploads" => uploads::uploads().await,
            "stalled" => uploads::stalled().await,
            "listing" => listing::listing().await,
            _ => panic!("choose among: {ALL}"),
        }
    }
}
