//! Changes a worker's weights, adapters, memory and pausing while it serves.
//!
//! New weights are loaded beside the old ones, and take over between two steps. If there is no room for both, they are only
//! checked at first. The old ones then finish their answers and go, while new requests wait.

mod memory;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use baton_engine::{Adapter, AdapterId, Catalog, Engine, Loadable, Loaded, Stats, WeightsId};
use baton_request::Failure;
use baton_server::{Memory, ModelChange, PauseMode, Source};

/// The most adapters that a worker has at once.
const MAX_ADAPTERS: usize = 256;
/// Weights that the operator has not named are known by this many digits of their digest.
const VERSION_DIGITS: usize = 12;
/// How often it looks whether steps and answers have ended.
const POLL_INTERVAL: Duration = Duration::from_millis(2);

pub(crate) struct LiveModel {
    engine: Arc<Engine>,
    served: Mutex<Served>,
    /// Held for the whole of a change.
    staging: tokio::sync::Mutex<Staging>,
}

/// What the worker serves, and where that came from.
#[derive(Clone)]
pub(crate) struct Served {
    pub catalog: Catalog,
    pub weights: Source,
    pub adapters: BTreeMap<String, Source>,
    pub is_paused: bool,
}

#[derive(Default)]
struct Staging {
    /// How many sets of weights and adapters have been given ids.
    loads: u32,
    /// What was prepared last, until a change takes it.
    staged: Option<Staged>,
}

/// A checkpoint or an adapter that has been found sound, and that nothing uses yet.
struct Staged {
    loadable: Loadable,
    source: Source,
    /// Whether the ranks have it.
    fits: bool,
}

impl Staged {
    fn digest(&self) -> &str {
        self.source.digest.as_deref().expect("it has been read")
    }
}

impl LiveModel {
    /// `engine` has just started on the weights at `path`.
    pub fn new(engine: Arc<Engine>, path: String, version: String) -> Self {
        let catalog = Catalog::new(engine.epoch(WeightsId::default(), engine.first_weights(), version));
        let weights = Source { path, digest: Some(engine.first_weights().to_owned()) };
        let served = Served { catalog, weights, adapters: BTreeMap::new(), is_paused: false }.into();
        Self { engine, served, staging: Default::default() }
    }

    pub fn served(&self) -> MutexGuard<'_, Served> {
        self.served.lock().expect("nothing panics under this lock")
    }

    /// Loads what `change` needs, and gives its digest. It runs in a task, because the engine's calls must not be dropped.
    pub async fn prepare(self: Arc<Self>, change: ModelChange) -> Result<Option<String>, Failure> {
        in_task(async move {
            let mut staging = self.staging.lock().await;
            staging.staged = self.stage(&change, &mut staging).await?;
            Ok(staging.staged.as_ref().map(|staged| staged.digest().to_owned()))
        })
        .await
    }

    /// Frees what was prepared.
    pub async fn discard(&self) {
        if let Some(staged) = self.staging.lock().await.staged.take() {
            self.engine.unload(staged.loadable).await;
        }
    }

    /// Makes `change`, and gives the number of requests that are paused afterwards.
    pub async fn change(self: Arc<Self>, change: ModelChange) -> Result<usize, Failure> {
        in_task(async move {
            let mut staging = self.staging.lock().await;
            let staged = self.stage(&change, &mut staging).await?;
            self.commit(change, staged, &mut staging).await?;
            let is_paused = self.served().is_paused;
            Ok(if is_paused { self.engine.stats().await.0.requests } else { 0 })
        })
        .await
    }

    /// Takes what was prepared if `change` needs just that. Otherwise it frees that, and loads what is needed.
    async fn stage(&self, change: &ModelChange, staging: &mut Staging) -> Result<Option<Staged>, String> {
        let Served { catalog, weights, adapters, .. } = self.served().clone();
        let (loadable, source) = match change {
            ModelChange::Weights { source, .. } => (Some(staging.next_weights()), source),
            ModelChange::Resume(Memory { weights: true, .. }) if !catalog.has_weights => {
                (Some(staging.next_weights()), &weights)
            }
            ModelChange::LoadAdapter(name, _) if adapters.len() >= MAX_ADAPTERS && !adapters.contains_key(name) => {
                return Err(format!("{MAX_ADAPTERS} adapters are loaded, which is the most; unload one first"));
            }
            ModelChange::LoadAdapter(_, source) => (Some(staging.next_adapter()), source),
            _ => (None, &weights),
        };
        let is_weights = |loadable| matches!(loadable, Loadable::Weights(_));
        match (staging.staged.take(), loadable) {
            (Some(staged), Some(it)) if staged.source == *source && is_weights(staged.loadable) == is_weights(it) => {
                return Ok(Some(staged));
            }
            (Some(staged), _) => self.engine.unload(staged.loadable).await,
            (None, _) => {}
        }
        let Some(loadable) = loadable else { return Ok(None) };
        if !Path::new(&source.path).exists() {
            return Err(format!("there is no folder or file at {:?} on the worker's host", source.path));
        }
        if is_weights(loadable) {
            self.publish(|served| served.catalog.former_epoch = None);
            self.until(|stats| stats.unloading == 0).await;
        }
        self.load(loadable, source).await.map(Some)
    }

    async fn load(&self, loadable: Loadable, Source { path, digest: expected }: &Source) -> Result<Staged, String> {
        let began = Instant::now();
        let Loaded { digest, fits } = self.engine.load(loadable, Path::new(path)).await?;
        if expected.as_ref().is_some_and(|expected| *expected != digest) {
            self.engine.unload(loadable).await;
            return Err(format!(
                "the files at {path:?} are not those that were loaded from there, or --quantization differs; load them as an update"
            ));
        }
        tracing::info!("read {path:?} in {:.2} s", began.elapsed().as_secs_f32());
        Ok(Staged { loadable, source: Source { path: path.clone(), digest: Some(digest) }, fits })
    }

    async fn commit(&self, change: ModelChange, staged: Option<Staged>, staging: &mut Staging) -> Result<(), String> {
        match change {
            ModelChange::Weights { version, aborts, pauses, .. } => {
                let staged = staged.expect("the weights were read");
                let version = version.unwrap_or_else(|| staged.digest()[..VERSION_DIGITS].to_owned());
                self.switch_weights(staged, version, aborts, staging).await?;
                if pauses {
                    self.pause(PauseMode::InPlace).await;
                }
            }
            ModelChange::Version { version, aborts } => {
                self.publish(|served| Arc::make_mut(&mut served.catalog.epoch).label = version);
                aborts.then(|| self.engine.abort_all());
            }
            ModelChange::LoadAdapter(name, _) => self.set_adapter(name, staged),
            ModelChange::UnloadAdapter(name) => self.set_adapter(name, None),
            ModelChange::Pause(mode) => self.pause(mode).await,
            ModelChange::Continue => self.set_paused(false),
            ModelChange::Release(memory) => self.release(memory).await?,
            ModelChange::Resume(memory) => {
                if let Some(staged) = staged {
                    let version = self.served().catalog.epoch.label.clone();
                    self.switch_weights(staged, version, false, staging).await?;
                }
                self.resume_pool(memory).await?;
            }
        }
        Ok(())
    }

    async fn switch_weights(
        &self,
        staged: Staged,
        version: String,
        aborts: bool,
        staging: &mut Staging,
    ) -> Result<(), String> {
        let before = self.served().clone();
        self.serve_weights(&staged, version.clone());
        aborts.then(|| self.engine.abort_all());
        if !staged.fits {
            tracing::info!("there is no room for two sets of weights, so new requests wait until the old set is gone");
            self.until(|stats| stats.retired + stats.unloading == 0).await;
            match self.load(staged.loadable, &staged.source).await {
                Ok(loaded) if loaded.fits => self.publish(|served| served.catalog.has_weights = true),
                failed => {
                    let why = failed.err().unwrap_or("the weights do not fit".into());
                    let old = self.load(staging.next_weights(), &before.weights).await;
                    let old = old.map_err(|also| format!("{why}; and the worker is left with no weights: {also}"))?;
                    self.serve_weights(&old, before.catalog.epoch.label.clone());
                    return Err(why);
                }
            }
        }
        tracing::info!("serving weight version {version}");
        Ok(())
    }

    fn serve_weights(&self, staged: &Staged, version: String) {
        let Loadable::Weights(id) = staged.loadable else { unreachable!("weights are staged as weights") };
        let epoch = Arc::new(self.engine.epoch(id, staged.digest(), version));
        self.publish(|Served { catalog, weights, .. }| {
            let former = std::mem::replace(&mut catalog.epoch, epoch);
            catalog.former_epoch = (catalog.has_weights && staged.fits).then_some(former);
            (catalog.has_weights, *weights) = (staged.fits, staged.source.clone());
        });
    }

    /// Has `name` stand for what is `staged`, or for nothing.
    fn set_adapter(&self, name: String, staged: Option<Staged>) {
        self.publish(|Served { catalog, adapters, .. }| {
            if let Some(at) = catalog.adapters.iter().position(|adapter| adapter.name == name) {
                catalog.former_adapter = Some(catalog.adapters.remove(at));
                adapters.remove(&name);
            }
            if let Some(staged @ Staged { loadable: Loadable::Adapter(id), .. }) = staged {
                catalog.adapters.push(Arc::new(Adapter { id, name: name.clone(), digest: staged.digest().to_owned() }));
                adapters.insert(name, staged.source);
            }
        });
    }

    async fn pause(&self, mode: PauseMode) {
        self.set_paused(true);
        match mode {
            PauseMode::Abort => self.engine.abort_all(),
            PauseMode::Retract => self.engine.retract(),
            PauseMode::InPlace => {}
        }
        self.until(|stats| stats.steps == 0).await;
    }

    fn set_paused(&self, is_paused: bool) {
        self.engine.set_paused(is_paused);
        if std::mem::replace(&mut self.served().is_paused, is_paused) != is_paused {
            tracing::info!("generation {}", if is_paused { "is paused" } else { "goes on" });
        }
    }

    fn publish(&self, edit: impl FnOnce(&mut Served)) {
        let mut served = self.served();
        edit(&mut served);
        self.engine.serve(served.catalog.clone());
    }

    async fn until(&self, holds: impl Fn(&Stats) -> bool) {
        while !matches!(self.engine.stats().await, (stats, Ok(())) if holds(&stats)) {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

impl Staging {
    fn next_weights(&mut self) -> Loadable {
        self.loads += 1;
        Loadable::Weights(WeightsId(self.loads))
    }

    fn next_adapter(&mut self) -> Loadable {
        self.loads += 1;
        Loadable::Adapter(AdapterId(self.loads))
    }
}

async fn in_task<T: Send + 'static>(
    work: impl Future<Output = Result<T, String>> + Send + 'static,
) -> Result<T, Failure> {
    tokio::spawn(work).await.expect("a panic ends the worker").map_err(|why| Failure::invalid("", why))
}
