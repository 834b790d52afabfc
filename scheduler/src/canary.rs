//! The KV canary: has the ranks check cached pages against their trailers, a few now and then or all on request.

use baton_hicache::{PageKey, Sweep, Tier};

use crate::cache::{CacheManager, Tiers};
use crate::outbox::Outbox;
use crate::pending::Purpose;
use crate::{Action, CanaryConfig, CanaryMode, Command, VerifyReport};

#[derive(Default)]
pub(crate) struct Canary {
    config: CanaryConfig,
    /// The pages that the ranks are checking.
    checking: Option<(Tier, Vec<PageKey>)>,
    /// Whether the round has reached L2.
    in_host: bool,
    /// The number of steps that had been issued at the last sweep.
    last_step: u64,
    /// Whether a verification has been asked for that has not started.
    is_requested: bool,
    /// The verification in progress.
    report: Option<VerifyReport>,
}

impl Canary {
    pub fn new(config: CanaryConfig) -> Self {
        Self { config, ..Self::default() }
    }

    /// Asks for a verification: a whole round at once, and an audit.
    pub fn request(&mut self) {
        self.is_requested = true;
    }

    /// Starts a sweep, if one is due.
    pub fn poll(&mut self, tiers: &mut Tiers, out: &mut Outbox) {
        if self.checking.is_some() {
            return;
        }
        if std::mem::take(&mut self.is_requested) {
            self.start_round(tiers);
            self.report.get_or_insert_default().checked = [0; 2];
            // An order with no page to check still makes every rank compare its page states.
            return self.check(Tier::Device, Sweep::default(), tiers, out);
        }
        let CanaryConfig { mode, interval_steps, .. } = self.config;
        let is_due = mode != CanaryMode::None && (1..=out.counters.steps - self.last_step).contains(&interval_steps);
        if !is_due && self.report.is_none() {
            return;
        }
        self.last_step = out.counters.steps;
        if self.sweep(tiers, out) {
            return;
        }
        self.start_round(tiers);
        if let Some(mut report) = self.report.take() {
            report.faults.extend(tiers.device.audit().into_iter().map(|fault| format!("in L1, {fault}")));
            report.faults.extend(tiers.host.audit().into_iter().map(|fault| format!("in L2, {fault}")));
            out.push(Action::Verified(report));
        } else {
            self.sweep(tiers, out);
        }
    }

    fn start_round(&mut self, tiers: &mut Tiers) {
        tiers.device.start_round();
        tiers.host.start_round();
        self.in_host = false;
    }

    /// Checks the round's next pages, and says whether it had any.
    fn sweep(&mut self, tiers: &mut Tiers, out: &mut Outbox) -> bool {
        let tier = if self.in_host { Tier::Host } else { Tier::Device };
        let sweep = tiers.get_mut(tier).sweep(self.config.pages.max(1));
        if sweep.pages.is_empty() {
            return !std::mem::replace(&mut self.in_host, true) && self.sweep(tiers, out);
        }
        self.check(tier, sweep, tiers, out);
        true
    }

    fn check(&mut self, tier: Tier, Sweep { pages, leases }: Sweep, tiers: &mut Tiers, out: &mut Outbox) {
        self.checking = Some((tier, pages.iter().map(|(key, _)| *key).collect()));
        let command = Command::Check(tier, pages.into_iter().map(|(key, block)| (block, key.tag())).collect());
        tiers.issue_holding(command, Purpose::Sweep, leases.into_iter().map(|lease| (tier, lease)).collect(), out);
    }

    /// The ranks have found these of the sweep's pages bad, for these reasons.
    pub fn checked(&mut self, bad: Vec<(usize, String)>, cache: &mut CacheManager, out: &mut Outbox) {
        let (tier, keys) = self.checking.take().expect("one sweep is in flight");
        out.counters.swept_pages += keys.len() as u64;
        if let Some(report) = &mut self.report {
            report.checked[tier as usize] += keys.len();
        }
        for (index, reason) in bad {
            match &mut self.report {
                // Whoever asked must hear the answer, so the worker goes on even under `Raise`.
                Some(report) => report.faults.push(cache.drop_damaged(tier, &keys[index], &reason, out)),
                None => cache.damaged(tier, &keys[index], &reason, out),
            }
        }
    }
}
