//! The calls with which a worker changes its weights and adapters, pauses, and releases its memory.

use std::path::Path;

use baton_batch::WeightsId;
use baton_hicache::KeyRoot;
use baton_request::Lineage;
use baton_scheduler::{Catalog, Epoch, Event, Loadable, MemoryCommand, Outcome};
use baton_transfer::Format;

use super::Engine;
use crate::driver::Message;

/// A checkpoint or an adapter that every rank has found sound.
#[derive(Debug)]
pub struct Loaded {
    /// Its digest.
    pub digest: String,
    /// Whether the ranks had room for it. If not, they hold nothing of it.
    pub fits: bool,
}

/// The facts of `format`, with those of some weights.
fn with_weights(format: &Format, digest: &str) -> Format {
    let facts = format.fields().iter().map(|(name, value)| (name.as_str(), value.as_str()));
    Format::new(facts.chain([("weights", digest)]))
}

/// The epoch of the weights that have this `digest`, on a worker of this `format`.
pub(super) fn epoch(format: &Format, id: WeightsId, digest: &str, label: String) -> Epoch {
    let format = with_weights(format, digest);
    let facts = ["weights", "numerics", "kv_type", "page_size"].map(|name| (name, format.fields()[name].as_str()));
    Epoch { id, root: KeyRoot::new(facts), lineage: Lineage::of(format.fields()), label }
}

/// Only one of the calls that are `async` may be in progress at a time, and none may be dropped before it has ended.
impl Engine {
    /// Its format when it serves the weights that have this `digest`.
    pub fn format_with(&self, digest: &str) -> Format {
        with_weights(&self.format, digest)
    }

    /// The epoch of the weights that have this `digest`, once they are loaded as `id`.
    pub fn epoch(&self, id: WeightsId, digest: &str, label: String) -> Epoch {
        epoch(&self.format, id, digest, label)
    }

    /// Has every rank read the checkpoint or the adapter at `path`. Nothing uses it until a catalog names it.
    pub async fn load(&self, loadable: Loadable, path: &Path) -> Result<Loaded, String> {
        let loaded = self.change_memory(MemoryCommand::Load(loadable, path.to_owned())).await.map(|outcome| {
            let Outcome::Loaded { digest, fits } = outcome else { unreachable!("a load ended with {outcome:?}") };
            Loaded { digest, fits }
        });
        if !matches!(loaded, Ok(Loaded { fits: true, .. })) {
            self.unload(loadable).await;
        }
        loaded
    }

    /// Frees what no running sequence uses. What leaves the catalog is freed without this.
    pub async fn unload(&self, loadable: Loadable) {
        let _ = self.change_memory(MemoryCommand::Unload(loadable)).await;
    }

    /// Gives L1's memory back to the system. The catalog must say so, and the cache must be empty.
    pub async fn release_pool(&self) -> Result<(), String> {
        self.change_memory(MemoryCommand::ReleasePool).await.map(drop)
    }

    /// Takes that memory again.
    pub async fn resume_pool(&self) -> Result<(), String> {
        self.change_memory(MemoryCommand::ResumePool).await.map(drop)
    }

    /// Serves `catalog` from now on.
    pub fn serve(&self, catalog: Catalog) {
        self.tell(Event::Serve(Box::new(catalog)));
    }

    /// Stops issuing steps, or goes on.
    pub fn set_paused(&self, is_paused: bool) {
        self.tell(Event::Pause(is_paused));
    }

    /// Takes every sequence's pages away. Answers go on later from their last token.
    pub fn retract(&self) {
        self.tell(Event::Retract);
    }

    /// Ends every answer with the tokens that it has.
    pub fn abort_all(&self) {
        self.tell(Event::AbortAll);
    }

    fn tell(&self, event: Event) {
        let _ = self.inbox.send(Message::Event(event));
    }

    async fn change_memory(&self, command: MemoryCommand) -> Result<Outcome, String> {
        match self.ask(|reply| Message::Memory(command, reply)).await {
            Ok(Outcome::Failed(why)) => Err(why),
            outcome => outcome.map_err(|stopped| stopped.to_string()),
        }
    }
}
