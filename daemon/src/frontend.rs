//! The flags of the HTTP frontend, which routers and workers share.

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use baton_budget::{Budget, Limits};
use baton_server::{AllowedHost, AllowedOrigin, ApiKey, ClientLimits, Keys, Options, Origins, ServerTls, Traces};

use crate::host::{host_name, raise_descriptor_limit};
use crate::{count, parse_seconds, tenants};

/// Descriptors that are left for files, peers and stores.
const SPARE_DESCRIPTORS: u64 = 256;

/// Who may call, and what a caller may hold.
#[derive(Clone, Debug, clap::Args)]
pub struct FrontendFlags {
    /// The key that clients must send. The variable keeps it out of the list of processes
    #[arg(long, value_name = "KEY", env = "BATON_SERVER_API_KEY", hide_env_values = true, allow_hyphen_values = true)]
    api_key: Option<String>,
    /// File of `TENANT KEY` lines, and of tenants' limits. Requests then need one of its API keys, and tenants never share cached pages
    #[arg(long, value_name = "FILE")]
    pub tenants: Option<PathBuf>,
    /// The only key that may flush, verify, drain or switch a role. The variable keeps it out of the list of processes
    #[arg(long, value_name = "KEY", env = "BATON_ADMIN_API_KEY", hide_env_values = true, allow_hyphen_values = true)]
    admin_api_key: Option<String>,
    /// Serve HTTPS with this PEM chain of certificates. It and the key are read again when they change
    #[arg(long, value_name = "FILE")]
    ssl_certfile: Option<PathBuf>,
    /// The certificate's private key [default: the one in --ssl-certfile]
    #[arg(long, value_name = "FILE", requires = "ssl_certfile")]
    ssl_keyfile: Option<PathBuf>,
    /// Send an OpenTelemetry trace of each request
    #[arg(long)]
    enable_trace: bool,
    /// The collector: HOST:PORT for gRPC, or http://HOST:PORT/v1/traces. It implies --enable-trace [default:
    /// OTEL_EXPORTER_OTLP_ENDPOINT, or localhost:4317]
    #[arg(long, value_name = "ENDPOINT")]
    otlp_traces_endpoint: Option<String>,
    /// The web pages that may call the API, such as http://localhost:5173; * is any [default: none]
    #[arg(long, value_name = "ORIGIN", num_args = 1.., value_delimiter = ',')]
    cors_allowed_origins: Vec<AllowedOrigin>,
    /// Names that the server answers to beside addresses, localhost and this machine's, such as a reverse proxy's;
    /// *.DOMAIN and * work too [default: on loopback none, otherwise any]
    #[arg(long, value_name = "NAME", num_args = 1.., value_delimiter = ',')]
    allowed_hosts: Vec<AllowedHost>,
    /// Give /metrics under SGLang's names too. Baton's own are always there
    #[arg(long)]
    enable_metrics: bool,
    /// Answers in progress at this HTTP port, with each of `n` samples counted; more get a 429 [default: 16384, within
    /// the limit on descriptors]
    #[arg(long, value_name = "COUNT", value_parser = count(1, 1 << 20))]
    max_concurrent_requests: Option<usize>,
    /// Memory for logprobs and other output that wait for their clients, in MiB. A client past its share gets a 429
    #[arg(long, value_name = "MIB", default_value_t = Limits::default().reply_bytes >> 20, value_parser = count(1, 1 << 20))]
    reply_buffer_size: usize,
    /// Memory in each worker for the responses that `previous_response_id` names, in MiB; 0 stores none
    #[arg(long, value_name = "MIB", default_value_t = ClientLimits::default().stored_response_bytes >> 20)]
    #[arg(value_parser = count(0, 1 << 20))]
    response_store_size: usize,
    /// Each event of a /generate stream has only what is new, and not everything so far
    #[arg(long)]
    incremental_streaming_output: bool,
    /// How long a client may leave a connection idle, or a reply unread
    #[arg(long, value_name = "SECONDS", default_value = "75", value_parser = parse_seconds)]
    client_timeout: Duration,
    /// How long work in progress has to finish or move after SIGTERM
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = parse_seconds)]
    pub drain_timeout: Duration,
}

impl FrontendFlags {
    /// The server's options. This reads the files that the flags name, and raises the limit on descriptors as far as it
    /// may. `host` is the address that the server binds.
    pub fn options(&self, host: IpAddr) -> anyhow::Result<Options> {
        // A third each for idle clients, busy ones, and a router's connections to its workers.
        let room = (raise_descriptor_limit().saturating_sub(SPARE_DESCRIPTORS) / 3).max(SPARE_DESCRIPTORS) as usize;
        let ClientLimits { choices, idle, .. } = ClientLimits::default();
        let choices = self.max_concurrent_requests.unwrap_or(choices.min(room));
        let limits = ClientLimits {
            choices,
            idle: idle.min(room),
            client_timeout: self.client_timeout,
            stored_response_bytes: self.response_store_size << 20,
        };
        let tls = self.ssl_certfile.as_deref().map(|chain| ServerTls::load(chain, self.ssl_keyfile.as_deref()));
        let endpoint = self.otlp_traces_endpoint.as_deref();
        let traces = (self.enable_trace || endpoint.is_some()).then(|| Traces::start(endpoint));
        Ok(Options {
            tls: tls.transpose().map_err(|why| anyhow!("cannot use --ssl-certfile and --ssl-keyfile: {why}"))?,
            traces: traces.transpose().map_err(|why| anyhow!("cannot send traces: {why}"))?,
            keys: self.keys(host)?,
            origins: Origins {
                pages: self.cors_allowed_origins.clone(),
                hosts: self.allowed_hosts.clone(),
                own_name: host_name().unwrap_or_default(),
            },
            limits,
            budget: Budget::new(Limits { reply_bytes: self.reply_buffer_size << 20, ..Limits::default() }),
            sglang_metrics: self.enable_metrics,
            incremental_streaming: self.incremental_streaming_output,
            ..Options::default()
        })
    }

    fn keys(&self, host: IpAddr) -> anyhow::Result<Keys> {
        let tenants = self.tenants.as_deref().map(tenants::load).transpose()?.map(Arc::new);
        let read = |flag: &str, key: &Option<String>| {
            let Some(key) = key.as_deref().map(str::trim) else { return Ok(None) };
            let is_shared = tenants.as_ref().is_some_and(|tenants| tenants.owner(key.as_bytes()).is_some());
            ensure!(!is_shared, "the {flag} is a tenant's key too");
            let usable = ApiKey::new(key)
                .with_context(|| format!("the {flag} must be 1 to 512 visible ASCII characters, with no space"))?;
            if key.len() < ApiKey::MIN_SAFE_LENGTH {
                let fault = format!("the {flag} is short enough to guess; `openssl rand -hex 32` makes a good one");
                ensure!(
                    host.is_loopback(),
                    "--host {host} needs keys of {} characters: {fault}",
                    ApiKey::MIN_SAFE_LENGTH
                );
                tracing::warn!("{fault}");
            }
            Ok(Some(usable))
        };
        Ok(Keys {
            api: read("--api-key", &self.api_key)?,
            admin: read("--admin-api-key", &self.admin_api_key)?,
            tenants,
        })
    }
}
