//! Notices that a host's name no longer leads to the address that a connection was opened at.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    sync::{
        Arc, Weak,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{net::lookup_host, time::sleep};

use crate::runtime;

const LOOK_EVERY: Duration = Duration::from_secs(2);

/// A name with several addresses may give only some of them each time.
const MISSES_OF_A_MOVE: u32 = 7;

static TIES: Mutex<BTreeMap<(String, IpAddr), Weak<Tie>>> = Mutex::new(BTreeMap::new());

/// A name with one of its addresses. The name is looked up for as long as a connection holds this.
#[derive(Default)]
pub(crate) struct Tie {
    /// How many answers in a row have lacked the address.
    misses: AtomicU32,
}

impl Tie {
    /// For a `name` that has just given `address`. A name that is a number needs none.
    pub fn of(name: &str, address: IpAddr) -> Option<Arc<Self>> {
        name.trim_matches(['[', ']']).parse::<IpAddr>().err()?;
        let (keeper, mut ties) = (runtime::keeper().ok()?, TIES.lock());
        ties.retain(|_, tie| tie.strong_count() > 0);
        let known = ties.entry((name.to_owned(), address)).or_default();
        let tie = known.upgrade().unwrap_or_else(|| {
            let tie = Arc::default();
            *known = Arc::downgrade(&tie);
            keeper.spawn(watch(known.clone(), name.to_owned(), address));
            tie
        });
        tie.misses.store(0, Relaxed);
        Some(tie)
    }

    pub fn has_moved(&self) -> bool {
        self.misses.load(Relaxed) >= MISSES_OF_A_MOVE
    }

    /// Whether the latest answer lacked the address.
    #[cfg(feature = "memcached")]
    pub fn was_missed(&self) -> bool {
        self.misses.load(Relaxed) > 0
    }
}

/// A lookup that fails says nothing, so connections outlast a fault of the resolver.
async fn watch(tie: Weak<Tie>, name: String, address: IpAddr) {
    loop {
        sleep(LOOK_EVERY).await;
        let Some(tie) = tie.upgrade() else { return };
        match lookup_host((&*name, 0)).await.map(|mut all| all.any(|it| it.ip() == address)) {
            Ok(true) => tie.misses.store(0, Relaxed),
            Ok(false) => _ = tie.misses.fetch_add(1, Relaxed),
            Err(_) => {}
        }
    }
}
