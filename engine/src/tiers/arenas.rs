//! Copies pages between a rank's L1 and L2 arenas, and checks them against their trailers.

use std::collections::BTreeMap;
use std::sync::Arc;

use baton_hicache::{Block, HostArena, KvMemory, PageId, PerGroup, Tag, Tier};
use baton_program::RoutesGroup;
use baton_scheduler::PageCopy;

/// Pages are copied and checked in batches of about this size: enough to keep a GPU's copy engine busy, and little
/// enough to be checked while it is in the CPU's cache. A CPU's own pages go one at a time, and stay in a nearer cache.
const BATCH_BYTES: usize = 4 << 20;

/// L1 and L2, for each cache group.
pub(super) struct Arenas(pub PerGroup<(Arc<dyn KvMemory>, Arc<HostArena>)>);

impl Arenas {
    /// The groups of which this rank holds a layer, with their numbers.
    fn groups(&self) -> impl Iterator<Item = (usize, &(Arc<dyn KvMemory>, Arc<HostArena>))> {
        self.0.iter().enumerate().filter(|(_, (device, _))| device.layout().page_bytes() > 0)
    }

    /// Returns how many pages, from the first, are good. The check is on L2's side either way, where the CPU can read the bytes.
    pub fn copy(&self, pages: &[PageCopy], to: Tier) -> usize {
        let held = |group: usize| pages.iter().filter(|page| page.device[group].is_real()).count();
        let bytes: usize = self.groups().map(|(group, (_, host))| held(group) * host.layout().page_bytes()).sum();
        let is_host = self.groups().all(|(_, (device, _))| device.is_host());
        let mut good = 0;
        for batch in pages.chunks(if is_host { 1 } else { (BATCH_BYTES * pages.len() / bytes.max(1)).max(1) }) {
            for (group, (device, host)) in self.groups() {
                let pairs = batch.iter().map(|page| (page.device[group], page.host[group]));
                let pairs: Vec<(PageId, PageId)> = pairs.filter(|(page, _)| page.is_real()).collect();
                // SAFETY: the command's leases hold both sides. The source is sealed, and the destination is filling and
                // is used by nothing else.
                unsafe { device.copy_pages(host, &pairs, to) }.unwrap_or_else(|error| panic!("a copy failed: {error}"));
            }
            for fault in self.check(Tier::Host, batch.iter().map(|page| (&page.host, page.tag))) {
                if let Some(damage) = fault {
                    tracing::error!("a page failed its check between L1 and L2: {damage}");
                    return good;
                }
                good += 1;
            }
        }
        good
    }

    /// Copies a page within L1, and says whether it is good. It goes through host memory, since a device lends only a staging buffer.
    pub fn duplicate(&self, from: &Block, to: &Block, tag: Tag) -> bool {
        for (group, (device, _)) in self.groups() {
            let [from, to] = [from, to].map(|block| [device.layout().page_span(block[group])]);
            let mut bytes = Vec::new();
            let mut keep = |page: &[&[u8]]| {
                bytes.extend_from_slice(page[0]);
                Ok(())
            };
            // SAFETY: the command's leases hold both pages. The source is sealed, and nothing else uses the destination.
            let copied = unsafe {
                device.read(&from, &mut keep).and_then(|()| {
                    device.write(&to, &mut |page| {
                        page[0].copy_from_slice(&bytes);
                        Ok(())
                    })
                })
            };
            copied.unwrap_or_else(|error| panic!("a copy failed: {error}"));
        }
        let fault = self.check(Tier::Device, [(to, tag)]).remove(0);
        fault.inspect(|damage| tracing::error!("a page failed its check within L1: {damage}")).is_none()
    }

    /// The routed experts of the first `tokens` tokens in `pages`, for each layer that this rank holds.
    pub fn experts(&self, routes: RoutesGroup, pages: &[PageId], tokens: usize) -> BTreeMap<u32, Vec<u16>> {
        let (device, _) = &self.0[routes.group];
        let (layout, mut left) = (device.layout(), tokens);
        let mut by_layer = BTreeMap::from_iter(layout.layers.iter().map(|&layer| (layer, Vec::new())));
        let mut gather = |pages: &[&[u8]]| {
            for page in pages {
                let rows = left.min(layout.page_tokens);
                for (ids, tile) in by_layer.values_mut().zip(page.chunks_exact(layout.tile_bytes())) {
                    ids.extend((0..rows).flat_map(|row| routes.experts(tile, row)));
                }
                left -= rows;
            }
            Ok(())
        };
        if layout.page_bytes() > 0 {
            let spans = Vec::from_iter(pages.iter().map(|&page| layout.page_span(page)));
            // SAFETY: the command's lease holds the pages, and their sequence has had its last step.
            unsafe { device.read(&spans, &mut gather) }.unwrap_or_else(|error| panic!("a read failed: {error}"));
        }
        by_layer
    }

    /// What is wrong with each of `pages`, if anything is. Each arena checks its part of all of them in one call.
    pub fn check<'a>(&self, tier: Tier, pages: impl IntoIterator<Item = (&'a Block, Tag)>) -> Vec<Option<String>> {
        let pages: Vec<_> = pages.into_iter().collect();
        let mut faults = vec![None; pages.len()];
        for (group, (device, host)) in self.groups() {
            let arena: &dyn KvMemory = if tier == Tier::Device { &**device } else { &**host };
            let held = pages.iter().map(|&(block, tag)| (block[group], tag)).enumerate();
            let held = held.filter(|(_, (page, _))| page.is_real());
            let spans: Vec<_> = held.clone().map(|(_, (page, tag))| (arena.layout().page_span(page), tag)).collect();
            // SAFETY: a lease holds each page, which has its trailers or has just been copied to.
            let verdicts = unsafe { arena.check(&spans) }.unwrap_or_else(|error| panic!("a check failed: {error}"));
            for ((at, (page, _)), verdict) in held.zip(verdicts) {
                if let Err(damage) = verdict {
                    faults[at].get_or_insert(format!("in page {} of cache group {group}, {damage}", page.0));
                }
            }
        }
        faults
    }
}

#[cfg(test)]
mod tests {
    use baton_hicache::Layout;
    use baton_hicache::trailer::{self, Label};

    use super::*;

    fn edit(arena: &HostArena, page: u32, mut change: impl FnMut(&mut [u8])) {
        let mut source = |bytes: &mut [&mut [u8]]| {
            change(bytes[0]);
            Ok(())
        };
        // SAFETY: nothing else is running.
        unsafe { arena.write(&[arena.layout().page_span(PageId(page))], &mut source) }.unwrap();
    }

    #[test]
    fn a_copy_stops_at_a_page_that_was_damaged_in_either_tier() {
        let layout = Layout { page_tokens: 2, head_dim: 8, layers: vec![0], heads: 0..1 };
        let [device, host] = [(); 2].map(|()| Arc::new(HostArena::new(layout.clone(), 4).unwrap()));
        let copy = |id: u32| {
            let tag = Tag([id as u8; 16]);
            edit(&device, id, |tile| trailer::write(tile, layout.body_bytes(), Label { tag, layer: 0, head: 0 }));
            PageCopy { device: PerGroup::from_iter([PageId(id)]), host: PerGroup::from_iter([PageId(4 - id)]), tag }
        };
        let pages = [1, 2, 3].map(copy);
        let arenas = Arenas(PerGroup::from_iter([(device.clone() as Arc<dyn KvMemory>, host.clone())]));
        assert_eq!([Tier::Host, Tier::Device].map(|to| arenas.copy(&pages, to)), [3, 3]);
        edit(&device, 3, |tile| tile[5] ^= 1);
        assert_eq!(arenas.copy(&pages, Tier::Host), 2);
        edit(&host, 2, |tile| tile[5] ^= 1);
        assert_eq!(arenas.copy(&pages, Tier::Device), 1);

        let duplicate = |from: &PageCopy| arenas.duplicate(&from.device, &pages[1].device, from.tag);
        assert_eq!([&pages[0], &pages[2]].map(duplicate), [true, false]);
    }
}
