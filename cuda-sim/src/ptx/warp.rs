//! A warp's registers, and the scheduler that runs its diverged lanes lowest step first.

use std::array::from_fn;
use std::collections::VecDeque;
use std::sync::Arc;

use super::builder::Kernel;
use super::products::Products;
use super::shared::Place;
use super::spaces::Spaces;
use super::types::Space;
use crate::fault::{Result, ensure};

pub const LANES: usize = 32;
/// The warps that run a `wgmma` together.
pub const WARPGROUP: usize = 4;
/// A bit for each lane.
pub type Mask = u32;
pub const ALL: Mask = !0;
/// A 32-bit word for each lane. A predicate keeps its mask in the first word.
pub type Row = [u32; LANES];

/// The rows with a fixed meaning.
pub mod rows {
    pub const ZERO: u32 = 0;
    pub const DISCARD: u32 = 1;
    pub const CARRY: u32 = 2;
    pub const DYNAMIC_SHARED_BASE: u32 = 3;
    pub const FIRST_SPECIAL: u32 = 4;
    pub const FIRST_FREE: u32 = FIRST_SPECIAL + SPECIALS.len() as u32;
    #[rustfmt::skip]
    pub const SPECIALS: [&str; 34] = [
        "%ctaid.x", "%ctaid.y", "%ctaid.z", "%clusterid.x", "%clusterid.y", "%clusterid.z",
        "%tid.x", "%tid.y", "%tid.z", "%ntid.x", "%ntid.y", "%ntid.z", "%nctaid.x", "%nctaid.y", "%nctaid.z",
        "%cluster_ctaid.x", "%cluster_ctaid.y", "%cluster_ctaid.z",
        "%cluster_nctaid.x", "%cluster_nctaid.y", "%cluster_nctaid.z",
        "%nclusterid.x", "%nclusterid.y", "%nclusterid.z",
        "%cluster_ctarank", "%cluster_nctarank", "%laneid", "%warpid", "%dynamic_smem_size",
        "%lanemask_eq", "%lanemask_lt", "%lanemask_le", "%lanemask_gt", "%lanemask_ge",
    ];

    pub fn special(name: &str) -> Option<u32> {
        SPECIALS.iter().position(|special| *special == name).map(|index| FIRST_SPECIAL + index as u32)
    }
}

/// The rows of a value's two halves. A narrow source's high row is `ZERO`, and a narrow destination's is `DISCARD`.
#[derive(Clone, Copy)]
pub struct Register {
    pub low: u32,
    pub high: u32,
}

impl Register {
    pub const DISCARD: Self = Self { low: rows::DISCARD, high: rows::DISCARD };

    pub fn narrow(low: u32) -> Self {
        Self { low, high: rows::ZERO }
    }
}

#[derive(Clone, Copy)]
pub struct Predicate {
    pub row: u32,
    pub flip: Mask,
}

#[derive(Clone, Copy)]
pub struct Address {
    pub space: Space,
    pub base: Register,
    pub offset: u64,
}

pub type Run = Box<dyn Fn(&mut Warp, &mut Spaces, Mask) -> Result + Send + Sync>;
/// Says whether the lanes may go on. If not, it is asked again after the other warps have had a turn.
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

/// A `cp.async` that has read its source and not yet landed.
pub struct PendingCopy {
    pub data: [u8; 16],
    pub offset: u32,
    pub len: u32,
    pub group: u32,
    pub step: u32,
}

#[derive(Default)]
pub struct CopyQueue {
    pub pending: VecDeque<PendingCopy>,
    pub committed: u32,
}

/// Lanes that stand at the same step.
#[derive(Clone, Copy)]
struct Path {
    step: usize,
    lanes: Mask,
    blocked: bool,
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct AlignedRow(Row);

pub struct Warp {
    /// Within the cluster.
    pub index: usize,
    /// `[lane][Kernel::local_bytes]`.
    pub local: Vec<u8>,
    pub copies: [CopyQueue; LANES],
    pub products: Products,
    /// The kernel's `accumulators`.
    pub accumulators: Arc<[u32]>,
    /// The mbarrier at which its last try failed.
    pub awaited: Option<Place>,
    rows: Vec<AlignedRow>,
    paths: Vec<Path>,
}

pub fn lanes(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = mask.trailing_zeros() as usize;
        mask &= mask.wrapping_sub(1);
        (lane < LANES).then_some(lane)
    })
}

#[inline(always)]
pub fn mask_where(test: impl Fn(usize) -> bool) -> Mask {
    (0..LANES).fold(0, |mask, lane| mask | (u32::from(test(lane)) << lane))
}

impl Warp {
    pub fn new(kernel: &Kernel, index: usize) -> Self {
        let mut rows = vec![AlignedRow([!0; LANES]); kernel.row_count as usize];
        for (value, row) in &kernel.constants {
            rows[*row as usize].0 = [*value; LANES];
        }
        Self {
            index,
            local: vec![0; LANES * kernel.local_bytes],
            copies: Default::default(),
            products: Products::default(),
            accumulators: kernel.accumulators.iter().copied().collect(),
            awaited: None,
            rows,
            paths: Vec::new(),
        }
    }

    pub fn start(&mut self, lanes: Mask) {
        self.paths.clear();
        self.paths.push(Path { step: 0, lanes, blocked: false });
        self.local.fill(crate::memory::POISON);
        self.copies.iter_mut().for_each(|queue| queue.pending.clear());
        (self.products, self.awaited) = Default::default();
    }

    #[inline(always)]
    pub fn row(&self, row: u32) -> &Row {
        &self.rows[row as usize].0
    }

    #[inline(always)]
    pub fn row_mut(&mut self, row: u32) -> &mut Row {
        &mut self.rows[row as usize].0
    }

    #[inline(always)]
    pub fn set_row(&mut self, row: u32, values: &Row, mask: Mask) {
        if mask == ALL { *self.row_mut(row) = *values } else { blend(self.row_mut(row), values, mask) }
    }

    #[inline]
    pub fn get(&self, register: Register) -> [u64; LANES] {
        let (low, high) = (self.row(register.low), self.row(register.high));
        from_fn(|lane| u64::from(low[lane]) | (u64::from(high[lane]) << 32))
    }

    /// The value of an operand that must be the same in these lanes.
    pub fn uniform(&self, register: Register, mask: Mask) -> Result<u64> {
        let values = self.get(register);
        let first = values[mask.trailing_zeros() as usize];
        ensure!(
            mask & mask_where(|lane| values[lane] != first) == 0,
            LaunchFailed,
            "the lanes give different operands"
        );
        Ok(first)
    }

    pub fn set(&mut self, register: Register, values: &[u64; LANES], mask: Mask) {
        self.set_row(register.low, &from_fn(|lane| values[lane] as u32), mask);
        if register.high != rows::DISCARD {
            self.set_row(register.high, &from_fn(|lane| (values[lane] >> 32) as u32), mask);
        }
    }

    #[inline(always)]
    pub fn test(&self, predicate: Predicate) -> Mask {
        self.row(predicate.row)[0] ^ predicate.flip
    }

    #[inline(always)]
    pub fn set_predicate(&mut self, register: Register, value: Mask, mask: Mask) {
        let word = &mut self.row_mut(register.low)[0];
        *word = (*word & !mask) | (value & mask);
    }

    pub fn addresses(&self, address: Address) -> [u64; LANES] {
        // A 32-bit address wraps at 32 bits: compilers fold negative offsets into it.
        let wrap = if address.base.high == rows::ZERO { u32::MAX.into() } else { u64::MAX };
        let bases = self.get(address.base);
        from_fn(|lane| bases[lane].wrapping_add(address.offset) & wrap)
    }

    fn join(&mut self, step: usize, lanes: Mask, blocked: bool) {
        match self.paths.iter_mut().find(|path| path.step == step) {
            _ if lanes == 0 => {}
            Some(path) => *path = Path { step, lanes: path.lanes | lanes, blocked },
            None => self.paths.push(Path { step, lanes, blocked }),
        }
    }

    /// Runs until every lane has exited or has to wait.
    pub fn advance(&mut self, kernel: &Kernel, spaces: &mut Spaces) -> Result {
        self.paths.iter_mut().for_each(|path| path.blocked = false);
        while let Some(next) =
            (0..self.paths.len()).filter(|&i| !self.paths[i].blocked).min_by_key(|&i| self.paths[i].step)
        {
            let path = self.paths.swap_remove(next);
            self.follow(path, kernel, spaces)?;
        }
        Ok(())
    }

    pub fn has_exited(&self) -> bool {
        self.paths.is_empty()
    }

    /// Each step at which lanes wait, and those lanes.
    pub fn stands(&self) -> impl Iterator<Item = (usize, Mask)> {
        self.paths.iter().map(|path| (path.step, path.lanes))
    }

    pub fn pass_step(&mut self) {
        for path in &mut self.paths {
            *path = Path { step: path.step + 1, blocked: false, ..*path };
        }
    }

    /// Runs one path until it splits, blocks, exits or may have met another.
    fn follow(&mut self, Path { mut step, lanes: here, .. }: Path, kernel: &Kernel, spaces: &mut Spaces) -> Result {
        let meeting = self.paths.iter().map(|path| path.step).filter(|other| *other > step).min().unwrap_or(usize::MAX);
        let elsewhere = self.paths.iter().fold(0, |lanes, path| lanes | path.lanes);
        while step < meeting {
            let Step { guard, action } = &kernel.steps[step];
            let active = guard.map_or(here, |guard| here & self.test(guard));
            spaces.step = step as u32;
            match action {
                _ if active == 0 => {}
                Action::Run(run) => run(self, spaces, active)?,
                Action::Together(members, run) if elsewhere == 0 || !self.names_any(*members, active, elsewhere) => {
                    run(self, spaces, active)?
                }
                Action::Wait(poll) if poll(self, spaces, active)? => {}
                Action::Meet(poll) if active == here && elsewhere == 0 && poll(self, spaces, active)? => {}
                Action::Branch(label) if active == here && elsewhere == 0 => {
                    step = kernel.labels[*label];
                    continue;
                }
                _ => return self.part(action, step, active, here, kernel),
            }
            step += 1;
        }
        self.join(step, here, false);
        Ok(())
    }

    fn names_any(&self, members: Register, active: Mask, others: Mask) -> bool {
        lanes(active).any(|lane| self.row(members.low)[lane] & others != 0)
    }

    /// Sends the active lanes where a step that ends their path takes them. The others go on to the next step.
    fn part(&mut self, action: &Action, step: usize, active: Mask, here: Mask, kernel: &Kernel) -> Result {
        self.join(step + 1, here & !active, false);
        match action {
            Action::Branch(label) => self.join(kernel.labels[*label], active, false),
            Action::Switch(index, labels) => {
                for lane in lanes(active) {
                    let index = self.row(index.low)[lane] as usize;
                    ensure!(index < labels.len(), LaunchFailed, "branch {index} of {}", labels.len());
                    self.join(kernel.labels[labels[index]], 1 << lane, false);
                }
            }
            // Others may have been waiting for these lanes.
            Action::Exit => self.paths.iter_mut().for_each(|path| path.blocked = false),
            _ => self.join(step, active, true),
        }
        Ok(())
    }
}

fn blend(row: &mut Row, values: &Row, mask: Mask) {
    for lane in 0..LANES {
        let chosen = ((mask >> lane) & 1).wrapping_neg();
        row[lane] = (values[lane] & chosen) | (row[lane] & !chosen);
    }
}
