//! `baton route`.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use baton_daemon::{FrontendFlags, LogFlags, SecretFlags, Shutdown};
use baton_router::{Discover, HandoffPolicy, Policy, Router, RouterConfig, Url};
use baton_server::Keys;

use crate::client::{TrustFlag, parse_url};
use crate::{listen, terminal};

#[derive(clap::Args)]
#[command(arg = baton_daemon::config_flag())]
pub struct Args {
    /// A prefill worker; repeat it for more. With none, decode workers compute their own prompts
    #[arg(long, value_name = "URL", value_parser = parse_url)]
    prefill: Vec<Url>,
    /// A decode worker; repeat it for more
    #[arg(long, value_name = "URL", value_parser = parse_url, required_unless_present = "discover")]
    #[arg(alias = "worker-urls", num_args = 1..)]
    decode: Vec<Url>,
    /// Workers at every address of a DNS name, followed as they come and go: prefill=HOST:PORT or decode=HOST:PORT.
    /// Repeat it for more, and write https://HOST:PORT for workers with TLS
    #[arg(long, value_name = "ROLE=HOST:PORT")]
    discover: Vec<Discover>,
    #[command(flatten)]
    trust: TrustFlag,
    /// sglang-router's switch. Prefill workers are used whenever there are any
    #[arg(long = "pd-disaggregation", hide = true)]
    _pd_disaggregation: bool,
    /// The ports that sglang-router takes after each --prefill URL. Workers report their own
    #[arg(value_name = "BOOTSTRAP_PORT", hide = true, value_parser = parse_bootstrap_port)]
    _bootstrap_ports: Vec<Option<u16>>,
    #[command(flatten)]
    router: RouterFlags,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1", value_parser = baton_daemon::parse_host)]
    host: IpAddr,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 30000)]
    port: u16,
    #[command(flatten)]
    secret: SecretFlags,
    #[command(flatten)]
    frontend: FrontendFlags,
    #[command(flatten)]
    log: LogFlags,
}

fn parse_bootstrap_port(text: &str) -> Result<Option<u16>, &'static str> {
    let port = (!text.eq_ignore_ascii_case("none")).then(|| text.parse());
    port.transpose().map_err(|_| "each worker's URL needs a --prefill or a --decode before it")
}

/// What `route` and `up` share.
#[derive(clap::Args)]
pub struct RouterFlags {
    /// How the router chooses workers
    #[arg(long, value_enum, default_value_t)]
    policy: PolicyFlag,
    /// When a prefill worker computes a prompt
    #[arg(long, value_enum, value_name = "WHEN", default_value_t, env = "BATON_HANDOFF")]
    handoff: HandoffFlag,
    /// Switch workers between prefill and decode as the load changes
    #[arg(long)]
    auto_roles: bool,
    /// How long a request that has lost its worker waits for another, if none is up
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = baton_daemon::parse_seconds)]
    worker_wait_timeout: Duration,
}

impl RouterFlags {
    /// The router's settings, with no workers yet.
    pub fn config(&self, link_token: String, keys: Keys) -> RouterConfig {
        let (policy, worker_wait) = (self.policy.into(), self.worker_wait_timeout);
        let (handoff, auto_roles) = (self.handoff.into(), self.auto_roles);
        RouterConfig { policy, handoff, auto_roles, worker_wait, link_token, keys, ..RouterConfig::default() }
    }
}

/// The names are SGLang's.
#[derive(Clone, Copy, Default, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
enum PolicyFlag {
    #[default]
    CacheAware,
    RoundRobin,
}

impl From<PolicyFlag> for Policy {
    fn from(flag: PolicyFlag) -> Self {
        match flag {
            PolicyFlag::CacheAware => Self::CacheAware,
            PolicyFlag::RoundRobin => Self::RoundRobin,
        }
    }
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum HandoffFlag {
    /// When measured costs say that it pays
    #[default]
    Auto,
    /// Whenever the decode worker lacks a page or more of it
    Always,
}

impl From<HandoffFlag> for HandoffPolicy {
    fn from(flag: HandoffFlag) -> Self {
        match flag {
            HandoffFlag::Auto => Self::Auto,
            HandoffFlag::Always => Self::Always,
        }
    }
}

pub fn run(args: Args) -> anyhow::Result<()> {
    args.log.install("router");
    let given = args.secret.load()?;
    SecretFlags::check_host(&given, args.host)?;
    let options = args.frontend.options(args.host)?;
    // A worker with no keys and no secret lets any local program name any namespace, so it cannot hold tenants' pages.
    let other_link_token = (given.is_empty() && options.keys.tenants.is_none()).then(|| given.link_token());
    let config = args.router.config(SecretFlags::for_keys(&options.keys, given).link_token(), options.keys.clone());
    let (prefill, decode, discover) = (args.prefill, args.decode, args.discover);
    let config = RouterConfig { prefill, decode, discover, other_link_token, trust: args.trust.load()?, ..config };
    listen::block_on(async {
        let shutdown = Shutdown::catch(args.frontend.drain_timeout)?;
        let (listener, url) = listen::bind(options.scheme(), args.host, args.port).await?;
        let router = Arc::new(Router::new(config)?);
        // A closed stdout is not an error for a server.
        let _ = terminal::print(&format!("listening on {url}\n"));
        listen::serve(listener, router, options, &shutdown).await;
        Ok(())
    })
}
