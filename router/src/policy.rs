//! Which worker gets a request: the one that its prefix hashes to, among those that are not clearly busier.

use std::hash::{DefaultHasher, Hash, Hasher};

use baton_request::Request;

/// Enough to get past a chat template's preamble. A shorter prompt may part from its next turn, and loses little.
const LEADING_TOKENS: usize = 64;

/// Equal for a prompt, its repeats and its later turns, on every router of one build.
#[derive(Clone, Copy, Hash)]
pub(crate) struct Affinity(u64);

impl Affinity {
    pub fn of(request: &Request) -> Self {
        Self(hash((&request.namespace, &request.prompt[..request.prompt.len().min(LEADING_TOKENS)])))
    }
}

pub(crate) struct Candidate<'a> {
    pub index: usize,
    pub url: &'a str,
    pub load: usize,
}

/// Rendezvous hashing, so a worker that comes or goes moves only its own prefixes.
pub(crate) fn choose<'a>(affinity: Affinity, candidates: impl Iterator<Item = Candidate<'a>>) -> Option<usize> {
    let candidates: Vec<_> = candidates.collect();
    let least = candidates.iter().map(|candidate| candidate.load).min()?;
    let tolerable = candidates.iter().filter(|candidate| candidate.load <= least + 1 + least / 4);
    tolerable.max_by_key(|candidate| hash((affinity, candidate.url))).map(|candidate| candidate.index)
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
