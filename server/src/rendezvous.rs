//! Where routers keep what they share: stored responses, and tenants' counts.

/// Orders the workers for a key, by rendezvous hashing. Every router computes the same order.
pub(crate) fn rendezvous_rank(key: &str, url: &str) -> [u8; 32] {
    blake3::Hasher::new().update(key.as_bytes()).update(url.as_bytes()).finalize().into()
}
