//! A warp's state: its register file, its local memory and its asynchronous operations.

use std::array::from_fn;
use std::collections::VecDeque;
use std::sync::Arc;

use super::products::Products;
use super::registers::{ALL, Address, LANES, Mask, Predicate, Register, Row, mask_where, rows};
use super::shared::SharedAddress;
use crate::fault::{Result, ensure};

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

/// Lanes that are at the same step.
#[derive(Clone, Copy)]
pub struct Path {
    pub step: usize,
    pub lanes: Mask,
    pub blocked: bool,
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct AlignedRow(Row);

pub struct Warp {
    /// The warp's index within its cluster.
    pub index: usize,
    /// Local memory, as `[lane][Kernel::local_bytes]`.
    pub local: Vec<u8>,
    pub copies: [CopyQueue; LANES],
    pub products: Products,
    /// The kernel's `accumulators`.
    pub accumulators: Arc<[u32]>,
    /// The mbarrier at which its last try failed.
    pub awaited: Option<SharedAddress>,
    rows: Vec<AlignedRow>,
    pub paths: Vec<Path>,
}

impl Warp {
    pub fn new(index: usize, row_count: u32, local_bytes: usize, accumulators: Arc<[u32]>) -> Self {
        Self {
            index,
            local: vec![0; LANES * local_bytes],
            copies: Default::default(),
            products: Products::default(),
            accumulators,
            awaited: None,
            rows: vec![AlignedRow([!0; LANES]); row_count as usize],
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

    /// Puts `lanes` on the path at `step`, which is created if there is none.
    pub fn join(&mut self, step: usize, lanes: Mask, blocked: bool) {
        match self.paths.iter_mut().find(|path| path.step == step) {
            _ if lanes == 0 => {}
            Some(path) => *path = Path { step, lanes: path.lanes | lanes, blocked },
            None => self.paths.push(Path { step, lanes, blocked }),
        }
    }

    pub fn has_exited(&self) -> bool {
        self.paths.is_empty()
    }

    /// Each step at which lanes wait, and those lanes.
    pub fn waiting_lanes(&self) -> impl Iterator<Item = (usize, Mask)> {
        self.paths.iter().map(|path| (path.step, path.lanes))
    }

    pub fn pass_step(&mut self) {
        for path in &mut self.paths {
            *path = Path { step: path.step + 1, blocked: false, ..*path };
        }
    }
}

fn blend(row: &mut Row, values: &Row, mask: Mask) {
    for lane in 0..LANES {
        let chosen = ((mask >> lane) & 1).wrapping_neg();
        row[lane] = (values[lane] & chosen) | (row[lane] & !chosen);
    }
}
