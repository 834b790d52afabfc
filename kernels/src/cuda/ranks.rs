//! Collectives over NCCL: all-gather among the tensor-parallel ranks of a stage, and send and receive of the residual
//! between pipeline stages.
//!
//! Every call is queued on the step's own stream, so all ranks make theirs in one order and none needs an NCCL group.
//! The ranks of a stage must also capture and replay the same graphs, so nothing that chooses a graph may depend on a
//! rank's shard. Sends and receives stay out of graphs, so different stages need not choose the same graphs.

use std::io::{self, Read, Write};

use baton_program::{BufferId, Split};

use super::buffers::Buffers;
use super::completion::StepAborter;
use super::driver::{Address, DeviceMemory, Kernel, Result, Stream};
use super::nccl::{Communicator, Id, Nccl};
use crate::{BackendError, ProcessGroup};

const WORD_BYTES: usize = 4;
/// What `interleave` in rows.cu moves at a time.
const UNIT_BYTES: usize = 16;
const SETTINGS_BYTES: usize = 256;

/// How the rows of one buffer are divided among the ranks of a stage.
struct ShardLayout {
    buffer: BufferId,
    /// In units of [`UNIT_BYTES`]: where each rank's columns start, and where the last one's end.
    edges: DeviceMemory,
    widest_units: usize,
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
            let edges = stream.constant(edges.iter().map(|&edge| edge as u32), "the ranks' shards")?;
            shard_layouts.push(ShardLayout { buffer, edges, widest_units });
        }
        let allocate = |bytes| stream.zeroed(bytes, "the ranks' shards");
        Ok(Self { own: allocate(bytes)?, all: allocate(ranks * bytes)?, shard_layouts, interleave, ranks })
    }

    /// Where this rank puts its columns, whichever buffer they are of.
    pub fn own(&self) -> Address {
        self.own.address()
    }

    pub fn all_gather(
        &self,
        collectives: &NcclCollectives,
        stream: &Stream,
        buffers: &Buffers,
        buffer: BufferId,
        rows: usize,
    ) -> Result<()> {
        let shards = self
            .shard_layouts
            .iter()
            .find(|shards| shards.buffer == buffer)
            .expect("only a divided buffer is gathered");
        let (all, widest) = (self.all.address(), shards.widest_units as u32);
        collectives.stage().all_gather(
            stream,
            self.own(),
            all,
            rows * shards.widest_units * UNIT_BYTES / WORD_BYTES,
        )?;
        let (edges, whole) = (shards.edges.address(), buffers.address(buffer));
        self.interleave.launch(stream, (rows, self.ranks), [&all, &edges, &widest, &whole])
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
        let collectives = Self { split, stage, pipeline };
        collectives.warm_up(stream)?;
        Ok(collectives)
    }

    /// NCCL connects ranks at their first call of a kind, and the host waits for that. So the first calls are made
    /// here, and not in a step.
    fn warm_up(&self, stream: &Stream) -> Result<()> {
        let words = stream.zeroed(self.split.tp * WORD_BYTES, "NCCL's first calls")?;
        let at = words.address();
        if let Some(stage) = &self.stage {
            stage.all_gather(stream, at.plus(self.split.position() * WORD_BYTES), at, 1)?;
            stage.all_reduce(stream, at, 1)?;
        }
        if self.split.previous().is_some() {
            self.receive(stream, at, 1)?;
        }
        if self.split.next().is_some() {
            self.send(stream, at, 1)?;
        }
        stream.wait()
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
