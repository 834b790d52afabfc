//! Opens a CPU back end on the host's one copy of its packed weights, or failing that on a copy of its own.

use std::sync::OnceLock;
use std::time::Instant;

use baton_checkpoint::CheckpointError;
use baton_kernels::cpu::{Cpu, CpuOptions, Image, PackError, Packer};
use baton_kernels::{BackendError, Capacity};
use baton_models::Model;
use baton_program::{Program, WeightError};
use baton_weight_cache::{Entry, Key, WeightCache};

use crate::memory::{Demand, host_memory_bytes};
use crate::{EngineConfig, EngineError};

/// A model's fingerprint, once it is known.
pub(crate) type Fingerprint = OnceLock<Result<String, CheckpointError>>;

/// The fingerprint of `model`. The first call reads all its weights, and any other waits for that one.
pub(crate) fn digest<'a>(model: &Model, fingerprint: &'a Fingerprint) -> &'a Result<String, CheckpointError> {
    fingerprint.get_or_init(|| {
        let began = Instant::now();
        model
            .fingerprint()
            .inspect(|_| tracing::info!("digested the checkpoint in {:.2} s", began.elapsed().as_secs_f32()))
    })
}

/// `program` is one rank's part of `model`.
pub(crate) fn open_cpu(
    program: Program,
    (model, fingerprint): (&Model, &Fingerprint),
    capacity: Capacity,
    options: CpuOptions,
    config: &EngineConfig,
) -> Result<Cpu, BackendError> {
    // The packed weights and the KV pool are files. One that outgrows `ulimit -f` must be an error, as a full disk is.
    // SAFETY: ignoring a signal runs no handler.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    let image = &mut |packer: Packer| find_image(packer, (model, fingerprint), config, &mut None);
    Cpu::with_image(program, model.checkpoint(), capacity, options, image)
}

/// The host's copy of what `packer` would write, whose `key` it sets. It is `None` if the rank must keep its own.
pub(crate) fn find_image(
    packer: Packer,
    (model, fingerprint): (&Model, &Fingerprint),
    config: &EngineConfig,
    key: &mut Option<Key>,
) -> Result<Option<Image>, BackendError> {
    let Some(cache) = &config.weight_cache else { return Ok(None) };
    let fingerprint = digest(model, fingerprint).as_ref().map_err(|error| WeightError(error.to_string()))?;
    match shared_image(cache, *key.insert(Key::of(&[fingerprint, &packer.layout()])), packer) {
        Ok(image) => Ok(Some(image)),
        Err(PackError::Backend(error)) => Err(error),
        Err(PackError::Io(error)) => {
            tracing::warn!("this worker keeps its own copy of the weights, not one in {:?}: {error}", cache.folder);
            check_own_copies(model, config).map(|()| None)
        }
    }
}

/// The check before loading counted on the workers sharing one copy.
fn check_own_copies(model: &Model, config: &EngineConfig) -> Result<(), BackendError> {
    let demand = Demand::of_weights(model.architecture());
    match host_memory_bytes().map(|memory| demand.check_host(config, memory, None)) {
        Some(Err(error @ EngineError::TooLarge(_))) => Err(BackendError::Unsupported(error.to_string())),
        _ => Ok(()),
    }
}

fn shared_image(cache: &WeightCache, key: Key, mut packer: Packer) -> Result<Image, PackError> {
    let (path, began) = (cache.path(key), Instant::now());
    let weights = match cache.entry(key, packer.estimated_bytes() as u64)? {
        Entry::Occupied(weights) => weights,
        Entry::Vacant(mut writer) => {
            packer.write(&mut writer)?;
            let weights = writer.finish()?;
            tracing::info!("packed the weights in {:.1} s", began.elapsed().as_secs_f32());
            weights
        }
    };
    match weights.why_private() {
        None => tracing::info!("mapped the packed weights at {path:?}"),
        Some(reason) => tracing::info!("copied the packed weights from {path:?}, because {reason}"),
    }
    // SAFETY: the cache has checked that these bytes were written under a key that has the packer's layout, and it keeps
    // them from changing.
    Ok(unsafe { Image::new(weights) })
}
