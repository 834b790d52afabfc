//! Why an engine cannot start, or cannot load further weights.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use baton_checkpoint::CheckpointError;
use baton_kernels::BackendError;
use baton_transfer::Mismatch;

/// Why an engine cannot start, or cannot load further weights.
#[derive(Debug, thiserror::Error)]
pub enum EngineError {
    /// The model cannot be read.
    #[error(transparent)]
    Checkpoint(#[from] CheckpointError),
    /// A checkpoint or an adapter was being written.
    #[error("the files at {0:?} changed while they were read; ask again once they are written")]
    StillChanging(PathBuf),
    /// The model cannot be divided among so many ranks.
    #[error(transparent)]
    Split(#[from] baton_program::SplitError),
    /// The device cannot run the model.
    #[error(transparent)]
    Backend(#[from] BackendError),
    /// The device cannot run the draft model.
    #[error("cannot load the draft model: {0}")]
    Drafter(BackendError),
    /// The L3 store is misconfigured, so a retry cannot help.
    #[error("--hicache-storage: {0}")]
    Storage(#[from] baton_storage::StorageError),
    /// The pool is too small to hold anything.
    #[error("--max-total-tokens {pool_tokens} is less than one page of {page_tokens} tokens")]
    EmptyPool {
        /// The requested pool size.
        pool_tokens: usize,
        /// The requested page size.
        page_tokens: usize,
    },
    /// The weights are larger than the memory. The text has the sizes, and a split that would fit.
    #[error("the model does not fit in memory: {0}")]
    TooLarge(String),
    /// The weights leave no room for a page.
    #[error(
        "the weights take {weights_mib} MiB and leave no room for KV: the GPU has {total_mib} MiB, {free_mib} MiB of it \
         free, and --mem-fraction-static is {fraction:.2}"
    )]
    #[allow(missing_docs, reason = "the message says what the fields are")]
    NoRoomOnGpu { weights_mib: usize, total_mib: usize, free_mib: usize, fraction: f64 },
    /// A port cannot be bound.
    #[error("cannot listen on {address} for {purpose}: {cause}")]
    Listen {
        /// What the port is for.
        purpose: &'static str,
        /// The requested address.
        address: SocketAddr,
        /// The operating system's error.
        cause: std::io::Error,
    },
    /// Another rank cannot be reached.
    #[error("cannot connect to rank {rank} at {address}: {cause}")]
    #[allow(missing_docs, reason = "the message says what the fields are")]
    RankUnreachable { rank: usize, address: SocketAddr, cause: std::io::Error },
    /// A rank did not connect in time.
    #[error(
        "rank {rank}, of --node-rank {node}, did not connect to {address} within --dist-timeout ({dist_timeout:?})"
    )]
    #[allow(missing_docs, reason = "the message says what the fields are")]
    RankAbsent { rank: usize, node: usize, address: SocketAddr, dist_timeout: Duration },
    /// A rank has other weights or settings than the leader.
    #[error("rank {rank} differs from the leader in {}", .mismatch.differences())]
    #[allow(missing_docs, reason = "the message says what the fields are")]
    RankMismatch { rank: usize, mismatch: Mismatch },
    /// Two processes have the same rank.
    #[error("two processes say that they are rank {0}; give each host its own --node-rank")]
    DuplicateRank(usize),
    /// The transport that was asked for cannot work here.
    #[error(transparent)]
    Transport(#[from] baton_transfer::StartError),
}
