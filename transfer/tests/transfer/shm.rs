//! Tests that are particular to shared memory, on real host arenas and on ones that stand for a GPU's.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use baton_hicache::trailer::Verdict;
use baton_hicache::{KvMemory, Layout, PeerArena, Pull, SharedArena, Sink, Source, Span};
use baton_transfer::ReadError;
use baton_transfer::protocol::{RoomId, TransportKind};

use crate::rig::*;

/// The arenas that have been shared, each with the file that stands for it.
static SHARED: Mutex<Vec<(File, Weak<dyn KvMemory>)>> = Mutex::new(Vec::new());

/// An arena that is shared as a GPU's is. A copy from it passes through the holder's gate, if it has one, on the reader's thread.
pub struct Shareable {
    pub arena: Arc<dyn KvMemory>,
    pub has_peer_access: bool,
}

impl KvMemory for Shareable {
    fn layout(&self) -> &Layout {
        self.arena.layout()
    }

    fn pages(&self) -> usize {
        self.arena.pages()
    }

    unsafe fn read(&self, spans: &[Span], sink: &mut Sink<'_>) -> io::Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.arena.read(spans, sink) }
    }

    unsafe fn write(&self, spans: &[Span], source: &mut Source<'_>) -> io::Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.arena.write(spans, source) }
    }

    fn share(&self) -> io::Result<SharedArena> {
        let file = tempfile::tempfile()?;
        SHARED.lock().unwrap().push((file.try_clone()?, Arc::downgrade(&self.arena)));
        Ok(SharedArena { file: file.into(), bytes: self.pages() * self.layout().page_bytes() })
    }

    fn map_peer(self: Arc<Self>, peer: SharedArena) -> io::Result<Box<dyn PeerArena>> {
        let inode = File::from(peer.file).metadata()?.ino();
        let shared = SHARED.lock().unwrap();
        let (_, theirs) = shared.iter().find(|(file, _)| file.metadata().unwrap().ino() == inode).unwrap();
        let theirs = theirs.upgrade().filter(|_| self.has_peer_access).ok_or(io::ErrorKind::PermissionDenied)?;
        Ok(Box::new(Mapped { theirs, own: self }))
    }
}

struct Mapped {
    theirs: Arc<dyn KvMemory>,
    own: Arc<Shareable>,
}

impl PeerArena for Mapped {
    unsafe fn pull(&self, pulls: &[Pull]) -> io::Result<Vec<Verdict>> {
        // SAFETY: the caller's promise, and no test writes a page while it is being moved.
        unsafe {
            for &Pull { from, to, .. } in pulls {
                let mut copy = |from: &[&[u8]]| self.own.write(&[to], &mut |to| (&mut *to[0]).write_all(from[0]));
                self.theirs.read(&[Span { offset: from, len: to.len }], &mut copy)?;
            }
            self.own.check(&pulls.iter().map(|pull| (pull.to, pull.tag)).collect::<Vec<_>>())
        }
    }
}

fn shm() -> Setup {
    Setup { memory: Memory::LikeGpu, ..Setup::new(TransportKind::Shm) }
}

fn wait_until(what: &str, holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < TEST_TIMEOUT, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn a_holder_is_mapped_once_for_all_its_rooms_and_let_go_of_when_either_side_ends() {
    for holder_ends in [true, false] {
        let (holder, reader) = (shm().holding(), shm().start());
        let (arena, unmapped) = (Arc::downgrade(&holder.arenas[0]), Arc::strong_count(&holder.arenas[0]));
        let reads: Vec<_> =
            (1..9).map(|room| reader.begin(read_of(room.into(), &[&holder], &[(room, room)]))).collect();
        reads.into_iter().for_each(|read| _ = read.wait().unwrap());
        (1..9).for_each(|room| reader.transport.fence(RoomId(room)));
        assert_eq!(arena.strong_count(), unmapped + 1);
        if holder_ends {
            drop(holder);
            wait_until("the memory is freed", || arena.strong_count() == 0);
        } else {
            drop(reader);
            wait_until("the memory is unmapped", || arena.strong_count() == unmapped);
        }
    }
}

#[test]
fn a_read_that_is_cut_off_in_the_middle_of_its_copy_fails_and_only_once_the_copy_has_ended() {
    for cause in ["fence", "revocation", "death"] {
        let gate = Gate::before(2);
        let (holder, reader) = (Setup { gate: Some(Arc::clone(&gate)), ..shm() }.holding(), shm().start());
        let read = reader.begin(read_of(1, &[&holder], &[(1, 1), (2, 2)]));
        gate.wait_until_reached();
        match cause {
            "fence" => reader.transport.fence(RoomId(1)),
            "revocation" => {
                holder.revoke().wait();
                // The page now belongs to another request, which must not be reported as damage.
                holder.put(0, 2, &contents(&shm().layouts[0], 3));
            }
            _ => drop(holder),
        }
        assert!(read.outlasts(Duration::from_millis(50)), "{cause}");
        gate.open();
        let result = read.wait();
        assert!(
            matches!((cause, &result), ("fence", Err(ReadError::Fenced)) | (_, Err(ReadError::Link(_)))),
            "{result:?}"
        );
    }
}

#[test]
fn a_pool_that_cannot_be_mapped_fails_the_read_or_under_auto_is_read_another_way() {
    let (holder, apart) = (Setup { kind: None, ..shm() }.holding(), Setup { has_peer_access: false, ..shm() });
    assert_eq!(holder.holder().endpoints[0].kind, TransportKind::Shm);
    let read = |reader: &Rank| reader.begin(read_of(1, &[&holder], &[(1, 2)])).wait();
    let error = read(&apart.start()).unwrap_err();
    assert!(matches!(error, ReadError::Unreachable(_)) && error.to_string().contains("cannot be mapped"), "{error}");
    let reader = Setup { kind: None, ..apart }.start();
    assert!(read(&reader).is_ok() && reader.has((1, 2)));
}

#[test]
fn private_memory_is_refused_and_auto_passes_over_it() {
    let private = Setup { memory: Memory::Private, ..shm() };
    assert!(private.try_start().err().unwrap().to_string().contains("this KV pool is in private memory"));
    assert_eq!(Setup { kind: None, ..private }.start().holder().address(TransportKind::Shm), None);
}

#[test]
fn auto_takes_shared_memory_between_host_arenas_and_divides_a_large_read() {
    let setup = Setup { kind: None, memory: Memory::Shareable, pages: 80, ..shm() };
    let (holder, reader) = (setup.holding(), Setup { kind: Some(TransportKind::Shm), ..setup }.start());
    assert_eq!(holder.holder().endpoints[0].kind, TransportKind::Shm);
    let pages = Vec::from_iter((1..79).map(|page| (page, 79 - page)));
    reader.begin(read_of(1, &[&holder], &pages)).wait().unwrap();
    assert!(pages.into_iter().all(|page| reader.has(page)));
}
