//! Loads further weights and adapters onto a rank while its steps go on, and unloads them.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use baton_batch::WeightsId;
use baton_budget::release_free_memory;
use baton_kernels::cpu::Packer;
use baton_kernels::{BackendError, Loader, Prepared};
use baton_models::{Lora, Model};
use baton_program::Split;
use baton_scheduler::Loadable;
use baton_weight_cache::Key;

use crate::device::{self, Fingerprint};
use crate::memory::{Demand, host_memory_bytes};
use crate::{EngineConfig, EngineError};

/// One rank's source of weights and adapters. Its calls are slow, and may be made on any thread.
pub(crate) struct RankLoader {
    backend: Arc<dyn Loader>,
    /// The model that the worker started with.
    base: Arc<Model>,
    config: EngineConfig,
    split: Split,
    uses_gpu: bool,
    /// The sets of weights that the rank has. Those of an update come with their file in the weight cache, if any.
    weights: Mutex<HashMap<WeightsId, Option<Key>>>,
}

/// A checkpoint or an adapter that is sound.
pub(crate) struct Read {
    pub digest: String,
    /// `None` if there is no room for it beside what the rank has.
    pub prepared: Option<Prepared>,
}

impl RankLoader {
    pub fn new(loaded: &device::Loaded, config: &EngineConfig) -> Self {
        Self {
            backend: loaded.backend.loader(),
            base: Arc::clone(&loaded.model),
            config: config.clone(),
            split: loaded.split,
            uses_gpu: loaded.uses_gpu,
            weights: Mutex::new([(WeightsId::default(), None)].into()),
        }
    }

    /// Reads what is at `path`. It fails if the files change meanwhile, because the digest might then name other bytes.
    pub fn read(&self, loadable: Loadable, path: &Path) -> Result<Read, EngineError> {
        #[cfg(debug_assertions)]
        crate::faults::hold_loading();
        let before = stamps(path);
        let read = match loadable {
            Loadable::Weights(id) => self.read_weights(id, path),
            Loadable::Adapter(_) => self.read_adapter(path),
        };
        release_free_memory();
        if stamps(path) == before { read } else { Err(EngineError::StillChanging(path.to_owned())) }
    }

    fn read_weights(&self, id: WeightsId, path: &Path) -> Result<Read, EngineError> {
        let architecture = self.base.architecture();
        let model = Model::open(path)?.quantized(self.config.quantization.as_deref())?;
        let model = model.with_kv_type(architecture.kv_type());
        let model = if architecture.routes().is_some() { model.with_routes()? } else { model };
        self.base.check_same_architecture(&model)?;
        let (fingerprint, mut key) = (Fingerprint::new(), None);
        let prepared = std::thread::scope(|scope| {
            scope.spawn(|| device::digest(&model, &fingerprint));
            let find_image =
                &mut |packer: Packer| device::find_image(packer, (&model, &fingerprint), &self.config, &mut key);
            self.has_room().then(|| self.backend.weights(model.checkpoint(), find_image))
        });
        let digest = fingerprint.into_inner().expect("the digest has ended")?;
        let prepared = match prepared {
            Some(Err(BackendError::OutOfMemory(_))) if self.sets() > 0 => None,
            prepared => prepared.transpose()?,
        };
        self.weights.lock().unwrap().extend(prepared.is_some().then_some((id, key)));
        Ok(Read { digest, prepared })
    }

    fn read_adapter(&self, path: &Path) -> Result<Read, EngineError> {
        let architecture = self.base.architecture();
        let lora = Lora::open(path, architecture)?;
        let adapter =
            lora.for_program(&architecture.program_with(self.split, self.config.parallelism(self.uses_gpu))?)?;
        Ok(Read { digest: lora.digest().to_owned(), prepared: Some(self.backend.adapter(&adapter)?) })
    }

    fn sets(&self) -> usize {
        self.weights.lock().unwrap().len()
    }

    /// Whether one more set of weights may fit. A GPU says so when it is tried, but a host would kill a process.
    fn has_room(&self) -> bool {
        #[cfg(debug_assertions)]
        if crate::faults::is_cramped() {
            return self.sets() == 0;
        }
        let (config, demand) = (&self.config, Demand::of_weights(self.base.architecture()));
        let fits = |memory| demand.check_host(config, memory / (self.sets() + 1), config.weight_cache.as_ref()).is_ok();
        self.uses_gpu || host_memory_bytes().is_none_or(fits)
    }

    /// Frees what the back end has given up. An update's packed file goes too, or training would fill the weight cache.
    pub fn free(&self, loadable: Loadable, prepared: Option<Prepared>) {
        drop(prepared);
        release_free_memory();
        let Loadable::Weights(id) = loadable else { return };
        let key = self.weights.lock().unwrap().remove(&id).flatten();
        if let Some(Err(error)) = self.config.weight_cache.as_ref().zip(key).map(|(cache, key)| cache.evict(key)) {
            tracing::warn!("packed weights that are no longer used stay in the weight cache: {error}");
        }
    }
}

/// The size and the time of the last change of the file at `path`, or of each file in that folder.
fn stamps(path: &Path) -> Vec<(PathBuf, u64, i64, i64)> {
    let files = std::fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
    let stamp = |file: PathBuf| {
        let metadata = file.metadata().ok().filter(|it| it.is_file())?;
        Some((file, metadata.len(), metadata.ctime(), metadata.ctime_nsec()))
    };
    let is_model = |file: &PathBuf| file.extension().is_some_and(|it| it == "safetensors" || it == "json");
    let mut stamps = Vec::from_iter(files.filter(is_model).chain([path.to_owned()]).filter_map(stamp));
    stamps.sort();
    stamps
}
