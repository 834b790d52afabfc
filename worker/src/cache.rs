//! The flags that say where a worker keeps pages, and for how long.

use std::num::NonZero;

use baton_engine::{
    CanaryMode, EvictionPolicy, HostSize, Location, Policies, PrefetchPolicy, PriorityPolicy, SchedulePolicy,
    TierConfig, WritePolicy,
};
use bytesize::ByteSize;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::gpu::parse_fraction;

const DEFAULT_RATIO: f64 = 2.0;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Cache")]
pub(crate) struct CacheFlags {
    /// Keep pages in an L2 host pool too. Any --hicache flag implies it
    #[arg(long, alias = "enable-hicache")]
    enable_hierarchical_cache: bool,
    /// The size of L2, as a multiple of L1's; 0 is none [default: 2]
    #[arg(long, value_name = "RATIO", value_parser = parse_ratio)]
    hicache_ratio: Option<f64>,
    /// The size of L2, in GB or with a unit (512MiB). Unless it is 0, it overrides the ratio
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| parse_size(text, Some(1e9)))]
    hicache_size: Option<u64>,
    /// When a page is copied to L2 and L3: once computed, once used again, or as it leaves L1 [default: write_through]
    #[arg(long, value_name = "POLICY", value_parser = one_of(&[
        ("write_through", WritePolicy::Through), ("write_through_selective", WritePolicy::Selective), ("write_back", WritePolicy::Back),
    ]))]
    hicache_write_policy: Option<WritePolicy>,
    /// The L3 store, which workers may share: a folder, redis://HOST:PORT, redis+cluster://HOST:PORT,... or s3://BUCKET/PREFIX
    #[arg(long, value_name = "STORE", env = "BATON_HICACHE_STORAGE", hide_env_values = true, value_parser = RedactedLocation)]
    hicache_storage: Option<Location>,
    /// The cap on an L3 folder, with a unit (64MiB) [default: 10GiB]
    #[arg(long, value_name = "SIZE", requires = "hicache_storage", value_parser = |text: &str| parse_size(text, None))]
    hicache_storage_size: Option<u64>,
    /// How long a request waits for L3 [default: timeout]
    #[arg(long, value_name = "POLICY", value_parser = one_of(&[
        ("best_effort", PrefetchPolicy::BestEffort), ("timeout", PrefetchPolicy::Timeout), ("wait_complete", PrefetchPolicy::WaitComplete),
    ]))]
    hicache_storage_prefetch_policy: Option<PrefetchPolicy>,
    /// Which page leaves L1 or L2 first: the least recently used, the least often used, or any used only once
    #[arg(long, value_name = "POLICY", default_value = "lru", value_parser = one_of(&[
        ("lru", EvictionPolicy::Lru), ("lfu", EvictionPolicy::Lfu), ("slru", EvictionPolicy::Slru),
    ]))]
    radix_eviction_policy: EvictionPolicy,
    /// Who runs next: the oldest request, or the one with the longest cached prefix
    #[arg(long, value_name = "POLICY", default_value = "fcfs", value_parser = one_of(&[
        ("fcfs", SchedulePolicy::Fcfs), ("lpm", SchedulePolicy::Lpm),
    ]))]
    schedule_policy: SchedulePolicy,
    /// Honour a request's `priority`: among one tenant's requests, a higher value runs first
    #[arg(long)]
    enable_priority_scheduling: bool,
    /// A lower value runs first, as in vLLM
    #[arg(long)]
    schedule_low_priority_values_first: bool,
    /// A request that has no room preempts one whose priority differs by more than this
    #[arg(long, value_name = "DIFFERENCE", default_value_t = 10)]
    priority_scheduling_preemption_threshold: u32,
    /// Let the cached prefixes of waiting requests age like any other
    #[arg(long)]
    disable_waiting_prefix_refresh: bool,
    /// Reuse a cached prefix to the token, not only in whole pages. Clients of one namespace can then find out each
    /// other's prompts a token at a time
    #[arg(long)]
    enable_partial_page_reuse: bool,
    /// In a model with sliding-window layers, their pool as a share of the other layers' [default: 0.8; 1 if the
    /// model has no others]
    #[arg(long, value_name = "RATIO", value_parser = parse_fraction)]
    pub swa_full_tokens_ratio: Option<f64>,
    /// In a model with recurrent layers, the memory for their states and snapshots, as a multiple of the other layers'
    /// KV [default: 0.9]
    #[arg(long, value_name = "RATIO", value_parser = parse_ratio)]
    pub mamba_full_memory_ratio: Option<f64>,
    /// Tokens between two snapshots of a long sequence's recurrent state [default: as many as have KV of a snapshot's
    /// size, as a power of two from 256 to 8192]
    #[arg(long, value_name = "TOKENS", value_parser = baton_daemon::count(1, 1 << 30).try_map(NonZero::<usize>::try_from))]
    pub mamba_track_interval: Option<NonZero<usize>>,
    /// What to do about a cached page that has gone bad: none and log both drop it, and raise stops the worker. With
    /// none, pages are checked only when they are used
    #[arg(long, value_name = "MODE", default_value = "log", value_parser = one_of(&[
        ("none", CanaryMode::None), ("log", CanaryMode::Log), ("raise", CanaryMode::Raise),
    ]))]
    pub kv_canary: CanaryMode,
    /// Forward passes between two of the canary's sweeps, which check about 4 MiB each; 0 is never
    #[arg(long, value_name = "PASSES", default_value_t = 16)]
    pub kv_canary_sweep_interval: u64,
}

impl CacheFlags {
    pub fn tiers(&self) -> TierConfig {
        let implied = self.hicache_storage.is_some()
            || self.hicache_size.is_some()
            || self.hicache_write_policy.is_some()
            || self.hicache_storage_prefetch_policy.is_some();
        let ratio =
            self.hicache_ratio.unwrap_or(if self.enable_hierarchical_cache || implied { DEFAULT_RATIO } else { 0.0 });
        TierConfig {
            host: self.hicache_size.filter(|&bytes| bytes > 0).map_or(HostSize::Ratio(ratio), HostSize::Bytes),
            storage: self.hicache_storage.clone(),
            storage_bytes: self.hicache_storage_size,
        }
    }

    pub fn policies(&self) -> Policies {
        Policies {
            order: self.schedule_policy,
            priority: self.enable_priority_scheduling.then_some(PriorityPolicy {
                low_values_first: self.schedule_low_priority_values_first,
                preemption_threshold: self.priority_scheduling_preemption_threshold,
            }),
            eviction: self.radix_eviction_policy,
            write: self.hicache_write_policy.unwrap_or_default(),
            prefetch: self.hicache_storage_prefetch_policy.unwrap_or_default(),
            no_refresh: self.disable_waiting_prefix_refresh,
            partial_pages: self.enable_partial_page_reuse,
        }
    }
}

/// Reads a store's address. Clap's own error would quote it, password and all.
#[derive(Clone)]
struct RedactedLocation;

impl TypedValueParser for RedactedLocation {
    type Value = Location;

    fn parse_ref(
        &self,
        _: &clap::Command,
        _: Option<&clap::Arg>,
        text: &std::ffi::OsStr,
    ) -> Result<Location, clap::Error> {
        let refuse =
            |why| clap::Error::raw(clap::error::ErrorKind::InvalidValue, format!("--hicache-storage: {why}\n"));
        let text = text.to_str().ok_or_else(|| refuse("it is not UTF-8".to_owned()))?;
        text.parse::<Location>().map_err(|error| refuse(error.to_string()))
    }
}

fn one_of<T: Copy + Send + Sync + 'static>(choices: &'static [(&'static str, T)]) -> impl TypedValueParser<Value = T> {
    let value_of = |name: String| choices.iter().find(|choice| choice.0 == name).expect("it is a possible value").1;
    PossibleValuesParser::new(choices.iter().map(|choice| choice.0)).map(value_of)
}

fn parse_ratio(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|ratio| (0.0..=1e6).contains(ratio)).ok_or("it must be from 0 to 1000000")
}

/// A number of bytes. A number with no unit counts in units of `bare` bytes. Without `bare` it is refused, since 64
/// could mean anything.
pub(crate) fn parse_size(text: &str, bare: Option<f64>) -> Result<u64, &'static str> {
    let bytes = match text.trim().parse::<f64>() {
        Ok(number) => bare.map(|unit| number * unit),
        Err(_) => text.trim().parse::<ByteSize>().ok().map(|size| size.as_u64() as f64),
    };
    let bytes = bytes.filter(|bytes| (0.0..1e18).contains(bytes));
    bytes.map(|bytes| bytes as u64).ok_or("it must be a size such as 64MiB or 1.5GB")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_with_their_units_and_never_guessed() {
        for (text, bytes) in
            [("64MiB", 64 << 20), ("64 Mi", 64 << 20), ("1.5gb", 1_500_000_000), ("2K", 2000), ("7B", 7)]
        {
            assert_eq!(parse_size(text, None), Ok(bytes), "{text}");
        }
        assert_eq!(parse_size("0.5", Some(1e9)), Ok(500_000_000));
        for text in ["64", "", "MiB", "-1GB", "1XB", "1,5GB", "nanB", "1iB"] {
            assert!(parse_size(text, None).is_err(), "{text}");
        }
    }
}
