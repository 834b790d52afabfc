//! A running sequence: one that holds pages. Each of its concerns has a file.
//!
//! - `loading`: KV that comes from a tier, a peer or a prefill worker, before the sequence takes part in steps.
//! - `chunks`: what it puts in the next step.
//! - `verify`: what it takes of a step's tokens.
//! - `checking`: when its pages are checked, and so when its tokens are sent.
//! - `marks`: where a later prompt is likely to resume, and so which snapshots and windows it keeps.

mod checking;
mod chunks;
mod loading;
mod marks;
mod verify;

use baton_hicache::Lease;

use self::checking::Computed;
use self::chunks::Planned;
use self::loading::{Handoff, Restore};
use self::marks::Marks;
use crate::cache::Tiers;
use crate::ids::SeqId;
use crate::sequence::Sequence;

/// Every step goes over all running sequences, so what is large and rarely read is boxed.
pub(crate) struct RunningSequence {
    pub id: SeqId,
    pub sequence: Sequence,
    /// Its L1 table. A sequence that is admitted again gets another.
    pub lease: Lease,
    /// Its cached prefix, on the way to L1.
    restore: Option<Box<Restore>>,
    /// The rest of its prompt, on the way from prefill at the same time.
    handoff: Option<Handoff>,
    planned: Planned,
    computed: Computed,
    marks: Box<Marks>,
}

impl RunningSequence {
    /// `sequence`, with a table that has just been opened on its cached pages.
    pub fn new(id: SeqId, sequence: Sequence, lease: Lease, tiers: &Tiers) -> Self {
        let (pages, marks) = (tiers.device.sealed(&lease), Box::new(Marks::new(&sequence, tiers)));
        let planned = Planned { tokens: pages * sequence.page_tokens, pages, last_sample: None, draft: Vec::new() };
        Self { id, sequence, lease, restore: None, handoff: None, planned, computed: Computed::new(pages), marks }
    }
}
