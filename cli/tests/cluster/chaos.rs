//! Many requests on a cluster that is being damaged or swamped. Variables make the runs longer.

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::Value;
use tokio::time::{sleep, timeout};

use crate::harness::{Process, pid, prompt, sampled};
use crate::routing::per_worker;
use crate::survival_rig::*;

#[tokio::test]
async fn while_workers_are_killed_and_frozen_every_client_that_stays_gets_the_references_bits() {
    let bodies: Vec<_> = (0..scale("BATON_CHAOS_REQUESTS", 250)).map(|number| mixed(number, 300)).collect();
    let expected = references(&bodies).await;
    let cluster = Process::up("--prefill 2 --decode 2 --max-total-tokens 2048 --hicache-ratio 2").await;
    let client = async |(number, body): (usize, &Value)| {
        if number % 5 == 4 {
            let _ = timeout(Duration::from_millis(number as u64 * 7 % 200), answer(&cluster, body)).await;
        } else {
            assert!(answer(&cluster, body).await.unwrap() == expected[number], "request {number}");
        }
    };
    let (frozen, faults) = (Cell::new(None), Cell::new([0, 0]));
    let vandal = async {
        let mut rng = SmallRng::seed_from_u64(scale("BATON_CHAOS_SEED", 1).into());
        for round in 0.. {
            sleep(Duration::from_millis(rng.random_range(200..1000))).await;
            cluster.wait_for_workers().await;
            // Decode first, so that even a short run loses streams.
            let victim = cluster.workers().await.remove(if round == 0 { 2 } else { rng.random_range(0..4) });
            let [kills, freezes] = faults.get();
            if round % 3 == 1 {
                faults.set([kills, freezes + 1]);
                frozen.set(Some(pid(&victim)));
                Process::signal(pid(&victim), libc::SIGSTOP);
                sleep(Duration::from_millis(rng.random_range(1000..6000))).await;
                Process::signal(frozen.take().unwrap(), libc::SIGCONT);
            } else {
                faults.set([kills + 1, freezes]);
                restart(&cluster, &victim, libc::SIGKILL).await;
            }
        }
    };
    let began = Instant::now();
    tokio::select! {
        () = stream::iter(bodies.iter().enumerate()).for_each_concurrent(16, client) => {}
        () = vandal => {}
    }
    frozen.take().into_iter().for_each(|pid| Process::signal(pid, libc::SIGCONT));
    let ended = Instant::now();
    cluster.assert_clean().await;
    let ([kills, freezes], lost) = (faults.get(), moves(&cluster, "lost").await);
    let (took, tidied) = (ended - began, ended.elapsed());
    println!(
        "{} requests in {took:.1?}: {kills} kills, {freezes} freezes, {lost} moves; clean in {tidied:.2?}",
        bodies.len()
    );
    assert!(lost > 0, "no stream was disturbed");
}

#[tokio::test]
async fn at_ten_times_capacity_the_excess_gets_a_429_and_the_rest_completes() {
    let limits = "--max-total-tokens 256 --max-running-requests 2 --max-queued-requests 2";
    let cluster = Process::up(&format!("--prefill 2 --decode 2 {limits}")).await;
    let bodies: Vec<_> = (0..80).map(|seed| sampled(&prompt(seed, 100), 60)).collect();
    for _ in 0..3 {
        let responses = join_all(bodies.iter().map(|body| cluster.open("/generate", body))).await;
        let (served, refused): (Vec<_>, Vec<_>) = responses.iter().partition(|response| response.status() == 200);
        assert!(served.len() >= 8 && !refused.is_empty(), "{} were served", served.len());
        assert!(refused.iter().all(|response| response.status() == 429 && response.headers()["retry-after"] == "1"));
        cluster.assert_clean().await;
    }
}

#[tokio::test]
async fn clients_that_leave_before_their_first_byte_skew_nothing_even_across_a_restart() {
    let cluster = Process::up("--decode 2 --max-running-requests 2 --max-total-tokens 1024").await;
    let leave = async |seed: u32| {
        let patience = Duration::from_millis(u64::from(seed * 37 % 300));
        let _ = timeout(patience, cluster.open("/generate", &sampled(&prompt(seed, 200), 800))).await;
    };
    join_all((0..200).map(leave)).await;
    cluster.assert_clean().await;
    restart(&cluster, &cluster.workers().await[1], libc::SIGKILL).await;
    let sent = async || per_worker(&cluster, "requests_total").await.split_off(1);
    let before = sent().await;
    for seed in 200..220 {
        cluster.generate(&sampled(&prompt(seed, 20), 1)).await;
    }
    assert_eq!(sent().await, [before[0] + 10, before[1] + 10]);
    cluster.assert_clean().await;
}
