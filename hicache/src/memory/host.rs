//! Arenas in ordinary memory, and how a worker on the same host reads one.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use rustix::fs::{MemfdFlags, SealFlags};

use super::{Exposure, KvMemory, PeerArena, Pull, SharedArena, Sink, Source, is_private};
use crate::huge_pages::{self, AlignedMap, HUGE_PAGE_BYTES};
use crate::trailer::{self, Verdict};
use crate::{Layout, PageId, Span};

/// A peer's tiles are copied in pieces of about this size, so that they are checked while still in the core's cache.
const PIECE_BYTES: usize = 256 << 10;

/// An arena in ordinary memory. It starts as zeros, and the system backs a page only once it is used.
pub struct HostArena {
    layout: Layout,
    pages: usize,
    map: AlignedMap,
    /// The file behind `map`, or why the memory is private.
    memfd: io::Result<Memfd>,
}

/// A file in memory that is sealed against every write but those through the mapping that its owner already has.
struct Memfd {
    file: Mutex<File>,
    /// For each huge page, whether it has been asked for.
    backed: Vec<Mutex<bool>>,
}

impl Memfd {
    fn map(bytes: usize) -> io::Result<(Self, AlignedMap)> {
        if huge_pages::are_enabled() && !huge_pages::can_collapse() {
            return Err(io::Error::other("shared memory gets huge pages only from Linux 6.1 on"));
        }
        let (file, map) = Self::sealed_file(bytes, |file| AlignedMap::of_file(file.as_fd(), bytes, true))?;
        let backed = std::iter::repeat_with(Mutex::default).take(bytes.div_ceil(HUGE_PAGE_BYTES)).collect();
        Ok((Self { file: file.into(), backed }, map))
    }

    /// A new file, which `map` maps before it is sealed.
    fn sealed_file<T>(bytes: usize, map: impl FnOnce(&File) -> io::Result<T>) -> io::Result<(File, T)> {
        let file = File::from(rustix::fs::memfd_create("baton-kv", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        file.set_len(bytes as u64)?;
        let mapped = map(&file)?;
        let seals = SealFlags::FUTURE_WRITE | SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
        rustix::fs::fcntl_add_seals(&file, seals)?;
        Ok((file, mapped))
    }

    /// Puts an empty file behind `map`. The seals keep even the owner from punching holes in the old one.
    ///
    /// # Safety
    /// `map` must be this file's, and nothing may be using it.
    unsafe fn replace(&self, map: &AlignedMap) -> io::Result<()> {
        let mut own = self.file.lock().unwrap();
        (*own, ()) = Self::sealed_file(map.bytes(), |file| {
            let (start, len) = (map.base().cast(), map.bytes());
            let (protection, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
            // SAFETY: it replaces only addresses that `map` owns, and the caller's promise.
            unsafe {
                if libc::mmap(start, len, protection, flags, file.as_raw_fd(), 0) == libc::MAP_FAILED {
                    return Err(io::Error::last_os_error());
                }
                libc::madvise(start, len, libc::MADV_HUGEPAGE);
            }
            Ok(())
        })?;
        self.backed.iter().for_each(|is_backed| *is_backed.lock().unwrap() = false);
        Ok(())
    }
}

impl HostArena {
    /// Reserves `pages` pages, the scratch page included, in private memory.
    pub fn new(layout: Layout, pages: usize) -> io::Result<Self> {
        let bytes = pages.checked_mul(layout.page_bytes()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { layout, pages, map: AlignedMap::private(bytes)?, memfd: Err(is_private()) })
    }

    /// The same in memory that can be [shared](KvMemory::share), unless the system has none that is as fast.
    pub fn shareable(layout: Layout, pages: usize) -> io::Result<Self> {
        let private = Self::new(layout, pages)?;
        Ok(match Memfd::map(private.map.bytes()) {
            Ok((memfd, map)) => Self { map, memfd: Ok(memfd), ..private },
            Err(error) => Self { memfd: Err(io::Error::other(format!("{}: {error}", is_private()))), ..private },
        })
    }

    /// Its first byte, aligned for any vector. Kernels reach the pages of their step through this.
    pub fn base(&self) -> *mut u8 {
        self.map.base()
    }

    /// Call this before `page` is written through [`base`](Self::base). Otherwise a shareable arena has it in small pages.
    pub fn prepare(&self, page: PageId) {
        self.back_with_huge_pages(self.layout.page_span(page));
    }

    fn back_with_huge_pages(&self, Span { offset, len }: Span) {
        let Ok(memfd) = &self.memfd else { return };
        for index in offset / HUGE_PAGE_BYTES..(offset + len).div_ceil(HUGE_PAGE_BYTES) {
            let mut is_backed = memfd.backed[index].lock().unwrap();
            if !std::mem::replace(&mut *is_backed, true) {
                self.map.populate(index * HUGE_PAGE_BYTES, 1);
                self.map.collapse(index);
            }
        }
    }

    fn start_of(&self, span: &Span) -> *mut u8 {
        assert!(
            span.offset.checked_add(span.len).is_some_and(|end| end <= self.map.bytes()),
            "{span:?} is outside the arena"
        );
        self.base().wrapping_add(span.offset)
    }

    /// # Safety
    /// Nothing else may use the span while the slice lives.
    unsafe fn span_mut<'a>(&self, span: &Span) -> &'a mut [u8] {
        let start = self.start_of(span);
        self.back_with_huge_pages(*span);
        // SAFETY: the span is inside the mapping, and the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(start, span.len) }
    }
}

impl KvMemory for HostArena {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn pages(&self) -> usize {
        self.pages
    }

    unsafe fn read(&self, spans: &[Span], sink: &mut Sink<'_>) -> io::Result<()> {
        // SAFETY: the span is inside the mapping, and the caller promises that nothing writes to it.
        let slice = |span: &Span| unsafe { std::slice::from_raw_parts(self.start_of(span).cast_const(), span.len) };
        sink(&spans.iter().map(slice).collect::<Vec<_>>())
    }

    unsafe fn write(&self, spans: &[Span], source: &mut Source<'_>) -> io::Result<()> {
        // SAFETY: the caller promises that it has the spans to itself.
        source(&mut spans.iter().map(|span| unsafe { self.span_mut(span) }).collect::<Vec<_>>())
    }

    fn populate(&self, pages: usize) {
        let len = pages.min(self.pages) * self.layout.page_bytes();
        self.back_with_huge_pages(Span { offset: 0, len });
        self.map.populate(0, len);
    }

    /// The system backs each page again when it is next used, as in a new arena, so resuming has nothing to do.
    unsafe fn release(&self) -> io::Result<()> {
        // SAFETY: the range is the mapping, and the caller promises that nothing uses it.
        unsafe {
            match &self.memfd {
                Ok(memfd) => memfd.replace(&self.map),
                Err(_) if libc::madvise(self.base().cast(), self.map.bytes(), libc::MADV_DONTNEED) == 0 => Ok(()),
                Err(_) => Err(io::Error::last_os_error()),
            }
        }
    }

    fn is_host(&self) -> bool {
        true
    }

    fn share(&self) -> io::Result<SharedArena> {
        let memfd = self.memfd.as_ref().map_err(|why| io::Error::new(io::ErrorKind::Unsupported, why.to_string()))?;
        Ok(SharedArena { file: memfd.file.lock().unwrap().try_clone()?.into(), bytes: self.map.bytes() })
    }

    fn map_peer(self: Arc<Self>, peer: SharedArena) -> io::Result<Box<dyn PeerArena>> {
        Ok(Box::new(HostPeer { own: self, file: peer.file.into(), bytes: peer.bytes }))
    }

    fn exposure(&self) -> Exposure {
        // A NIC pins every page, and small pages that are pinned stay small.
        self.back_with_huge_pages(Span { offset: 0, len: self.map.bytes() });
        Exposure::Host(self.base().expose_provenance() as u64)
    }
}

/// A peer's arena, which is read with `pread`. A mapping would add the peer's pool to this process's resident memory,
/// and would make the peer's system back any page that is read.
struct HostPeer {
    own: Arc<HostArena>,
    file: File,
    bytes: usize,
}

impl HostPeer {
    /// Copies and checks one piece after another, up to the first that is damaged.
    ///
    /// # Safety
    /// As for [`PeerArena::pull`].
    unsafe fn pull_one(&self, &Pull { from, to, tag }: &Pull) -> io::Result<Verdict> {
        let (layout, tile_bytes) = (&self.own.layout, self.own.layout.tile_bytes());
        let in_page = layout.tiles_of(to, self.own.pages).start * tile_bytes;
        let piece_bytes = PIECE_BYTES.next_multiple_of(tile_bytes);
        // SAFETY: the caller's promise.
        let pieces = unsafe { self.own.span_mut(&to) }.chunks_mut(piece_bytes);
        for (done, piece) in (0..).step_by(piece_bytes).zip(pieces) {
            self.file.read_exact_at(piece, (from + done) as u64)?;
            if let Err(damage) = trailer::check(layout, tag, in_page + done, piece) {
                return Ok(Err(damage));
            }
        }
        Ok(Ok(()))
    }
}

impl PeerArena for HostPeer {
    unsafe fn pull(&self, pulls: &[Pull]) -> io::Result<Vec<Verdict>> {
        if pulls.iter().any(|pull| pull.from.saturating_add(pull.to.len) > self.bytes) {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "a page is outside the peer's KV pool"));
        }
        // SAFETY: the caller's promise.
        pulls.iter().map(|pull| unsafe { self.pull_one(pull) }).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use memmap2::MmapOptions;
    use rustix::fs::FallocateFlags;

    use super::*;
    use crate::Tag;
    use crate::trailer::{Damage, Label};

    const TAG: Tag = Tag([7; 16]);

    /// A page is about 1 MiB, in several pieces.
    fn layout() -> Layout {
        Layout { page_tokens: 64, head_dim: 256, layers: (0..8).collect(), heads: 0..2 }
    }

    fn edit(arena: &HostArena, page: u32, change: impl FnOnce(&mut [u8])) {
        // SAFETY: nothing else uses the arena.
        change(unsafe { arena.span_mut(&arena.layout.page_span(PageId(page))) });
    }

    /// An arena whose page 1 is finished, unless this system cannot share one.
    fn holder() -> Option<(HostArena, SharedArena)> {
        let (layout, arena) = (layout(), HostArena::shareable(layout(), 8).unwrap());
        edit(&arena, 1, |page| {
            for (index, tile) in page.chunks_mut(layout.tile_bytes()).enumerate() {
                let (layer, head) = layout.tile_at(index * layout.tile_bytes());
                tile.fill(index as u8);
                trailer::write(tile, layout.body_bytes(), Label { tag: TAG, layer, head });
            }
        });
        let shared = arena.share().inspect_err(|why| drop(writeln!(io::stderr(), "SKIPPED: {why}"))).ok()?;
        Some((arena, shared))
    }

    /// Bit 63 of an address's word in the page map says that it is in memory.
    #[cfg(target_arch = "x86_64")]
    fn is_backed(arena: &HostArena, page: u32) -> bool {
        let (address, mut word) = (arena.base().addr() + arena.layout.page_offset(PageId(page)), [0; 8]);
        let map = File::open("/proc/self/pagemap").unwrap();
        map.read_exact_at(&mut word, (address / 4096 * 8) as u64).unwrap();
        u64::from_le_bytes(word) >> 63 == 1
    }

    #[cfg(target_arch = "x86_64")]
    #[test]
    fn only_the_pages_that_were_populated_are_backed() {
        for arena in [HostArena::new, HostArena::shareable].map(|new| new(layout(), 64).unwrap()) {
            assert_eq!([7, 32].map(|page| is_backed(&arena, page)), [false, false]);
            arena.populate(8);
            assert_eq!([7, 32].map(|page| is_backed(&arena, page)), [true, false]);
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[test]
    fn a_released_arena_has_no_memory_and_works_at_the_same_addresses_once_it_is_resumed() {
        use std::os::unix::fs::MetadataExt;

        for arena in [HostArena::new, HostArena::shareable].map(|new| new(layout(), 8).unwrap()) {
            let (base, shared) = (arena.base(), || arena.share().ok().map(|shared| File::from(shared.file)));
            for round in 1..4 {
                edit(&arena, 5, |page| page.fill(round));
                let mut byte = [round];
                shared().inspect(|file| file.read_exact_at(&mut byte, 5 * layout().page_bytes() as u64).unwrap());
                assert!(is_backed(&arena, 5) && byte == [round] && arena.base() == base);
                // SAFETY: nothing else uses the arena.
                unsafe { arena.release().and_then(|()| arena.release()) }.unwrap();
                assert!(!is_backed(&arena, 5));
                assert!(shared().is_none_or(|file| file.metadata().unwrap().blocks() == 0));
                assert!(shared().is_none_or(|file| file.write_at(&[1], 0).is_err()));
                arena.resume().unwrap();
            }
        }
    }

    #[test]
    fn whoever_is_given_an_arena_has_no_way_to_change_it() {
        let Some((_arena, shared)) = holder() else { return };
        let given = File::from(shared.file);
        let reopened = File::options().read(true).write(true).open(format!("/proc/self/fd/{}", given.as_raw_fd()));
        for file in [given, reopened.unwrap()] {
            assert!(file.write_at(&[1], 0).is_err());
            assert!(file.set_len(0).is_err() && file.set_len(1 << 30).is_err());
            assert!(
                rustix::fs::fallocate(&file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, 1).is_err()
            );
            // SAFETY: no byte is used.
            unsafe {
                assert!(MmapOptions::new().map_mut(&file).is_err());
                assert!(MmapOptions::new().map(&file).unwrap().make_mut().is_err());
            }
        }
    }

    #[test]
    fn a_pull_judges_its_own_copy_and_outlives_the_holder() {
        let Some((holder, shared)) = holder() else { return };
        let (layout, own) = (layout(), Arc::new(HostArena::shareable(layout(), 4).unwrap()));
        let peer = Arc::clone(&own).map_peer(shared).unwrap();
        let pull = |from, tag| {
            let pull = Pull { from: layout.page_offset(PageId(from)), to: layout.page_span(PageId(3)), tag };
            // SAFETY: nothing else uses the arena.
            unsafe { peer.pull(&[pull]) }.map(|verdicts| verdicts[0])
        };
        edit(&holder, 1, |page| page[page.len() - 100] ^= 1);
        assert_eq!(pull(1, TAG).unwrap(), Err(Damage::Checksum { layer: 7, head: 1 }));
        edit(&holder, 1, |page| page[page.len() - 100] ^= 1);
        drop(holder);
        assert_eq!(pull(1, Tag([8; 16])).unwrap(), Err(Damage::Identity { layer: 0, head: 0 }));
        assert_eq!(pull(7, TAG).unwrap(), Err(Damage::Checksum { layer: 0, head: 0 }));
        assert!(pull(8, TAG).is_err());
        assert_eq!(pull(1, TAG).unwrap(), Ok(()));
        edit(&own, 3, |page| assert_eq!(trailer::check(&layout, TAG, 0, page), Ok(())));
    }
}
