//! Ranks with arenas of known bytes, and a gate that stops one in the middle of serving.

use std::collections::HashSet;
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, Once, mpsc};
use std::time::Duration;

use baton_hicache::trailer::{self, Label};
use baton_hicache::{HostArena, KvMemory, Layout, PageId, PerGroup, Sink, Source, Span, Tag};
use baton_transfer::protocol::{ExportId, Holder, RoomId, TransportKind};
use baton_transfer::{
    ClusterSecret, PageRead, Read, ReadError, StartError, Transport, TransportChoice, TransportConfig,
};

use crate::shm::Shareable;

/// Far longer than anything takes; it only turns a hang into a failure.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);
pub const SECRET: &str = "the secret of these tests";
pub const EXPORT: ExportId = ExportId { boot: 7, room: RoomId(1) };
pub const LAYERS: Range<u32> = 0..4;
pub const HEADS: Range<u32> = 0..4;

/// Every transport that is compiled in and present.
pub fn kinds() -> Vec<TransportKind> {
    static SKIPPED: Once = Once::new();
    let mut kinds = vec![TransportKind::Tcp, TransportKind::Quic, TransportKind::Shm];
    match Setup::new(TransportKind::Rdma).try_start() {
        Ok(_) => kinds.push(TransportKind::Rdma),
        Err(error) if std::env::var_os("BATON_TEST_RDMA").is_some() => panic!("{error}"),
        // Written directly, because the test harness hides what a passing test prints.
        Err(error) => SKIPPED.call_once(|| drop(writeln!(io::stderr(), "SKIPPED over RDMA: {error}"))),
    }
    kinds
}

/// Tiles of 4 KiB, so that a whole page has 65 KiB and a dozen pages take several batches.
pub fn layout(layers: Range<u32>, heads: Range<u32>) -> Layout {
    Layout { page_tokens: 16, head_dim: 64, layers: layers.collect(), heads }
}

pub fn tag(page: u32) -> Tag {
    Tag(u128::from(page).to_le_bytes())
}

/// What a rank laid out as `layout` holds of page `page`. No two tiles are alike.
pub fn contents(layout: &Layout, page: u32) -> Vec<u8> {
    let mut bytes = vec![0; layout.page_bytes()];
    for (index, tile) in bytes.chunks_mut(layout.tile_bytes()).enumerate() {
        let (layer, head) = layout.tile_at(index * layout.tile_bytes());
        tile.fill((page * 31 + layer * 5 + head) as u8);
        trailer::write(tile, layout.body_bytes(), Label { tag: tag(page), layer, head });
    }
    bytes
}

#[derive(Clone, Copy, PartialEq)]
pub enum Memory {
    Private,
    Shareable,
    /// The only kind that can be shared and also stopped at a gate.
    LikeGpu,
}

#[derive(Clone)]
pub struct Setup {
    pub kind: Option<TransportKind>,
    pub layouts: Vec<Layout>,
    pub pages: u32,
    pub secret: &'static str,
    pub timeout: Duration,
    /// Without a gate, a NIC may use the arena directly.
    pub gate: Option<Arc<Gate>>,
    pub memory: Memory,
    /// Whether arenas that are like a GPU's can map a peer's.
    pub has_peer_access: bool,
}

impl Setup {
    pub fn new(kind: TransportKind) -> Self {
        let layouts = vec![layout(LAYERS, HEADS)];
        Self {
            kind: Some(kind),
            layouts,
            pages: 16,
            secret: SECRET,
            timeout: TEST_TIMEOUT,
            gate: None,
            memory: if kind == TransportKind::Shm { Memory::LikeGpu } else { Memory::Private },
            has_peer_access: true,
        }
    }

    /// A rank whose arenas are all zeros.
    pub fn start(&self) -> Rank {
        self.try_start().unwrap()
    }

    /// A rank that has filled every page, and has granted all but its first and last.
    pub fn holding(&self) -> Rank {
        let rank = self.start();
        for (group, layout) in self.layouts.iter().enumerate() {
            (0..self.pages).for_each(|page| rank.put(group, page, &contents(layout, page)));
        }
        rank.transport.grant(EXPORT, self.layouts.iter().map(|_| (1..self.pages - 1).map(PageId).collect()).collect());
        rank
    }

    pub fn try_start(&self) -> Result<Rank, StartError> {
        let new = if self.memory == Memory::Shareable { HostArena::shareable } else { HostArena::new };
        let arena = |layout: &Layout| Arc::new(new(layout.clone(), self.pages as usize).unwrap());
        let arenas: Vec<_> = self.layouts.iter().map(arena).collect();
        let memory = arenas.iter().cloned().map(|arena| match self.gate.clone() {
            Some(gate) => Arc::new(Gated { arena, gate }) as Arc<dyn KvMemory>,
            None => arena,
        });
        let memory = memory.map(|arena| match self.memory == Memory::LikeGpu {
            true => Arc::new(Shareable { arena, has_peer_access: self.has_peer_access }),
            false => arena,
        });
        let (bind, secret) = ((Ipv4Addr::LOCALHOST, 0).into(), ClusterSecret::new(self.secret));
        let config = TransportConfig { bind, secret, memory: memory.collect(), timeout: self.timeout };
        let transport = TransportChoice { only: self.kind, ..TransportChoice::default() }.start(&config)?;
        Ok(Rank { arenas, transport })
    }
}

pub struct Rank {
    pub arenas: Vec<Arc<HostArena>>,
    pub transport: Box<dyn Transport>,
}

impl Rank {
    pub fn holder(&self) -> Holder {
        let layouts = self.arenas.iter().map(|arena| arena.layout().clone()).collect();
        Holder { endpoints: self.transport.endpoints(), layouts }
    }

    pub fn put(&self, group: usize, page: u32, bytes: &[u8]) {
        let mut copy = |parts: &mut [&mut [u8]]| (&mut *parts[0]).write_all(bytes);
        // SAFETY: no test writes a page while it is being moved.
        unsafe { self.arenas[group].write(&[self.span(group, page)], &mut copy) }.unwrap();
    }

    pub fn page(&self, group: usize, page: u32) -> Vec<u8> {
        let mut bytes = Vec::new();
        // SAFETY: no test looks at a page before its reads have ended.
        unsafe { self.arenas[group].read(&[self.span(group, page)], &mut |parts| bytes.write_all(parts[0])) }.unwrap();
        bytes
    }

    /// Whether nothing has been written to a page.
    pub fn is_blank(&self, page: u32) -> bool {
        self.page(0, page).iter().all(|&byte| byte == 0)
    }

    /// Whether page `dst` holds this rank's part of the holders' page `src`, in every group.
    pub fn has(&self, (src, dst): (u32, u32)) -> bool {
        self.arenas.iter().enumerate().all(|(group, arena)| self.page(group, dst) == contents(arena.layout(), src))
    }

    pub fn begin(&self, read: Read) -> Pending<Result<usize, ReadError>> {
        let (sender, result) = mpsc::channel();
        self.transport.read(read, Box::new(move |result| drop(sender.send(result))));
        Pending(result)
    }

    pub fn revoke(&self) -> Pending<()> {
        let (sender, drained) = mpsc::channel();
        self.transport.revoke(EXPORT, Box::new(move || sender.send(()).unwrap_or_default()));
        Pending(drained)
    }

    fn span(&self, group: usize, page: u32) -> Span {
        let layout = self.arenas[group].layout();
        Span { offset: layout.page_offset(PageId(page)), len: layout.page_bytes() }
    }
}

pub struct Pending<T>(mpsc::Receiver<T>);

impl<T> Pending<T> {
    pub fn wait(self) -> T {
        self.0.recv_timeout(TEST_TIMEOUT).expect("it ends")
    }

    pub fn is_unfinished(&self) -> bool {
        self.outlasts(Duration::ZERO)
    }

    pub fn outlasts(&self, time: Duration) -> bool {
        self.0.recv_timeout(time).is_err()
    }
}

/// A read of every layer of some pages, each given as its source and its destination.
pub fn read_of(room: u64, holders: &[&Rank], pages: &[(u32, u32)]) -> Read {
    let pages: Vec<_> =
        pages.iter().map(|&(src, dst)| PageRead { src: PageId(src), dst: PageId(dst), tag: tag(src) }).collect();
    Read {
        room: RoomId(room),
        export: EXPORT,
        holders: holders.iter().map(|rank| rank.holder()).collect(),
        layers: LAYERS,
        pages: holders[0].arenas.iter().map(|_| pages.clone()).collect::<PerGroup<_>>(),
    }
}

/// Blocks any thread that reads certain pages, until it is opened.
pub struct Gate {
    state: Mutex<GateState>,
    changed: Condvar,
    /// Whether it blocks a thread after the page is sent, and not before.
    is_exit: bool,
}

struct GateState {
    shut: HashSet<usize>,
    /// Every page that a thread has tried to read.
    asked: HashSet<usize>,
}

impl Gate {
    pub fn before(page: u32) -> Arc<Self> {
        Self::at(page, false)
    }

    pub fn after(page: u32) -> Arc<Self> {
        Self::at(page, true)
    }

    fn at(page: u32, is_exit: bool) -> Arc<Self> {
        let state = Mutex::new(GateState { shut: HashSet::from([page as usize]), asked: HashSet::new() });
        Arc::new(Self { state, changed: Condvar::new(), is_exit })
    }

    pub fn wait_until_reached(&self) {
        self.wait_until(|state| !state.asked.is_disjoint(&state.shut));
    }

    pub fn wait_until_asked_for(&self, page: u32) {
        self.wait_until(|state| state.asked.contains(&(page as usize)));
    }

    fn wait_until(&self, holds: impl Fn(&GateState) -> bool) {
        let waited = self.changed.wait_timeout_while(self.state.lock().unwrap(), TEST_TIMEOUT, |state| !holds(state));
        assert!(holds(&waited.unwrap().0), "nobody came to the gate");
    }

    pub fn open(&self) {
        self.state.lock().unwrap().shut.clear();
        self.changed.notify_all();
    }

    fn pass(&self, page: usize) {
        let mut state = self.state.lock().unwrap();
        state.asked.insert(page);
        self.changed.notify_all();
        drop(self.changed.wait_while(state, |state| state.shut.contains(&page)));
    }
}

struct Gated {
    arena: Arc<HostArena>,
    gate: Arc<Gate>,
}

impl KvMemory for Gated {
    fn layout(&self) -> &Layout {
        self.arena.layout()
    }

    fn pages(&self) -> usize {
        self.arena.pages()
    }

    /// Reads one span at a time, as device memory may.
    unsafe fn read(&self, spans: &[Span], sink: &mut Sink<'_>) -> io::Result<()> {
        spans.iter().try_for_each(|&span| {
            let pass = || self.gate.pass(span.offset / self.layout().page_bytes());
            (!self.gate.is_exit).then(pass);
            // SAFETY: the caller's promise covers each span.
            unsafe { self.arena.read(&[span], sink) }.inspect(|()| _ = self.gate.is_exit.then(pass))
        })
    }

    unsafe fn write(&self, spans: &[Span], source: &mut Source<'_>) -> io::Result<()> {
        // SAFETY: as above.
        spans.iter().try_for_each(|&span| unsafe { self.arena.write(&[span], source) })
    }
}
