//! The choices that an operator has in how a scheduler orders requests and keeps pages. None changes an answer.

use std::time::Duration;

use baton_hicache::EvictionPolicy;

/// A worker's choice of each policy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Policies {
    /// Which waiting request is admitted next.
    pub order: SchedulePolicy,
    /// Set if requests may have priorities.
    pub priority: Option<PriorityPolicy>,
    /// Which page leaves L1 or L2 next.
    pub eviction: EvictionPolicy,
    /// When a page is copied to L2 and L3.
    pub write: WritePolicy,
    /// How long a request waits for L3.
    pub prefetch: PrefetchPolicy,
    /// Turns off the waiting-prefix refresh, so that the cached prefixes of waiting requests age like any other.
    pub no_refresh: bool,
    /// Reuses the start of the page in which a prompt parts from an earlier one, unless a cache group is independent.
    pub partial_pages: bool,
}

/// Which waiting request is admitted next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SchedulePolicy {
    /// The oldest.
    #[default]
    Fcfs,
    /// The one with the longest prefix in L1.
    Lpm,
}

/// How priorities order one tenant's requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PriorityPolicy {
    /// Whether a lower value is more urgent.
    pub low_values_first: bool,
    /// A request preempts one whose priority differs by more than this.
    pub preemption_threshold: u32,
}

/// When a page is copied to L2 and L3.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WritePolicy {
    /// When it has been computed.
    #[default]
    Through,
    /// When it has been used again.
    Selective,
    /// When it is about to leave L1.
    Back,
}

/// How long a request waits for L3, to look its pages up and again to load them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum PrefetchPolicy {
    /// For a moment, or for as long as other prompts fill the steps anyway.
    BestEffort,
    /// For a second, and a quarter of one more for each 1,024 tokens.
    #[default]
    Timeout,
    /// Until the store answers or gives up.
    WaitComplete,
}

impl PrefetchPolicy {
    /// How long to wait for `tokens` tokens. `None` is no limit.
    pub(crate) fn timeout(self, tokens: usize) -> Option<Duration> {
        match self {
            Self::BestEffort => Some(Duration::from_millis(50)),
            Self::Timeout => Some(Duration::from_secs(1) + Duration::from_millis(250) * tokens as u32 / 1024),
            Self::WaitComplete => None,
        }
    }
}
