//! Grants: which pages peers may read, and who is reading them now.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use baton_hicache::{PageId, PerGroup};

use crate::protocol::ExportId;

struct Grant {
    pages: PerGroup<HashSet<PageId>>,
    /// A callback that disconnects each reader, by the reader's number.
    readers: HashMap<u64, Box<dyn Fn() + Send>>,
    next_reader: u64,
    /// Set when the grant is revoked, and called when the last reader has left.
    on_drained: Option<Box<dyn FnOnce() + Send>>,
}

/// One transport's grants. Clones share them.
#[derive(Clone, Default)]
pub struct Grants(Arc<Mutex<HashMap<ExportId, Grant>>>);

/// One reader's hold on a grant. The grant's pages are not released while this lives.
pub struct GrantGuard {
    grants: Grants,
    export: ExportId,
    number: u64,
}

impl Grants {
    pub fn grant(&self, export: ExportId, pages: PerGroup<Vec<PageId>>) {
        let pages = pages.into_iter().map(HashSet::from_iter).collect();
        self.0
            .lock()
            .unwrap()
            .insert(export, Grant { pages, readers: HashMap::new(), next_reader: 0, on_drained: None });
    }

    /// Disconnects the grant's readers, and calls `done` once they have all left.
    pub fn revoke(&self, export: ExportId, done: Box<dyn FnOnce() + Send>) {
        self.update(export, |grant| {
            grant.on_drained = Some(done);
            grant.readers.values().for_each(|abort| abort());
        });
    }

    /// Admits a reader, if the grant is not revoked and covers all of `pages`. A revocation calls `abort` with the
    /// table locked, so `abort` must neither block nor drop the [`GrantGuard`].
    pub fn acquire(
        &self,
        export: ExportId,
        group: usize,
        pages: &[PageId],
        abort: impl Fn() + Send + 'static,
    ) -> Option<GrantGuard> {
        let mut grants = self.0.lock().unwrap();
        let grant = grants.get_mut(&export).filter(|grant| grant.on_drained.is_none())?;
        let granted = grant.pages.get(group)?;
        if pages.len() > granted.len() || !pages.iter().all(|page| granted.contains(page)) {
            return None;
        }
        grant.next_reader += 1;
        grant.readers.insert(grant.next_reader, Box::new(abort));
        Some(GrantGuard { grants: self.clone(), export, number: grant.next_reader })
    }

    /// Applies `change` to a grant, and removes the grant if it is then revoked and has no readers.
    fn update(&self, export: ExportId, change: impl FnOnce(&mut Grant)) {
        let mut grants = self.0.lock().unwrap();
        let grant = grants.get_mut(&export).expect("a grant outlives its readers and is revoked once");
        change(grant);
        if grant.readers.is_empty()
            && let Some(done) = grant.on_drained.take()
        {
            grants.remove(&export);
            drop(grants);
            done();
        }
    }
}

impl Drop for GrantGuard {
    fn drop(&mut self) {
        self.grants.update(self.export, |grant| drop(grant.readers.remove(&self.number)));
    }
}
