//! Digests of what a checkpoint means. Page keys are rooted in them, so a change here empties every cache.

use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use blake3::{Hash, Hasher};
use serde_json::Value;

use crate::error::{CheckpointError, Result};
use crate::json;
use crate::weights::{Entry, Shard, Weights};

/// Small enough to stay in L2 between the read and the hash.
const BUFFER_BYTES: usize = 256 << 10;
/// More would only queue for the disk or for memory.
const MAX_THREADS: usize = 8;

/// A model's fingerprint in the making. Its settings go in first, and then the checkpoint adds its tensors.
pub struct Fingerprint(Hasher);

impl Default for Fingerprint {
    fn default() -> Self {
        Self(Hasher::new_derive_key("baton model fingerprint 1"))
    }
}

impl Fingerprint {
    /// Adds `sizes`, and how many they are.
    pub fn sizes(&mut self, sizes: &[usize]) {
        for &size in [sizes.len()].iter().chain(sizes) {
            self.0.update(&(size as u64).to_le_bytes());
        }
    }

    /// Adds `values`, whose number must follow from what came before.
    pub fn values(&mut self, values: &[f32]) {
        for value in values {
            self.0.update(&value.to_le_bytes());
        }
    }

    /// Adds `text`, and its length.
    pub fn text(&mut self, text: &str) {
        self.sizes(&[text.len()]);
        self.0.update(text.as_bytes());
    }

    pub(crate) fn finish(mut self, weights: &Weights) -> Result<String> {
        if let Some(quantization) = weights.quantization() {
            self.text(&quantization.identity());
        }
        let tensors = weights.entries.iter().map(|(name, entry)| {
            let &Entry { ref shard, dtype, ref shape, offset, len } = entry;
            Digested { name, kind: dtype.to_string(), shape, shard, offset, len }
        });
        self.finish_with(&Vec::from_iter(tensors))
    }

    pub(crate) fn finish_with(mut self, tensors: &[Digested]) -> Result<String> {
        for (tensor, digest) in tensors.iter().zip(digest_all(tensors)?) {
            self.text(tensor.name);
            self.text(&tensor.kind);
            self.sizes(tensor.shape);
            self.0.update(digest.as_bytes());
        }
        Ok(self.0.finalize().to_string())
    }
}

/// A tensor as its file has it.
pub(crate) struct Digested<'a> {
    pub name: &'a str,
    /// The name of its type.
    pub kind: String,
    pub shape: &'a [usize],
    pub shard: &'a Shard,
    pub offset: u64,
    pub len: usize,
}

/// The digest of each entry's bytes, in order.
fn digest_all(entries: &[Digested]) -> Result<Vec<Hash>> {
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

fn digest(entry: &Digested, buffer: &mut [u8]) -> Result<Hash> {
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
