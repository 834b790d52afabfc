//! What the scheduler itself costs, with a rank that answers at once: `cargo bench -p baton-scheduler`.

use std::collections::VecDeque;
use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_hicache::{CacheGroups, EvictionPolicy, KeyChain, KeyRoot, Layout, PrefixCache, Retention, TenantId};
use baton_request::{Event as Output, Namespace, Request, Scored, Stop};
use baton_scheduler::{
    Action, CanaryConfig, CanaryMode, Command, Config, Epoch, Event, Intake, Order, Outcome, Policies, Report,
    RequestId, Scheduler, SpeculationConfig, Tick,
};
use baton_transfer::protocol::Holder;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

const RUNNING: usize = 256;
const WAITING: usize = 10_000;
const VOCAB: u32 = 128_000;
const PAGE_TOKENS: usize = 16;
/// Half of each prompt is one of these few prefixes.
const PROMPT_TOKENS: u32 = 1024;
const PREFIXES: u32 = 16;
const STEPS: usize = 8000;
/// Pages of each prompt in the tree.
const CHAIN: usize = 32;

fn config() -> Config {
    let layout = Layout { page_tokens: PAGE_TOKENS, head_dim: 128, layers: (0..32).collect(), heads: 0..8 };
    Config {
        epoch: Epoch {
            id: Default::default(),
            root: KeyRoot::new([]),
            lineage: Default::default(),
            label: String::new(),
        },
        routes: None,
        vocab_size: VOCAB,
        context_length: 8192,
        layers: 32,
        groups: CacheGroups::new(PAGE_TOKENS, [Retention::Full]),
        pages: vec![32_768],
        host_pages: vec![0],
        has_storage: false,
        has_near_storage: false,
        policies: Policies::default(),
        canary: CanaryConfig { mode: CanaryMode::Log, interval_steps: 32, pages: 2 },
        speculation: SpeculationConfig { max_draft: 15, free_rows: 64, ..SpeculationConfig::default() },
        check_tokens: 256,
        max_running: RUNNING,
        max_queued: WAITING,
        chunk_tokens: 4096,
        steps_in_flight: 2,
        pauses_for_tiers: false,
        stages: 1,
        ranks: vec![Holder { endpoints: Vec::new(), layouts: [layout].into_iter().collect() }],
        boot: 0,
        intake: Intake::Fetches,
        min_handoff_tokens: PAGE_TOKENS,
        handoff_timeout: Duration::from_secs(30),
    }
}

fn submission(id: u64, rng: &mut SmallRng) -> Event {
    let prefix = rng.random_range(0..PREFIXES);
    let token = |at| if at < PROMPT_TOKENS / 2 { prefix + at } else { rng.random_range(0..VOCAB) };
    let prompt = (0..PROMPT_TOKENS).map(token).collect();
    let stop = Stop { max_tokens: Some(rng.random_range(128..=640)), min_tokens: 0, ids: vec![VOCAB - 1] };
    let request = Box::new(Request { prompt, stop, ..Request::default() });
    Event::Submit { id: RequestId(id), request, prefill: None, guide: None }
}

fn report(order: &Order, rng: &mut SmallRng) -> Event {
    let token = |_| Scored { id: rng.random_range(0..VOCAB - 1), logprob: None, top: Vec::new(), asked: Vec::new() };
    let outcome = match &order.command {
        Command::Step { batch, .. } => Outcome::Sampled(batch.logits_requests().map(token).collect()),
        Command::Check(..) => Outcome::Bad(Vec::new()),
        _ => Outcome::Done,
    };
    Event::Rank(0, Report::Finished(order.id, outcome))
}

/// Each step's time, from its results to all the actions that follow, once the pool is full and evicting.
fn steps(rng: &mut SmallRng) -> Vec<Duration> {
    let (mut scheduler, mut orders) = (Scheduler::new(config()), VecDeque::<Arc<Order>>::new());
    let (mut submitted, mut finished, mut times) = (0, 0, Vec::new());
    while times.len() < 2 * STEPS {
        while submitted - finished < (RUNNING + WAITING) as u64 {
            scheduler.handle(Tick::ZERO, submission(submitted, rng));
            submitted += 1;
        }
        let order = orders.pop_front();
        let is_step = order.as_ref().is_some_and(|order| matches!(order.command, Command::Step { .. }));
        let (event, began) = (order.map(|order| report(&order, rng)), Instant::now());
        event.into_iter().for_each(|event| scheduler.handle(Tick::ZERO, event));
        while let Some(action) = scheduler.poll() {
            match action {
                Action::ToRanks(order) => orders.push_back(order),
                Action::Output(_, Output::Finished(_)) => finished += 1,
                _ => {}
            }
        }
        let (stats, _) = black_box((scheduler.stats(), scheduler.deadline()));
        times.extend(is_step.then(|| began.elapsed()));
        assert!(times.len() < STEPS || stats.running == RUNNING && stats.counters.evicted_pages > 0, "{stats:?}");
    }
    times.split_off(STEPS)
}

/// Nanoseconds a page, in a full tree of `pages`: to look a random prompt up from its tokens, to do so from its keys, and
/// to replace the oldest prompt with a new one.
fn tree(pages: usize, rng: &mut SmallRng) -> [f64; 3] {
    const ROUNDS: usize = 10_000;
    let (mut cache, root) = (PrefixCache::new(&config().groups, &[pages], EvictionPolicy::Lru), KeyRoot::new([]));
    let keys_of = |prompt: usize| {
        let mut chain = KeyChain::new(&root, &Namespace::default(), PAGE_TOKENS);
        chain.extend(&[prompt as u32; CHAIN * PAGE_TOKENS]);
        chain
    };
    let insert = |cache: &mut PrefixCache, chain: &KeyChain| {
        let lease = cache.open(chain.keys(), CHAIN).expect("nothing is held");
        cache.seal(&lease, chain.keys(), TenantId::default());
        cache.release(lease);
        black_box((cache.take_evicted(), cache.take_transitions()));
    };
    // Twice over, so that the tree's slots have been used again.
    let held = pages / CHAIN..2 * pages / CHAIN;
    (0..held.end).for_each(|prompt| insert(&mut cache, &keys_of(prompt)));
    let known: Vec<_> = (0..ROUNDS).map(|_| keys_of(rng.random_range(held.clone()))).collect();
    let new: Vec<_> = (held.end..).take(ROUNDS).map(keys_of).collect();
    let time = |work: &mut dyn FnMut(usize)| {
        let began = Instant::now();
        (0..ROUNDS).for_each(work);
        began.elapsed().as_nanos() as f64 / (ROUNDS * CHAIN) as f64
    };
    [
        time(&mut |_| assert_eq!(cache.hit(keys_of(rng.random_range(held.clone())).keys()), CHAIN)),
        time(&mut |round| assert_eq!(cache.hit(known[round].keys()), CHAIN)),
        time(&mut |round| insert(&mut cache, &new[round])),
    ]
}

fn main() {
    let rng = &mut SmallRng::seed_from_u64(1);
    let mut times = steps(rng);
    times.sort();
    let (mean, median, p99) =
        (times.iter().sum::<Duration>() / STEPS as u32, times[STEPS / 2], times[STEPS * 99 / 100]);
    println!(
        "A step with {RUNNING} running and {WAITING} waiting: mean {mean:.1?}, median {median:.1?}, p99 {p99:.1?}"
    );

    let rounds: Vec<[[f64; 3]; 2]> = (0..5).map(|_| [100_000, 1_000_000].map(|pages| tree(pages, rng))).collect();
    for (index, what) in
        ["A lookup from tokens", "A lookup from keys", "An eviction and an insertion"].into_iter().enumerate()
    {
        let [small, large] = [0, 1].map(|size| {
            let mut times: Vec<f64> = rounds.iter().map(|round| round[size][index]).collect();
            times.sort_by(f64::total_cmp);
            times[times.len() / 2]
        });
        println!(
            "{what}, a page: {small:.0} ns among 100,000 and {large:.0} ns among a million: {:.2}x",
            large / small
        );
    }
}
