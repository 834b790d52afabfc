//! Collectives over NCCL: all-gather and all-reduce among the tensor-parallel ranks of a stage, and send and receive of
//! the residual between pipeline stages.
//!
//! Every call is queued on the step's own stream, so all ranks make theirs in one order and none needs an NCCL group.
//! The ranks of a stage must also capture and replay the same graphs, so nothing that chooses a graph may depend on a
//! rank's shard. Sends and receives stay out of graphs, so different stages need not choose the same graphs.

use std::io::{self, Read, Write};
use std::iter::successors;
use std::ops::RangeInclusive;

use baton_program::{BufferId, Op, Program, Split};

use super::buffers::Buffers;
use super::completion::StepAborter;
use super::driver::{Address, DeviceMemory, Event, Kernel, Result, Stream};
use super::nccl::{Communicator, Id, Nccl};
use crate::{BackendError, ProcessGroup};

const WORD_BYTES: usize = 4;
/// What `interleave` in rows.cu moves at a time.
const UNIT_BYTES: usize = 16;
/// The calls that warm NCCL up grow fourfold from this size, to that of a full step's residual or logits.
const FIRST_WARM_UP_BYTES: usize = 1 << 10;
const LAST_WARM_UP_BYTES: RangeInclusive<usize> = 1 << 20..=256 << 20;
const SETTINGS_BYTES: usize = 256;

/// How the rows of one buffer are divided among the ranks of a stage.
struct ShardLayout {
    buffer: BufferId,
    /// In units of [`UNIT_BYTES`]: where each rank's columns start, and where the last one's end.
    edges: DeviceMemory,
    widest_units: usize,
    is_even: bool,
}

/// Makes a buffer whole from the shards of a stage.
///
/// NCCL takes one count from all ranks, so each sends as much as the widest shard needs, and the rest is ignored.
pub(super) struct AllGatherer {
    /// This rank's columns of each row, packed.
    own: DeviceMemory,
    /// The packed columns of every rank.
    all: DeviceMemory,
    shard_layouts: Vec<ShardLayout>,
    interleave: Kernel,
    ranks: usize,
}

impl AllGatherer {
    pub fn new(stream: &Stream, buffers: &Buffers, ranks: usize, interleave: Kernel) -> Result<Self> {
        let (mut shard_layouts, mut bytes) = (Vec::new(), 0);
        for buffer in buffers.sharded() {
            let edges: Vec<_> = buffers.edge_bytes(buffer).map(|edge| edge / UNIT_BYTES).collect();
            let widest_units = edges.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0);
            bytes = bytes.max(buffers.rows(buffer) * widest_units * UNIT_BYTES);
            let is_even = edges[ranks] == ranks * widest_units;
            let edges = stream.constant(edges.iter().map(|&edge| edge as u32), "the ranks' shards")?;
            shard_layouts.push(ShardLayout { buffer, edges, widest_units, is_even });
        }
        let allocate = |bytes| stream.zeroed(bytes, "the ranks' shards");
        Ok(Self { own: allocate(bytes)?, all: allocate(ranks * bytes)?, shard_layouts, interleave, ranks })
    }

    /// Where this rank puts its columns, whichever buffer they are of.
    pub fn own(&self) -> Address {
        self.own.address()
    }

    /// Whether the ranks have equal shards of `buffer`.
    pub fn is_even(&self, buffer: BufferId) -> bool {
        self.layout(buffer).is_even
    }

    /// Gives the address of every rank's `rows` of `buffer`, one rank after another. They stay until the next gather.
    pub fn gather_shards(
        &self,
        stage: &Communicator,
        stream: &Stream,
        buffer: BufferId,
        rows: usize,
    ) -> Result<Address> {
        let (all, words) = (self.all.address(), rows * self.layout(buffer).widest_units * UNIT_BYTES / WORD_BYTES);
        stage.all_gather(stream, self.own(), all, words).map(|()| all)
    }

    /// Fills `rows` whole rows of `buffer`, which is at `whole`.
    pub fn gather(
        &self,
        stage: &Communicator,
        stream: &Stream,
        buffer: BufferId,
        whole: Address,
        rows: usize,
    ) -> Result<()> {
        let (all, layout) = (self.gather_shards(stage, stream, buffer, rows)?, self.layout(buffer));
        let (edges, widest) = (layout.edges.address(), layout.widest_units as u32);
        self.interleave.launch(stream, (rows, self.ranks), [&all, &edges, &widest, &whole])
    }

    fn layout(&self, buffer: BufferId) -> &ShardLayout {
        self.shard_layouts.iter().find(|it| it.buffer == buffer).expect("only a divided buffer is gathered")
    }
}

/// A rank's communicators.
pub(super) struct NcclCollectives {
    split: Split,
    /// The tensor-parallel group: the ranks of this stage, by position.
    stage: Option<Communicator>,
    /// The pipeline-parallel group: the ranks at this rank's position, by stage.
    pipeline: Option<Communicator>,
}

impl NcclCollectives {
    /// `settings` is all that must be the same on every rank for their calls to match.
    pub fn join(stream: &Stream, process_group: &ProcessGroup, settings: &str, aborter: &StepAborter) -> Result<Self> {
        let split = process_group.split;
        compare_settings(process_group, settings)?;
        let stage = connect(stream, process_group, split.peers().map(|peer| peer.rank).collect(), aborter)?;
        let pipeline =
            connect(stream, process_group, (split.position()..split.ranks()).step_by(split.tp).collect(), aborter)?;
        Ok(Self { split, stage, pipeline })
    }

    /// NCCL picks an algorithm by a call's kind and size. It connects and allocates when it first uses one, and the host
    /// waits for that. So calls of all the sizes that a step of `max_rows` may have are made here.
    pub fn warmed_up(self, stream: &Stream, program: &Program, max_rows: usize, aborter: &StepAborter) -> Result<Self> {
        let residual = program.ops[0].output().expect("a pass starts by filling its residual");
        let step_bytes = WORD_BYTES * max_rows * program.width(residual).max(program.vocab.width());
        let most = step_bytes.clamp(*LAST_WARM_UP_BYTES.start(), *LAST_WARM_UP_BYTES.end());
        let memory = stream.zeroed(most, "NCCL's first calls")?;
        let all_reduces = program.ops.iter().any(|op| matches!(op, Op::AllReduce(_)));
        let (context, finished) = (stream.context.clone(), Event::new(&stream.context)?);
        let queued = self.queue_first_calls(stream, &memory, all_reduces).and_then(|()| stream.record(&finished));
        // A failure drops the communicators before the memory, whose freeing would wait for their kernels.
        let collectives = self;
        queued.and_then(|()| aborter.unless_failed(move || context.bind().and_then(|()| finished.wait())))?;
        Ok(collectives)
    }

    fn queue_first_calls(&self, stream: &Stream, memory: &DeviceMemory, all_reduces: bool) -> Result<()> {
        let (at, most) = (memory.address(), memory.bytes);
        if let Some(stage) = &self.stage {
            for bytes in successors(Some(FIRST_WARM_UP_BYTES), |&bytes| (bytes < most).then(|| most.min(4 * bytes))) {
                let own_words = bytes / WORD_BYTES / self.split.tp;
                stage.all_gather(stream, at.plus(self.split.position() * own_words * WORD_BYTES), at, own_words)?;
                stage.merge_words(stream, at, bytes / WORD_BYTES)?;
                if all_reduces {
                    stage.all_reduce(stream, at, bytes / size_of::<u16>())?;
                }
            }
        }
        if self.split.previous().is_some() {
            self.receive(stream, at, 1)?;
        }
        if self.split.next().is_some() {
            self.send(stream, at, 1)?;
        }
        Ok(())
    }

    pub fn stage(&self) -> &Communicator {
        self.stage.as_ref().expect("the stage has several ranks")
    }

    fn pipeline(&self) -> &Communicator {
        self.pipeline.as_ref().expect("there are several stages")
    }

    pub fn receive(&self, stream: &Stream, to: Address, words: usize) -> Result<()> {
        self.pipeline().receive(stream, to, words, self.split.stage() - 1)
    }

    pub fn send(&self, stream: &Stream, from: Address, words: usize) -> Result<()> {
        self.pipeline().send(stream, from, words, self.split.stage() + 1)
    }
}

fn send_to(process_group: &ProcessGroup, rank: usize, bytes: &[u8]) -> Result<()> {
    let mut link = process_group.links[rank].as_ref().expect("there is a link to every other rank");
    link.write_all(bytes).map_err(|error| lost(rank, &error))
}

fn receive_from<const BYTES: usize>(process_group: &ProcessGroup, rank: usize) -> Result<[u8; BYTES]> {
    let (mut link, mut bytes) =
        (process_group.links[rank].as_ref().expect("there is a link to every other rank"), [0; BYTES]);
    link.read_exact(&mut bytes).map_err(|error| lost(rank, &error))?;
    Ok(bytes)
}

fn lost(rank: usize, error: &io::Error) -> BackendError {
    BackendError::Device(format!("rank {rank} left before NCCL had started: {error}"))
}

/// Every rank receives the settings of every other, so that if any two differ, all fail, and none is left waiting in
/// NCCL.
fn compare_settings(process_group: &ProcessGroup, settings: &str) -> Result<()> {
    let own = format!("{settings:SETTINGS_BYTES$.SETTINGS_BYTES$}");
    let others = || (0..process_group.split.ranks()).filter(|&rank| rank != process_group.split.rank);
    others().try_for_each(|rank| send_to(process_group, rank, own.as_bytes()))?;
    let received = others()
        .map(|rank| Ok((rank, receive_from::<SETTINGS_BYTES>(process_group, rank)?)))
        .collect::<Result<Vec<_>>>()?;
    received.iter().find(|(_, theirs)| theirs != own.as_bytes()).map_or(Ok(()), |(rank, theirs)| {
        Err(BackendError::Unsupported(format!(
            "all ranks need the same GPU generation and flags, but rank {} has {settings:?} and rank {rank} has {:?}",
            process_group.split.rank,
            String::from_utf8_lossy(theirs).trim_end()
        )))
    })
}

/// A communicator of `members`, unless this rank is the only one. The first of them makes the id.
fn connect(
    stream: &Stream,
    process_group: &ProcessGroup,
    members: Vec<usize>,
    aborter: &StepAborter,
) -> Result<Option<Communicator>> {
    if members.len() == 1 {
        return Ok(None);
    }
    let place =
        members.iter().position(|&rank| rank == process_group.split.rank).expect("a rank is one of its own members");
    let id: Id = if place == 0 { Nccl::get()?.new_id()? } else { receive_from(process_group, members[0])? };
    if place == 0 {
        members[1..].iter().try_for_each(|&rank| send_to(process_group, rank, &id))?;
    }
    Communicator::new(&stream.context, id, members.len(), place, aborter.clone()).map(Some)
}
