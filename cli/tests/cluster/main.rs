//! Tests on real processes, which each test starts on loopback with ports from the system.
//!
//! Most use a tiny random model. `real_model` downloads SmolLM2-135M-Instruct.

mod harness;

mod api_edges;
mod bench_serve;
mod canary;
mod chaos;
mod cores;
mod deferred_sampling;
mod explain;
mod families;
mod flips;
mod gpu;
mod gpu_ranks;
mod grammars;
mod handoff;
mod hints;
mod hints_rig;
mod keys;
mod kv_types;
mod latents;
mod lifecycle;
mod memory;
mod operate;
mod partial_pages;
mod quantization;
mod ranks;
mod ranks_faults;
mod ranks_nodes;
mod ranks_real;
mod ranks_rig;
mod rdma;
mod real_model;
mod redis_cluster;
mod reference;
mod routing;
mod same_bits;
mod sglang;
mod sidecars;
mod snapshots;
mod speculation;
mod storage;
mod storage_faults;
mod storage_rig;
mod survival;
mod survival_rig;
mod tenants;
mod tenants_probe;
mod tiers;
mod top;
mod transfer;
mod transfer_faults;
mod transfer_rig;
mod windows;
