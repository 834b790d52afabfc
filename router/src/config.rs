//! A router's settings.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use baton_server::{Keys, LinkError, Role, Trust, WorkerClient};
use reqwest::Url;

use crate::dns::SystemResolver;
use crate::worker::WorkerOrigin;
use crate::{Discover, HandoffPolicy, Policy, Resolver};

/// The cluster that a router serves.
#[derive(Clone)]
pub struct RouterConfig {
    /// Prefill workers. With none, decode workers compute their own prompts.
    pub prefill: Vec<Url>,
    /// Decode workers: at least one, unless they are discovered.
    pub decode: Vec<Url>,
    /// DNS names whose addresses are workers too.
    pub discover: Vec<Discover>,
    /// What looks those names up. The default is the system's resolver.
    pub resolver: Arc<dyn Resolver>,
    /// How workers are chosen.
    pub policy: Policy,
    /// When prompts are handed off.
    pub handoff: HandoffPolicy,
    /// Whether workers are switched between roles as the load changes.
    pub auto_roles: bool,
    /// What the workers were given as [`baton_server::Options::link_token`].
    pub link_token: String,
    /// A second link token, which some workers may have in place of the first.
    pub other_link_token: Option<String>,
    /// The API keys of the router's frontend. A worker refuses a router that lacks a kind of key that the worker has.
    pub keys: Keys,
    /// What checks the certificates of workers whose URLs start with `https`.
    pub trust: Trust,
    /// How often a healthy worker is asked for its status, and a name is looked up.
    pub poll_interval: Duration,
    /// How long a worker has to accept a connection or to give its status.
    pub deadline: Duration,
    /// How long a request that has lost its worker waits for another.
    pub worker_wait: Duration,
}

impl Default for RouterConfig {
    fn default() -> Self {
        Self {
            prefill: Vec::new(),
            decode: Vec::new(),
            discover: Vec::new(),
            resolver: Arc::new(SystemResolver),
            policy: Policy::default(),
            handoff: HandoffPolicy::default(),
            auto_roles: false,
            link_token: String::new(),
            other_link_token: None,
            keys: Keys::default(),
            trust: Trust::default(),
            poll_interval: Duration::from_secs(1),
            deadline: Duration::from_secs(3),
            worker_wait: Duration::from_secs(30),
        }
    }
}

/// A [`RouterConfig`] that cannot work.
#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    /// There is no decode worker, so nothing could generate.
    #[error("a router needs at least one --decode URL, or --discover decode=HOST:PORT")]
    NoDecodeWorker,
    /// One name is given twice. All the workers under a name must have one role.
    #[error("--discover is given {0} twice; each role needs a name or a port of its own")]
    DiscoveredTwice(String),
    /// One worker's URL is at fault.
    #[error("--{role} {url}: {why}")]
    WorkerHandle {
        /// The list that it is in.
        role: Role,
        /// The URL, without any password.
        url: String,
        /// What is wrong with it.
        why: String,
    },
}

impl RouterConfig {
    pub(crate) fn link(&self, url: &Url) -> Result<WorkerClient, LinkError> {
        let link = WorkerClient::trusting(&self.trust, url, &self.link_token, self.deadline)?.with_keys(&self.keys);
        Ok(self.other_link_token.iter().fold(link, |link, token| link.with_token(token)))
    }

    /// A link to a URL that an operator gave, or what is wrong with it.
    pub(crate) fn checked_link(&self, url: &Url) -> Result<WorkerClient, String> {
        let extras = url.password().or(url.query()).or(url.fragment()).is_some() || !url.username().is_empty();
        if !matches!(url.scheme(), "http" | "https") || extras {
            return Err("a worker's URL has the form http://HOST:PORT or https://HOST:PORT".into());
        }
        self.link(url).map_err(|error| error.to_string())
    }

    /// A link to each given worker, prefill workers first.
    pub(crate) fn links(&self) -> Result<Vec<(WorkerOrigin, WorkerClient)>, ConfigError> {
        if self.decode.is_empty() && self.discover.iter().all(|it| it.role != Role::Decode) {
            return Err(ConfigError::NoDecodeWorker);
        }
        let mut names = HashSet::new();
        if let Some(name) = self.discover.iter().map(Discover::name).find(|name| !names.insert(name.clone())) {
            return Err(ConfigError::DiscoveredTwice(name));
        }
        let prefill = self.prefill.iter().map(|url| (Role::Prefill, url));
        let mut links: Vec<(WorkerOrigin, WorkerClient)> = Vec::new();
        for (role, url) in prefill.chain(self.decode.iter().map(|url| (Role::Decode, url))) {
            let mut shown = url.clone();
            shown.set_password(None).ok();
            let refuse = |why: &str| ConfigError::WorkerHandle { role, url: shown.to_string(), why: why.to_owned() };
            let link = self.checked_link(url).map_err(|why| refuse(&why))?;
            if links.iter().any(|(_, other)| other.url() == link.url()) {
                return Err(refuse("this worker is given twice"));
            }
            links.push((WorkerOrigin { role, name: link.url().to_owned(), is_discovered: false }, link));
        }
        Ok(links)
    }
}
