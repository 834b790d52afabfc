//! Whatever happens to pages on their way, an answer has the bits of a unified server's.

use std::sync::Arc;

use baton_hicache::{HostArena, KvMemory, PageId, PerGroup, Tag};
use baton_transfer::protocol::{Holder, Offer, RoomId, ToDecode, ToPrefill, TransportKind};
use baton_transfer::{
    ClusterSecret, Control, Incoming, PageRead, QuicConfig, Read, ReadError, TransportChoice, TransportConfig,
};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::{Process, TEST_TIMEOUT, eventually, prompt};
use crate::transfer_rig::*;

const ONE_REQUEST: &str = "--max-total-tokens 224";

/// A count in the process's status file, such as `Threads` or `VmRSS` (in KiB).
fn count(process: &Process, field: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.pid())).unwrap();
    status.split_once(&format!("{field}:")).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

/// The held bytes were meant for the pages that the second request now has, and it is then answered from those.
async fn assert_late_bytes_are_harmless(pair: &Pair) {
    pair.ask(2).await;
    pair.relay.release().await;
    assert_eq!(pair.ask(2).await["meta_info"]["cached_tokens"], 192);
    pair.assert_clean().await;
}

#[tokio::test]
async fn the_late_bytes_of_an_aborted_request_land_nowhere() {
    let pair = Pair::start("", ONE_REQUEST).await;
    pair.relay.set(Some(Fault::Hold));
    tokio::select! {
        _ = pair.ask(1) => panic!("it was answered without its pages"),
        () = pair.relay.wait_until_holding() => {}
    }
    pair.assert_clean().await;
    assert_eq!(pair.decode.metric("decode", "baton_handoffs_failed_total").await, 0);
    assert_late_bytes_are_harmless(&pair).await;
    assert_eq!(pair.decode.metric("decode", "baton_handoffs_pulled_total").await, 1);
}

#[tokio::test]
async fn bytes_that_come_after_every_timeout_land_nowhere() {
    let timeout = "--disaggregation-timeout 3";
    let pair = Pair::start(timeout, &format!("{timeout} {ONE_REQUEST}")).await;
    pair.relay.set(Some(Fault::Hold));
    assert_eq!(transferred(&pair.ask(1).await), 0);
    pair.relay.wait_until_holding().await;
    pair.assert_clean().await;
    assert_late_bytes_are_harmless(&pair).await;
}

#[tokio::test]
async fn a_decode_worker_that_wakes_after_its_pages_were_reused_computes_them_itself() {
    let pair = Pair::start(&format!("--disaggregation-timeout 3 {ONE_REQUEST}"), "").await;
    let other = Process::worker("decode", "").await;
    pair.relay.set(Some(Fault::Hold));
    let churn = async {
        pair.relay.wait_until_holding().await;
        Process::signal(pair.decode.pid(), libc::SIGSTOP);
        for seed in 2..4 {
            pair.ask_of(&other, seed).await;
        }
        assert!(pair.prefill.metric("prefill", "baton_evicted_pages_total").await >= 12);
        pair.relay.release().await;
        Process::signal(pair.decode.pid(), libc::SIGCONT);
    };
    assert_eq!(transferred(&tokio::join!(pair.ask(1), churn).0), 0);
    pair.assert_clean().await;
}

#[tokio::test]
async fn a_flipped_bit_a_cut_and_a_replay_are_each_caught_and_named() {
    let pair = Pair::start("", "").await;
    for (seed, symptom) in [(10, "fails its checksum"), (20, "closed the connection"), (30, "belongs to another page")]
    {
        // The first leaves a connection open, so that what is kept of the second has no greeting.
        for seed in [seed + 1, seed + 2] {
            pair.relay.set(None);
            assert_eq!(transferred(&pair.ask(seed).await), PROMPT_TOKENS - 1);
        }
        let earlier = pair.relay.set(None);
        pair.relay.set(Some(match seed {
            10 => Fault::FlipBit,
            20 => Fault::Cut,
            _ => Fault::Replay(earlier),
        }));
        assert_eq!(transferred(&pair.ask(seed).await), 0);
        pair.decode.wait_for_log(symptom).await;
    }
    assert_eq!(pair.decode.metric("decode", "baton_handoffs_failed_total").await, 3);
    pair.assert_clean().await;
}

#[tokio::test]
async fn one_connection_serves_every_handoff_and_is_replaced_unnoticed_when_it_is_dropped() {
    let pair = Pair::start("", "").await;
    let load = || {
        let descriptors = |it: &Process| std::fs::read_dir(format!("/proc/{}/fd", it.pid())).unwrap().count() as u64;
        [&pair.prefill, &pair.decode].iter().map(|it| count(it, "Threads") + descriptors(it)).sum::<u64>()
    };
    pair.ask(0).await;
    let before = load();
    for seed in 1..=30 {
        assert_eq!(transferred(&pair.ask(seed).await), PROMPT_TOKENS - 1);
        if seed == 15 {
            pair.relay.sever();
        }
    }
    assert_eq!(pair.relay.connections_accepted(), 2);
    // The HTTP servers may each keep one more connection or thread.
    eventually("threads and descriptors are back where they were", async || load() <= before + 4).await;
}

/// Claims a prompt as a decode worker does. The offer stands while the channel lives.
async fn claim(prefill: &Process) -> (Control, Offer) {
    let (format, claim) = as_peer(prefill, prompt(9, 17)).await;
    let (bind, secret) = (([127, 0, 0, 1], 0).into(), ClusterSecret::default());
    let (sender, mut inbox) = tokio::sync::mpsc::unbounded_channel();
    let config = QuicConfig { bind, secret, format, idle_timeout: TEST_TIMEOUT };
    let control = Control::start(config, move |message| drop(sender.send(message))).unwrap();
    control.open(RoomId(0), control_address(prefill).await);
    control.to_prefill(RoomId(0), ToPrefill::Claim(Box::new(claim)));
    match inbox.recv().await {
        Some(Incoming::FromPrefill(_, ToDecode::Offer(offer))) => (control, *offer),
        other => panic!("{other:?}"),
    }
}

/// Reads one page as a member would, but without knowing its tag.
async fn read_page(offer: &Offer, holder: Holder, src: PageId) -> ReadError {
    let arena = Arc::new(HostArena::new(offer.holders[0].layouts[0].clone(), 1).unwrap());
    let (bind, memory) = (([127, 0, 0, 1], 0).into(), PerGroup::from_iter([arena as Arc<dyn KvMemory>]));
    let config = TransportConfig { bind, secret: ClusterSecret::default(), memory, timeout: TEST_TIMEOUT };
    let transport = TransportChoice { only: Some(TransportKind::Tcp), ..Default::default() }.start(&config).unwrap();
    let pages = PerGroup::from_iter([vec![PageRead { src, dst: PageId(0), tag: Tag([0; 16]) }]]);
    let read = Read { room: RoomId(0), export: offer.export, holders: Arc::new([holder]), layers: 0..4, pages };
    let (sender, result) = tokio::sync::oneshot::channel();
    transport.read(read, Box::new(move |result| drop(sender.send(result))));
    result.await.unwrap().unwrap_err()
}

#[tokio::test]
async fn the_kv_port_gives_nothing_for_other_pages_huge_lengths_or_noise() {
    let pair = Pair::start("", "").await;
    pair.relay.set(Some(Fault::Hold));
    let misuse = async {
        pair.relay.wait_until_holding().await;
        let (control, offer) = claim(&pair.prefill).await;
        let (address, memory_kib) = (kv_address(&pair.prefill).await, count(&pair.prefill, "VmRSS"));
        let (own, holder) = (offer.pages[0][0], &offer.holders[0]);
        assert!(matches!(read_page(&offer, holder.clone(), own).await, ReadError::Damaged(_)), "its own is served");
        // The held request's pages are among these.
        for page in (0..32).chain([u32::MAX]).map(PageId).filter(|&page| page != own) {
            assert!(matches!(read_page(&offer, holder.clone(), page).await, ReadError::Refused));
        }
        let mut inflated = holder.clone();
        inflated.layouts[0].heads.end = u32::MAX;
        assert!(matches!(read_page(&offer, inflated, own).await, ReadError::Refused));
        let mut rng = SmallRng::seed_from_u64(1);
        for _ in 0..200 {
            let (mut stream, mut answer) = (tokio::net::TcpStream::connect(address).await.unwrap(), Vec::new());
            // It may hang up at any point.
            let _ = stream.write_all(&rng.random::<[u8; 1024]>()).await;
            let _ = stream.read_to_end(&mut answer).await;
            assert!(answer.len() <= 32, "a stranger was told more than a nonce");
        }
        assert!(count(&pair.prefill, "VmRSS") < memory_kib + (16 << 10));
        control.close().await;
        pair.relay.release().await;
    };
    assert_eq!(transferred(&tokio::join!(pair.ask(1), misuse).0), PROMPT_TOKENS - 1);
    pair.assert_clean().await;
}
