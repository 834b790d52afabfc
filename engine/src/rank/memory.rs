//! Carries out a rank's [`MemoryCommand`]s. Each has a thread of its own, so that steps never wait for one.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};

use baton_hicache::{KvMemory, PerGroup};
use baton_kernels::Backend;
use baton_scheduler::{Loadable, MemoryCommand, Outcome};
use baton_transfer::Transport;
use baton_transfer::protocol::Holder;

use crate::loading::{RankLoader, Read};
use crate::{PeerConfig, threads};

type Finish = Box<dyn FnOnce(Outcome) + Send>;
/// Something quick to do on the `rank` thread, after the steps that are queued.
pub(super) type BackendCall = Box<dyn FnOnce(&mut dyn Backend) + Send>;

/// A rank's weights and L1, and the transport that serves L1.
pub(super) struct RankMemory {
    rank: usize,
    loader: Arc<RankLoader>,
    arenas: PerGroup<Arc<dyn KvMemory>>,
    peers: PeerConfig,
    /// `None` while L1 is released. A NIC or a peer that has mapped L1 would keep its old memory, so the transport
    /// ends with it, and another takes its place.
    transport: Option<Box<dyn Transport>>,
    next_transport: Option<mpsc::Receiver<Box<dyn Transport>>>,
}

impl RankMemory {
    pub fn new(
        rank: usize,
        loader: RankLoader,
        arenas: PerGroup<Arc<dyn KvMemory>>,
        peers: PeerConfig,
        transport: Box<dyn Transport>,
    ) -> Self {
        Self { rank, loader: Arc::new(loader), arenas, peers, transport: Some(transport), next_transport: None }
    }

    pub fn transport(&mut self) -> &mut dyn Transport {
        if self.transport.is_none() {
            self.transport = self.next_transport.take().and_then(|next| next.try_recv().ok());
        }
        self.transport.as_deref_mut().expect("no page moves while L1 is released")
    }

    /// Starts `command`. `queue` passes a call to the `rank` thread.
    pub fn run(&mut self, command: MemoryCommand, queue: impl FnOnce(BackendCall) + Send + 'static, finish: Finish) {
        match command {
            MemoryCommand::Load(loadable, path) => self.load(loadable, path, queue, finish),
            MemoryCommand::Unload(loadable) => queue(self.unload(loadable, finish)),
            MemoryCommand::ReleasePool => self.release_pool(finish),
            MemoryCommand::ResumePool => self.resume_pool(finish),
        }
    }

    fn load(
        &self,
        loadable: Loadable,
        path: PathBuf,
        queue: impl FnOnce(BackendCall) + Send + 'static,
        finish: Finish,
    ) {
        let loader = Arc::clone(&self.loader);
        threads::spawn("load", move || match loader.read(loadable, &path) {
            Err(error) => finish(failed(error)),
            Ok(Read { digest, prepared: None }) => finish(Outcome::Loaded { digest, fits: false }),
            Ok(Read { digest, prepared: Some(prepared) }) => queue(Box::new(move |backend| {
                let installed = match loadable {
                    Loadable::Weights(id) => backend.install_weights(id, prepared),
                    Loadable::Adapter(id) => backend.install_adapter(id, prepared),
                };
                finish(installed.map_or_else(failed, |()| Outcome::Loaded { digest, fits: true }));
            })),
        });
    }

    fn unload(&self, loadable: Loadable, finish: Finish) -> BackendCall {
        let loader = Arc::clone(&self.loader);
        Box::new(move |backend| {
            let prepared = match loadable {
                Loadable::Weights(id) => backend.remove_weights(id),
                Loadable::Adapter(id) => backend.remove_adapter(id),
            };
            threads::spawn("unload", move || {
                loader.free(loadable, prepared);
                finish(Outcome::Done);
            });
        })
    }

    fn release_pool(&mut self, finish: Finish) {
        let (arenas, transports) = (self.arenas.clone(), (self.transport.take(), self.next_transport.take()));
        threads::spawn("unload", move || {
            drop(transports);
            // SAFETY: no page is cached or held, and the scheduler admits nothing until the pool has been resumed.
            let released = arenas.iter().try_for_each(|arena| unsafe { arena.release() });
            finish(released.map_or_else(failed, |()| Outcome::Done));
        });
    }

    fn resume_pool(&mut self, finish: Finish) {
        let (rank, arenas, peers, (started, next)) =
            (self.rank, self.arenas.clone(), self.peers.clone(), mpsc::channel());
        let old = (self.transport.take(), self.next_transport.replace(next));
        let resume = move || -> Result<Holder, Box<dyn std::error::Error>> {
            drop(old);
            arenas.iter().try_for_each(|arena| arena.resume())?;
            let (transport, holder) = peers.start_transport(&arenas)?;
            let _ = started.send(transport);
            Ok(holder)
        };
        let resumed = move |holder| Outcome::Holders(BTreeMap::from([(rank, holder)]));
        threads::spawn("load", move || finish(resume().map_or_else(failed, resumed)));
    }
}

fn failed(error: impl ToString) -> Outcome {
    Outcome::Failed(error.to_string())
}
