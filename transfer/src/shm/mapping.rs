//! The holders' arenas that this rank has mapped. A mapping keeps a dead holder's memory from being freed, so a thread
//! watches each holder and unmaps its arenas as soon as it ends.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, RwLock, Weak};

use baton_hicache::trailer::Verdict;
use baton_hicache::{KvMemory, PeerArena, PerGroup, Pull, Run, Span};

use super::arena_socket::{self, ArenaHandle, SocketName};
use crate::pipes::{MappedArenas, Pipe, closed};
use crate::{PageRead, TransportConfig, codec};

/// Dropping it unmaps every holder's arenas.
pub struct Mappings {
    config: TransportConfig,
    by_holder: Mutex<HashMap<SocketName, Weak<Mapping>>>,
}

/// One holder's arenas. It is empty before they are mapped and after the holder has ended.
#[derive(Default)]
pub struct Mapping(RwLock<Option<Mapped>>);

struct Mapped {
    /// `None` where either side has no layer of the group.
    groups: PerGroup<Option<Group>>,
    connection: Arc<UnixStream>,
}

struct Group {
    theirs: Box<dyn PeerArena>,
    their_page_bytes: usize,
    own: Arc<dyn KvMemory>,
}

impl Mappings {
    pub fn new(config: TransportConfig) -> Self {
        Self { config, by_holder: Mutex::default() }
    }

    /// Maps the arenas of the holder at `peer`, unless they are mapped already.
    pub fn open(&self, name: SocketName, peer: SocketAddr) -> io::Result<Arc<Mapping>> {
        let mapping = {
            let mut by_holder = self.by_holder.lock().unwrap();
            by_holder.retain(|_, mapping| mapping.strong_count() > 0);
            let mapping = by_holder.get(&name).and_then(Weak::upgrade).unwrap_or_default();
            by_holder.insert(name, Arc::downgrade(&mapping));
            mapping
        };
        if mapping.0.read().unwrap().is_some() {
            return Ok(mapping);
        }
        let mut state = mapping.0.write().unwrap();
        if state.is_none() {
            let mapped = self.map(name)?;
            let (watched, connection) = (Arc::clone(&mapping), Arc::clone(&mapped.connection));
            std::thread::Builder::new().name("kv-watch".into()).spawn(move || {
                arena_socket::wait_for_close(&connection);
                if watched.release() {
                    tracing::info!("let go of the KV pool of {peer}, which has ended");
                }
            })?;
            *state = Some(mapped);
            tracing::info!("mapped the KV pool of {peer}");
        }
        drop(state);
        Ok(mapping)
    }

    fn map(&self, name: SocketName) -> io::Result<Mapped> {
        let (handles, connection) = arena_socket::receive_arenas(name, &self.config.secret)?;
        let map = |(handle, own): (Option<ArenaHandle>, &Arc<dyn KvMemory>)| {
            let Some(ArenaHandle { arena, page_bytes }) = handle.filter(|_| own.layout().page_bytes() > 0) else {
                return Ok(None);
            };
            let theirs = Arc::clone(own).map_peer(arena).map_err(|error| {
                let cause = format!("its KV pool cannot be mapped, as when its GPU is hidden or is no peer: {error}");
                io::Error::new(io::ErrorKind::Unsupported, cause)
            })?;
            Ok(Some(Group { theirs, their_page_bytes: page_bytes, own: Arc::clone(own) }))
        };
        let groups = handles.into_iter().zip(&self.config.memory).map(map).collect::<io::Result<_>>()?;
        Ok(Mapped { groups, connection: Arc::new(connection) })
    }
}

impl Drop for Mappings {
    fn drop(&mut self) {
        self.by_holder.get_mut().unwrap().values().filter_map(Weak::upgrade).for_each(|mapping| _ = mapping.release());
    }
}

impl MappedArenas for Mapping {
    unsafe fn pull(&self, group: usize, pages: &[PageRead], runs: &[Run]) -> io::Result<Verdict> {
        let state = self.0.read().unwrap();
        let group = state.as_ref().ok_or_else(closed)?.groups.get(group).and_then(Option::as_ref);
        let group = group.ok_or_else(|| codec::invalid("the peer has other cache groups"))?;
        // The arena refuses a source that is outside it.
        let pull = |page: &PageRead, run: &Run| Pull {
            from: page.src.index().saturating_mul(group.their_page_bytes).saturating_add(run.src),
            to: Span { offset: group.own.layout().page_offset(page.dst) + run.dst, len: run.len },
            tag: page.tag,
        };
        let pulls: Vec<Pull> = pages.iter().flat_map(|page| runs.iter().map(move |run| pull(page, run))).collect();
        // SAFETY: the caller's promise.
        Ok(unsafe { group.theirs.pull(&pulls) }?.into_iter().collect())
    }
}

impl Mapping {
    /// Waits for the copies in progress, and unmaps the arenas. Returns whether they were mapped.
    fn release(&self) -> bool {
        let mapped = self.0.write().unwrap().take();
        mapped.map(|mapped| mapped.connection.abort()).is_some()
    }
}
