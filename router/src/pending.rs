//! Pending prefixes: pages that workers are about to hold, because prompts have been sent there. No KV event has
//! announced them yet.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

/// How long a prompt's events may trail its first token.
const LINGER: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(crate) struct PendingPrefixes {
    /// The workers that will hold each page. A worker is listed once for each prompt.
    workers: HashMap<u64, Vec<usize>>,
    ending: VecDeque<(Instant, PendingPrefix)>,
}

/// What one prompt added for one worker.
pub(crate) struct PendingPrefix {
    worker: usize,
    ids: Vec<u64>,
}

impl PendingPrefixes {
    /// Notes that `worker`, which holds `held` pages of `ids`, will hold them all.
    pub fn add(&mut self, worker: usize, ids: &[u64], held: usize) -> PendingPrefix {
        let ids: Vec<u64> = sampled_lengths(ids.len()).filter(|&run| run > held).map(|run| ids[run - 1]).collect();
        ids.iter().for_each(|&id| self.workers.entry(id).or_default().push(worker));
        PendingPrefix { worker, ids }
    }

    pub fn end(&mut self, prefix: PendingPrefix, now: Instant) {
        self.ending.push_back((now + LINGER, prefix));
    }

    pub fn expire(&mut self, now: Instant) {
        while let Some((_, PendingPrefix { worker, ids })) = self.ending.pop_front_if(|(deadline, _)| *deadline <= now)
        {
            for id in ids {
                let Entry::Occupied(mut listed) = self.workers.entry(id) else { unreachable!("a prefix ends once") };
                let at = listed.get().iter().position(|&listed| listed == worker).expect("a prefix ends once");
                listed.get_mut().swap_remove(at);
                if listed.get().is_empty() {
                    listed.remove();
                }
            }
        }
    }

    /// Calls `found` with each worker and the length of a prefix of `ids` that it will hold. A worker's longest length
    /// is less than an eighth short of the truth.
    pub fn runs(&self, ids: &[u64], mut found: impl FnMut(usize, usize)) {
        for run in sampled_lengths(ids.len()) {
            self.workers.get(&ids[run - 1]).into_iter().flatten().for_each(|&worker| found(worker, run));
        }
    }
}

/// The prefix lengths that are recorded: eight for each doubling, and the whole prompt. So a prompt of any size costs
/// few entries.
fn sampled_lengths(pages: usize) -> impl Iterator<Item = usize> {
    let steps = std::iter::successors(Some(1_usize), |run| Some(run + (1 << run.ilog2().saturating_sub(3))));
    steps.take_while(move |&run| run < pages).chain((pages > 0).then_some(pages))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_prefix_is_found_to_within_an_eighth_until_a_while_after_its_prompt_ends() {
        let (mut pending, now) = (PendingPrefixes::default(), Instant::now());
        let longest = |pending: &PendingPrefixes, shared: u64| {
            let mut longest = 0;
            pending.runs(&(0..shared).chain(5000..5100).collect::<Vec<_>>(), |_, run| longest = run as u64);
            longest
        };
        let prefix = pending.add(7, &(0..1000).collect::<Vec<_>>(), 0);
        assert!(prefix.ids.len() < 70);
        assert!((1..=1000).all(|shared| (shared - shared / 8..=shared).contains(&longest(&pending, shared))));
        pending.end(prefix, now);
        pending.expire(now + LINGER / 2);
        assert_eq!(longest(&pending, 512), 512);
        pending.expire(now + LINGER);
        assert!(pending.workers.is_empty());
    }
}
