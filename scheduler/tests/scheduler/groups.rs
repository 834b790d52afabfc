//! A model with four cache groups: the tree's, a sidecar, and two windows of different lengths.

use std::cell::Cell;
use std::rc::Rc;

use baton_hicache::Retention::{Full, Window};
use baton_hicache::{Block, CacheGroups, Tier};
use baton_request::CachedTokens;
use baton_scheduler::{Command, Config};

use crate::cluster::{Cluster, config};
use crate::directed::request;
use crate::rank::held;
use crate::tiers::serve;

/// Pages have four tokens, so the windows need the 2 and the 5 pages before a boundary.
fn node(host_pages: usize, has_storage: bool) -> Config {
    let groups = CacheGroups::new(4, [Full, Full, Window(9), Window(21)]);
    Config { groups, pages: vec![44, 44, 12, 20], host_pages: vec![host_pages; 4], has_storage, ..config(1, 4, 44) }
}

/// Counts each group's pages that are brought into L1, from anywhere.
pub fn count_arrivals(cluster: &mut Cluster) -> Rc<Cell<[usize; 4]>> {
    let counts = Rc::new(Cell::new([0; 4]));
    let seen = Rc::clone(&counts);
    cluster.tamper = Some(Box::new(move |_, order| {
        let mut counts = seen.get();
        let mut count = |block: &Block| held(block).for_each(|(group, _)| counts[group] += 1);
        match &order.command {
            Command::Copy(Tier::Device, pages) => pages.iter().for_each(|page| count(&page.device)),
            Command::Load(_, blocks) => blocks.iter().for_each(count),
            Command::Read(read) if read.layers.start == 0 => {
                counts.iter_mut().zip(&read.pages).for_each(|(count, pages)| *count += pages.len());
            }
            _ => {}
        }
        seen.set(counts);
        Some(order)
    }));
    counts
}

#[test]
fn each_tier_a_peer_and_a_hand_off_move_what_each_group_needs_and_no_more() {
    let mut cluster = Cluster::new([node(128, true), node(0, true), node(0, false), node(0, false)]);
    let (arrivals, mut prompt) = (count_arrivals(&mut cluster), request(0, 169, 2));
    serve(&mut cluster, 0, &prompt, None);
    serve(&mut cluster, 0, &request(1, 176, 1), None);
    let (none, needed) = (CachedTokens::default(), [42, 42, 2, 5]);
    assert_eq!((serve(&mut cluster, 0, &prompt, None), arrivals.take()), (CachedTokens { host: 168, ..none }, needed));
    assert_eq!((serve(&mut cluster, 1, &prompt, None).storage, arrivals.take()), (168, needed));
    assert_eq!((serve(&mut cluster, 3, &prompt, Some(1)).device, arrivals.take()), (168, needed));
    prompt.hint = Some(cluster.hint(1, &prompt));
    assert_eq!((serve(&mut cluster, 2, &prompt, None), arrivals.take()), (CachedTokens { peer: 168, ..none }, needed));
}

#[test]
fn a_page_that_any_one_group_lacks_shortens_the_hit_to_a_boundary_that_does_not_need_it() {
    for (lost, hit) in [
        (&[(1, 7)][..], 7),
        (&[(2, 7)], 10),
        (&[(2, 8)], 8),
        (&[(3, 4)], 10),
        (&[(3, 7)], 7),
        // Each shorter boundary needs the page that the next group lacks.
        (&[(1, 9), (2, 7), (3, 2), (2, 1)], 1),
    ] {
        let (mut cluster, prompt) = (Cluster::new([node(0, true), node(0, true)]), request(0, 41, 2));
        serve(&mut cluster, 0, &prompt, None);
        let keys = cluster.nodes[0].scheduler.probe(&prompt.prompt, &prompt.namespace).1;
        lost.iter().for_each(|&(group, page)| _ = cluster.store.remove(&(keys[page], group)).unwrap());
        assert_eq!(serve(&mut cluster, 1, &prompt, None).storage, 4 * hit, "{lost:?}");
    }
}
