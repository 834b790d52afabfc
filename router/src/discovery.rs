//! Service discovery: keeps the registry in step with a DNS name that has an address for each worker, as a Kubernetes
//! headless service does.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use baton_server::WorkerClient;
use metrics::{Counter, Gauge};
use tokio::task::JoinSet;

use crate::cluster::Cluster;
use crate::worker::{WorkerHandle, WorkerOrigin};
use crate::{Discover, RouterConfig, monitor};

/// A name with no record fails just as a broken DNS server does. So while lookups fail, a worker is removed only after
/// it has been down at this many lookups in a row.
const MAX_STRIKES: u32 = 30;

/// The workers under one name.
pub(crate) struct Discovery {
    cluster: Arc<Cluster>,
    config: RouterConfig,
    name: Discover,
    origin: WorkerOrigin,
    /// The registered workers, each with the number of failed lookups in a row at which it was down.
    workers: BTreeMap<SocketAddr, (Arc<WorkerHandle>, u32)>,
    /// The workers' monitors. Dropping the set ends them.
    watchers: JoinSet<()>,
    found: Gauge,
    failures: Counter,
}

impl Discovery {
    pub fn new(cluster: &Arc<Cluster>, config: &RouterConfig, name: &Discover) -> Self {
        let origin = WorkerOrigin { role: name.role, name: name.name(), is_discovered: true };
        Self {
            cluster: Arc::clone(cluster),
            config: RouterConfig { trust: config.trust.expecting(&name.host), ..config.clone() },
            name: name.clone(),
            workers: BTreeMap::new(),
            watchers: JoinSet::new(),
            found: metrics::gauge!("baton_router_discovered_workers", &origin.labels()),
            failures: metrics::counter!("baton_router_failed_lookups_total", &origin.labels()),
            origin,
        }
    }

    /// Looks the name up at every poll interval. It never returns.
    pub async fn follow(mut self) {
        let mut was_failing = false;
        loop {
            let answer = self.config.resolver.resolve(&self.name.host, self.name.port).await;
            while self.watchers.try_join_next().is_some() {}
            self.workers.retain(|_, (worker, _)| self.cluster.registry().find(worker).is_some());
            match &answer {
                Ok(addresses) => self.apply_lookup(addresses),
                Err(error) => {
                    if !was_failing {
                        tracing::warn!("found no {} worker at {}: {error}", self.name.role, self.name.host);
                    }
                    self.failures.increment(1);
                    self.unlist_dead_workers();
                }
            }
            was_failing = answer.is_err();
            self.found.set(self.workers.len() as f64);
            tokio::time::sleep(self.config.poll_interval).await;
        }
    }

    fn apply_lookup(&mut self, addresses: &[SocketAddr]) {
        // A pod with addresses of both families is one worker.
        let has_v4 = addresses.iter().any(SocketAddr::is_ipv4);
        let mut new: BTreeSet<_> = addresses.iter().filter(|it| it.is_ipv4() == has_v4).collect();
        for (address, (worker, strikes)) in &mut self.workers {
            *strikes = 0;
            self.cluster.edit_registry(|registry| registry.set_listed(worker, new.remove(address)));
        }
        for &address in new {
            match self.link(address) {
                // An address that is still registered under another flag is tried again at the next lookup.
                Ok(link) => {
                    let Some(worker) = self.cluster.admit(link, self.origin.clone()) else { continue };
                    self.watchers.spawn(monitor::watch(Arc::clone(&self.cluster), Arc::clone(&worker)));
                    self.workers.insert(address, (worker, 0));
                }
                Err(why) => tracing::warn!("cannot use {address}, an address of {}: {why}", self.name.host),
            }
        }
    }

    fn link(&self, address: SocketAddr) -> Result<WorkerClient, Box<dyn std::error::Error>> {
        Ok(self.config.link(&format!("{}://{address}", self.name.scheme).parse()?)?)
    }

    fn unlist_dead_workers(&mut self) {
        for (worker, strikes) in self.workers.values_mut() {
            *strikes = if worker.is_down() { *strikes + 1 } else { 0 };
            if *strikes >= MAX_STRIKES {
                self.cluster.edit_registry(|registry| registry.set_listed(worker, false));
            }
        }
    }
}
