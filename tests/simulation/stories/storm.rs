//! Requests and tasks, while single nodes fail or the store is out for all of them.

use std::sync::Arc;

use idempotent_core::RefusalCode;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::Story;
use crate::{
    LEASE,
    history::End,
    ms,
    plan::Stage::*,
    service::{Ask, Reply, Service},
    tasks,
    world::World,
};

const WORKS: [&str; 2] = ["pay", "ship"];

type Services = Arc<Mutex<Vec<Service>>>;

pub async fn play(world: &Arc<World>) {
    let plan = world.plan;
    let services = Arc::new(Mutex::new((0..3).map(|n| Service::in_turn(world, n)).collect()));
    let clients = [(); 6].map(|()| tokio::spawn(client(world.clone(), services.clone())));
    for _ in 0..4 {
        tokio::spawn(submitter(world.clone(), services.clone()));
    }
    let finishes_early = plan.stages == [Old, Both] && plan.seed % 4 == 1 && !plan.harsh;
    let early = finishes_early.then(|| tokio::spawn(finish_early(world.clone())));
    if plan.story == Story::Outage {
        outage(world, &services).await;
    } else {
        mishaps(world, &services).await;
    }
    for client in clients {
        client.await.unwrap();
    }
    if let Some(early) = early {
        early.await.unwrap();
    }
    let mut last = Service::start(world, 1001, plan.stages[1]);
    sleep(20 * LEASE).await;
    // The first deploy is rolled back, or the move goes on.
    if plan.stages == [Old, Both] && plan.seed.is_multiple_of(2) {
        last = Service::start(world, 1004, Old);
    } else if finishes_early {
        last = Service::start(world, 1004, New);
    } else if plan.stages == [Old, Both] {
        let too_soon = Service::start(world, 1002, New).engine.ping().await;
        world.require(too_soon.is_err(), "the new store served before the move was finished");
        services.lock().iter().for_each(|service| service.node.crash());
        last.engine.finish_move().await.unwrap();
        last = Service::start(world, 1004, New);
    }
    tasks::settle(world, &last).await;
    settle(world, &last).await;
}

/// Step 2, while some servers still have the old store alone.
async fn finish_early(world: Arc<World>) {
    sleep(ms(world.below(10_000))).await;
    let service = Service::start(&world, 1005, Both);
    while service.engine.finish_move().await.is_err() {
        sleep(LEASE).await;
    }
    world.note("finished-early", 0);
}

fn any_service(world: &World, services: &Services) -> Service {
    services.lock()[world.below(3) as usize].clone()
}

fn any_ask(world: &World) -> Ask {
    Ask {
        work: WORKS[world.below(2) as usize],
        key: if world.plan.business_keys { world.below(3) } else { 0 },
        variant: [0, 0, 0, 0, 0, 0, 1, 2][world.below(8) as usize],
    }
}

/// It submits once, and never again.
async fn submitter(world: Arc<World>, services: Services) {
    sleep(ms(world.below(12_000))).await;
    tasks::submit(world.below(3), any_service(&world, &services)).await;
}

/// The store is out for longer than a lease, with work under way. No server dies.
async fn outage(world: &Arc<World>, services: &Services) {
    let ask_soon = || {
        let (pause, ask) = (ms(world.below(100)), any_ask(world));
        let service = any_service(world, services);
        tokio::spawn(async move {
            sleep(pause).await;
            service.serve(ask).await
        });
    };
    sleep(ms(world.below(3000))).await;
    for key in 3..9 {
        tokio::spawn(tasks::submit(key, any_service(world, services)));
        ask_soon();
    }
    sleep(ms(world.below(200))).await;
    let length = LEASE + ms(world.below(10_000));
    world.stop_store_for(length);
    sleep(length).await;
    // Every lease has lapsed, and these come before some owners have renewed.
    for _ in 0..6 {
        ask_soon();
    }
    sleep(4 * LEASE).await;
}

async fn client(world: Arc<World>, services: Services) {
    let ask = any_ask(&world);
    for _ in 0..4 {
        sleep(ms(world.below(4000))).await;
        let service = any_service(&world, &services);
        // The client may give up on a reply, and the service goes on without it.
        let served = tokio::spawn(async move { service.serve(ask).await });
        if let Ok(reply) = tokio::time::timeout(ms(world.below(3000)), served).await {
            reply.unwrap();
        }
    }
}

async fn mishaps(world: &Arc<World>, services: &Services) {
    let crashes = world.below(3) > 0;
    for process in 3.. {
        sleep(ms(world.below(2500))).await;
        if Instant::now() >= world.storm_ends {
            return;
        }
        let service = &mut services.lock()[world.below(3) as usize];
        match world.below(4) {
            0 if crashes => {
                service.node.crash();
                let dead = std::mem::replace(service, Service::in_turn(world, process));
                // Its polls reach no store, and only cost time.
                tokio::spawn(async move { dead.engine.drain(ms(0)).await });
            }
            1 => service.node.cut_off(),
            2 => service.node.block_worker(),
            _ => service.node.pause(),
        }
    }
}

/// In the calm, every key must have a final answer, and every piece of work a result or a hold.
async fn settle(world: &World, service: &Service) {
    use RefusalCode::*;
    for work in WORKS {
        let mut is_settled = false;
        for key in 0..if world.plan.business_keys { 6 } else { 1 } {
            // The keys from 3 on are new, and each tries one variant.
            for variant in (0..3).filter(|&variant| key < 3 || u64::from(variant) == key - 3) {
                let ask = Ask { work, key, variant };
                let (mut asker, mut reply) = service.serve(ask).await;
                if reply == Reply::Ran(End::Succeeded) {
                    (asker, reply) = service.serve(ask).await;
                }
                let mut history = world.history.lock();
                match reply {
                    Reply::Replayed => {}
                    // A save that keeps failing while renewals land is made without its body.
                    Reply::Refused(ResponseUnavailable) if world.plan.harsh => {}
                    Reply::Refused(OutcomeUnknown) => history.stays_held(&asker),
                    Reply::Refused(RequestMismatch | CallerMismatch | BusinessKeyConflict) => {
                        continue;
                    }
                    _ => history.require(false, "a key has no final state"),
                }
                is_settled = true;
            }
        }
        world.history.lock().require(is_settled, "every request is refused");
    }
}
