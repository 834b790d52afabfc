//! Pages that workers are about to hold, because prompts have been sent there. No event tells of them yet.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

/// How long a prompt's events may trail its first token.
const LINGER: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(crate) struct Coming {
    /// A worker is listed once for each prompt.
    workers: HashMap<u64, Vec<usize>>,
    ending: VecDeque<(Instant, Marks)>,
}

/// What one prompt added for one worker.
pub(crate) struct Marks {
    worker: usize,
    ids: Vec<u64>,
}

impl Coming {
    /// Notes that `worker`, which holds `held` pages of `ids`, will hold them all.
    pub fn add(&mut self, worker: usize, ids: &[u64], held: usize) -> Marks {
        let ids: Vec<u64> = milestones(ids.len()).filter(|&run| run > held).map(|run| ids[run - 1]).collect();
        ids.iter().for_each(|&id| self.workers.entry(id).or_default().push(worker));
        Marks { worker, ids }
    }

    pub fn end(&mut self, marks: Marks, now: Instant) {
        self.ending.push_back((now + LINGER, marks));
    }

    pub fn expire(&mut self, now: Instant) {
        while let Some((_, Marks { worker, ids })) = self.ending.pop_front_if(|(deadline, _)| *deadline <= now) {
            for id in ids {
                let Entry::Occupied(mut listed) = self.workers.entry(id) else { unreachable!("marks end once") };
                let at = listed.get().iter().position(|&listed| listed == worker).expect("marks end once");
                listed.get_mut().swap_remove(at);
                if listed.get().is_empty() {
                    listed.remove();
                }
            }
        }
    }

    /// Calls `found` with workers and runs of `ids` that they will hold. A worker's longest is short by under an eighth.
    pub fn runs(&self, ids: &[u64], mut found: impl FnMut(usize, usize)) {
        for run in milestones(ids.len()) {
            self.workers.get(&ids[run - 1]).into_iter().flatten().for_each(|&worker| found(worker, run));
        }
    }
}

/// Eight lengths for each doubling, and the whole. So a prompt of any size costs few entries.
fn milestones(pages: usize) -> impl Iterator<Item = usize> {
    let steps = std::iter::successors(Some(1_usize), |run| Some(run + (1 << run.ilog2().saturating_sub(3))));
    steps.take_while(move |&run| run < pages).chain((pages > 0).then_some(pages))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_prefix_is_found_to_within_an_eighth_until_a_while_after_its_prompt_ends() {
        let (mut coming, now) = (Coming::default(), Instant::now());
        let longest = |coming: &Coming, shared: u64| {
            let mut longest = 0;
            coming.runs(&(0..shared).chain(5000..5100).collect::<Vec<_>>(), |_, run| longest = run as u64);
            longest
        };
        let marks = coming.add(7, &(0..1000).collect::<Vec<_>>(), 0);
        assert!(marks.ids.len() < 70);
        assert!((1..=1000).all(|shared| (shared - shared / 8..=shared).contains(&longest(&coming, shared))));
        coming.end(marks, now);
        coming.expire(now + LINGER / 2);
        assert_eq!(longest(&coming, 512), 512);
        coming.expire(now + LINGER);
        assert!(coming.workers.is_empty());
    }
}
