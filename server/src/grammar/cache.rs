//! The cache of compiled grammars, and of the processes whose answers have ended. Keys include the namespace, because a
//! fast hit would reveal what another tenant had asked for.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};

use baton_request::{Grammar, Namespace};
use tokio::sync::OnceCell;

use super::process::GrammarProcess;

/// The limits on grammars that are kept while no answer uses them.
const MAX_KEPT: usize = 64;
const MAX_KEPT_BYTES: usize = 64 << 20;
/// The limits on idle processes, and on the memory that each has taken.
const MAX_IDLE: usize = 32;
const MAX_IDLE_BYTES: usize = 4 << 20;

pub(super) struct Compiled {
    pub process: GrammarProcess,
    pub first_mask: Arc<[u32]>,
}

/// A grammar or its refusal. The first request fills it and others wait. If that one leaves, the next takes over.
pub(super) type Slot = OnceCell<Result<Compiled, String>>;

#[derive(Default)]
pub(super) struct GrammarCache {
    /// Every grammar that is in use or kept.
    slots: HashMap<blake3::Hash, Weak<Slot>>,
    /// The grammars that are kept, most recently used first.
    kept: VecDeque<Arc<Slot>>,
    /// Answers' processes that have no answer, by their grammars, most recently used first.
    idle: VecDeque<(blake3::Hash, GrammarProcess)>,
}

pub(super) fn key(Namespace { cache_salt, extra_key, adapter: _ }: &Namespace, grammar: &Grammar) -> blake3::Hash {
    let mut hasher = blake3::Hasher::new();
    for part in [cache_salt, extra_key, &*grammar.lark] {
        hasher.update(&part.len().to_ne_bytes()).update(part.as_bytes());
    }
    hasher.finalize()
}

impl GrammarCache {
    pub fn slot(&mut self, key: blake3::Hash) -> Arc<Slot> {
        let is_usable = |slot: &Arc<Slot>| !compiled(slot).is_some_and(|it| it.process.has_ended());
        self.slots.get(&key).and_then(Weak::upgrade).filter(is_usable).unwrap_or_else(|| {
            self.slots.retain(|_, slot| slot.strong_count() > 0);
            let slot = Arc::default();
            self.slots.insert(key, Arc::downgrade(&slot));
            slot
        })
    }

    /// Marks a filled slot as the most recently used, and evicts others if the cache is over its limits.
    pub fn keep(&mut self, slot: &Arc<Slot>) {
        let bytes = |slot: &Arc<Slot>| compiled(slot).map_or(0, |it| it.process.memory_bytes());
        self.kept.retain(|other| !Arc::ptr_eq(other, slot));
        self.kept.push_front(Arc::clone(slot));
        self.kept.truncate(MAX_KEPT);
        // The largest go first, so that one huge grammar does not push out all the ordinary ones.
        while self.kept.iter().map(bytes).sum::<usize>() > MAX_KEPT_BYTES {
            let largest = (0..self.kept.len()).max_by_key(|&at| bytes(&self.kept[at]));
            self.kept.remove(largest.expect("it is not empty"));
        }
    }

    /// Keeps a process whose answer has ended, unless it has grown large. Its lexer is warm, and it needs no fork.
    pub fn keep_idle(&mut self, key: blake3::Hash, mut process: GrammarProcess) {
        if process.memory_bytes() <= MAX_IDLE_BYTES {
            process.release();
            self.idle.push_front((key, process));
            self.idle.truncate(MAX_IDLE);
        }
    }

    pub fn take_idle(&mut self, key: blake3::Hash) -> Option<GrammarProcess> {
        self.idle.retain(|(other, process)| *other != key || !process.has_ended());
        let at = self.idle.iter().position(|(other, _)| *other == key)?;
        self.idle.remove(at).map(|(_, process)| process)
    }
}

pub(super) fn compiled(slot: &Slot) -> Option<&Compiled> {
    slot.get()?.as_ref().ok()
}
