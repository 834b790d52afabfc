//! The prefill worker that a router names, and the decode worker's check of a router that would rather not use it.
//!
//! A router does not see another router's requests, and its index may promise more of a prompt than a worker can reuse.
//! The worker knows both, so it has the last word on whether a long prompt may be computed beside running answers.

use std::net::SocketAddr;

use baton_request::Request;

use crate::{CachedPrefixes, Service};

/// What a router tells a decode worker about its prefill worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handoff {
    /// The prefill worker's control address.
    pub prefill: SocketAddr,
    /// If this is set, the decode worker computes the prompt itself, unless it has other requests and lacks more tokens
    /// than this.
    pub local_limit: Option<usize>,
}

/// Whether the worker has no other request, or lacks at most `limit` tokens of this one.
pub(super) async fn can_compute_locally(service: &dyn Service, request: &Request, limit: usize) -> bool {
    let tokens = request.tokens();
    if tokens.len() <= limit || service.status().await.workers.iter().all(|worker| worker.requests == 0) {
        return true;
    }
    // Tokens that are to be scored are computed even if they are cached.
    let reusable = request.prompt_scoring.map_or(tokens.len(), |scoring| tokens.len().min(scoring.from as usize));
    let probes = service.probe(tokens[..reusable].to_vec(), request.namespace.clone()).await;
    let prefixes = probes.ok().and_then(|mut probes| probes.pop()?.cached_tokens);
    let cached = prefixes.map_or(0, |CachedPrefixes { device, host, storage }| device.max(host).max(storage));
    tokens.len().saturating_sub(cached as usize) <= limit
}
