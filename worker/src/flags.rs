//! A worker's flags. They have SGLang's names and meanings wherever it has the option.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use baton_daemon::{FrontendFlags, LogFlags, SecretFlags, count, parse_host, parse_seconds};
use baton_engine::{Device, EngineConfig, Isa, Timeouts};
use baton_models::Architecture;
use baton_server::Role;
use baton_transfer::ClusterSecret;

use crate::cache::CacheFlags;
use crate::events::EventFlags;
use crate::gpu::GpuFlags;
use crate::handoff::HandoffFlags;
use crate::lora::LoraFlags;
use crate::role::RoleState;
use crate::{ForeignFlags, ModelFlags, RankFlags, RoleSettings, SpeculationFlags, WeightCacheFlags};

/// Every flag of a worker, in either role.
#[derive(Clone, Debug, clap::Args)]
pub struct WorkerFlags {
    #[command(flatten)]
    #[allow(missing_docs, reason = "a doc comment would become the command's help")]
    pub model: ModelFlags,
    #[command(flatten)]
    pub(crate) lora: LoraFlags,
    #[command(flatten)]
    weight_cache: WeightCacheFlags,

    /// The address to bind
    #[arg(long, default_value = "127.0.0.1", value_parser = parse_host)]
    pub host: IpAddr,
    /// The HTTP port; 0 takes a free one
    #[arg(long, default_value_t = 30000)]
    pub port: u16,
    #[command(flatten)]
    #[allow(missing_docs, reason = "a doc comment would become the command's help")]
    pub secret: SecretFlags,
    #[command(flatten)]
    #[allow(missing_docs, reason = "a doc comment would become the command's help")]
    pub frontend: FrontendFlags,
    #[command(flatten)]
    #[allow(missing_docs, reason = "a doc comment would become the command's help")]
    pub log: LogFlags,

    /// Where to compute; auto takes a GPU if the machine has one
    #[arg(long, value_enum, default_value_t = DeviceFlag::Auto, help_heading = "Compute")]
    device: DeviceFlag,
    /// Compute threads on the CPU, for each rank [default: the cores that other busy workers leave]
    #[arg(long, value_parser = count(1, 1024), help_heading = "Compute")]
    pub threads: Option<usize>,
    /// The file through which workers share the cores [default: one for each user, in /dev/shm]
    #[arg(long, value_name = "FILE", help_heading = "Compute")]
    core_table: Option<PathBuf>,
    /// The CPU kernels: portable, neon, avx2, avxvnni, avx512, avx512bf16 or amx. All give the same bits
    /// [default: the fastest]
    #[arg(long, value_name = "KIND", help_heading = "Compute")]
    cpu_kernels: Option<Isa>,

    /// Tokens in a KV page [default: 16]
    #[arg(long, alias = "block-size", value_name = "TOKENS", value_parser = count(1, 4096), help_heading = "Scheduling")]
    page_size: Option<usize>,
    /// The size of the KV pool [default: 2 GiB or one context, within a quarter of the memory; on a GPU, see
    /// --mem-fraction-static]
    #[arg(long, value_name = "TOKENS", value_parser = count(1, 1 << 30), help_heading = "Scheduling")]
    max_total_tokens: Option<usize>,
    /// Requests that hold pages at once [default: 64; on a GPU, 256]
    #[arg(long, alias = "max-num-seqs", value_name = "COUNT", value_parser = count(1, 4096), help_heading = "Scheduling")]
    max_running_requests: Option<usize>,
    /// Requests that may wait beyond those; more get a 429
    #[arg(long, value_name = "COUNT", default_value_t = 4096, value_parser = count(0, 1 << 20), help_heading = "Scheduling")]
    max_queued_requests: usize,
    /// Prompt tokens in one step; -1 is a whole context [default: 512; on a GPU, 4096]
    #[arg(long, value_name = "TOKENS", allow_negative_numbers = true, value_parser = parse_chunk, help_heading = "Scheduling")]
    chunked_prefill_size: Option<usize>,
    /// Steps that may be issued before the first has finished [default: --pp-size; on a GPU, one more]
    #[arg(long, value_name = "COUNT", value_parser = count(1, 1024), help_heading = "Scheduling")]
    steps_in_flight: Option<usize>,
    /// How long a step may go with no rank computing, before the worker says that it is unhealthy
    #[arg(long, value_name = "SECONDS", default_value = "3", env = "BATON_STALL_TIMEOUT", help_heading = "Scheduling")]
    #[arg(value_parser = parse_timeout)]
    stall_timeout: Duration,
    /// How long a step may go with no rank finishing a layer, before the worker ends
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = parse_timeout, help_heading = "Scheduling")]
    watchdog_timeout: Duration,

    #[command(flatten)]
    #[allow(missing_docs, reason = "a doc comment would become the command's help")]
    pub speculation: SpeculationFlags,
    #[command(flatten)]
    #[allow(missing_docs, reason = "a doc comment would become the command's help")]
    pub ranks: RankFlags,
    #[command(flatten)]
    pub(crate) cache: CacheFlags,
    #[command(flatten)]
    pub(crate) events: EventFlags,
    #[command(flatten)]
    gpu: GpuFlags,
    #[command(flatten)]
    pub(crate) handoff: HandoffFlags,
    #[command(flatten)]
    #[allow(missing_docs, reason = "a doc comment would become the command's help")]
    pub foreign: ForeignFlags,

    /// End when standard input closes, as it does when the parent dies
    #[arg(long, hide = true)]
    pub(crate) exit_with_stdin: bool,
    /// How many workers on this host hold the same weights
    #[arg(long, hide = true, default_value_t = 1, value_parser = count(1, 1024))]
    copies: usize,
    /// In how many ways they pack them
    #[arg(long, hide = true, default_value_t = 1, value_parser = count(1, 1024))]
    layouts: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
enum DeviceFlag {
    Auto,
    Cpu,
    Cuda,
}

impl WorkerFlags {
    /// The flags that name a file of settings, and their paths.
    pub fn files(&mut self) -> impl Iterator<Item = (&'static str, &mut PathBuf)> {
        let files = [
            ("cluster-secret-file", &mut self.secret.cluster_secret_file),
            ("tenants", &mut self.frontend.tenants),
            ("chat-template", &mut self.model.chat_template),
        ];
        files.into_iter().filter_map(|(name, path)| Some((name, path.as_mut()?)))
    }

    /// Whether a worker with `other` would load the same model on the same kind of device.
    pub fn loads_same_weights(&self, other: &Self) -> bool {
        (&self.model.model_path, &self.model.quantization, self.device)
            == (&other.model.model_path, &other.model.quantization, other.device)
    }

    /// Whether a worker with `other` would map the same files of packed weights, if it loaded the same model.
    pub fn packs_alike(&self, other: &Self) -> bool {
        (self.ranks.sizes(), self.cpu_kernels, &self.weight_cache)
            == (other.ranks.sizes(), other.cpu_kernels, &other.weight_cache)
    }

    /// Where the model's files are. If they must be downloaded, a model that would not fit is refused first.
    pub async fn locate_model(&self, role: Role) -> anyhow::Result<PathBuf> {
        let ModelFlags { model_path, quantization, .. } = &self.model;
        if baton_checkpoint::locate_offline(model_path).await.is_none() {
            let model = baton_models::locate_architecture(model_path).await?.quantized(quantization.name.as_deref())?;
            let model = model.with_kv_type(self.model.kv_cache_dtype);
            let role = RoleSettings { role, control_port: 0 };
            baton_engine::check_fit(
                &model,
                &self.engine_config(&role, &model, PathBuf::new(), ClusterSecret::new(""))?,
            )?;
        }
        Ok(baton_models::locate(model_path).await?)
    }

    pub(crate) fn engine_config(
        &self,
        role: &RoleSettings,
        model: &Architecture,
        folder: PathBuf,
        secret: ClusterSecret,
    ) -> anyhow::Result<EngineConfig> {
        let (ranks, limit) = (self.ranks.config()?, model.config().context_length);
        let context_length = self.model.context_length.unwrap_or(limit);
        ensure!(context_length <= limit, "--context-length {context_length} is more than the model's {limit} tokens");
        let (steps, most) = (self.steps_in_flight.unwrap_or(1), ranks.pp + 1);
        ensure!(steps <= most, "--steps-in-flight {steps} is too many: with --pp-size {} the most is {most}", ranks.pp);
        Ok(EngineConfig {
            folder,
            quantization: self.model.quantization.name.clone(),
            weight_version: self.model.weight_version.clone(),
            ranks,
            copies: self.copies,
            layouts: self.layouts,
            weight_cache: self.weight_cache.config(),
            device: match self.device {
                DeviceFlag::Auto => Device::Auto,
                DeviceFlag::Cpu => Device::Cpu,
                DeviceFlag::Cuda => Device::Cuda,
            },
            threads: self.threads,
            core_table: self.core_table.clone(),
            isa: self.cpu_kernels,
            gpu: self.gpu.config(),
            context_length,
            page_tokens: self.page_size,
            pool_tokens: self.max_total_tokens,
            window_ratio: self.cache.swa_full_tokens_ratio,
            snapshot_ratio: self.cache.mamba_full_memory_ratio,
            snapshot_interval: self.cache.mamba_track_interval.map(usize::from),
            tiers: self.cache.tiers(),
            policies: self.cache.policies(),
            canary: self.cache.kv_canary,
            sweep_interval: self.cache.kv_canary_sweep_interval,
            max_running: self.max_running_requests,
            max_queued: self.max_queued_requests,
            chunk_tokens: self.chunked_prefill_size,
            steps_in_flight: self.steps_in_flight,
            drafts: self.speculation.config(),
            intake: RoleState::new(role.role).intake(),
            timeouts: Timeouts { stall: self.stall_timeout, watchdog: self.watchdog_timeout },
            min_handoff_tokens: self.handoff.disaggregation_min_tokens,
            peers: self.handoff.peer_config(self.host, role, secret),
        })
    }
}

/// A timeout of at least a second, because ranks report progress only twice a second.
fn parse_timeout(text: &str) -> Result<Duration, String> {
    parse_seconds(text)
        .ok()
        .filter(|time| time.as_secs() >= 1)
        .ok_or_else(|| "it must be a number of seconds, with no unit, from 1 to 86400".into())
}

fn parse_chunk(text: &str) -> Result<usize, String> {
    match text.parse() {
        _ if text == "-1" => Ok(usize::MAX),
        Ok(tokens) if tokens > 0 => Ok(tokens),
        _ => Err("it must be a positive number of tokens, or -1".into()),
    }
}
