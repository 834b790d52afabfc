//! The engine's metrics.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use baton_scheduler::Stats;
use metrics::{Counter, Gauge};

/// A name, its help text, and where its value is.
type Source<T> = (&'static str, &'static str, fn(&Stats) -> T);

const GAUGES: &[Source<usize>] = &[
    ("baton_running_sequences", "Sequences that hold pages", |stats| stats.running),
    ("baton_waiting_sequences", "Sequences that wait for their turn", |stats| stats.waiting),
    ("baton_rooms", "Hand-offs in progress", |stats| stats.rooms),
    ("baton_kv_free_pages", "L1 pages that hold nothing", |stats| stats.pages.free),
    ("baton_kv_cached_pages", "L1 pages that can be reused or evicted", |stats| stats.pages.cached),
    ("baton_kv_held_pages", "L1 pages under a lease", |stats| stats.pages.held),
    ("baton_window_free_pages", "L1 window pages that hold nothing", |stats| stats.group_pages.of_windows().free),
    ("baton_window_cached_pages", "L1 window pages that can be reused or evicted", |stats| {
        stats.group_pages.of_windows().cached
    }),
    ("baton_window_held_pages", "L1 window pages under a lease", |stats| stats.group_pages.of_windows().held),
    ("baton_snapshot_free_pages", "L1 recurrent states that hold nothing", |stats| {
        stats.group_pages.of_snapshots().free
    }),
    ("baton_snapshot_cached_pages", "L1 snapshots that can be reused or evicted", |stats| {
        stats.group_pages.of_snapshots().cached
    }),
    ("baton_snapshot_held_pages", "L1 recurrent states under a lease", |stats| stats.group_pages.of_snapshots().held),
    ("baton_host_free_pages", "L2 pages that hold nothing", |stats| stats.host_pages.free),
    ("baton_host_cached_pages", "L2 pages that can be restored or evicted", |stats| stats.host_pages.cached),
];

const COUNTERS: &[Source<u64>] = &[
    ("baton_steps_total", "Forward passes", |stats| stats.counters.steps),
    ("baton_mixed_steps_total", "Forward passes with both prompt and decode tokens", |stats| {
        stats.counters.mixed_steps
    }),
    ("baton_computed_tokens_total", "Tokens whose KV was computed here", |stats| stats.counters.computed_tokens),
    ("baton_cache_hit_tokens_total", "Tokens found in L1", |stats| stats.counters.cached_tokens),
    ("baton_host_hit_tokens_total", "Tokens restored from L2", |stats| stats.counters.host_tokens),
    ("baton_storage_hit_tokens_total", "Tokens restored from L3", |stats| stats.counters.storage_tokens),
    ("baton_peer_fetch_tokens_total", "Tokens fetched from hinted peers", |stats| stats.counters.peer_tokens),
    ("baton_partial_page_tokens_total", "Tokens reused from parts of pages", |stats| {
        stats.counters.partial_page_tokens
    }),
    ("baton_short_restores_total", "Restores that brought less than expected", |stats| stats.counters.short_restores),
    ("baton_host_written_tokens_total", "Tokens copied to L2", |stats| stats.counters.backed_up_tokens),
    ("baton_swept_pages_total", "Cached pages that the canary has checked", |stats| stats.counters.swept_pages),
    ("baton_checked_pages_total", "L1 pages checked after they were read", |stats| stats.counters.checked_pages),
    ("baton_damaged_pages_total", "Cached pages that were found bad", |stats| stats.counters.damaged_pages),
    ("baton_sampled_tokens_total", "Output tokens", |stats| stats.counters.generated_tokens),
    ("baton_draft_tokens_total", "Draft tokens that steps have checked", |stats| stats.counters.draft_tokens),
    ("baton_accepted_draft_tokens_total", "Output tokens that took no step of their own", |stats| {
        stats.counters.accepted_draft_tokens
    }),
    ("baton_late_masks_total", "Grammar masks that missed their step", |stats| stats.counters.late_masks),
    ("baton_preemptions_total", "Sequences that had to give their pages back", |stats| stats.counters.preemptions),
    ("baton_aborts_total", "Requests dropped before their end", |stats| stats.counters.aborts),
    ("baton_evicted_pages_total", "L1 pages evicted to make room", |stats| stats.counters.evicted_pages),
    ("baton_handoffs_pulled_total", "Hand-offs that this worker pulled", |stats| stats.counters.imports),
    ("baton_handoffs_failed_total", "Hand-offs given up for computing here", |stats| stats.counters.failed_imports),
    ("baton_handoffs_served_total", "Hand-offs that peers pulled from here", |stats| stats.counters.exports),
    ("baton_handoff_tokens_total", "Tokens whose KV this worker pulled", |stats| stats.counters.imported_tokens),
];

pub(crate) const READ_BYTES: &str = "baton_handoff_bytes_total";
const COMPUTE_THREADS: &str = "baton_compute_threads";
const STEP_SECONDS: &str = "baton_step_seconds";

/// A copy of the [`READ_BYTES`] counter, because the metrics recorder cannot be read.
static READ: AtomicU64 = AtomicU64::new(0);

/// Handles for what the scheduler counts, so that publishing it after every event costs a few stores.
pub(crate) struct Telemetry {
    gauges: Vec<Gauge>,
    counters: Vec<Counter>,
}

impl Telemetry {
    pub fn new() -> Self {
        metrics::describe_counter!(READ_BYTES, "Bytes of KV that this worker pulled and checked");
        count_read(0);
        metrics::describe_histogram!(STEP_SECONDS, "From a forward pass's start to its tokens");
        let gauge = |&(name, help, _): &Source<usize>| {
            metrics::describe_gauge!(name, help);
            metrics::gauge!(name)
        };
        let counter = |&(name, help, _): &Source<u64>| {
            metrics::describe_counter!(name, help);
            metrics::counter!(name)
        };
        Self { gauges: GAUGES.iter().map(gauge).collect(), counters: COUNTERS.iter().map(counter).collect() }
    }

    pub fn publish(&self, stats: &Stats) {
        self.gauges.iter().zip(GAUGES).for_each(|(gauge, (.., value))| gauge.set(value(stats) as f64));
        self.counters.iter().zip(COUNTERS).for_each(|(counter, (.., value))| counter.absolute(value(stats)));
    }
}

pub(crate) fn count_read(bytes: usize) {
    metrics::counter!(READ_BYTES).increment(bytes as u64);
    READ.fetch_add(bytes as u64, Ordering::Relaxed);
}

/// The bytes of KV that this worker's ranks have pulled.
pub fn bytes_read() -> u64 {
    READ.load(Ordering::Relaxed)
}

pub(crate) fn compute_threads() -> Gauge {
    metrics::describe_gauge!(
        COMPUTE_THREADS,
        "Threads that computed at the latest moment of a forward pass on the CPU"
    );
    metrics::gauge!(COMPUTE_THREADS)
}

pub(crate) fn time_step(time: Duration) {
    metrics::histogram!(STEP_SECONDS).record(time);
}
