//! Decides when workers should switch roles. It is a state machine that counts polls, and has no clock of its own.

use baton_server::Role;

use super::demand::Demand;

/// A switch must be called for at this many polls in a row.
const CONFIRMING_POLLS: u32 = 2;
/// A switch that would undo the last one waits this many polls after it.
const REVERSAL_POLLS: u32 = 10;
/// A switch must cut the utilization of the busier role by this factor.
const MIN_GAIN: f64 = 1.1;
/// A role that is less busy than this gets no more workers.
const MIN_UTILIZATION: f64 = 0.3;

/// The numbers of workers that take work in each role.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ratio {
    pub prefill: usize,
    pub decode: usize,
}

/// Some workers should take the role `to`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Switch {
    pub to: Role,
    pub workers: usize,
}

#[derive(Default)]
pub(crate) struct Balancer {
    ratio: Option<Ratio>,
    /// The role that the latest polls have wanted more of, and how many of them did.
    streak: Option<(Role, u32)>,
    /// The role that last gained a worker from the other, and how many polls ago. It is taken from the ratios, so a
    /// switch by another router or by an operator counts too.
    last_switch: Option<(Role, u32)>,
}

impl Ratio {
    /// The utilization of the busier role. Without prefill workers, prompts hold up answers, which counts as if half
    /// a worker had to compute them.
    fn utilization(self, demand: Demand) -> f64 {
        (demand.prefill / (self.prefill as f64).max(0.5)).max(demand.decode / self.decode as f64)
    }

    /// A switch that goes half way to the ratio with the lowest utilization, if that is enough lower. Going all the way
    /// would overshoot, since a role that starves makes the other look idle. Each role keeps a worker.
    fn best_switch(self, demand: Demand) -> Option<Switch> {
        let (all, now) = (self.prefill + self.decode, self.utilization(demand));
        let ratios = (1..all).map(|prefill| Self { prefill, decode: all - prefill });
        let best = ratios.min_by(|a, b| a.utilization(demand).total_cmp(&b.utilization(demand)))?;
        let to = if best.prefill > self.prefill { Role::Prefill } else { Role::Decode };
        let pays = self.decode > 0 && now >= MIN_UTILIZATION && now >= MIN_GAIN * best.utilization(demand);
        pays.then_some(Switch { to, workers: best.prefill.abs_diff(self.prefill).div_ceil(2) })
    }

    /// The role that has gained workers from the other since `earlier`.
    fn gainer_since(self, earlier: Self) -> Option<Role> {
        match (self.prefill.cmp(&earlier.prefill), self.decode.cmp(&earlier.decode)) {
            (prefill, decode) if prefill.is_gt() && decode.is_lt() => Some(Role::Prefill),
            (prefill, decode) if prefill.is_lt() && decode.is_gt() => Some(Role::Decode),
            _ => None,
        }
    }
}

impl Balancer {
    /// Takes one poll of the cluster, and says what to switch now.
    pub fn poll(&mut self, demand: Demand, ratio: Ratio) -> Option<Switch> {
        self.last_switch.iter_mut().for_each(|(_, polls)| *polls = polls.saturating_add(1));
        if let Some(earlier) = self.ratio.replace(ratio).filter(|&earlier| earlier != ratio) {
            self.streak = None;
            self.last_switch = ratio.gainer_since(earlier).map(|role| (role, 0)).or(self.last_switch);
        }
        let (wanted, streak) = (ratio.best_switch(demand), self.streak.take());
        let switch = wanted?;
        let polls = streak.filter(|&(role, _)| role == switch.to).map_or(1, |(_, polls)| polls.saturating_add(1));
        self.streak = Some((switch.to, polls));
        let is_early_reversal = self.last_switch.is_some_and(|(role, ago)| role != switch.to && ago < REVERSAL_POLLS);
        (polls >= CONFIRMING_POLLS && !is_early_reversal).then_some(switch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first switch in 100 polls that are all alike, and the number of the poll that gave it.
    fn first(balancer: &mut Balancer, demand: (f64, f64), ratio: (usize, usize)) -> Option<(u32, Role, usize)> {
        let demand = Demand { prefill: demand.0, decode: demand.1 };
        let ratio = Ratio { prefill: ratio.0, decode: ratio.1 };
        (1..=100).find_map(|poll| balancer.poll(demand, ratio).map(|switch| (poll, switch.to, switch.workers)))
    }

    #[test]
    fn a_lasting_imbalance_starts_a_switch_at_once_but_one_that_undoes_it_only_after_a_wait() {
        let mut balancer = Balancer::default();
        assert_eq!(first(&mut balancer, (6.0, 2.0), (4, 4)), Some((CONFIRMING_POLLS, Role::Prefill, 1)));
        assert_eq!(first(&mut balancer, (2.0, 6.0), (6, 2)), Some((REVERSAL_POLLS + 1, Role::Decode, 2)));
    }

    #[test]
    fn a_light_load_a_small_gain_or_a_short_burst_switches_nothing() {
        assert_eq!(first(&mut Balancer::default(), (1.0, 0.0), (4, 4)), None);
        assert_eq!(first(&mut Balancer::default(), (4.2, 3.0), (4, 4)), None);
        let (mut balancer, ratio) = (Balancer::default(), Ratio { prefill: 4, decode: 4 });
        let demand = |poll| Demand { prefill: if poll % CONFIRMING_POLLS == 0 { 2.0 } else { 9.0 }, decode: 2.0 };
        assert!((0..100).all(|poll| balancer.poll(demand(poll), ratio).is_none()));
    }

    #[test]
    fn no_role_loses_its_last_worker_and_a_unified_cluster_gains_a_prefill_worker() {
        for (demand, ratio) in [((9.0, 0.0), (3, 1)), ((0.0, 9.0), (1, 3)), ((9.0, 9.0), (0, 1)), ((1.0, 0.0), (2, 0))]
        {
            assert_eq!(first(&mut Balancer::default(), demand, ratio), None, "{ratio:?}");
        }
        assert_eq!(first(&mut Balancer::default(), (0.7, 2.0), (0, 4)), Some((CONFIRMING_POLLS, Role::Prefill, 1)));
    }
}
