//! Pages that go bad where they lie: how the simulator makes and judges them, and what each check does about one.

use std::collections::HashMap;

use baton_batch::Input;
use baton_hicache::{Change, PageId, PageState, TREE_GROUP, Tag, Tier};
use baton_request::{Request, Sampling};
use baton_scheduler::{CanaryConfig, CanaryMode, Command, Config, Order};
use rand::Rng;
use rand::seq::IndexedRandom;

use crate::cluster::{Cluster, config};
use crate::directed::{DECODE, PREFILL, is_transfer, pair, request, started};
use crate::model::{self, LAYERS};
use crate::rank::Page;
use crate::tiers::serve;

/// The KV of every prefix that has been sealed anywhere, by its last page.
#[derive(Default)]
pub struct Truth(HashMap<Tag, Vec<u64>>);

impl Truth {
    pub fn learn(&mut self, change: &Change) {
        let Change::Sealed(pages) = change else { return };
        let lineage = crate::updates::lineage_under(pages.root);
        let mut kv = pages.parent.map_or_else(Vec::new, |parent| self.0[&parent.tag()].clone());
        for (key, tokens) in pages.keys.iter().zip(pages.tokens.chunks(pages.tokens.len() / pages.keys.len())) {
            tokens.iter().for_each(|&token| kv.push(model::next_kv(&kv, token, lineage)));
            self.0.entry(key.tag()).or_insert_with(|| kv.clone());
        }
    }

    /// Checks that a page which would pass its check was computed from good pages.
    pub fn assert_right(&self, page: &Page) {
        for tile in page.iter().filter(|tile| !tile.is_flipped) {
            let Some(kv) = tile.tag.and_then(|tag| self.0.get(&tag)) else { continue };
            let own = &kv[kv.len() - tile.rows.len()..];
            assert!(tile.rows.iter().all(|(&row, value)| own.get(row) == Some(value)), "a wrong page was shared");
        }
    }
}

impl Cluster {
    /// Notes which pages `order` finishes and uses, and judges those that it seals.
    pub fn follow_pages(&mut self, node: usize, order: &Order) {
        let node = &mut self.nodes[node];
        for (tier, transitions) in order.transitions.iter().enumerate() {
            for (change, rank) in
                transitions.iter().flat_map(|it| (0..node.config.ranks.len()).map(move |rank| (it, rank)))
            {
                let (rank, place) = (&mut node.ranks[rank], (usize::from(change.group), change.page));
                if !matches!(change.entry.state, PageState::Sealed(_)) {
                    rank.finished.remove(&(tier, place.0, place.1));
                    continue;
                }
                rank.finished.insert((tier, place.0, place.1));
                let is_host = tier == Tier::Host as usize;
                self.truth.assert_right(&if is_host { rank.host[&place].clone() } else { rank.page(place) });
            }
        }
        let Command::Step { batch, .. } = &order.command else { return };
        for (group, pages) in batch.chunks.iter().flat_map(|chunk| chunk.pages.iter().enumerate()) {
            node.in_use.extend(pages.iter().map(|&page| (group, page)));
        }
    }

    /// Flips a bit in any tier, group, layer and rank of a node, if it has a page. Says whether that may be in use.
    pub fn flip_any(&mut self, node: usize, even_in_use: bool, rng: &mut impl Rng) -> Option<bool> {
        let (ranks, in_use) = (&self.nodes[node].ranks, &self.nodes[node].in_use);
        let is_in_use = |&(tier, group, page): &_| tier == Tier::Device as usize && in_use.contains(&(group, page));
        let rank = rng.random_range(0..ranks.len());
        let places: Vec<_> = ranks[rank].finished.iter().filter(|place| even_in_use || !is_in_use(place)).collect();
        let place = **places.choose(rng)?;
        let was_in_use = is_in_use(&place);
        self.flip(node, rank, place, rng.random_range(0..LAYERS));
        Some(was_in_use)
    }

    pub fn flip(&mut self, node: usize, rank: usize, (tier, group, page): (usize, usize, PageId), layer: u32) {
        let rank = &mut self.nodes[node].ranks[rank];
        let tile = match tier == Tier::Host as usize {
            true => &mut rank.host.get_mut(&(group, page)).unwrap()[layer as usize],
            false => rank.tiles.get_mut(&(group, page, layer)).unwrap(),
        };
        tile.set_flipped(true);
    }

    /// Flips a bit that the answer depends on, in a tier's third page.
    fn flip_third(&mut self, node: usize, tier: Tier) {
        self.flip(node, self.nodes[node].ranks.len() - 1, (tier as usize, TREE_GROUP, PageId(3)), LAYERS - 1);
    }

    pub fn damaged_pages(&self, node: usize) -> u64 {
        self.nodes[node].scheduler.stats().counters.damaged_pages
    }

    /// How much of a prompt L1, L2 and L3 hold.
    fn held(&self, node: usize, request: &Request) -> [u32; 3] {
        let (tiers, keys) = self.nodes[node].scheduler.probe(&request.prompt, &request.namespace);
        [
            tiers.device,
            tiers.host,
            4 * keys.iter().filter(|&&key| self.store.contains_key(&(key, TREE_GROUP))).count() as u32,
        ]
    }
}

fn tiered() -> Config {
    Config { host_pages: vec![32], has_storage: true, ..config(2, 4, 32) }
}

#[test]
fn a_bad_hit_gives_no_token_and_no_page_though_steps_go_on_during_its_check() {
    let mut cluster = Cluster::new([Config { steps_in_flight: 2, ..tiered() }]);
    serve(&mut cluster, 0, &request(0, 17, 1), None);
    cluster.flip_third(0, Tier::Device);
    let longer = Request { sampling: Sampling { frequency_penalty: 1.0, ..Sampling::default() }, ..request(0, 30, 9) };
    let id = cluster.submit(0, &longer, None);
    // Its lookup, and then every step of its answer.
    cluster.run(is_transfer);
    cluster.batches.clear();
    cluster.run(|lane| !is_transfer(lane));
    let rows: usize = cluster.batches.iter().map(|(_, batch)| batch.rows()).sum();
    assert_eq!((rows, cluster.outputs[&id].len()), (7, 0), "two of its nine steps had been issued");
    assert_eq!(cluster.held(0, &longer), [16; 3]);

    cluster.run(|_| true);
    cluster.assert_answer(id, &longer, false);
    cluster.assert_clean();
    assert_eq!((started(&cluster, id).cached.total(), cluster.damaged_pages(0)), (8, 1));
}

#[test]
fn a_check_puts_no_gap_between_overlapped_steps() {
    let mut cluster = Cluster::new([Config { steps_in_flight: 2, ..config(1, 4, 32) }]);
    cluster.submit(0, &request(0, 9, 40), None);
    cluster.run(|lane| !is_transfer(lane));
    let inputs: Vec<_> =
        cluster.batches.iter().flat_map(|(_, batch)| &batch.chunks).map(|chunk| &chunk.input).collect();
    assert_eq!(inputs[1..], [&Input::SampledBy { index: 0 }; 39]);
}

#[test]
fn an_answer_does_not_take_over_a_bad_copy_of_the_pages_that_it_computes() {
    let (mut cluster, request) = (pair(32), request(0, 5, 30));
    serve(&mut cluster, 0, &request, None);
    cluster.flip_third(0, Tier::Device);
    serve(&mut cluster, 0, &request, None);
}

#[test]
fn a_prefill_worker_with_a_bad_page_vouches_for_nothing_and_drops_it() {
    // Decode is sent the bad page and computed ones, the bad page alone, or computed ones alone.
    for (decode_has, len) in [(0, 30), (0, 17), (17, 30)] {
        let mut cluster = pair(32);
        serve(&mut cluster, PREFILL, &request(0, 17, 1), None);
        serve(&mut cluster, DECODE, &request(0, decode_has.max(1), 1), None);
        cluster.flip_third(PREFILL, Tier::Device);
        serve(&mut cluster, DECODE, &request(0, len, 3), Some(PREFILL));
        assert_eq!(cluster.nodes[DECODE].scheduler.stats().counters.failed_imports, 1);
        assert_eq!(cluster.held(PREFILL, &request(0, len, 3)), [8, 0, 0], "{decode_has}, {len}");
    }
}

#[test]
fn a_peer_whose_page_fails_a_fetch_drops_it() {
    let (mut cluster, mut request) = (pair(32), request(0, 17, 2));
    serve(&mut cluster, 0, &request, None);
    cluster.flip_third(0, Tier::Device);
    request.hint = Some(cluster.hint(0, &request));
    serve(&mut cluster, 1, &request, None);
    assert_eq!(cluster.held(0, &request), [8, 0, 0]);
}

#[test]
fn a_page_that_fails_on_its_way_to_l2_or_l3_leaves_every_tier() {
    for host_pages in [0, 32] {
        let (mut cluster, request) =
            (Cluster::new([Config { host_pages: vec![host_pages], ..tiered() }]), request(0, 14, 1));
        let id = cluster.submit(0, &request, None);
        while cluster.outputs[&id].is_empty() {
            cluster.advance(cluster.lanes()[0], false);
        }
        cluster.flip_third(0, Tier::Device);
        cluster.run(|_| true);
        assert_eq!(cluster.held(0, &request), [8, host_pages.min(8) as u32, 8]);
    }
}

#[test]
fn a_bad_page_in_l2_has_l1_check_its_own() {
    let mut cluster = Cluster::new([tiered()]);
    serve(&mut cluster, 0, &request(0, 17, 1), None);
    cluster.flip_third(0, Tier::Host);
    let before = cluster.nodes[0].scheduler.stats().counters.checked_pages;
    assert_eq!(cluster.verify(0).faults.len(), 1);
    assert_eq!(cluster.nodes[0].scheduler.stats().counters.checked_pages - before, 3);
    assert_eq!(cluster.held(0, &request(0, 17, 1)), [16, 8, 16]);
}

#[test]
fn a_page_that_goes_bad_under_an_answer_is_found_by_a_sweep_or_before_its_descendants_are_shared() {
    for mode in [CanaryMode::Log, CanaryMode::None] {
        let canary = CanaryConfig { mode, interval_steps: 1, pages: 8 };
        let mut cluster = Cluster::new([Config { canary, check_tokens: 1000, ..tiered() }]);
        let id = cluster.submit(0, &request(0, 17, 40), None);
        let turn = |cluster: &mut Cluster| cluster.advance(*cluster.lanes().last().unwrap(), false);
        while cluster.outputs[&id].len() < 5 {
            turn(&mut cluster);
        }
        cluster.flip_third(0, Tier::Device);
        while cluster.damaged_pages(0) == 0 {
            turn(&mut cluster);
        }
        assert_eq!(cluster.outputs[&id].len() < 10, mode == CanaryMode::Log);
        cluster.run(|_| true);
        assert_eq!(cluster.outputs[&id].len(), 42);
        cluster.assert_clean();
    }
}
