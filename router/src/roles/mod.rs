//! Publishes how many workers each role needs and, with `--auto-roles`, switches workers to match.

mod balancer;
mod demand;
#[cfg(test)]
mod simulation;

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Instant;

use baton_server::{Operation, Role};
use futures_util::future::join_all;

use self::balancer::{Balancer, Ratio, Switch};
use self::demand::{Demand, DemandMeter, Reading};
use crate::cluster::Cluster;
use crate::entry::WorkerEntry;
use crate::operate;
use crate::registry::WorkerRegistry;
use crate::worker::WorkerHandle;

const ROLES: [Role; 2] = [Role::Prefill, Role::Decode];
const SWITCHES: &str = "baton_router_role_switches_total";
/// The lease is taken from this many workers, so that two routers whose lists differ a little still ask a common one.
const LEASE_KEEPERS: usize = 3;

/// Follows the load at every poll interval. It never returns.
pub(crate) async fn follow(cluster: Arc<Cluster>, switches_roles: bool) {
    let gauges = ROLES.map(|role| (role, metrics::gauge!("baton_router_role_demand", "role" => role.to_string())));
    ROLES.iter().for_each(|role| metrics::counter!(SWITCHES, "to" => role.to_string()).increment(0));
    let (mut reader, mut balancer) = (DemandReader::new(), Balancer::default());
    let router = RandomState::new().hash_one(std::process::id());
    loop {
        tokio::time::sleep(cluster.poll_interval).await;
        let (demand, ratio, has_one_format) = {
            let registry = cluster.registry();
            (reader.read(&registry), ratio(&registry), registry.has_one_format())
        };
        gauges.iter().for_each(|(role, gauge)| gauge.set(demand.of_role(*role)));
        // While workers differ in format, as in an upgrade, a switch could leave some of them without a partner.
        if let Some(switch) = balancer.poll(demand, ratio).filter(|_| switches_roles && has_one_format)
            && take_lease(&cluster, router).await
        {
            carry_out(&cluster, switch, ratio, demand).await;
        }
    }
}

/// Reads the demand from the registry.
struct DemandReader {
    meter: DemandMeter,
    read_at: Instant,
    /// By URL, for the workers of that reading.
    prompt_times: HashMap<String, PromptTime>,
}

/// A worker's time on prompts, as of one poll.
#[derive(Clone, Copy)]
struct PromptTime {
    polled: Instant,
    total_seconds: f64,
    /// Its share of the time since the poll that was read before.
    share: f64,
}

impl PromptTime {
    /// Polls are not in step with readings, so a reading may find no new poll, or several.
    fn updated(self, polled: Instant, total_seconds: f64) -> Self {
        let elapsed = (polled - self.polled).as_secs_f64();
        if elapsed == 0.0 {
            return self;
        }
        Self { polled, total_seconds, share: ((total_seconds - self.total_seconds) / elapsed).clamp(0.0, 1.0) }
    }
}

impl DemandReader {
    fn new() -> Self {
        Self { meter: DemandMeter::default(), read_at: Instant::now(), prompt_times: HashMap::new() }
    }

    fn read(&mut self, registry: &WorkerRegistry) -> Demand {
        let earlier = std::mem::take(&mut self.prompt_times);
        let readings = registry.serving().map(|entry| {
            let costs = *entry.worker.costs();
            let (polled, total_seconds) = (entry.asked, costs.prompt_seconds());
            let first = PromptTime { polled, total_seconds, share: 0.0 };
            let time = earlier.get(entry.url()).map_or(first, |time| time.updated(polled, total_seconds));
            self.prompt_times.insert(entry.url().to_owned(), time);
            Reading { status: &entry.reported, costs, prompt_share: time.share }
        });
        let elapsed = std::mem::replace(&mut self.read_at, Instant::now()).elapsed();
        self.meter.observe(&Vec::from_iter(readings), elapsed)
    }
}

fn ratio(registry: &WorkerRegistry) -> Ratio {
    let [prefill, decode] = ROLES.map(|role| registry.serving().filter(|it| it.effective.role == role).count());
    Ratio { prefill, decode }
}

/// The first `count` of the workers that take work and meet `condition`, in the order of `key`.
fn first_workers<K: Ord>(
    cluster: &Cluster,
    count: usize,
    condition: impl Fn(&WorkerEntry) -> bool,
    key: impl Fn(&WorkerEntry) -> K,
) -> Vec<Arc<WorkerHandle>> {
    let registry = cluster.registry();
    let mut entries = Vec::from_iter(registry.serving().filter(|entry| condition(entry)));
    entries.sort_by_key(|entry| key(entry));
    entries.iter().take(count).map(|entry| Arc::clone(&entry.worker)).collect()
}

/// Whether this router may switch roles now. All routers ask the same workers in the same order, and stop at the first
/// refusal, so one of them gets through.
async fn take_lease(cluster: &Cluster, router: u64) -> bool {
    for keeper in first_workers(cluster, LEASE_KEEPERS, |_| true, |entry| entry.reported.control) {
        if !keeper.link.take_lease(router).await.unwrap_or(false) {
            return false;
        }
    }
    true
}

async fn carry_out(cluster: &Cluster, Switch { to, workers }: Switch, planned_for: Ratio, demand: Demand) {
    // An operator may have drained or switched a worker through another router since the last poll.
    cluster.refresh_all().await;
    if ratio(&cluster.registry()) != planned_for {
        return;
    }
    // Workers that were started in the wanted role go back first, since their flags were chosen for it.
    let order = |entry: &WorkerEntry| (!entry.reported.switched, entry.reported.running + entry.reported.waiting);
    let chosen = first_workers(cluster, workers, |entry| entry.effective.role != to, order);
    let Demand { prefill, decode } = demand;
    tracing::info!("switching {workers} to {to}: the load needs {prefill:.1} prefill and {decode:.1} decode workers");
    let switches = chosen.iter().map(|worker| operate::apply_to(cluster, worker, Operation::AutoSwitch(to)));
    for outcome in join_all(switches).await {
        match outcome {
            Ok(_) => metrics::counter!(SWITCHES, "to" => to.to_string()).increment(1),
            Err(why) => tracing::warn!("{why}"),
        }
    }
}
