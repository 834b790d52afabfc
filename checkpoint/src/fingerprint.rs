//! Digests of what a checkpoint means. Page keys are rooted in them, so a change here empties every cache.

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use blake3::{Hash, Hasher};
use serde_json::Value;

use crate::error::{CheckpointError, Result};
use crate::family::dense::inverse_root;
use crate::weights::{Entry, Weights};
use crate::{Activation, ModelConfig, json};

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
        activation,
        attention_scale,
        embedding_scale,
        qkv_bias,
        head_norms,
        output_norms,
        norms_add_one,
        ref window,
        context_length: _,
        rope: _,
    } = *config;
    let mut hasher = Hasher::new_derive_key("baton model fingerprint 1");
    add_sizes(&mut hasher, &[hidden, intermediate, layers, heads, kv_heads, head_dim, vocab, tied_embeddings.into()]);
    add_values(&mut hasher, config.rope_frequencies().into_iter().chain([norm_epsilon]));
    // Only departures from a Llama are named, so a new one leaves the fingerprints of other models as they are.
    let flags = [
        ("gelu_tanh", activation == Activation::GeluTanh),
        ("qkv_bias", qkv_bias),
        ("head_norms", head_norms),
        ("output_norms", output_norms),
        ("norms_add_one", norms_add_one),
    ];
    flags.into_iter().filter(|&(_, is_set)| is_set).for_each(|(name, _)| add_text(&mut hasher, name));
    if (attention_scale, embedding_scale) != (inverse_root(head_dim as f32), 1.0) {
        add_text(&mut hasher, "scales");
        add_values(&mut hasher, [attention_scale, embedding_scale]);
    }
    if let Some(window) = window {
        add_text(&mut hasher, "window");
        add_sizes(&mut hasher, &[window.tokens]);
        add_sizes(&mut hasher, &window.layers.iter().map(|&layer| layer as usize).collect::<Vec<_>>());
        add_values(&mut hasher, window.rope_frequencies(head_dim));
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

fn add_values(hasher: &mut Hasher, values: impl IntoIterator<Item = f32>) {
    for value in values {
        hasher.update(&value.to_le_bytes());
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

pub(crate) fn of_json(path: &Path, text: &str) -> Result<String> {
    let mut value: Value = json::parse(path, text)?;
    value.sort_all_objects();
    Ok(blake3::hash(value.to_string().as_bytes()).to_string())
}
