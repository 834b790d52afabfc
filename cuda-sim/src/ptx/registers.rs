//! Lanes, masks and registers. A register is one or two rows, and a row has a word for each lane of a warp.

use super::types::Space;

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
