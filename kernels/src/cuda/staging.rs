//! A KV arena on the device, as transports and tiers see it.
//!
//! Each call borrows a lane: a stream and two pinned buffers, one for the callback while the device works on the other.
//! No lock is held and no stream waits during a callback, so one that is stuck holds up only its own lane.

use std::io;
use std::sync::{Arc, Condvar, Mutex};

use baton_hicache::{Exposure, HostArena, KvMemory, Layout, PageId, Sink, Source, Span, Tier};

use super::driver::{Address, Context, Event, Kernel, Memory, Pinned, Registered, Result, Stream};
use crate::{BackendError, Group};

/// One buffer, unless a page is larger. At PCIe's rate it takes far longer to copy than the calls that start the copy.
const BUFFER_BYTES: usize = 4 << 20;
/// Lanes are made as calls overlap, and kept. A call past this many waits for one.
const MOST_LANES: usize = 64;
/// Up to this many runs are copied one by one. More are gathered by a kernel, and cross in one copy.
const MOST_DIRECT_RUNS: usize = 4;
const MOST_SPANS: usize = 4096;
/// The most that one block of the kernel moves.
const PIECE_BYTES: usize = 32 << 10;
/// Of `Piece` in pages.cu, and of what the kernel moves at a time.
const UNIT_BYTES: usize = 16;

pub(super) struct DeviceArena {
    context: Arc<Context>,
    layout: Layout,
    pages: usize,
    memory: Memory,
    mover: Kernel,
    buffer_bytes: usize,
    lanes: Mutex<Lanes>,
    lane_returned: Condvar,
    pinned_hosts: Mutex<Vec<Registered>>,
}

#[derive(Default)]
struct Lanes {
    idle: Vec<Lane>,
    lent: usize,
}

struct Lane {
    stream: Stream,
    halves: [Half; 2],
    /// The device's side of whichever half the stream is working on.
    gathered: Memory,
    pieces: Memory,
}

struct Half {
    bytes: Pinned,
    pieces: Pinned,
    /// Once this has passed, the device is done with both.
    copied: Event,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    FromArena,
    ToArena,
}

impl DeviceArena {
    pub fn new(context: &Arc<Context>, group: &Group, mover: Kernel) -> Result<Self> {
        let page_bytes = group.layout.page_bytes();
        let bytes = group.pages.saturating_mul(page_bytes);
        let arena = Self {
            context: context.clone(),
            layout: group.layout.clone(),
            pages: group.pages,
            memory: Memory::new(context, bytes, "the KV pool")?,
            mover,
            buffer_bytes: BUFFER_BYTES.min(bytes).max(page_bytes),
            lanes: Mutex::default(),
            lane_returned: Condvar::new(),
            pinned_hosts: Mutex::default(),
        };
        let first = arena.new_lane()?;
        arena.lanes.lock().unwrap().idle.push(first);
        Ok(arena)
    }

    pub fn address(&self) -> Address {
        self.memory.address()
    }

    fn new_lane(&self) -> Result<Lane> {
        let context = &self.context;
        let list_bytes = (MOST_SPANS + self.buffer_bytes / PIECE_BYTES) * UNIT_BYTES;
        let half = || -> Result<Half> {
            let (bytes, pieces) = (Pinned::new(context, self.buffer_bytes)?, Pinned::new(context, list_bytes)?);
            Ok(Half { bytes, pieces, copied: Event::new(context)? })
        };
        Ok(Lane {
            stream: Stream::new(context, true)?,
            halves: [half()?, half()?],
            gathered: Memory::new(context, self.buffer_bytes, "staging")?,
            pieces: Memory::new(context, list_bytes, "staging")?,
        })
    }

    /// Lends `work` a lane. However that ends, its copies have too when this returns.
    fn with_lane(&self, work: impl FnOnce(&mut Lane) -> io::Result<()>) -> io::Result<()> {
        self.context.bind()?;
        let mut lanes = self.lane_returned.wait_while(self.lanes.lock().unwrap(), |x| x.lent == MOST_LANES).unwrap();
        lanes.lent += 1;
        let mut loan = Loan { arena: self, lane: lanes.idle.pop() };
        drop(lanes);
        let lane = match &mut loan.lane {
            Some(lane) => lane,
            none => none.insert(self.new_lane()?),
        };
        work(lane)
    }

    /// Divides `spans` into loads that each fit in a buffer.
    fn loads<'a>(&self, spans: &'a [Span]) -> Vec<&'a [Span]> {
        let page_bytes = self.layout.page_bytes();
        let (mut loads, mut first, mut bytes) = (Vec::new(), 0, 0);
        for (index, span) in spans.iter().enumerate() {
            let is_inside = || span.offset < self.memory.bytes && span.len <= page_bytes - span.offset % page_bytes;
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

    /// Starts to move `load` between the arena and one half of `lane`.
    ///
    /// # Safety
    /// The caller must keep away from that half until its event has passed.
    unsafe fn start(&self, lane: &mut Lane, half: usize, load: &[Span], direction: Direction) -> Result<()> {
        let Lane { stream, halves, gathered, pieces } = lane;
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
                copy(host, self.address().plus(run.offset))?;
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
        self.mover.launch(stream, (count, 1), [&pieces.address(), &self.address(), &gathered.address(), &to_arena])?;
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

struct Loan<'a> {
    arena: &'a DeviceArena,
    lane: Option<Lane>,
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        // A lane whose stream has failed is not kept.
        let lane = self.lane.take().filter(|lane| lane.stream.wait().is_ok());
        let mut lanes = self.arena.lanes.lock().unwrap();
        lanes.idle.extend(lane);
        lanes.lent -= 1;
        self.arena.lane_returned.notify_one();
    }
}

impl From<BackendError> for io::Error {
    fn from(error: BackendError) -> Self {
        Self::other(error)
    }
}

impl KvMemory for DeviceArena {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn pages(&self) -> usize {
        self.pages
    }

    unsafe fn read(&self, spans: &[Span], sink: &mut Sink<'_>) -> io::Result<()> {
        let loads = self.loads(spans);
        self.with_lane(|lane| {
            for next in 0..=loads.len() {
                if let Some(load) = loads.get(next) {
                    // SAFETY: the next round waits for this half before it looks at it.
                    unsafe { self.start(lane, next % 2, load, Direction::FromArena) }?;
                }
                let Some(ready) = next.checked_sub(1) else { continue };
                let half = &mut lane.halves[ready % 2];
                half.copied.wait()?;
                sink(&slices(&mut half.bytes, loads[ready]).into_iter().map(|slice| &*slice).collect::<Vec<_>>())?;
                // The callback may have used another GPU.
                self.context.bind()?;
            }
            Ok(())
        })
    }

    unsafe fn write(&self, spans: &[Span], source: &mut Source<'_>) -> io::Result<()> {
        let loads = self.loads(spans);
        self.with_lane(|lane| {
            for (index, load) in loads.iter().enumerate() {
                let half = &mut lane.halves[index % 2];
                half.copied.wait()?;
                source(&mut slices(&mut half.bytes, load))?;
                self.context.bind()?;
                // SAFETY: the next use of this half waits for it first, as above.
                unsafe { self.start(lane, index % 2, load, Direction::ToArena) }?;
            }
            lane.halves.iter().try_for_each(|half| Ok(half.copied.wait()?))
        })
    }

    fn pin(&self, host: &Arc<HostArena>) -> io::Result<()> {
        if self.memory.bytes == 0 {
            return Ok(());
        }
        self.context.bind()?;
        let registered = Registered::new(&self.context, host)?;
        self.pinned_hosts.lock().unwrap().push(registered);
        Ok(())
    }

    unsafe fn copy_pages(&self, host: &HostArena, pairs: &[(PageId, PageId)], to: Tier) -> io::Result<()> {
        assert!(*host.layout() == self.layout, "the arenas differ in layout");
        if self.memory.bytes == 0 {
            return Ok(());
        }
        self.with_lane(|Lane { stream, halves, .. }| {
            for &(here, there) in pairs {
                assert!(here.index() < self.pages && there.index() < host.pages(), "{here:?} or {there:?} is outside");
                let (here, len) = (self.address().plus(self.layout.page_offset(here)), self.layout.page_bytes());
                let there = host.base().wrapping_add(self.layout.page_offset(there));
                // SAFETY: the page is in `host`, the caller's promise covers it, and the lane's copies end with its loan.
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

    fn exposure(&self) -> Exposure {
        if self.memory.bytes > 0 && self.context.admits_nics() {
            Exposure::Device { address: self.address().0, dma_buf: self.memory.export() }
        } else {
            Exposure::Staged
        }
    }

    fn flush_nic_writes(&self) -> io::Result<()> {
        Ok(self.context.flush_nic_writes()?)
    }
}
