//! One worker's share of a job's items, which any worker may claim from.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release, SeqCst};

/// A share's two ends and its grain fit in one atomic word.
const END_BITS: u32 = 26;
pub const MAX_ITEMS: usize = (1 << END_BITS) - 1;
pub const MAX_GRAIN: usize = (1 << (64 - 2 * END_BITS)) - 1;

/// The items of a share that are still unclaimed.
#[derive(Default)]
pub struct Share(AtomicU64);

impl Share {
    /// Offers `items`, at most `grain` at a time.
    pub fn fill(&self, items: Range<usize>, grain: usize) {
        self.0.store(pack(items, grain), Release);
    }

    pub fn is_empty(&self) -> bool {
        unpack(self.0.load(SeqCst)).0.is_empty()
    }

    pub fn claim(&self, from_front: bool) -> Option<Range<usize>> {
        let mut claimed = 0..0;
        let split = |word| {
            let (Range { start, end }, grain) = unpack(word);
            let count = grain.min(end - start);
            let rest;
            (claimed, rest) = match from_front {
                true => (start..start + count, start + count..end),
                false => (end - count..end, start..end - count),
            };
            (count > 0).then(|| pack(rest, grain))
        };
        self.0.fetch_update(AcqRel, Relaxed, split).ok().map(|_| claimed)
    }
}

fn pack(items: Range<usize>, grain: usize) -> u64 {
    ((grain as u64) << END_BITS | items.end as u64) << END_BITS | items.start as u64
}

fn unpack(word: u64) -> (Range<usize>, usize) {
    let field = |index| (word >> (index * END_BITS)) as usize & MAX_ITEMS;
    (field(0)..field(1), field(2))
}
