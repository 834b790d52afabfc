//! `baton route`.

use std::net::IpAddr;
use std::sync::Arc;

use baton_router::{Policy, Router, RouterConfig, Url};
use baton_worker::{SecretFlags, TenantFlags};

use crate::client::parse_url;
use crate::{listen, terminal};

#[derive(clap::Args)]
pub struct Args {
    /// A prefill worker; repeat it for more. With none, decode workers compute their own prompts
    #[arg(long, value_name = "URL", value_parser = parse_url)]
    prefill: Vec<Url>,
    /// A decode worker; repeat it for more
    #[arg(long, value_name = "URL", value_parser = parse_url, required = true)]
    decode: Vec<Url>,
    /// How workers are chosen
    #[arg(long, value_enum, default_value_t)]
    policy: PolicyFlag,
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1", value_parser = baton_worker::parse_host)]
    host: IpAddr,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 30000)]
    port: u16,
    #[command(flatten)]
    secret: SecretFlags,
    #[command(flatten)]
    tenants: TenantFlags,
    /// The least severe messages to log; RUST_LOG overrides it
    #[arg(long, value_name = "LEVEL", default_value = "info", ignore_case = true)]
    #[arg(value_parser = ["error", "warn", "warning", "info", "debug", "trace"])]
    log_level: String,
}

/// The names are SGLang's.
#[derive(Clone, Copy, Default, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum PolicyFlag {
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

pub fn run(args: Args) -> anyhow::Result<()> {
    baton_worker::init_logging("router", &args.log_level);
    let tenants = args.tenants.load()?;
    let link_token = args.secret.load()?.link_token();
    let (prefill, decode, policy) = (args.prefill, args.decode, args.policy.into());
    let config = RouterConfig { prefill, decode, policy, link_token, ..RouterConfig::default() };
    listen::block_on(async {
        let end = listen::end_signal()?;
        let (listener, url) = listen::bind(args.host, args.port).await?;
        let router = Arc::new(Router::new(config)?);
        // A server is of use even if nobody reads its stdout.
        let _ = terminal::print(&format!("listening on {url}\n"));
        tokio::select! {
            result = listen::serve(listener, router, tenants) => result,
            () = end => Ok(()),
        }
    })
}
