//! The weights and adapters that the ranks have, and which of them a sequence runs under.
//!
//! A sequence keeps its variant until it ends, unless an update comes during a pause. What leaves the catalog is retired:
//! it stays on the ranks until no sequence has it, and none is on its way.

use std::sync::Arc;
use std::time::Duration;

use baton_batch::{AdapterId, WeightsId};
use baton_hicache::KeyRoot;
use baton_request::{Failure, Lineage};
use serde::{Deserialize, Serialize};

use crate::Tick;

/// How long a request that follows from an answer may take to arrive.
const FOLLOW_UP_WAIT: Duration = Duration::from_secs(1);

/// One set of weights.
#[derive(Clone, Debug, PartialEq)]
pub struct Epoch {
    /// The ranks' name for it.
    pub id: WeightsId,
    /// The root of its page keys.
    pub root: KeyRoot,
    /// Its lineage, without an adapter.
    pub lineage: Lineage,
    /// The operator's name for it.
    pub label: String,
}

/// A LoRA adapter, which works with any epoch.
#[derive(Clone, Debug, PartialEq)]
pub struct Adapter {
    /// The ranks' name for it.
    pub id: AdapterId,
    /// The name that requests give.
    pub name: String,
    /// The digest of its tensors and settings.
    pub digest: String,
}

/// What a worker serves.
#[derive(Clone, Debug, PartialEq)]
pub struct Catalog {
    /// The weights of new requests.
    pub epoch: Arc<Epoch>,
    /// The adapters that new requests may name.
    pub adapters: Vec<Arc<Adapter>>,
    /// The weights before the last update. They are kept for answers that began under them on another worker.
    pub former_epoch: Option<Arc<Epoch>>,
    /// The same for the adapter that was last unloaded or replaced.
    pub former_adapter: Option<Arc<Adapter>>,
    /// Whether the ranks have the weights of `epoch`. Its sequences wait until they do.
    pub has_weights: bool,
    /// Whether L1 has its memory. Every sequence waits until it does.
    pub has_pool: bool,
}

/// Something that the ranks load and unload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Loadable {
    /// A set of weights.
    Weights(WeightsId),
    /// An adapter.
    Adapter(AdapterId),
}

/// All that decides a sequence's bits, beside its request.
#[derive(Clone)]
pub(crate) struct Variant {
    pub epoch: Arc<Epoch>,
    pub adapter: Option<Arc<Adapter>>,
}

impl Variant {
    pub fn root(&self) -> KeyRoot {
        let root = self.epoch.root;
        self.adapter.as_ref().map_or(root, |adapter| root.with_adapter(&adapter.name, &adapter.digest))
    }

    pub fn lineage(&self) -> Lineage {
        let lineage = self.epoch.lineage;
        self.adapter.as_ref().map_or(lineage, |adapter| lineage.with_adapter(&adapter.digest))
    }

    fn ids(&self) -> (WeightsId, Option<AdapterId>) {
        (self.epoch.id, self.adapter.as_ref().map(|adapter| adapter.id))
    }

    pub fn uses(&self, loadable: Loadable) -> bool {
        match loadable {
            Loadable::Weights(id) => self.epoch.id == id,
            Loadable::Adapter(id) => self.adapter.as_ref().is_some_and(|adapter| adapter.id == id),
        }
    }
}

impl Catalog {
    /// The catalog of a worker that has just started.
    pub fn new(epoch: Epoch) -> Self {
        let (adapters, former_epoch, former_adapter) = Default::default();
        Self { epoch: Arc::new(epoch), adapters, former_epoch, former_adapter, has_weights: true, has_pool: true }
    }

    /// Every lineage that an answer can go on under.
    pub fn lineages(&self) -> impl Iterator<Item = Lineage> {
        variants(self.epochs(), self.all_adapters().map(Some).chain([None])).map(|variant| variant.lineage())
    }

    /// The roots of the pages that new requests can use.
    pub(crate) fn roots(&self) -> Vec<KeyRoot> {
        variants([&self.epoch].into_iter(), self.adapters.iter().map(Some).chain([None])).map(|it| it.root()).collect()
    }

    fn epochs(&self) -> impl Iterator<Item = &Arc<Epoch>> + Clone {
        [&self.epoch].into_iter().chain(&self.former_epoch)
    }

    fn all_adapters(&self) -> impl Iterator<Item = &Arc<Adapter>> + Clone {
        self.adapters.iter().chain(&self.former_adapter)
    }
}

fn variants<'a>(
    epochs: impl Iterator<Item = &'a Arc<Epoch>>,
    adapters: impl Iterator<Item = Option<&'a Arc<Adapter>>> + Clone,
) -> impl Iterator<Item = Variant> {
    epochs.flat_map(move |epoch| adapters.clone().map(|it| Variant { epoch: Arc::clone(epoch), adapter: it.cloned() }))
}

/// The catalog, and what has left it but is still on the ranks.
pub(crate) struct Variants {
    pub catalog: Catalog,
    retired_epochs: Vec<Arc<Epoch>>,
    retired_adapters: Vec<Arc<Adapter>>,
    /// The variants of answers that have ended, and until when other requests may follow them.
    awaited: Vec<(Variant, Tick)>,
}

impl Variants {
    pub fn new(catalog: Catalog) -> Self {
        Self { catalog, retired_epochs: Vec::new(), retired_adapters: Vec::new(), awaited: Vec::new() }
    }

    /// Takes `catalog` in place of its own, and returns that one.
    pub fn replace(&mut self, catalog: Catalog) -> Catalog {
        let old = std::mem::replace(&mut self.catalog, catalog);
        self.retired_epochs.extend(old.epochs().skip(usize::from(!old.has_weights)).cloned());
        self.retired_epochs.retain(|epoch| self.catalog.epochs().all(|kept| kept.id != epoch.id));
        self.retired_adapters.extend(old.all_adapters().cloned());
        self.retired_adapters.retain(|adapter| self.catalog.all_adapters().all(|kept| kept.id != adapter.id));
        old
    }

    /// The variant of a new request that names `adapter`, which is empty for none.
    pub fn current(&self, adapter: &str) -> Result<Variant, Failure> {
        let found = self.catalog.adapters.iter().find(|it| it.name == adapter).cloned();
        if found.is_none() && !adapter.is_empty() {
            return Err(Failure::no_adapter(adapter));
        }
        Ok(Variant { epoch: Arc::clone(&self.catalog.epoch), adapter: found })
    }

    /// The variant that gives the bits of `lineage`, if the ranks have one.
    pub fn of_lineage(&self, adapter: &str, lineage: Lineage) -> Option<Variant> {
        let adapters = self.catalog.all_adapters().chain(&self.retired_adapters).filter(|it| it.name == adapter);
        let adapters = adapters.map(Some).chain(adapter.is_empty().then_some(None));
        variants(self.catalog.epochs().chain(&self.retired_epochs), adapters).find(|it| it.lineage() == lineage)
    }

    /// Whether the ranks have all that `variant` needs.
    pub fn can_run(&self, variant: &Variant) -> bool {
        self.catalog.has_pool && (self.catalog.has_weights || variant.epoch.id != self.catalog.epoch.id)
    }

    pub fn retired(&self) -> impl Iterator<Item = Loadable> {
        let epochs = self.retired_epochs.iter().map(|epoch| Loadable::Weights(epoch.id));
        epochs.chain(self.retired_adapters.iter().map(|adapter| Loadable::Adapter(adapter.id)))
    }

    /// A request may have been sent for `variant` at `sent`: a further sample, or a question about an answer's experts.
    pub fn expect(&mut self, variant: Variant, sent: Tick) {
        let until = sent + FOLLOW_UP_WAIT;
        match self.awaited.iter_mut().find(|(other, _)| other.ids() == variant.ids()) {
            Some((_, other)) => *other = until.max(*other),
            None => self.awaited.push((variant, until)),
        }
    }

    pub fn stop_expecting(&mut self, up_to: Tick) {
        self.awaited.retain(|&(_, until)| until > up_to);
    }

    /// Until when a request that uses `loadable` may arrive.
    pub fn expected_until(&self, loadable: Loadable) -> Option<Tick> {
        self.awaited.iter().filter(|(variant, _)| variant.uses(loadable)).map(|&(_, until)| until).max()
    }

    /// The ranks have been told to unload something that was retired.
    pub fn forget(&mut self, loadable: Loadable) {
        self.retired_epochs.retain(|epoch| Loadable::Weights(epoch.id) != loadable);
        self.retired_adapters.retain(|adapter| Loadable::Adapter(adapter.id) != loadable);
    }
}
