//! Which pages peers may read, and who is reading them now.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use baton_hicache::{PageId, PerGroup};

use crate::protocol::ExportId;

struct Grant {
    pages: PerGroup<HashSet<PageId>>,
    /// How to cut off each reader, by its number.
    readers: HashMap<u64, Box<dyn Fn() + Send>>,
    entered: u64,
    /// Set once revoked, and called when the last reader has left.
    on_drained: Option<Box<dyn FnOnce() + Send>>,
}

/// One transport's grants. Clones share them.
#[derive(Clone, Default)]
pub struct Grants(Arc<Mutex<HashMap<ExportId, Grant>>>);

/// While this lives, its grant's pages are not given back.
pub struct Reading {
    grants: Grants,
    export: ExportId,
    number: u64,
}

impl Grants {
    pub fn grant(&self, export: ExportId, pages: PerGroup<Vec<PageId>>) {
        let pages = pages.into_iter().map(HashSet::from_iter).collect();
        self.0.lock().unwrap().insert(export, Grant { pages, readers: HashMap::new(), entered: 0, on_drained: None });
    }

    /// Cuts off the grant's readers, and calls `done` once they have all left.
    pub fn revoke(&self, export: ExportId, done: Box<dyn FnOnce() + Send>) {
        self.update(export, |grant| {
            grant.on_drained = Some(done);
            grant.readers.values().for_each(|cut| cut());
        });
    }

    /// Admits a reader, if the grant stands and holds all of `pages`. A revocation calls `cut` with the table locked, so
    /// `cut` must neither block nor drop the [`Reading`].
    pub fn enter(
        &self,
        export: ExportId,
        group: usize,
        pages: &[PageId],
        cut: impl Fn() + Send + 'static,
    ) -> Option<Reading> {
        let mut grants = self.0.lock().unwrap();
        let grant = grants.get_mut(&export).filter(|grant| grant.on_drained.is_none())?;
        let granted = grant.pages.get(group)?;
        if pages.len() > granted.len() || !pages.iter().all(|page| granted.contains(page)) {
            return None;
        }
        grant.entered += 1;
        grant.readers.insert(grant.entered, Box::new(cut));
        Some(Reading { grants: self.clone(), export, number: grant.entered })
    }

    /// Changes a grant, and ends it if it is then revoked and unread.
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

impl Drop for Reading {
    fn drop(&mut self) {
        self.grants.update(self.export, |grant| drop(grant.readers.remove(&self.number)));
    }
}
