//! Random clusters, requests, orders of events and faults. A failure names its seed, and replays from it.

use std::time::Duration;

use baton_hicache::Eviction;
use baton_request::{Namespace, PromptScoring, Request, Sampling, Stop};
use baton_scheduler::{
    Admission, CanaryConfig, CanaryMode, Config, Counters, Event, Policies, Prefetch, Window, Write,
};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::cluster::{Cluster, config};
use crate::model::{VOCAB, hash};

const NODES: usize = 3;
const LONGEST: usize = 48;

fn random_cluster(rng: &mut SmallRng) -> Cluster {
    let page_tokens = *[1, 3, 4, 8].choose(rng).unwrap();
    let span = rng.random_bool(0.5).then(|| Window::span_of(rng.random_range(1..12), page_tokens));
    Cluster::new((0..NODES).map(|_| {
        let config = random_config(rng, page_tokens);
        let window = |span| {
            let least = Window::peak(span, config.chunk_tokens, page_tokens).min(config.pages);
            Window { span, pages: rng.random_range(least..=config.pages), host_pages: config.host_pages / 2 }
        };
        Config { window: span.map(window), ..config }
    }))
}

fn random_config(rng: &mut SmallRng, page_tokens: usize) -> Config {
    Config {
        stages: rng.random_range(1..=2),
        canary: CanaryConfig { mode: CanaryMode::Log, interval_steps: rng.random_range(0..20), pages: 3 },
        max_running: rng.random_range(1..6),
        chunk_tokens: rng.random_range(1..20),
        steps_in_flight: rng.random_range(1..=3),
        host_pages: *[0, 1, 3].choose(rng).unwrap() * LONGEST / page_tokens,
        has_storage: rng.random_bool(0.4),
        policies: Policies {
            order: *[Admission::Fcfs, Admission::Lpm].choose(rng).unwrap(),
            eviction: *[Eviction::Lru, Eviction::Lfu, Eviction::Slru].choose(rng).unwrap(),
            write: *[Write::Through, Write::Selective, Write::Back].choose(rng).unwrap(),
            prefetch: *[Prefetch::BestEffort, Prefetch::Timeout, Prefetch::WaitComplete].choose(rng).unwrap(),
            no_refresh: false,
        },
        min_handoff_tokens: rng.random_range(0..6),
        ..config(rng.random_range(1..=2), page_tokens, rng.random_range(LONGEST..2 * LONGEST).div_ceil(page_tokens))
    }
}

/// Prompts come from a few families, so that prefixes are shared, and so do seeds, so that whole answers are.
fn random_request(rng: &mut SmallRng) -> Request {
    let (family, len) = (rng.random_range(0..3), rng.random_range(1..30));
    let max_tokens = rng.random_range(0..=LONGEST + 1 - len) as u32;
    Request {
        prompt: (0..len).map(|at| (hash((at, if at < 5 { 0 } else { family })) % u64::from(VOCAB)) as u32).collect(),
        namespace: Namespace { cache_salt: ["", "", "", "a"].choose(rng).unwrap().to_string(), ..Namespace::default() },
        sampling: Sampling {
            seed: rng.random_range(0..2),
            frequency_penalty: rng.random_bool(0.2).into(),
            ..Sampling::default()
        },
        stop: Stop {
            max_tokens: Some(max_tokens),
            ids: if rng.random_bool(0.3) { vec![0] } else { vec![] },
            min_tokens: 0,
        },
        prompt_scoring: rng.random_bool(0.2).then(|| PromptScoring { from: rng.random_range(1..30), top: 0 }),
        ..Request::default()
    }
}

fn simulate(seed: u64) -> Vec<Counters> {
    let rng = &mut SmallRng::seed_from_u64(seed);
    let mut cluster = random_cluster(rng);
    let fault_rate = *[0.0, 0.03].choose(rng).unwrap();
    let arrival_rate = *[0.002, 0.05].choose(rng).unwrap();
    let mut requests = Vec::new();
    for turn in 0.. {
        assert!(turn < 1_000_000, "the cluster makes no progress");
        let lanes = cluster.lanes();
        if requests.len() < 20 && (lanes.is_empty() || rng.random_bool(arrival_rate)) {
            let (mut request, node) = (random_request(rng), rng.random_range(1..NODES));
            request.hint = rng.random_bool(0.4).then(|| cluster.hint(rng.random_range(0..NODES), &request));
            let id = cluster.submit(node, &request, rng.random_bool(0.8).then(|| rng.random_range(0..node)));
            requests.push((id, node, request, false));
        } else if let Some(&lane) = lanes.choose(rng) {
            cluster.advance(lane, rng.random_bool(fault_rate));
        } else {
            break;
        }
        if rng.random_bool(fault_rate / 4.0) {
            let victim = requests.len().saturating_sub(rng.random_range(1..4));
            let (id, node, _, aborted) = &mut requests[victim];
            *aborted = true;
            cluster.handle(*node, Event::Abort(*id));
        }
        if rng.random_bool(fault_rate) {
            cluster.pass_time(Duration::from_secs(rng.random_range(0..8)));
        }
    }
    requests.iter().for_each(|(id, _, request, aborted)| cluster.assert_answer(*id, request, *aborted));
    cluster.assert_clean();
    (0..NODES).for_each(|node| assert_eq!(cluster.verify(node).faults, [""; 0]));
    let counters: Vec<Counters> = cluster.nodes.iter().map(|node| node.scheduler.stats().counters).collect();
    assert!(fault_rate > 0.0 || counters.iter().all(|counters| counters.failed_imports == 0));
    counters
}

#[test]
fn every_answer_equals_the_oracles_and_every_page_comes_back() {
    let seeds = std::env::var("BATON_SEEDS").map_or(300, |count| count.parse().unwrap());
    let run = |seed| std::panic::catch_unwind(|| simulate(seed)).unwrap_or_else(|_| panic!("seed {seed} failed"));
    let counters: Vec<Counters> = (0..seeds).flat_map(run).collect();
    let paths: [fn(&Counters) -> u64; 13] = [
        |it| it.preemptions,
        |it| it.imports,
        |it| it.failed_imports,
        |it| it.aborts,
        |it| it.evicted_pages,
        |it| it.mixed_steps,
        |it| it.cached_tokens,
        |it| it.host_tokens,
        |it| it.storage_tokens,
        |it| it.peer_tokens,
        |it| it.short_restores,
        |it| it.swept_pages,
        |it| it.damaged_pages,
    ];
    for (number, path) in paths.iter().enumerate() {
        assert!(counters.iter().map(path).sum::<u64>() >= seeds / 4, "path {number} is hardly exercised");
    }
}
