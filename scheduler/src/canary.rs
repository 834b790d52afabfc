//! The KV canary: has the ranks check cached pages against their trailers, a few now and then or all on request.

use baton_hicache::{PageKey, Sweep, Tier};

use crate::ranks::Purpose;
use crate::worker::Worker;
use crate::{Action, Command};

/// What is done about a cached page that has gone bad.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CanaryMode {
    /// There is no sweep. A page that another check finds bad is treated as under `Log`.
    #[default]
    None,
    /// It and its descendants are dropped, and whatever was using them is computed again.
    Log,
    /// The worker stops.
    Raise,
}

/// The canary's settings.
#[derive(Clone, Copy, Debug, Default)]
pub struct CanaryConfig {
    /// What it does.
    pub mode: CanaryMode,
    /// Forward passes between two sweeps; 0 is never. So an idle worker does nothing.
    pub interval_steps: u64,
    /// The most pages in one sweep.
    pub pages: usize,
}

/// The result of checking every cached page and auditing the books.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct VerifyReport {
    /// Pages that were checked in L1 and in L2.
    pub checked: [usize; 2],
    /// What was wrong. Bad pages have been dropped.
    pub faults: Vec<String>,
}

#[derive(Default)]
pub(crate) struct Canary {
    /// The pages that the ranks are checking.
    checking: Option<(Tier, Vec<PageKey>)>,
    /// Whether the round has reached L2.
    in_host: bool,
    last_step: u64,
    /// Whether a verification has been asked for that has not started.
    requested: bool,
    verdict: Option<VerifyReport>,
}

impl Canary {
    pub fn request(&mut self) {
        self.requested = true;
    }

    /// Starts a sweep, if one is due.
    pub fn poll(&mut self, worker: &mut Worker) {
        if self.checking.is_some() {
            return;
        }
        if std::mem::take(&mut self.requested) {
            self.start_round(worker);
            self.verdict.get_or_insert_default().checked = [0; 2];
            // With no page to check, it still has every rank compare its ledger.
            return self.check(Tier::Device, Sweep::default(), worker);
        }
        let CanaryConfig { mode, interval_steps, .. } = worker.config.canary;
        let is_due = mode != CanaryMode::None && (1..=worker.counters.steps - self.last_step).contains(&interval_steps);
        if !is_due && self.verdict.is_none() {
            return;
        }
        self.last_step = worker.counters.steps;
        if self.sweep(worker) {
            return;
        }
        self.start_round(worker);
        if let Some(mut verdict) = self.verdict.take() {
            verdict.faults.extend(worker.cache.audit().into_iter().map(|fault| format!("in L1, {fault}")));
            verdict.faults.extend(worker.host.audit().into_iter().map(|fault| format!("in L2, {fault}")));
            worker.act(Action::Verified(verdict));
        } else {
            self.sweep(worker);
        }
    }

    fn start_round(&mut self, worker: &mut Worker) {
        worker.cache.start_round();
        worker.host.start_round();
        self.in_host = false;
    }

    /// Checks the round's next pages, and says whether it had any.
    fn sweep(&mut self, worker: &mut Worker) -> bool {
        let (tier, budget) = (if self.in_host { Tier::Host } else { Tier::Device }, worker.config.canary.pages.max(1));
        let sweep = worker.tier(tier).sweep(budget);
        if sweep.pages.is_empty() {
            return !std::mem::replace(&mut self.in_host, true) && self.sweep(worker);
        }
        self.check(tier, sweep, worker);
        true
    }

    fn check(&mut self, tier: Tier, Sweep { pages, leases }: Sweep, worker: &mut Worker) {
        self.checking = Some((tier, pages.iter().map(|(key, _)| *key).collect()));
        let command = Command::Check(tier, pages.into_iter().map(|(key, block)| (block, key.tag())).collect());
        worker.issue_holding(command, Purpose::Sweep, leases.into_iter().map(|lease| (tier, lease)).collect());
    }

    /// The ranks have found these of the sweep's pages bad, for these reasons.
    pub fn checked(&mut self, bad: Vec<(usize, String)>, worker: &mut Worker) {
        let (tier, keys) = self.checking.take().expect("one sweep is in flight");
        worker.counters.swept_pages += keys.len() as u64;
        if let Some(verdict) = &mut self.verdict {
            verdict.checked[tier as usize] += keys.len();
        }
        for (index, reason) in bad {
            match &mut self.verdict {
                // Whoever asked must hear the answer, so the worker goes on even under `Raise`.
                Some(verdict) => verdict.faults.push(worker.drop_damaged(tier, &keys[index], &reason)),
                None => worker.damaged(tier, &keys[index], &reason),
            }
        }
    }
}

impl Worker {
    /// A page has failed its check.
    pub fn damaged(&mut self, tier: Tier, key: &PageKey, reason: &str) {
        let message = self.drop_damaged(tier, key, reason);
        if self.config.canary.mode == CanaryMode::Raise {
            self.halt(format!("--kv-canary is raise, and {message}"));
        }
    }

    fn drop_damaged(&mut self, tier: Tier, key: &PageKey, reason: &str) -> String {
        let message = format!("a page cached in L{} is bad: {reason}", tier as usize + 1);
        self.counters.damaged_pages += 1;
        // Steps read only L1, so nothing was computed from a copy in L2.
        let mut suspects = self.host.condemn(key);
        if tier == Tier::Host {
            self.check_source(key);
        } else {
            suspects.extend(self.cache.condemn(key));
            self.is_tainted = true;
            if self.config.has_storage && !suspects.is_empty() {
                self.issue(Command::Forget(suspects), Purpose::None);
            }
        }
        self.act(Action::Damaged(message.clone()));
        message
    }
}
