//! The lists of the index, and what an entry of each stands for.

use crate::{
    record::{Record, State, TaskState},
    request::name::Hash,
    store::{
        RecordId,
        index::{Entry, List},
    },
};

/// Work that is held, and work that holds while it runs.
pub(crate) const HOLDS: List = 1;
/// The lists of tasks, and whether a server takes from each.
pub(crate) const KINDS: List = 2;
pub(crate) const SWEEP: List = 3;
/// Events, due when they expire: by their time, and by their record.
pub(crate) const HISTORY: List = 4;
pub(crate) const HISTORIES: List = 5;
/// The results of tasks that are kept for their parents, due when their TTL is over.
pub(crate) const CHILDREN: List = 6;
/// Tasks that are overdue. Each also keeps its entry in its own list.
pub(crate) const OVERDUE: List = 7;
/// Tasks whose last attempt failed. They too keep their own entries. Whoever reads one that has
/// recovered removes it.
pub(crate) const FAILING: List = 8;
/// The tasks that requests and jobs have submitted under their derived keys, due when they may be gone.
pub(crate) const LINKS: List = 9;
/// When work was last done, and when the last sweep began.
pub(crate) const TIMES: List = 10;

/// The list of the tasks with this name. Its first bit keeps it apart from those above.
pub(crate) fn list_of(name: &str) -> List {
    let hash = blake3::hash(name.as_bytes());
    u64::from_be_bytes(std::array::from_fn(|at| hash.as_bytes()[at])) | 1 << 63
}

/// The lists that belong to one name of tasks. Only the first is announced, and stands for all.
#[derive(Clone, Copy)]
pub(crate) struct Lists {
    /// Tasks that have never waited.
    pub first: List,
    /// Tasks from their first wait on.
    pub waited: List,
    /// Signals that a task may be waiting for. Each is due from when it is sent.
    pub signals: List,
}

impl Lists {
    pub fn of(first: List) -> Self {
        Self { first, waited: first ^ 1, signals: first ^ 2 }
    }

    pub fn all(self) -> [List; 3] {
        [self.first, self.waited, self.signals]
    }
}

/// What an entry stands for.
///
/// A `token` is that of the attempt that wrote the record. With it, or with a task's `ticket`,
/// removing an old entry for a record never removes a new one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum About {
    /// A task that waits or runs.
    Task {
        list: List,
        ticket: u64,
        record: Hash,
    },
    /// A task may be waiting for the signal whose name has this hash.
    Signal {
        list: List,
        name: u64,
        record: Hash,
    },
    Hold {
        token: u64,
        record: Hash,
    },
    Child {
        token: u64,
        record: Hash,
    },
    Overdue {
        token: u64,
        record: Hash,
    },
    Failing {
        ticket: u64,
        record: Hash,
    },
    /// The work with this record has submitted this task.
    Link {
        record: Hash,
        task: Hash,
    },
    /// This list of tasks exists.
    Kind(List),
    /// A server takes from this list of tasks, for as long as the entry is not due.
    Taker(List),
    /// The first sweep has ended, and the next is due with this entry.
    Sweep,
    /// Servers may be writing records that need entries, until this entry is due.
    Work,
    /// The last sweep that has ended began when this entry came due.
    SweepBegan,
    /// An event, at its time in Unix microseconds.
    Event {
        micros: u64,
        event: Hash,
    },
    /// An event, among those of one record.
    EventOf {
        record: Hash,
        event: Hash,
    },
}

impl About {
    /// `None` for a record that needs nobody.
    pub fn record(id: &RecordId, record: &Record) -> Option<Self> {
        let (token, hash) = (record.revision.token, id.hash());
        match (&record.task, &record.state) {
            (Some(task), _) if record.task_state() != Some(TaskState::Held) => {
                let lists = Lists::of(list_of(&record.origin.as_ref()?.operation));
                let list = if task.pauses.has_waited { lists.waited } else { lists.first };
                Some(Self::Task { list, ticket: task.ticket, record: hash })
            }
            (_, State::Running | State::Unknown) if record.hold => {
                Some(Self::Hold { token, record: hash })
            }
            _ if record.is_kept_for_parent() => Some(Self::Child { token, record: hash }),
            _ => None,
        }
    }

    /// What an entry of [`KINDS`] stands for.
    pub fn in_kinds(entry: Entry) -> Self {
        if entry.hash == [0; 16] { Self::Kind(entry.ticket) } else { Self::Taker(entry.ticket) }
    }

    /// As it is stored.
    pub const fn entry(self) -> Entry {
        let (list, ticket, hash) = match self {
            Self::Task { list, ticket, record } => (list, ticket, record),
            Self::Signal { list, name, record } => (list, name, record),
            Self::Hold { token, record } => (HOLDS, token, record),
            Self::Child { token, record } => (CHILDREN, token, record),
            Self::Overdue { token, record } => (OVERDUE, token, record),
            Self::Failing { ticket, record } => (FAILING, ticket, record),
            Self::Link { record, task } => (LINKS, first_half(record), task),
            Self::Kind(list) => (KINDS, list, [0; 16]),
            Self::Taker(list) => (KINDS, list, [1; 16]),
            Self::Sweep => (SWEEP, 0, [0; 16]),
            Self::Work => (TIMES, 0, [0; 16]),
            Self::SweepBegan => (TIMES, 1, [0; 16]),
            // Inverted, so that the newest comes first.
            Self::Event { micros, event } => (HISTORY, !micros, event),
            Self::EventOf { record, event } => (HISTORIES, first_half(record), event),
        };
        Entry { list, ticket, hash }
    }
}

/// `None` for a record that needs nobody.
pub(crate) fn entry_for(id: &RecordId, record: &Record) -> Option<Entry> {
    About::record(id, record).map(About::entry)
}

/// The entry that says that a task is failing. `None` for a record that is no task.
pub(crate) fn entry_of_failing(id: &RecordId, task: &Record) -> Option<Entry> {
    Some(About::Failing { ticket: task.task.as_ref()?.ticket, record: id.hash() }.entry())
}

const fn first_half(hash: Hash) -> u64 {
    (u128::from_be_bytes(hash) >> 64) as u64
}
