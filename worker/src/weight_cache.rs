//! The flags that say where workers on CPUs keep their packed weights.

use std::path::PathBuf;

use baton_engine::HostMemory;
use baton_weight_cache::WeightCache;

use crate::cache::parse_size;

/// The folder of packed weights that a host's workers share.
#[derive(Clone, Debug, PartialEq, clap::Args)]
pub struct WeightCacheFlags {
    /// Where packed weights are kept, so that CPU workers on one host share them and a restart packs nothing
    /// [default: $XDG_CACHE_HOME/baton/weights, or ~/.cache/baton/weights]
    #[arg(long, value_name = "FOLDER", env = "BATON_WEIGHT_CACHE_DIR")]
    weight_cache_dir: Option<PathBuf>,
    /// The cap on that folder, with a unit (20GiB); 0 keeps none [default: the size of the host's memory]
    #[arg(long, value_name = "SIZE", env = "BATON_WEIGHT_CACHE_SIZE", value_parser = parse_limit)]
    weight_cache_size: Option<u64>,
}

impl WeightCacheFlags {
    /// `None` if it is turned off, or if the user has no home folder.
    pub fn config(&self) -> Option<WeightCache> {
        let folder = self.weight_cache_dir.clone().or_else(|| Some(cache_home()?.join("baton/weights")))?;
        let memory = HostMemory::read();
        let limit = self.weight_cache_size.or(memory.map(|memory| memory.total as u64)).filter(|&limit| limit > 0)?;
        let spare_memory = memory.map_or(0, |memory| memory.available.min(memory.limit()) as u64 / 4);
        Some(WeightCache { folder, limit, spare_memory })
    }
}

fn cache_home() -> Option<PathBuf> {
    let given = std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    given.or_else(|| Some(std::env::home_dir()?.join(".cache")))
}

fn parse_limit(text: &str) -> Result<u64, &'static str> {
    if text == "0" { Ok(0) } else { parse_size(text, None) }
}
