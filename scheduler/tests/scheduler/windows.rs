//! Sliding windows: what a sequence holds, and what is moved for it.

use std::cell::Cell;
use std::rc::Rc;

use baton_hicache::Retention::{Full, Window};
use baton_hicache::{Block, CacheGroups, Tier};
use baton_request::CachedTokens;
use baton_scheduler::{Command, Config};

use crate::cluster::{Cluster, Lane, config};
use crate::directed::{DECODE, PREFILL, is_transfer, request, started};
use crate::tiers::serve;

const WINDOW: usize = 1;

/// A window of 17 tokens, which is 4 pages before a token's own.
fn windowed(window_pages: usize) -> Config {
    let groups = CacheGroups::new(4, [Full, Window(17)]);
    Config { groups, pages: vec![128, window_pages], host_pages: vec![0, 64], ..config(1, 4, 128) }
}

/// Counts the window pages that are brought into L1, from anywhere.
fn count_arrivals(cluster: &mut Cluster) -> Rc<Cell<usize>> {
    let count = Rc::new(Cell::new(0));
    let seen = Rc::clone(&count);
    cluster.tamper = Some(Box::new(move |_, order| {
        let is_held = |block: &&Block| block[WINDOW].is_real();
        seen.set(
            seen.get()
                + match &order.command {
                    Command::Read(read) if read.layers.start == 0 => read.pages[WINDOW].len(),
                    Command::Copy(Tier::Device, pages) => pages.iter().map(|page| &page.device).filter(is_held).count(),
                    Command::Load(_, blocks) => blocks.iter().filter(is_held).count(),
                    _ => 0,
                },
        );
        Some(order)
    }));
    count
}

#[test]
fn ten_windows_hold_no_more_window_pages_than_four_in_either_role() {
    let most = |prompt, answer, prefill| {
        let mut cluster = Cluster::new([windowed(128), windowed(128)]);
        let (request, mut most) = (request(0, prompt, answer), [0; 2]);
        let id = cluster.submit(DECODE, &request, prefill);
        while let Some(&lane) = cluster.lanes().last() {
            most = [PREFILL, DECODE]
                .map(|at| most[at].max(cluster.nodes[at].scheduler.stats().group_pages.of_windows().held));
            cluster.advance(lane, false);
        }
        cluster.assert_answer(id, &request, false);
        most
    };
    // Pages that have left the window are held until their check: a chunk's, or a window's worth of an answer's.
    assert_eq!([most(68, 1, None), most(170, 1, None)], [[0, 12]; 2]);
    assert_eq!([most(2, 66, None), most(2, 168, None)], [[0, 9]; 2]);
    // Prefill holds the last window from the start, because its offer names those pages.
    assert_eq!([most(68, 1, Some(PREFILL)), most(170, 1, Some(PREFILL))], [[17, 5]; 2]);
}

#[test]
fn a_hand_off_moves_the_last_window_and_no_full_page_that_decode_has() {
    let mut cluster = Cluster::new([windowed(14), windowed(14)]);
    let arrivals = count_arrivals(&mut cluster);
    serve(&mut cluster, DECODE, &request(0, 170, 1), Some(PREFILL));
    assert_eq!(arrivals.take(), 5);
    assert_eq!(serve(&mut cluster, DECODE, &request(0, 170, 1), Some(PREFILL)).device, 168);
    assert_eq!(arrivals.take(), 0);

    let mut branch = request(0, 100, 1);
    branch.prompt.extend([5; 40]);
    let id = cluster.submit(DECODE, &branch, Some(PREFILL));
    cluster.run(|_| true);
    cluster.assert_answer(id, &branch, false);
    assert_eq!((started(&cluster, id).transferred_tokens, arrivals.take()), (39, 5));
}

#[test]
fn each_tier_and_a_peer_give_back_one_window() {
    let node = |host_pages, has_storage| Config {
        host_pages: vec![host_pages, 64],
        has_storage,
        pages: vec![44, 20],
        ..windowed(20)
    };
    let mut cluster = Cluster::new([node(128, true), node(0, true), node(0, false)]);
    let (arrivals, mut prompt) = (count_arrivals(&mut cluster), request(0, 170, 2));
    serve(&mut cluster, 0, &prompt, None);
    serve(&mut cluster, 0, &request(1, 176, 1), None);
    let none = CachedTokens::default();
    assert_eq!((serve(&mut cluster, 0, &prompt, None), arrivals.take()), (CachedTokens { host: 168, ..none }, 4));
    assert_eq!((serve(&mut cluster, 1, &prompt, None), arrivals.take()), (CachedTokens { storage: 168, ..none }, 4));
    prompt.hint = Some(cluster.hint(1, &prompt));
    assert_eq!((serve(&mut cluster, 2, &prompt, None), arrivals.take()), (CachedTokens { peer: 168, ..none }, 4));
}

#[test]
fn a_shared_prefix_that_had_lost_its_window_keeps_it_from_its_second_use() {
    let mut cluster = Cluster::new([windowed(32)]);
    let hits = [3, 4, 5].map(|token| {
        let mut question = request(0, 40, 1);
        question.prompt.extend([token + 5; 130]);
        serve(&mut cluster, 0, &question, None).device
    });
    assert_eq!(hits, [0, 0, 40]);
}

#[test]
fn a_worker_whose_window_pages_are_held_for_peers_waits_for_them_and_does_not_spin() {
    let prefill = Config { chunk_tokens: 128, max_running: 8, ..windowed(50) };
    let mut cluster = Cluster::new([prefill, Config { max_running: 16, ..windowed(128) }]);
    // Five exports hold 25 pages, because their reads stand still. Two more would hold 16 each, and a request has one.
    let mut requests: Vec<_> = (0..5).map(|first| request(first, 20, 1)).collect();
    let mut ids: Vec<_> = requests.iter().map(|request| cluster.submit(DECODE, request, Some(PREFILL))).collect();
    let is_no_read = |lane: &Lane| !matches!(lane, Lane::Transfer(DECODE, ..));
    cluster.run(is_no_read);
    requests.extend([request(5, 2, 9), request(6, 64, 1), request(7, 64, 1)]);
    ids.push(cluster.submit(PREFILL, &requests[5], None));
    ids.extend(requests[6..].iter().map(|request| cluster.submit(DECODE, request, Some(PREFILL))));
    cluster.run(|lane| matches!(lane, Lane::Room(..)));
    cluster.run(is_no_read);
    assert!(cluster.nodes[PREFILL].scheduler.stats().counters.preemptions > 0);
    cluster.run(|_| true);
    ids.iter().zip(&requests).for_each(|(&id, request)| cluster.assert_answer(id, request, false));
    cluster.assert_clean();
}

#[test]
fn a_restore_that_is_preempted_for_an_export_does_not_take_the_room_back() {
    let prefill = Config { pages: vec![64, 26], host_pages: vec![256, 256], chunk_tokens: 64, ..windowed(26) };
    let (mut cluster, cached, long) = (Cluster::new([prefill, windowed(128)]), request(0, 33, 1), request(2, 192, 1));
    serve(&mut cluster, PREFILL, &cached, None);
    serve(&mut cluster, PREFILL, &request(1, 256, 1), None);
    let exported = cluster.submit(DECODE, &long, Some(PREFILL));
    cluster.run(|lane| matches!(lane, Lane::Room(..)));
    let restored = cluster.submit(PREFILL, &cached, None);
    let restore = cluster.lanes().into_iter().find(is_transfer).unwrap();
    cluster.run(|lane| *lane != restore);
    for _ in 0..1000 {
        cluster.lanes().first().inspect(|&&lane| cluster.advance(lane, false));
    }
    assert!(cluster.nodes[PREFILL].scheduler.stats().counters.preemptions > 0);
    cluster.assert_answer(exported, &long, false);
    cluster.assert_answer(restored, &cached, false);
}
