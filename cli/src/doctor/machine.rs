//! What can be found out about this machine without changing it.

use std::path::Path;

use baton_kernels::cpu::Isa;
use baton_kernels::cuda;
use baton_transfer::rdma::{self, Port, RdmaOptions, RdmaTransport};
use baton_weight_cache::WeightCache;
use baton_worker::HostMemory;

/// The number of the Linux capability that lifts the limit on locked memory.
const CAP_IPC_LOCK: u32 = 14;

/// Sizes are in bytes, and a limit of `None` is no limit.
pub struct Machine {
    pub cpu: String,
    /// The CPU kernels that can run here, slowest first.
    pub kernels: Vec<Isa>,
    /// Why other paths that the processor has cannot be taken.
    pub kernel_obstacles: Vec<&'static str>,
    pub memory: Option<HostMemory>,
    /// With the bytes that it holds.
    pub weight_cache: Option<(WeightCache, u64)>,
    pub has_nvidia_device: bool,
    /// Each GPU, or why none can be used.
    pub gpus: Result<Vec<String>, String>,
    pub ports: Vec<Port>,
    pub has_rdma_feature: bool,
    pub has_libibverbs: bool,
    /// The ports that a worker would use, or why it would use none.
    pub rdma: Result<Vec<String>, String>,
    pub locked_memory: Option<u64>,
    /// The hard limit, since a server raises its soft one to that.
    pub open_files: Option<u64>,
}

impl Machine {
    pub fn examine(weight_cache: Option<WeightCache>) -> Self {
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        let model = field("/proc/cpuinfo", "model name").unwrap_or_else(|| std::env::consts::ARCH.into());
        let capabilities = field("/proc/self/status", "CapEff").and_then(|bits| u64::from_str_radix(&bits, 16).ok());
        let may_lock_anything = capabilities.is_some_and(|bits| bits >> CAP_IPC_LOCK & 1 == 1);
        let chosen = RdmaTransport::probe(&RdmaOptions::default()).map_err(|error| error.to_string());
        Self {
            cpu: format!("{model}, {threads} usable threads"),
            kernels: Isa::available(),
            kernel_obstacles: Isa::ALL.into_iter().filter_map(Isa::obstacle).collect(),
            memory: HostMemory::read(),
            weight_cache: weight_cache.map(|cache| (cache.clone(), cache.used_bytes().unwrap_or(0))),
            has_nvidia_device: Path::new("/dev/nvidiactl").exists(),
            gpus: gpus(),
            ports: rdma::ports(),
            has_rdma_feature: rdma::IS_BUILT,
            // SAFETY: the library may be loaded at any time.
            has_libibverbs: !unsafe { libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_LAZY) }.is_null(),
            rdma: chosen.map(|ports| ports.iter().map(ToString::to_string).collect()),
            locked_memory: finite(limits(libc::RLIMIT_MEMLOCK as _).rlim_cur).filter(|_| !may_lock_anything),
            open_files: finite(limits(libc::RLIMIT_NOFILE as _).rlim_max),
        }
    }
}

fn gpus() -> Result<Vec<String>, String> {
    let first = cuda::probe(0).map_err(|error| error.to_string())?;
    Ok([first].into_iter().chain((1..).map_while(|ordinal| cuda::probe(ordinal).ok())).collect())
}

/// The value of the first `name: value` line of `file`.
fn field(file: &str, name: &str) -> Option<String> {
    let text = std::fs::read_to_string(file).ok()?;
    let (_, value) = text.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim() == name)?;
    Some(value.trim().to_owned())
}

fn limits(resource: u8) -> libc::rlimit {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: it fills `limit`, or fails and leaves it.
    unsafe { libc::getrlimit(resource.into(), &mut limit) };
    limit
}

fn finite(limit: libc::rlim_t) -> Option<u64> {
    (limit != libc::RLIM_INFINITY).then_some(limit)
}
