//! Moves an arena's bytes to and from the host.
//!
//! Each call borrows a stream with two pinned buffers, one for the callback while the device works on the other. No
//! stream waits during a callback.

use std::io;
use std::sync::Arc;

use baton_hicache::{HostArena, KvMemory, PageId, Sink, Source, Span, Tier};

use super::driver::{Address, Context, DeviceMemory, Event, Kernel, PinnedMemory, Result, Stream};
use super::stream_pool::StreamPool;

/// The size of one buffer, unless a page is larger. At PCIe's rate it takes far longer to copy than the calls that
/// start the copy.
const BUFFER_BYTES: usize = 4 << 20;
/// Up to this many runs are copied one by one. More are gathered by a kernel, and cross in one copy.
const MOST_DIRECT_RUNS: usize = 4;
const MOST_SPANS: usize = 4096;
/// The most that one block of the kernel moves.
const PIECE_BYTES: usize = 32 << 10;
/// The size of `Piece` in tiles.cu, and of what the kernel moves at a time.
const UNIT_BYTES: usize = 16;

pub(super) struct Staging {
    arena: Address,
    pages: usize,
    page_bytes: usize,
    mover: Kernel,
    buffer_bytes: usize,
    streams: StreamPool<StagingBuffers>,
}

struct StagingBuffers {
    halves: [StagingHalf; 2],
    /// The device's side of whichever half the stream is working on.
    gathered: DeviceMemory,
    pieces: DeviceMemory,
}

struct StagingHalf {
    bytes: PinnedMemory,
    pieces: PinnedMemory,
    /// Once this event has passed, the device is done with `bytes` and `pieces`.
    copied: Event,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    FromArena,
    ToArena,
}

impl StagingBuffers {
    fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let list_bytes = (MOST_SPANS + bytes / PIECE_BYTES) * UNIT_BYTES;
        let half = || -> Result<StagingHalf> {
            let (bytes, pieces) = (PinnedMemory::new(context, bytes)?, PinnedMemory::new(context, list_bytes)?);
            Ok(StagingHalf { bytes, pieces, copied: Event::new(context)? })
        };
        Ok(Self {
            halves: [half()?, half()?],
            gathered: DeviceMemory::new(context, bytes, "staging")?,
            pieces: DeviceMemory::new(context, list_bytes, "staging")?,
        })
    }
}

impl Staging {
    pub fn new(context: &Arc<Context>, mover: Kernel, arena: Address, pages: usize, page_bytes: usize) -> Result<Self> {
        let buffer_bytes = BUFFER_BYTES.min(pages * page_bytes).max(page_bytes);
        let streams = StreamPool::new(context, move |context| StagingBuffers::new(context, buffer_bytes))?;
        Ok(Self { arena, pages, page_bytes, mover, buffer_bytes, streams })
    }

    pub fn read(&self, spans: &[Span], sink: &mut Sink<'_>) -> io::Result<()> {
        let loads = self.loads(spans);
        self.streams.lend(|stream, buffers| {
            for next in 0..=loads.len() {
                if let Some(load) = loads.get(next) {
                    // SAFETY: the next round waits for this half before it looks at it.
                    unsafe { self.start(stream, buffers, next % 2, load, Direction::FromArena) }?;
                }
                let Some(ready) = next.checked_sub(1) else { continue };
                let half = &mut buffers.halves[ready % 2];
                half.copied.wait()?;
                sink(&slices(&mut half.bytes, loads[ready]).into_iter().map(|slice| &*slice).collect::<Vec<_>>())?;
                // The callback may have used another GPU.
                stream.context.bind()?;
            }
            Ok(())
        })
    }

    pub fn write(&self, spans: &[Span], source: &mut Source<'_>) -> io::Result<()> {
        let loads = self.loads(spans);
        self.streams.lend(|stream, buffers| {
            for (index, load) in loads.iter().enumerate() {
                let half = &mut buffers.halves[index % 2];
                half.copied.wait()?;
                source(&mut slices(&mut half.bytes, load))?;
                stream.context.bind()?;
                // SAFETY: the next use of this half waits for it first, as above.
                unsafe { self.start(stream, buffers, index % 2, load, Direction::ToArena) }?;
            }
            buffers.halves.iter().try_for_each(|half| Ok(half.copied.wait()?))
        })
    }

    /// # Safety
    /// As for [`KvMemory::copy_pages`]. The two arenas have one layout.
    pub unsafe fn copy_pages(&self, host: &HostArena, pairs: &[(PageId, PageId)], to: Tier) -> io::Result<()> {
        self.streams.lend(|stream, StagingBuffers { halves, .. }| {
            for &(here, there) in pairs {
                assert!(here.index() < self.pages && there.index() < host.pages(), "{here:?} or {there:?} is outside");
                let (here, len) = (self.arena.plus(host.layout().page_offset(here)), self.page_bytes);
                let there = host.base().wrapping_add(host.layout().page_offset(there));
                // SAFETY: the page is in `host`, the caller's promise covers it, and the stream's copies end with its
                // loan.
                unsafe {
                    match to {
                        Tier::Host => stream.start_download(std::slice::from_raw_parts_mut(there, len), here),
                        Tier::Device => stream.start_upload(here, std::slice::from_raw_parts(there, len)),
                    }
                }?;
            }
            // Waiting for an event sleeps, and waiting for a stream may spin.
            stream.record(&halves[0].copied)?;
            Ok(halves[0].copied.wait()?)
        })
    }

    /// Divides `spans` into loads that each fit in a buffer.
    fn loads<'a>(&self, spans: &'a [Span]) -> Vec<&'a [Span]> {
        let page_bytes = self.page_bytes;
        let (mut loads, mut first, mut bytes) = (Vec::new(), 0, 0);
        for (index, span) in spans.iter().enumerate() {
            let is_inside =
                || span.offset < self.pages * page_bytes && span.len <= page_bytes - span.offset % page_bytes;
            assert!(span.len == 0 || is_inside(), "{span:?} is not inside one page of the arena");
            if bytes + span.len > self.buffer_bytes || index - first == MOST_SPANS {
                loads.push(&spans[first..index]);
                (first, bytes) = (index, 0);
            }
            bytes += span.len;
        }
        loads.extend((first < spans.len()).then(|| &spans[first..]));
        loads
    }

    /// Starts to move `load` between the arena and one half of `buffers`.
    ///
    /// # Safety
    /// The caller must keep away from that half until its event has passed.
    unsafe fn start(
        &self,
        stream: &Stream,
        buffers: &mut StagingBuffers,
        half: usize,
        load: &[Span],
        direction: Direction,
    ) -> Result<()> {
        let StagingBuffers { halves, gathered, pieces } = buffers;
        let half = &mut halves[half];
        // SAFETY: the caller's promise.
        let copy = |host: &mut [u8], device| unsafe {
            match direction {
                Direction::FromArena => stream.start_download(host, device),
                Direction::ToArena => stream.start_upload(device, host),
            }
        };
        let runs = runs(load);
        let is_aligned = |run: &Span| (run.offset | run.len).is_multiple_of(UNIT_BYTES);
        if runs.len() <= MOST_DIRECT_RUNS || !runs.iter().all(is_aligned) {
            for (run, host) in runs.iter().zip(slices(&mut half.bytes, &runs)) {
                copy(host, self.arena.plus(run.offset))?;
            }
            return stream.record(&half.copied);
        }
        let (count, bytes) = list_pieces(&runs, &mut half.pieces);
        // SAFETY: the caller's promise.
        unsafe { stream.start_upload(pieces.address(), &half.pieces[..count * UNIT_BYTES]) }?;
        if direction == Direction::ToArena {
            copy(&mut half.bytes[..bytes], gathered.address())?;
        }
        let to_arena = u32::from(direction == Direction::ToArena);
        self.mover.launch(stream, (count, 1), [&pieces.address(), &self.arena, &gathered.address(), &to_arena])?;
        if direction == Direction::FromArena {
            copy(&mut half.bytes[..bytes], gathered.address())?;
        }
        stream.record(&half.copied)
    }
}

/// Joins the spans that are neighbours in the arena.
fn runs(spans: &[Span]) -> Vec<Span> {
    let mut runs: Vec<Span> = Vec::new();
    for span in spans.iter().filter(|span| span.len > 0) {
        match runs.last_mut() {
            Some(last) if last.offset + last.len == span.offset => last.len += span.len,
            _ => runs.push(*span),
        }
    }
    runs
}

/// Where a buffer holds each of `spans`.
fn slices<'a>(mut buffer: &'a mut [u8], spans: &[Span]) -> Vec<&'a mut [u8]> {
    spans.iter().map(|span| buffer.split_off_mut(..span.len).expect("a load fits in a buffer")).collect()
}

/// Writes the kernel's work into `list`. Returns the number of pieces, and their bytes.
fn list_pieces(runs: &[Span], list: &mut [u8]) -> (usize, usize) {
    let (mut count, mut staged) = (0, 0);
    for run in runs {
        for at in (0..run.len).step_by(PIECE_BYTES) {
            let bytes = PIECE_BYTES.min(run.len - at);
            let piece = (run.offset + at) as u128 | (staged as u128) << 64 | (bytes as u128) << 96;
            list[count * UNIT_BYTES..][..UNIT_BYTES].copy_from_slice(&piece.to_le_bytes());
            count += 1;
            staged += bytes;
        }
    }
    (count, staged)
}
