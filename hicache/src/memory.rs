//! The memory that holds a pool's pages, as transports and tiers see it: a region and offsets, never one slice.

mod host;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

pub use self::host::HostArena;
use crate::trailer::{self, Verdict};
use crate::{Layout, PageId, Span, Tag, Tier};

/// Takes the bytes of consecutive spans, one slice each.
pub type Sink<'a> = dyn FnMut(&[&[u8]]) -> io::Result<()> + 'a;
/// Fills the bytes of consecutive spans, one slice each.
pub type Source<'a> = dyn FnMut(&mut [&mut [u8]]) -> io::Result<()> + 'a;

/// How a NIC can reach an arena. An address is that of its first page, and holds for as long as the arena lives.
#[derive(Debug)]
pub enum Exposure {
    /// Only through [`KvMemory::read`] and [`KvMemory::write`].
    Staged,
    /// At this address in ordinary memory.
    Host(u64),
    /// In a device's memory, if the NIC's driver can map that.
    Device {
        /// The device address, for a peer-memory kernel module.
        address: u64,
        /// The same bytes, if the device's driver can export them.
        dma_buf: Option<OwnedFd>,
    },
}

/// Which GPU an arena is on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuPlace {
    /// Its index among the GPUs that the driver shows.
    pub ordinal: usize,
    /// Its PCI address, as in `0000:1b:00.0`.
    pub pci_address: String,
}

/// An arena as it is passed to another process on this host. Its memory lasts until every process has let go of it.
#[derive(Debug)]
pub struct SharedArena {
    /// A file descriptor for the memory.
    pub file: OwnedFd,
    /// How many bytes to map, which may be a few more than the pages take.
    pub bytes: usize,
}

/// Whole tiles of one page, to be copied from a peer's arena.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pull {
    /// The offset in the peer's arena. The peer chose it, so it cannot be trusted.
    pub from: usize,
    /// The destination in this rank's arena.
    pub to: Span,
    /// The tag that the page must have.
    pub tag: Tag,
}

/// Another process's arena, opened for reading beside one of this rank's. It stays readable if that process ends.
pub trait PeerArena: Send + Sync {
    /// Copies tiles, and gives a verdict on each copy. It copies none if any is not in the peer's arena. It blocks, and
    /// any step issued afterwards sees the bytes.
    ///
    /// # Safety
    /// The destinations must not overlap, and nothing else may use them until this returns.
    unsafe fn pull(&self, pulls: &[Pull]) -> io::Result<Vec<Verdict>>;
}

/// One rank's arena for one cache group. Host memory lends its own bytes; device memory lends a staging buffer, so it
/// may take the spans in several calls. Both block, and both panic on a span that is not inside one page of the arena.
pub trait KvMemory: Send + Sync {
    /// The layout of its pages.
    fn layout(&self) -> &Layout;

    /// How many pages it has, the scratch page included.
    fn pages(&self) -> usize;

    /// Shows `sink` the bytes of `spans`, in order.
    ///
    /// # Safety
    /// Nothing may write to the spans until this returns. A lease on finished tiles ensures that.
    unsafe fn read(&self, spans: &[Span], sink: &mut Sink<'_>) -> io::Result<()>;

    /// Has `source` fill `spans`, in order. On success, any step issued afterwards sees the bytes.
    ///
    /// # Safety
    /// The spans must not overlap, and nothing else may use them until this returns.
    unsafe fn write(&self, spans: &[Span], source: &mut Source<'_>) -> io::Result<()>;

    /// Checks each span, which is whole tiles of one page, against the tag that its page should have. There is a verdict
    /// for each; an error is the device's. A device checks its tiles where they are, and one call for many spans costs
    /// it little more than a call for one.
    ///
    /// # Safety
    /// As for [`read`](Self::read).
    unsafe fn check(&self, spans: &[(Span, Tag)]) -> io::Result<Vec<Verdict>> {
        let (layout, mut verdicts) = (self.layout(), Vec::with_capacity(spans.len()));
        let mut judge = |parts: &[&[u8]]| {
            for (tiles, &(span, tag)) in parts.iter().zip(&spans[verdicts.len()..]) {
                let offset = layout.tiles_of(span, self.pages()).start * layout.tile_bytes();
                verdicts.push(trailer::check(layout, tag, offset, tiles));
            }
            Ok(())
        };
        // SAFETY: the caller's promise.
        unsafe { self.read(&spans.iter().map(|&(span, _)| span).collect::<Vec<_>>(), &mut judge) }?;
        Ok(verdicts)
    }

    /// Has the system back the first `pages` pages now, so that their first use is not slowed. It changes no byte.
    fn populate(&self, _pages: usize) {}

    /// Gives its physical memory back to the system, and keeps its addresses. Releasing it twice does no harm.
    ///
    /// A process that it was [shared](Self::share) with keeps the old memory, and sees no later page in it. So the caller
    /// must have every such peer let go, and ask again. The same goes for a NIC that [can reach](Self::exposure) it, which
    /// must register it again. A GPU's arena that a NIC can reach is refused.
    ///
    /// # Safety
    /// No step, copy, check or transfer may use the arena from now until [`resume`](Self::resume) has succeeded.
    unsafe fn release(&self) -> io::Result<()> {
        Err(io::Error::new(io::ErrorKind::Unsupported, "this KV pool cannot give its memory back"))
    }

    /// Makes a released arena usable again. Its pages then hold anything. It does nothing to one that is not released.
    fn resume(&self) -> io::Result<()> {
        Ok(())
    }

    /// Prepares `host`, which has this arena's layout, for [`copy_pages`](Self::copy_pages). A device page-locks it, for
    /// as long as this arena lives.
    fn pin(&self, _host: &Arc<HostArena>) -> io::Result<()> {
        Ok(())
    }

    /// Copies whole pages between this arena and `host`. Each pair is a page here and a page there.
    ///
    /// # Safety
    /// As for [`read`](Self::read) on the side that is copied from, and [`write`](Self::write) on the other.
    unsafe fn copy_pages(&self, host: &HostArena, pairs: &[(PageId, PageId)], to: Tier) -> io::Result<()> {
        pairs.iter().try_for_each(|&(here, there)| {
            let (here, there) = ([self.layout().page_span(here)], [host.layout().page_span(there)]);
            let copy = |from: &[&[u8]], to: &mut [&mut [u8]]| {
                to[0].copy_from_slice(from[0]);
                Ok(())
            };
            // SAFETY: the caller's promise.
            unsafe {
                match to {
                    Tier::Host => self.read(&here, &mut |from| host.write(&there, &mut |to| copy(from, to))),
                    Tier::Device => host.read(&there, &mut |from| self.write(&here, &mut |to| copy(from, to))),
                }
            }
        })
    }

    /// Whether it is ordinary memory, which the CPU copies by itself.
    fn is_host(&self) -> bool {
        false
    }

    /// The GPU that it is on, so that a NIC near to it can be chosen.
    fn gpu(&self) -> Option<GpuPlace> {
        None
    }

    /// What another process on this host needs for [`map_peer`](Self::map_peer).
    fn share(&self) -> io::Result<SharedArena> {
        Err(is_private())
    }

    /// Maps an arena that has tiles of this one's size, to pull from it into this one.
    fn map_peer(self: Arc<Self>, _peer: SharedArena) -> io::Result<Box<dyn PeerArena>> {
        Err(is_private())
    }

    /// How it can be registered with a NIC.
    fn exposure(&self) -> Exposure {
        Exposure::Staged
    }

    /// Makes what a NIC has finished writing to it visible to `read` and `check`, and to any step issued afterwards.
    fn flush_nic_writes(&self) -> io::Result<()> {
        Ok(())
    }
}

fn is_private() -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, "this KV pool is in private memory")
}
