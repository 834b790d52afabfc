//! How many workers each role needs, from what the workers report. Every router therefore sees the whole load, and not
//! only its own requests. It has no clock of its own.

use std::time::Duration;

use baton_server::{Role, WorkerStatus};

use crate::costs::WorkerCosts;

/// Prefill's demand includes the workers that would clear its queue in this time.
const CLEARING_SECONDS: f64 = 10.0;
/// The time constant with which demand is smoothed.
const SMOOTHING_SECONDS: f64 = 2.0;
/// A queue adds at most this share to a role's demand. More would take workers that the other role is about to need.
const MAX_QUEUE_SHARE: f64 = 0.25;
/// A full step is taken to be at most this many times as long as the present one. A few slow steps of a small batch say
/// little of a large one.
const MAX_FULL_STEP_RATIO: f64 = 8.0;

/// For each role, how many workers its load would keep fully busy.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Demand {
    pub prefill: f64,
    pub decode: f64,
}

impl Demand {
    pub fn of_role(self, role: Role) -> f64 {
        match role {
            Role::Prefill => self.prefill,
            Role::Decode => self.decode,
        }
    }
}

/// A worker that takes work.
pub(crate) struct Reading<'a> {
    pub status: &'a WorkerStatus,
    pub costs: WorkerCosts,
    /// The share of its time that it has spent on prompts since the reading before.
    pub prompt_share: f64,
}

#[derive(Default)]
pub(crate) struct DemandMeter {
    smoothed: Demand,
    /// The time that the prompts which were waiting at the last reading would take.
    queued_seconds: f64,
}

impl DemandMeter {
    /// Takes a reading of every worker, `elapsed` after the readings before.
    pub fn observe(&mut self, workers: &[Reading], elapsed: Duration) -> Demand {
        let seconds = elapsed.as_secs_f64().max(f64::EPSILON);
        let (busy, queued) = (workers.iter().map(|worker| worker.prompt_share).sum::<f64>(), queued_seconds(workers));
        // What arrives is what is computed, and what the queue grows by.
        let arriving = busy + (queued - std::mem::replace(&mut self.queued_seconds, queued)) / seconds;
        let prefill = arriving + (queued / CLEARING_SECONDS).min(MAX_QUEUE_SHARE * busy);
        let decode: f64 = of_role(workers, Role::Decode).map(decode_demand).sum();
        let share = 1.0 - (-seconds / SMOOTHING_SECONDS).exp();
        let smooth = |old: f64, new: f64| (old + share * (new - old)).max(0.0);
        let Demand { prefill: old_prefill, decode: old_decode } = self.smoothed;
        self.smoothed = Demand { prefill: smooth(old_prefill, prefill), decode: smooth(old_decode, decode) };
        self.smoothed
    }
}

fn of_role<'a>(workers: &'a [Reading<'a>], role: Role) -> impl Iterator<Item = &'a Reading<'a>> {
    workers.iter().filter(move |worker| worker.status.role == role)
}

/// A request holds a slot and pages on its decode worker while it waits for its prompt. This share of the worker, and of
/// the queue behind it, shows a lack of prefill workers and not of decode workers.
fn share_in_prefill(decode: &WorkerStatus) -> f64 {
    decode.rooms.min(decode.running) as f64 / decode.running.max(1) as f64
}

/// The time that one prefill worker would take for all the prompts that wait for one.
fn queued_seconds(workers: &[Reading]) -> f64 {
    let tokens = |Reading { status, .. }: &Reading| match status.role {
        Role::Prefill => status.waiting_tokens as f64,
        Role::Decode => status.waiting_tokens as f64 * share_in_prefill(status),
    };
    let rates =
        Vec::from_iter(of_role(workers, Role::Prefill).filter_map(|it| it.costs.prompt_token_seconds(&it.costs)));
    workers.iter().map(tokens).sum::<f64>() * rates.iter().sum::<f64>() / rates.len().max(1) as f64
}

/// The tokens that a decode worker makes, as a share of those that it would make if it were full, and then its queue.
///
/// How full it is would be a poor measure: steps grow longer with the batch, so a worker that is half full makes far more
/// than half of its tokens, and would overflow if it had to make twice as many.
fn decode_demand(&Reading { status, costs, .. }: &Reading) -> f64 {
    let slots = status.running as f64 / status.max_running.max(status.running).max(1) as f64;
    let pools = [status.pages, status.window_pages, status.snapshot_pages];
    let fullness = pools.iter().fold(slots, |most, pool| most.max(pool.usage())) * (1.0 - share_in_prefill(status));
    let utilization = (1.0 - (1.0 - fullness) * costs.fixed_share_of_step()).min(MAX_FULL_STEP_RATIO * fullness);
    utilization * (1.0 + (status.waiting as f64 / status.running.max(1) as f64).min(MAX_QUEUE_SHARE))
}

#[cfg(test)]
mod tests {
    use baton_server::StepTotals;

    use super::*;

    /// A decode worker with 100 slots, whose shortest step took 10 ms.
    fn decode(running: usize, rooms: usize, step_millis: f64) -> (WorkerStatus, WorkerCosts) {
        let decode_seconds = step_millis / 1000.0;
        let steps = StepTotals { decode_steps: 1, decode_seconds, shortest_step_seconds: 0.01, ..Default::default() };
        let status = WorkerStatus { running, max_running: 100, rooms, steps, ..WorkerStatus::default() };
        let mut costs = WorkerCosts::default();
        costs.observe(&status, Duration::ZERO);
        (status, costs)
    }

    fn percent((status, costs): (WorkerStatus, WorkerCosts)) -> f64 {
        (100.0 * decode_demand(&Reading { status: &status, costs, prompt_share: 0.0 })).round()
    }

    #[test]
    fn a_decode_worker_counts_for_its_share_of_a_full_ones_tokens() {
        assert_eq!(percent(decode(50, 0, 10.0)), 50.0);
        // A full step would take 30 ms, for 3,333 tokens a second. This one makes 2,500.
        assert_eq!(percent(decode(50, 0, 20.0)), 75.0);
        assert_eq!([percent(decode(1, 0, 500.0)), percent(decode(0, 0, 500.0))], [8.0, 0.0]);
    }

    #[test]
    fn requests_that_wait_for_their_prompts_ask_for_no_decode_worker() {
        assert_eq!(percent(decode(100, 80, 10.0)), 20.0);
    }
}
