//! The behaviour that the engine relies on in an index.

use futures::future::join_all;
use uuid::Uuid;

use crate::store::{
    Action, Call, RecordId, Store,
    index::{DueIn, Entry, Indexed, Op, PAGE, Share},
};

const MINUTE: DueIn = 60_000;

pub(super) async fn check(store: &impl Store) {
    let (id, list) = (RecordId::from_hash("contract", [0; 16]), Uuid::new_v4().as_u64_pair().0);
    let try_op =
        async |op| store.call(Call::new(&id, Action::Index(&op))).await.map(|it| it.indexed);
    match try_op(Op::Count(list)).await {
        Ok(None) => return,
        // A user who has no right to the index is served as if there were none.
        Err(error) if error.is_out_of_reach() => return,
        _ => {}
    }
    let ask = async |op| -> Indexed {
        *try_op(op).await.expect("a call to the index").expect("an index that stays")
    };
    let entry = |ticket| Entry { list, ticket, hash: [0xF0; 16] };
    let tickets = |found: Indexed| Vec::from_iter(found.entries.iter().map(|it| it.0.ticket));
    let take = |most| ask(Op::Take(vec![Share { list, most, put_off_by: MINUTE }]));

    for (ticket, due_in) in [(1, -MINUTE), (2, -MINUTE), (u64::MAX, -2 * MINUTE), (2, MINUTE)] {
        ask(Op::Put(entry(ticket), due_in)).await;
    }
    let read = ask(Op::Read(entry(2))).await;
    assert!((1..=MINUTE).contains(&read.entries[0].1), "a second put gives an entry another time");
    assert_eq!(tickets(read), [2, u64::MAX], "a read goes in order, from its entry on");
    assert_eq!(ask(Op::Count(list)).await.count, 2, "only what is due is counted");
    assert_eq!(tickets(take(1).await), [u64::MAX], "the earliest is taken first");
    let taken = join_all([take(9), take(9), take(9)]).await.into_iter().flat_map(tickets);
    assert_eq!(Vec::from_iter(taken), [1], "what is taken is put off, so only one taker gets it");

    let many = 1..=PAGE as u64 + 1;
    for ticket in many.clone() {
        ask(Op::Put(entry(ticket), MINUTE)).await;
    }
    assert_eq!(ask(Op::Read(entry(0))).await.entries.len(), PAGE, "a read gives a whole page");
    for ticket in many.chain([1, u64::MAX]) {
        ask(Op::Remove(entry(ticket))).await;
    }
    assert!(ask(Op::Read(entry(0))).await.entries.is_empty(), "what is removed is gone");
}
