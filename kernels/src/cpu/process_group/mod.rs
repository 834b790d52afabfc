//! The CPU's collectives: all-gather among the tensor-parallel ranks of a stage, and send and receive of the residual
//! between pipeline stages.
//!
//! All ranks run the same operations on the same batches, so each knows the length of every message, and none is framed.

mod link;
mod ring;

use std::ops::Range;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::{mem, slice};

use self::link::{LinkTransfer, RankLink};
use super::memory::{Grid, SendPtr};
use super::thread_pool::ThreadPool;
use crate::{BackendError, ProcessGroup};
use baton_program::Split;

/// Values that are worth a task.
const TASK_VALUES: usize = 16 << 10;

/// One rank's links to those that it works with.
pub struct Collectives {
    split: Split,
    /// The links to the other ranks of the stage, by position.
    peers: Vec<RankLink>,
    previous: Option<RankLink>,
    next: Option<StageSender>,
    /// Says how many links use shared memory and how many TCP, for the log.
    pub description: String,
    /// The messages of one exchange.
    values: Vec<f32>,
}

impl Collectives {
    pub fn new(ProcessGroup { split, mut links }: ProcessGroup) -> Result<Self, BackendError> {
        let peers = split.peers().map(|peer| peer.rank).filter(|&rank| rank != split.rank);
        let stream = |rank: usize| match links.get_mut(rank).and_then(Option::take) {
            Some(stream) => Ok((rank, stream)),
            None => Err(BackendError::Device(format!("rank {} has no connection to rank {rank}", split.rank))),
        };
        let streams = peers.chain(split.previous()).chain(split.next()).map(stream).collect::<Result<_, _>>()?;
        let mut peers = link::connect(streams)?;
        let shared = peers.iter().filter(|link| link.shares_memory()).count();
        let description = format!("links: {shared} by shared memory, {} by TCP", peers.len() - shared);
        let next = split.next().and_then(|_| peers.pop()).map(StageSender::new).transpose()?;
        let previous = split.previous().and_then(|_| peers.pop());
        Ok(Self { split, peers, previous, next, description, values: Vec::new() })
    }

    /// All-gather: gives every rank of the stage all of `grid`, in whose row `row` the rank at `position` has the
    /// columns `part(position, row)`. It also zeroes the padding of each row past `width`.
    ///
    /// # Safety
    /// The grid must have `rows` rows of those columns, which must not overlap. Nothing else may use it meanwhile.
    pub unsafe fn all_gather(
        &mut self,
        grid: Grid,
        rows: usize,
        width: usize,
        part: &(dyn Fn(usize, usize) -> Range<usize> + Sync),
        pool: &mut ThreadPool,
    ) -> Result<(), BackendError> {
        // SAFETY: the caller's promise.
        (0..rows).for_each(|row| unsafe { grid.pad(row, width) });
        let (tp, own) = (self.split.tp, self.split.position());
        // `[position][row]`: where each part starts among the messages.
        let mut starts = vec![0; tp * rows + 1];
        for index in 0..tp * rows {
            starts[index + 1] = starts[index] + part(index / rows, index % rows).len();
        }
        let total = starts[tp * rows];
        self.values.resize(total.max(self.values.len()), 0.0);
        let grain = TASK_VALUES * rows / total.max(1);
        let spin = pool.spins();
        let mut copy = |values: &mut [f32], is_inward: bool| {
            let values = SendPtr(values.as_mut_ptr());
            pool.run(rows, grain, &|indices| {
                for position in (0..tp).filter(|&position| (position != own) == is_inward) {
                    for row in indices.clone() {
                        let columns = part(position, row);
                        // SAFETY: the part is inside the grid and the messages, and only this task has its row.
                        unsafe {
                            let values =
                                slice::from_raw_parts_mut(values.at(starts[position * rows + row]), columns.len());
                            if is_inward {
                                grid.write(row, columns.start, values)
                            } else {
                                grid.read(row, columns.start, values)
                            }
                        }
                    }
                }
            });
        };
        copy(&mut self.values, false);
        let mut rest = &mut self.values[..];
        let mut messages: Vec<_> = (0..tp)
            .map(|position| {
                let message;
                (message, rest) =
                    mem::take(&mut rest).split_at_mut(starts[(position + 1) * rows] - starts[position * rows]);
                as_bytes(message)
            })
            .collect();
        let outgoing = &*messages.remove(own);
        let transfers =
            self.peers.iter_mut().zip(messages).map(|(link, incoming)| LinkTransfer { link, outgoing, incoming });
        link::complete(&mut transfers.collect::<Vec<_>>(), spin)?;
        copy(&mut self.values, true);
        Ok(())
    }

    /// Queues `values` for the next stage.
    pub fn send(&mut self, values: Vec<f32>) -> Result<(), BackendError> {
        self.next.as_mut().expect("the last stage sends nothing").send(values)
    }

    /// The next `len` values from the stage before. With `spin`, it stays awake for a moment before it sleeps.
    pub fn receive(&mut self, len: usize, spin: bool) -> Result<&[f32], BackendError> {
        let link = self.previous.as_mut().expect("the first stage receives nothing");
        self.values.resize(len.max(self.values.len()), 0.0);
        link::complete(&mut [LinkTransfer { link, outgoing: &[], incoming: as_bytes(&mut self.values[..len]) }], spin)?;
        Ok(&self.values[..len])
    }
}

/// A thread that sends to the next stage, so that this stage can go on while that one is busy.
struct StageSender {
    /// The caller's limit on steps in flight bounds this queue.
    queue: mpsc::Sender<Vec<f32>>,
    /// The thread ends when the queue has been dropped and is empty, or when the link fails.
    thread: Option<JoinHandle<Result<(), BackendError>>>,
}

impl StageSender {
    fn new(mut link: RankLink) -> Result<Self, BackendError> {
        let (queue, messages) = mpsc::channel::<Vec<f32>>();
        let send_all = move || {
            messages.into_iter().try_for_each(|mut values| {
                link::complete(
                    &mut [LinkTransfer { link: &mut link, outgoing: as_bytes(&mut values), incoming: &mut [] }],
                    false,
                )
            })
        };
        let thread = thread::Builder::new().name("outbox".into()).spawn(send_all);
        let thread = thread.map_err(|error| BackendError::Device(format!("cannot start a thread: {error}")))?;
        Ok(Self { queue, thread: Some(thread) })
    }

    fn send(&mut self, values: Vec<f32>) -> Result<(), BackendError> {
        self.queue.send(values).or_else(|_| {
            let thread = self.thread.take().expect("links are not used after they fail");
            thread.join().expect("sending does not panic")
        })
    }
}

/// Every host that Baton runs on is little-endian, so values travel as they lie.
fn as_bytes(values: &mut [f32]) -> &mut [u8] {
    // SAFETY: they are the same bytes, and any bytes are an f32.
    unsafe { slice::from_raw_parts_mut(values.as_mut_ptr().cast(), size_of_val(values)) }
}
