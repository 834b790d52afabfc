//! Load balancing policies. The cache-aware one weighs a worker's cached prefix against its load, both counted in
//! requests.

/// How many requests of extra load a fully cached prompt is worth, on top of a quarter of the lightest load. It is
/// small, because a hint lets any other worker fetch those pages.
const HELD_WORTH: usize = 4;
/// The same for pending pages. They are worth more, because another worker would have to compute them too.
const PENDING_WORTH: usize = 8;
/// A cached prefix is worth at most one request for every so many tokens.
const TOKENS_FOR_A_REQUEST: usize = 32;
/// A prefix shorter than the prompt divided by this counts as nothing. Otherwise a common preamble would draw all cold
/// traffic.
const MIN_SHARE: usize = 8;

/// How a router chooses workers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    /// Weighs cached prefixes against load, and sends KV hints.
    #[default]
    CacheAware,
    /// Takes the workers in turn.
    RoundRobin,
}

/// The leading tokens of one prompt that one worker has.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cached {
    /// The leading tokens whose pages it holds.
    pub held: usize,
    /// Those that it need not compute. On a recurrent model they end at the last snapshot.
    pub hit: usize,
    /// The leading tokens that it will have, from prompts that it has been sent.
    pub pending: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Candidate {
    pub worker: usize,
    pub load: usize,
    pub cached: Cached,
    /// Whether it would compute what it lacks, rather than be handed it.
    pub computes: bool,
    /// When it was last chosen. The longest wait breaks a tie.
    pub last_chosen: u64,
}

impl Policy {
    pub(crate) fn choose(self, prompt_tokens: usize, candidates: &[Candidate]) -> Option<usize> {
        let least = candidates.iter().map(|candidate| candidate.load).min()?;
        let cost = |candidate: &Candidate| match self {
            Self::CacheAware => {
                (candidate.load * prompt_tokens) as i64 - credit(candidate, prompt_tokens, least) as i64
            }
            Self::RoundRobin => 0,
        };
        // A worker whose pages lack a snapshot takes one where this prompt parts from them, which later prompts will hit.
        let takes_snapshot = |Cached { held, hit, .. }| (held - hit) * MIN_SHARE >= prompt_tokens;
        candidates
            .iter()
            .min_by_key(|candidate| (cost(candidate), !takes_snapshot(candidate.cached), candidate.last_chosen))
            .map(|candidate| candidate.worker)
    }
}

/// The load that a candidate's cache is worth, times `prompt_tokens` so that it is an integer.
fn credit(candidate: &Candidate, prompt_tokens: usize, least_load: usize) -> usize {
    let Cached { held, hit, pending } = candidate.cached;
    // A hand-off brings the state, so pages without a snapshot still shorten it.
    let held = if candidate.computes { hit } else { held };
    let all = held.max(pending);
    if all * MIN_SHARE < prompt_tokens {
        return 0;
    }
    let pending_worth = if candidate.computes { PENDING_WORTH } else { HELD_WORTH };
    let credit = held * HELD_WORTH + (all - held) * pending_worth + all * least_load / 4;
    credit.min(all * prompt_tokens / TOKENS_FOR_A_REQUEST)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The most load at which a worker with `cached` is still chosen over one with nothing and `other_load`.
    fn tolerated(prompt_tokens: usize, held: usize, pending: usize, other_load: usize) -> Option<usize> {
        let other =
            Candidate { worker: 0, load: other_load, cached: Cached::default(), computes: true, last_chosen: 0 };
        let holder =
            |load| Candidate { worker: 1, load, cached: Cached { held, hit: held, pending }, last_chosen: 1, ..other };
        let chosen = |&load: &usize| Policy::CacheAware.choose(prompt_tokens, &[other, holder(load)]) == Some(1);
        (other_load..).take_while(chosen).last()
    }

    #[test]
    fn a_cache_outweighs_load_by_its_share_of_the_prompt_and_a_preamble_not_at_all() {
        assert_eq!(tolerated(1000, 992, 0, 0), Some(3));
        assert_eq!(tolerated(1000, 496, 0, 0), Some(1));
        assert_eq!(tolerated(1000, 992, 0, 100), Some(128));
        assert_eq!(tolerated(1000, 0, 992, 0), Some(7));
        assert_eq!(tolerated(20, 16, 0, 0), Some(0));
        assert_eq!(tolerated(1000, 112, 0, 0), None);
    }
}
