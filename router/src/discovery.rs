//! Keeps the roster true to a DNS name that has an address for each worker, as a headless service does.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;
use std::str::FromStr;
use std::sync::Arc;

use baton_server::{Link, Role, async_trait};
use metrics::{Counter, Gauge};
use tokio::task::JoinSet;

use crate::RouterConfig;
use crate::cluster::Cluster;
use crate::worker::{Origin, Worker};

/// A name with no record fails just as a broken DNS server does. So while lookups fail, a worker is taken to have gone
/// only once it has been down at this many in a row.
const STRIKES: u32 = 30;

/// Where workers of one role are found. As text it is `ROLE=HOST:PORT`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Discover {
    /// The role that they start in.
    pub role: Role,
    /// A name with an address for each.
    pub host: String,
    /// Their HTTP port.
    pub port: u16,
}

impl Discover {
    pub(crate) fn name(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }
}

impl FromStr for Discover {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (role, name) = match text.split_once('=') {
            Some(("prefill", name)) => (Role::Prefill, name),
            Some(("decode", name)) => (Role::Decode, name),
            _ => return Err("it must be prefill=HOST:PORT or decode=HOST:PORT"),
        };
        let (host, port) = name.rsplit_once(':').ok_or("it needs the workers' port, as in decode=HOST:30000")?;
        if host.is_empty() || !host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte)) {
            return Err("HOST must be a DNS name, with no scheme");
        }
        let port = port.parse().ok().filter(|&port| port != 0).ok_or("PORT must be a number from 1 to 65535")?;
        Ok(Self { role, host: host.to_ascii_lowercase(), port })
    }
}

/// Looks names up.
#[async_trait]
pub trait Resolver: Send + Sync {
    /// The addresses of `host`, with `port`.
    async fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>>;
}

pub(crate) struct SystemResolver;

#[async_trait]
impl Resolver for SystemResolver {
    async fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        Ok(tokio::net::lookup_host((host, port)).await?.collect())
    }
}

/// The workers under one name.
pub(crate) struct Discovery {
    cluster: Arc<Cluster>,
    config: RouterConfig,
    name: Discover,
    origin: Origin,
    /// Those that are in the roster, each with its strikes.
    workers: BTreeMap<SocketAddr, (Arc<Worker>, u32)>,
    /// Dropping it ends them.
    watchers: JoinSet<()>,
    found: Gauge,
    failures: Counter,
}

impl Discovery {
    pub fn new(cluster: &Arc<Cluster>, config: &RouterConfig, name: &Discover) -> Self {
        let origin = Origin { role: name.role, name: name.name() };
        Self {
            cluster: Arc::clone(cluster),
            config: config.clone(),
            name: name.clone(),
            workers: BTreeMap::new(),
            watchers: JoinSet::new(),
            found: metrics::gauge!("baton_router_discovered_workers", &origin.labels()),
            failures: metrics::counter!("baton_router_failed_lookups_total", &origin.labels()),
            origin,
        }
    }

    /// For ever.
    pub async fn follow(mut self) {
        let mut was_failing = false;
        loop {
            let answer = self.config.resolver.resolve(&self.name.host, self.name.port).await;
            while self.watchers.try_join_next().is_some() {}
            self.workers.retain(|_, (worker, _)| self.cluster.roster().find(worker).is_some());
            match &answer {
                Ok(addresses) => self.take_in(addresses),
                Err(error) => {
                    if !was_failing {
                        tracing::warn!("found no {} worker at {}: {error}", self.name.role, self.name.host);
                    }
                    self.failures.increment(1);
                    self.give_up_on_the_dead();
                }
            }
            was_failing = answer.is_err();
            self.found.set(self.workers.len() as f64);
            tokio::time::sleep(self.config.poll_interval).await;
        }
    }

    fn take_in(&mut self, addresses: &[SocketAddr]) {
        // A pod with addresses of both families is one worker.
        let has_v4 = addresses.iter().any(SocketAddr::is_ipv4);
        let mut new: BTreeSet<_> = addresses.iter().filter(|it| it.is_ipv4() == has_v4).collect();
        for (address, (worker, strikes)) in &mut self.workers {
            *strikes = 0;
            self.cluster.edit_roster(|roster| roster.list(worker, new.remove(address)));
        }
        for &address in new {
            match self.link(address) {
                // An address that is still another flag's worker is tried again at the next lookup.
                Ok(link) => {
                    let Some(worker) = self.cluster.admit(link, self.origin.clone()) else { continue };
                    self.watchers.spawn(Arc::clone(&self.cluster).watch(Arc::clone(&worker)));
                    self.workers.insert(address, (worker, 0));
                }
                Err(why) => tracing::warn!("cannot use {address}, an address of {}: {why}", self.name.host),
            }
        }
    }

    fn link(&self, address: SocketAddr) -> Result<Link, Box<dyn std::error::Error>> {
        Ok(self.config.link(&format!("http://{address}").parse()?)?)
    }

    fn give_up_on_the_dead(&mut self) {
        for (worker, strikes) in self.workers.values_mut() {
            *strikes = if worker.is_down() { *strikes + 1 } else { 0 };
            if *strikes >= STRIKES {
                self.cluster.edit_roster(|roster| roster.list(worker, false));
            }
        }
    }
}
