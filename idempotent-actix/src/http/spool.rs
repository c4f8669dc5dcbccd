//! Keeps a body until all of it has arrived: in memory, or else in a temporary file that has no
//! name. A worker's uploads share one file, so that they cannot use up the file descriptors.

use std::{
    cell::RefCell,
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
    sync::{Arc, Weak},
};

use actix_web::{dev::Payload, web::Bytes};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

const BLOCK_BYTES: usize = 64 << 10;

/// The bytes that the process keeps in memory for uploads that wait for their clients.
static WAITING_ROOM: Semaphore = Semaphore::const_new(8 << 20);

thread_local!(static DISK: RefCell<Weak<Mutex<Disk>>> = RefCell::default());

/// The body is its blocks, and then its tail.
#[derive(Default)]
pub(crate) struct Spool {
    blocks: Vec<Block>,
    pub tail: Vec<u8>,
    room: Option<SemaphorePermit<'static>>,
}

impl Spool {
    /// Call it before waiting for the client. With no room and no disk, the tail stays as it is.
    pub fn wait(&mut self) {
        self.room = None;
        self.room = WAITING_ROOM.try_acquire_many(self.tail.len() as u32).ok();
        if self.room.is_none() {
            _ = self.write_out();
        }
    }

    /// While memory is short, a large piece goes straight to the file.
    pub fn push(&mut self, mut piece: &[u8]) {
        let is_short = WAITING_ROOM.available_permits() < 1 << 20;
        if is_short && piece.len() >= 8 << 10 && self.write_out().is_ok() {
            _ = write(&mut self.blocks, &mut piece);
        }
        self.tail.extend_from_slice(piece);
    }

    pub fn write_out(&mut self) -> io::Result<()> {
        let mut rest = &self.tail[..];
        let written = write(&mut self.blocks, &mut rest);
        self.tail.drain(..self.tail.len() - rest.len());
        written.map(|()| (self.tail, self.room) = (Vec::new(), None))
    }

    /// Shows the whole body. It blocks if some of it is in the file.
    pub fn read(&self, mut take: impl FnMut(&[u8])) -> io::Result<()> {
        self.blocks.iter().try_for_each(|block| block.read().map(|bytes| take(&bytes)))?;
        take(&self.tail);
        Ok(())
    }

    /// As [`read`](Self::read), but gives the pieces away.
    pub fn drain(self, mut take: impl FnMut(Vec<u8>)) -> io::Result<()> {
        self.blocks.iter().try_for_each(|block| block.read().map(&mut take))?;
        take(self.tail);
        Ok(())
    }

    pub fn into_payload(self) -> Payload {
        if self.blocks.is_empty() && self.tail.is_empty() {
            return Payload::None;
        }
        let blocks = stream::iter(self.blocks).then(async |block| {
            Ok(tokio::task::spawn_blocking(move || block.read().map(Bytes::from))
                .await
                .map_err(io::Error::from)??)
        });
        let tail = (!self.tail.is_empty()).then(|| Ok(self.tail.into()));
        Payload::Stream { payload: blocks.chain(stream::iter(tail)).boxed_local() }
    }
}

/// Writes on the worker, because a queue for another thread would keep the bytes in memory.
fn write(blocks: &mut Vec<Block>, bytes: &mut &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match blocks.last_mut().filter(|block| block.len < BLOCK_BYTES) {
            Some(block) => *bytes = &bytes[block.append(bytes)?..],
            None => blocks.push(Block::new()?),
        }
    }
    Ok(())
}

/// The shared file. It is closed, and so gone, with its last block.
struct Disk {
    file: File,
    end: u64,
    free: Vec<u64>,
}

struct Block {
    disk: Arc<Mutex<Disk>>,
    start: u64,
    len: usize,
}

impl Block {
    fn new() -> io::Result<Self> {
        let disk = DISK.with_borrow(Weak::upgrade).map_or_else(open_disk, Ok)?;
        let Disk { end, free, .. } = &mut *disk.lock();
        let start = free.pop().unwrap_or(*end);
        *end = (*end).max(start + BLOCK_BYTES as u64);
        Ok(Self { disk: disk.clone(), start, len: 0 })
    }

    /// Returns how many of the bytes it had room for.
    fn append(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (file, count) = (&mut self.disk.lock().file, bytes.len().min(BLOCK_BYTES - self.len));
        file.seek(SeekFrom::Start(self.start + self.len as u64))?;
        file.write_all(&bytes[..count])?;
        self.len += count;
        Ok(count)
    }

    fn read(&self) -> io::Result<Vec<u8>> {
        let (file, mut bytes) = (&mut self.disk.lock().file, vec![0; self.len]);
        file.seek(SeekFrom::Start(self.start))?;
        file.read_exact(&mut bytes).map(|()| bytes)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.disk.lock().free.push(self.start);
    }
}

fn open_disk() -> io::Result<Arc<Mutex<Disk>>> {
    let file = tempfile::tempfile()?;
    #[cfg(unix)]
    file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
    let disk = Arc::new(Mutex::new(Disk { file, end: 0, free: Vec::new() }));
    DISK.set(Arc::downgrade(&disk));
    Ok(disk)
}
