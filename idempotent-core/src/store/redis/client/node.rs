//! One thread's links to one server, and which of them a call takes.

use std::sync::Arc;

use tokio::{sync::SemaphorePermit, time::Instant};

use super::{
    address::Host,
    facts::{Facts, must_last},
    link::Link,
    source::Source,
};
use crate::store::{Call, Purpose};

pub(crate) struct Node {
    pub host: Host,
    pub general: Arc<Link>,
    /// For running work, so that new claims and large replays cannot hold it up.
    owners: Arc<Link>,
    /// For writes that wait for replicas, which blocks a connection.
    pub replicas: Arc<Link>,
    /// The count that the service gave to `wait_for_replicas`.
    asked_for: Option<u32>,
}

impl Node {
    pub(super) fn new(source: &Arc<Source>, host: Host) -> Self {
        let link = |replicas| Link::new(source, &host, replicas);
        let replicas = link(source.replicas.unwrap_or(1));
        Self { general: link(0), owners: link(0), replicas, asked_for: source.replicas, host }
    }

    pub(super) fn waits_for_replicas(&self, call: &Call<'_>, facts: &Facts) -> bool {
        match self.asked_for {
            Some(count) => {
                let runs = call.action.record().is_some_and(|it| it.0.is_running());
                count > 0 && (runs || must_last(call))
            }
            None => must_last(call) && facts.has_replica(),
        }
    }

    /// Notes that a wait ran out. One for a count that the service gave may have had some answers.
    pub(super) fn note_silence(&self, facts: &Facts) {
        if let (None, Some(placeholder)) = (self.asked_for, facts.placeholder()) {
            placeholder.note_silence(Instant::now());
        }
    }

    /// Chooses a call's link, and waits for room on it. A renewal needs none, and a save shares the
    /// batches of new work for as long as that is quick.
    pub(super) async fn room(
        &self,
        purpose: Purpose,
        bytes: usize,
    ) -> (&Arc<Link>, Option<SemaphorePermit<'_>>) {
        let is_quick = || self.general.window.is_calm(bytes) && self.general.is_open();
        let link = match purpose {
            Purpose::Renewal => return (&self.owners, None),
            Purpose::Save | Purpose::Finish if !is_quick() => &self.owners,
            _ => &self.general,
        };
        (link, link.window.take(bytes).await)
    }
}
