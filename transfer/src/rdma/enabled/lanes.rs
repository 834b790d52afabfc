//! One end of a link's queue pairs. A lane is a queue pair with its staging buffer, and carries one batch at a time.

use std::io;
use std::sync::Arc;

use super::nics::Nics;
use super::verbs::{Buffer, CompletionQueue, QueuePair, QueuePairInfo, Role};
use super::wire;
use crate::codec;

/// With two lanes, a NIC has work while a batch is being checked.
const LANES_PER_NIC: usize = 2;
const MIN_LANES: usize = 4;
/// How much a new lane reads to prove that it works.
pub const PROBE_BYTES: usize = 64;

pub struct Lane {
    /// Declared first, so that it is dropped before the memory that it uses.
    pub pair: QueuePair,
    /// The staging buffer. It holds a batch if either end stages.
    pub buffer: Buffer,
    /// An index into the rank's NICs.
    pub nic: usize,
}

pub struct Lanes {
    pub all: Vec<Lane>,
    /// One for each NIC.
    pub completions: Vec<Arc<CompletionQueue>>,
}

impl Lanes {
    /// Spreads lanes over the first `count` of `nics`.
    pub fn new(nics: &Nics, count: usize, role: Role) -> io::Result<Self> {
        let devices = nics.devices.get(..count).filter(|devices| !devices.is_empty());
        let devices = devices.ok_or_else(|| codec::invalid(format!("a link cannot use {count} NICs")))?;
        let per_nic = LANES_PER_NIC.max(MIN_LANES.div_ceil(count));
        let capacity = match role {
            Role::Reader(depth) => per_nic * depth,
            Role::Holder => 1,
        };
        let completions: Vec<_> =
            devices.iter().map(|device| CompletionQueue::new(device, capacity)).collect::<io::Result<_>>()?;
        let staged = nics.arenas.iter().filter(|arena| arena.regions.is_none());
        let buffer_bytes = staged.map(|arena| wire::batch_bytes(arena.memory.layout().tile_bytes())).max();
        let lane = |nic: usize| {
            let buffer = Buffer::new(&devices[nic], buffer_bytes.unwrap_or(PROBE_BYTES))?;
            Ok(Lane { pair: QueuePair::new(&completions[nic], role)?, buffer, nic })
        };
        let all = (0..per_nic * count).map(|index| lane(index % count)).collect::<io::Result<_>>()?;
        Ok(Self { all, completions })
    }

    pub fn connect(&self, peers: &[QueuePairInfo]) -> io::Result<()> {
        if peers.len() != self.all.len() {
            return Err(codec::invalid(format!("the peer has {} queue pairs, not {}", peers.len(), self.all.len())));
        }
        self.all.iter().zip(peers).try_for_each(|(lane, peer)| lane.pair.connect(peer))
    }
}
