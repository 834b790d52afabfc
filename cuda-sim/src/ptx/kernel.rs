//! A compiled kernel: one step for each instruction, and the layout of its registers and memory.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Mutex;

use super::registers::{LANES, Mask, Predicate, Register, WARPGROUP};
use super::spaces::Spaces;
use super::warp::Warp;
use crate::fault::Result;

/// Unowned bytes after each shared variable, so that an overrun does not land in the next.
const SHARED_GAP: usize = 128;

pub type Run = Box<dyn Fn(&mut Warp, &mut Spaces, Mask) -> Result + Send + Sync>;
/// Returns whether the lanes may go on. If not, it is called again after the other warps have had a turn.
pub type Poll = Box<dyn Fn(&mut Warp, &mut Spaces, Mask) -> Result<bool> + Send + Sync>;
pub type RunGroup = Box<dyn Fn(&mut [Warp; WARPGROUP], &mut Spaces) -> Result + Send + Sync>;

pub enum Action {
    Run(Run),
    /// Runs once every live lane that the register names has arrived.
    Together(Register, Run),
    Branch(usize),
    Switch(Register, Vec<usize>),
    Wait(Poll),
    /// Is polled once every live lane has arrived.
    Meet(Poll),
    /// Runs once every lane of the warpgroup has arrived.
    Warpgroup(RunGroup),
    Exit,
}

pub struct Step {
    pub guard: Option<Predicate>,
    pub action: Action,
}

#[derive(Default)]
pub struct Kernel {
    pub name: String,
    /// Where each parameter lies in the parameter space.
    pub params: Vec<Range<usize>>,
    pub max_threads: Option<u32>,
    pub required_threads: Option<u32>,
    pub required_cluster: Option<[u32; 3]>,
    pub local_bytes: usize,
    pub(super) dynamic_shared_alignment: usize,
    pub(super) shared_variables: Vec<Range<usize>>,
    /// The narrowest access that can reach shared memory, and so the unit in which races are tracked.
    pub(super) shared_granule: usize,
    pub(super) steps: Vec<Step>,
    /// Each step's line and text.
    pub(super) origins: Vec<String>,
    /// The step at each label.
    pub(super) labels: Vec<usize>,
    pub(super) row_count: u32,
    /// The row that holds each constant.
    pub(super) constants: HashMap<u32, u32>,
    /// The rows that a `wgmma` writes, and those that they may be moved to.
    pub(super) accumulators: BTreeSet<u32>,
    /// Register files, kept between launches because they are large.
    pub(super) warps: Mutex<Vec<Warp>>,
}

impl Kernel {
    pub fn static_shared_bytes(&self) -> usize {
        self.shared_variables.iter().map(Range::len).sum()
    }

    /// A warp whose register file has this kernel's constants.
    pub(super) fn new_warp(&self, index: usize) -> Warp {
        let mut warp = Warp::new(index, self.row_count, self.local_bytes, self.accumulators.iter().copied().collect());
        self.constants.iter().for_each(|(&value, &row)| *warp.row_mut(row) = [value; LANES]);
        warp
    }

    pub(super) fn next_shared_offset(&self, alignment: usize) -> usize {
        self.shared_variables.last().map_or(0, |last| (last.end + SHARED_GAP).next_multiple_of(alignment))
    }
}
