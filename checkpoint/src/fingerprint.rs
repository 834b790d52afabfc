//! Digests of what a checkpoint means. Page keys are rooted in them, so a change here empties every cache.

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use blake3::{Hash, Hasher};
use serde_json::Value;

use crate::error::{CheckpointError, Result};
use crate::weights::{Entry, Weights};
use crate::{ModelConfig, json};

/// Small enough to stay in L2 between the read and the hash.
const BUFFER_BYTES: usize = 256 << 10;
/// More would only queue for the disk or for memory.
const MAX_THREADS: usize = 8;

pub(crate) fn of_model(config: &ModelConfig, weights: &Weights) -> Result<String> {
    // Spelled out, so that a new field does not compile until someone decides whether it belongs here.
    let ModelConfig {
        hidden,
        intermediate,
        layers,
        heads,
        kv_heads,
        head_dim,
        vocab,
        norm_epsilon,
        tied_embeddings,
        context_length: _,
        rope: _,
    } = *config;
    let mut hasher = Hasher::new_derive_key("baton model fingerprint 1");
    add_sizes(&mut hasher, &[hidden, intermediate, layers, heads, kv_heads, head_dim, vocab, tied_embeddings.into()]);
    for value in config.rope_frequencies().into_iter().chain([norm_epsilon]) {
        hasher.update(&value.to_le_bytes());
    }
    let entries: Vec<&Entry> = weights.entries.values().collect();
    for ((name, entry), digest) in weights.entries.iter().zip(digest_all(&entries)?) {
        add_text(&mut hasher, name);
        add_text(&mut hasher, &entry.dtype.to_string());
        add_sizes(&mut hasher, &entry.shape);
        hasher.update(digest.as_bytes());
    }
    Ok(hasher.finalize().to_string())
}

fn add_sizes(hasher: &mut Hasher, sizes: &[usize]) {
    for &size in [sizes.len()].iter().chain(sizes) {
        hasher.update(&(size as u64).to_le_bytes());
    }
}

fn add_text(hasher: &mut Hasher, text: &str) {
    add_sizes(hasher, &[text.len()]);
    hasher.update(text.as_bytes());
}

/// The digest of each entry's bytes, in order.
fn digest_all(entries: &[&Entry]) -> Result<Vec<Hash>> {
    let next = AtomicUsize::new(0);
    let work = || {
        let mut buffer = vec![0; BUFFER_BYTES];
        let claims = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        claims.map_while(|index| Some((index, digest(entries.get(index)?, &mut buffer)))).collect::<Vec<_>>()
    };
    let threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let mut digests: Vec<_> = thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers.into_iter().flat_map(|worker| worker.join().expect("hashing does not panic")).collect()
    });
    digests.sort_unstable_by_key(|&(index, _)| index);
    digests.into_iter().map(|(_, digest)| digest).collect()
}

fn digest(entry: &Entry, buffer: &mut [u8]) -> Result<Hash> {
    let mut hasher = Hasher::new();
    for start in (0..entry.len).step_by(BUFFER_BYTES) {
        let piece = &mut buffer[..BUFFER_BYTES.min(entry.len - start)];
        let read = entry.shard.file.read_exact_at(piece, entry.offset + start as u64);
        read.map_err(CheckpointError::io(&entry.shard.path))?;
        hasher.update(piece);
    }
    Ok(hasher.finalize())
}

pub(crate) fn of_json_file(path: &Path) -> Result<String> {
    let mut value: Value = json::parse(path, &json::read_text(path)?)?;
    value.sort_all_objects();
    Ok(blake3::hash(value.to_string().as_bytes()).to_string())
}
