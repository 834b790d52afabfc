//! Random clusters, requests, orders of events and faults. A failure names its seed, and replays from it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::catch_unwind;
use std::sync::Mutex;
use std::time::Duration;

use baton_hicache::Retention::{self, Full, Snapshot, Window};
use baton_hicache::{CacheGroups, EvictionPolicy, TREE_GROUP};
use baton_request::{Event as Output, Namespace, PromptScoring, Request, Sampling, Stop};
use baton_scheduler::{
    CanaryConfig, CanaryMode, Config, Counters, Event, Intake, Policies, PrefetchPolicy, PriorityPolicy,
    SchedulePolicy, WritePolicy,
};
use rand::rngs::SmallRng;
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};

use crate::clients::Client;
use crate::cluster::{Cluster, Lane, config};
use crate::crashes::Bug;
use crate::deferred::any_grammar;
use crate::model::{VOCAB, hash};
use crate::speculation::{random_prediction, random_speculation};
use crate::updates::{ADAPTER, Stage, VERSIONS};

const NODES: usize = 3;
const CLIENTS: usize = 16;
const LONGEST: usize = 48;

/// The first group, and in half of the seeds a window. Every third seed has a sidecar too, and perhaps another window.
/// Two seeds in five have a recurrent state, which takes the place of a fourth group.
fn random_retentions(seed: u64, rng: &mut SmallRng) -> Vec<Retention> {
    let window = |rng: &mut SmallRng| Window(rng.random_range(1..12));
    let mut retentions = Vec::from_iter(rng.random_bool(0.5).then(|| window(rng)));
    if seed % 3 == 2 {
        retentions.push(Full);
        retentions.extend(rng.random_bool(0.7).then(|| window(rng)));
        retentions.shuffle(rng);
    }
    if seed % 5 < 2 {
        retentions.truncate(2);
        retentions.insert(rng.random_range(0..=retentions.len()), Snapshot);
    }
    [vec![Full], retentions].concat()
}

fn has_priorities(seed: u64) -> bool {
    seed % 7 < 2
}

fn has_updates(seed: u64) -> bool {
    seed % 11 < 5
}

/// In every other seed a request belongs to one of three tenants, of which one has a limit.
fn assign_owner(request: &mut Request, seed: u64, rng: &mut SmallRng) {
    if seed % 2 == 1 {
        let name = *["busy", "busy", "quiet", "capped"].choose(rng).unwrap();
        request.namespace.confine_to(name);
        request.cache_share = (name == "capped").then_some(0.2);
        // The oracle tells namespaces apart by this.
        request.sampling.sample += 2 * name.len() as u32;
    }
    request.priority = if has_priorities(seed) { rng.random_range(-2..3) } else { 0 };
}

fn random_cluster(seed: u64, rng: &mut SmallRng) -> Cluster {
    let page_tokens = *[1, 3, 4, 8].choose(rng).unwrap();
    let groups =
        CacheGroups::new(page_tokens, random_retentions(seed, rng)).with_snapshot_interval(rng.random_range(1..40));
    Cluster::new((0..NODES).map(|_| {
        let config = random_config(rng, page_tokens, has_priorities(seed));
        let (pages, host_pages) = (config.pages[TREE_GROUP], config.host_pages[TREE_GROUP]);
        let pools = |group| match groups.is_independent(group) {
            true => {
                let most = if groups.is_snapshot(group) { pages.min(20) } else { pages };
                (rng.random_range(groups.peak_pages(group, pages, config.chunk_tokens)..=most), host_pages / 2)
            }
            false => (pages, host_pages),
        };
        let (pages, host_pages) = groups.all().map(pools).unzip();
        Config { groups: groups.clone(), pages, host_pages, ..config }
    }))
}

fn random_config(rng: &mut SmallRng, page_tokens: usize, has_priorities: bool) -> Config {
    let (has_storage, stages) = (rng.random_bool(0.4), rng.random_range(1..=2));
    Config {
        stages,
        canary: CanaryConfig { mode: CanaryMode::Log, interval_steps: rng.random_range(0..20), pages: 3 },
        speculation: random_speculation(rng, stages),
        check_tokens: rng.random_range(1..24),
        max_running: rng.random_range(1..6),
        chunk_tokens: rng.random_range(1..20),
        steps_in_flight: rng.random_range(1..=3),
        host_pages: vec![*[0, 1, 3].choose(rng).unwrap() * LONGEST / page_tokens],
        has_storage,
        has_near_storage: has_storage,
        pauses_for_tiers: true,
        policies: Policies {
            order: *[SchedulePolicy::Fcfs, SchedulePolicy::Lpm].choose(rng).unwrap(),
            priority: has_priorities
                .then(|| PriorityPolicy { low_values_first: rng.random(), preemption_threshold: 1 }),
            eviction: *[EvictionPolicy::Lru, EvictionPolicy::Lfu, EvictionPolicy::Slru].choose(rng).unwrap(),
            write: *[WritePolicy::Through, WritePolicy::Selective, WritePolicy::Back].choose(rng).unwrap(),
            prefetch: *[PrefetchPolicy::BestEffort, PrefetchPolicy::Timeout, PrefetchPolicy::WaitComplete]
                .choose(rng)
                .unwrap(),
            no_refresh: false,
            partial_pages: rng.random_bool(0.7),
        },
        handoff_timeout: Duration::from_secs(rng.random_range(2..12)),
        min_handoff_tokens: rng.random_range(0..6),
        ..config(rng.random_range(1..=2), page_tokens, rng.random_range(LONGEST..2 * LONGEST).div_ceil(page_tokens))
    }
}

/// Prompts come from a few families, so that prefixes are shared, and so do seeds, so that whole answers are.
fn random_request(rng: &mut SmallRng) -> Request {
    let (family, len) = (rng.random_range(0..3), rng.random_range(1..30));
    let tenant = *[0, 0, 0, 1].choose(rng).unwrap();
    let max_tokens = rng.random_range(0..=LONGEST + 1 - len) as u32;
    Request {
        prompt: (0..len).map(|at| (hash((at, if at < 5 { 0 } else { family })) % u64::from(VOCAB)) as u32).collect(),
        namespace: Namespace { cache_salt: "a".repeat(tenant), ..Namespace::default() },
        sampling: Sampling {
            seed: rng.random_range(0..2),
            sample: tenant as u32,
            frequency_penalty: rng.random_bool(0.2).into(),
            ..Sampling::default()
        },
        stop: Stop {
            max_tokens: Some(max_tokens),
            ids: if rng.random_bool(0.3) { vec![0] } else { vec![] },
            min_tokens: 0,
        },
        prompt_scoring: rng.random_bool(0.2).then(|| PromptScoring { from: rng.random_range(1..30), top: 0 }),
        grammar: rng.random_bool(0.3).then(any_grammar),
        ..Request::default()
    }
}

/// One seed's run.
struct Simulation {
    seed: u64,
    rng: SmallRng,
    cluster: Cluster,
    clients: Vec<Client>,
    /// How often each kind of fault comes, in a turn.
    fault_rate: f64,
    /// Whether bits flip in pages that are in use, and not only in those at rest.
    flips_in_use: bool,
    /// A node whose ranks and rooms stand still, and for how many more turns.
    frozen: Option<(usize, u32)>,
    /// The version of the weights that every node is brought to.
    version: u64,
    tally: Tally,
}

/// What a run exercised. It is equal for two runs of one seed.
#[derive(Debug, Default, PartialEq)]
struct Tally {
    /// One for each life of each node.
    counters: Vec<Counters>,
    crashes: u64,
    /// Answers that went on from their middle, on another node or on a restarted one.
    resumed: u64,
    /// Bits that flipped in pages at rest, and in pages that answers were reading.
    flips: [u64; 2],
    /// Nodes that crashed in the middle of an update, and answers that went on under other weights.
    interrupted_updates: u64,
    switched: u64,
    turns: u64,
    /// Of the order in which lanes ran, and of what each client heard.
    digest: u64,
}

impl Simulation {
    fn run(seed: u64, bug: Option<Bug>) -> Tally {
        let mut rng = SmallRng::seed_from_u64(seed);
        let mut cluster = random_cluster(seed, &mut rng);
        (cluster.one_sided, cluster.owners, cluster.bug) = (rng.random(), Some(Default::default()), bug);
        let fault_rate = *[0.0, 0.01, 0.03].choose(&mut rng).unwrap();
        let (flips_in_use, tally) = (rng.random_bool(0.25), Tally::default());
        let mut this =
            Self { seed, rng, cluster, clients: Vec::new(), fault_rate, flips_in_use, frozen: None, version: 0, tally };
        let arrival_rate = *[0.002, 0.05].choose(&mut this.rng).unwrap();
        while this.clients.len() < CLIENTS {
            if this.rng.random_bool(arrival_rate) || !this.turn(fault_rate) {
                this.arrive();
            }
            this.misbehave();
        }
        for _ in 0..this.rng.random_range(0..2000) {
            if this.turn(fault_rate) {
                this.misbehave();
            }
        }
        // The faults stop, and from here on only retired weights may be left waiting for a deadline.
        this.frozen = None;
        (0..NODES).for_each(|node| this.cluster.set_paused(node, false));
        while this.turn(0.0)
            || (0..NODES).any(|node| this.cluster.operate(node, this.version, false))
            || this.cluster.wait_for_follow_ups()
        {}
        this.check()
    }

    /// Does one thing that may happen next, and says whether there was any.
    fn turn(&mut self, fault_rate: f64) -> bool {
        self.tally.turns += 1;
        assert!(self.tally.turns < 1_000_000, "the cluster makes no progress");
        self.frozen = self.frozen.and_then(|(node, turns)| Some((node, turns.checked_sub(1)?)));
        let mut lanes = self.cluster.lanes();
        lanes.retain(|&(Lane::Rank(at, _) | Lane::Transfer(at, ..) | Lane::Room(at, ..) | Lane::Mask(at, _))| {
            self.frozen.is_none_or(|(node, _)| at != node)
        });
        let Some(&lane) = lanes.choose(&mut self.rng) else { return false };
        self.tally.digest = hash((self.tally.digest, lane));
        self.cluster.advance(lane, self.rng.random_bool(fault_rate));
        true
    }

    /// A node to generate, and perhaps another to compute the prompt. No two nodes claim from each other.
    fn route(&mut self) -> (usize, Option<usize>) {
        let node = self.rng.random_range(1..NODES);
        (node, self.rng.random_bool(0.8).then(|| self.rng.random_range(0..node)))
    }

    fn arrive(&mut self) {
        let (mut request, (node, prefill)) = (random_request(&mut self.rng), self.route());
        assign_owner(&mut request, self.seed, &mut self.rng);
        request.prediction = random_prediction(&request, &mut self.rng);
        request.hint = self.rng.random_bool(0.4).then(|| self.cluster.hint(self.rng.random_range(0..NODES), &request));
        if !self.cluster.nodes[node].operator.catalog.adapters.is_empty() && self.rng.random() {
            request.namespace.adapter = ADAPTER.into();
        }
        self.clients.push(Client::new(&mut self.cluster, request, node, prefill));
    }

    /// Now and then takes a node's update a stage further, begins another, pauses a node, or kills one that is updating.
    fn operate(&mut self) {
        let node = self.rng.random_range(0..NODES);
        let (operator, roll) = (&self.cluster.nodes[node].operator, self.rng.random_range(0..400));
        let at_node = self.clients.iter_mut().filter(|client| client.node == Some(node));
        match roll {
            0..2 => self.version = self.rng.random_range(0..VERSIONS),
            2..5 if operator.stage == Stage::Settled => {
                self.version = self.rng.random_range(0..VERSIONS);
                self.cluster.set_paused(node, true);
                match self.rng.random_range(0..5) {
                    0 => {
                        at_node.for_each(|client| client.may_be_aborted = true);
                        self.cluster.handle(node, Event::AbortAll);
                    }
                    1 | 2 => self.cluster.handle(node, Event::Retract),
                    _ => {}
                }
            }
            5..10 => self.cluster.set_paused(node, false),
            10..14 if operator.stage != Stage::Settled => {
                self.tally.interrupted_updates += 1;
                self.crash(node);
            }
            18..250 => {
                at_node.for_each(|client| client.may_switch |= operator.is_paused);
                self.cluster.operate(node, self.version, self.rng.random_bool(0.3));
            }
            _ => {}
        }
    }

    fn crash(&mut self, node: usize) {
        self.tally.crashes += 1;
        self.tally.counters.push(self.cluster.nodes[node].scheduler.stats().counters);
        self.cluster.crash(node);
        self.move_clients(node);
    }

    fn misbehave(&mut self) {
        if has_updates(self.seed) {
            self.operate();
        }
        if !self.rng.random_bool(2.0 * self.fault_rate) {
            return;
        }
        let node = self.rng.random_range(0..NODES);
        match self.rng.random_range(0..48) {
            0 => self.crash(node),
            1 => self.move_clients(node),
            2 | 3 => self.frozen = Some((node, self.rng.random_range(0..200))),
            4..8 => {
                let closed = *[Intake::Fetches, Intake::Draining, Intake::Stalled].choose(&mut self.rng).unwrap();
                self.cluster.handle(node, Event::Intake(closed));
            }
            8..18 => (0..NODES).for_each(|node| self.cluster.handle(node, Event::Intake(Intake::Claims))),
            18..23 => {
                let victim = self.clients.len().saturating_sub(self.rng.random_range(1..4));
                self.clients.get_mut(victim).into_iter().for_each(|client| client.leave(&mut self.cluster));
            }
            23..31 => self.flip(node),
            _ => self.cluster.pass_time(Duration::from_secs(self.rng.random_range(0..8))),
        }
    }

    fn flip(&mut self, node: usize) {
        let Some(was_in_use) = self.cluster.flip_any(node, self.flips_in_use, &mut self.rng) else { return };
        self.tally.flips[usize::from(was_in_use)] += 1;
        for client in self.clients.iter_mut().filter(|_| was_in_use) {
            client.is_exposed |= client.node == Some(node);
        }
    }

    fn move_clients(&mut self, from: usize) {
        for at in 0..self.clients.len() {
            self.clients[at].listen(&self.cluster, 3);
            if self.clients[at].node == Some(from) {
                let ((node, prefill), lost) = (self.route(), self.rng.random_range(0..=3));
                self.tally.resumed += u64::from(self.clients[at].move_to(&mut self.cluster, lost, node, prefill));
            }
        }
    }

    fn check(self) -> Tally {
        let Self { mut cluster, mut clients, mut tally, fault_rate, seed, version, .. } = self;
        for client in &mut clients {
            client.listen(&cluster, 0);
            client.assert_answered();
            tally.switched += u64::from(client.heard.iter().any(|event| matches!(event, Output::Switched(_))));
            tally.digest = hash((tally.digest, format!("{:?}", client.heard.first()), client.heard.len()));
        }
        cluster.assert_clean();
        for node in 0..NODES {
            cluster.assert_settled(node, version);
            if tally.flips != [0; 2] {
                cluster.verify(node);
            }
            assert_eq!(cluster.verify(node).faults, [""; 0]);
        }
        tally.counters.extend(cluster.nodes.iter().map(|node| node.scheduler.stats().counters));
        assert!(
            fault_rate > 0.0 || has_updates(seed) || tally.counters.iter().all(|counters| counters.failed_imports == 0)
        );
        tally
    }
}

/// `BATON_SEEDS` is a count, or a range such as `17..18`.
fn seeds() -> Range<u64> {
    let text = std::env::var("BATON_SEEDS").unwrap_or("2000".into());
    let (start, end) = text.split_once("..").unwrap_or(("0", &text));
    start.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn every_answer_equals_the_oracles_and_every_page_comes_back() {
    let run = |seed| {
        let failed = |_| panic!("seed {seed} failed; BATON_SEEDS={seed}..{} replays it", seed + 1);
        let Tally { counters, crashes, resumed, flips, interrupted_updates, switched, .. } =
            catch_unwind(|| Simulation::run(seed, None)).unwrap_or_else(failed);
        let sum = |count: fn(&Counters) -> u64| counters.iter().map(count).sum::<u64>();
        [
            ("crashes", crashes),
            ("resumed answers", resumed),
            ("crashes in an update", interrupted_updates),
            ("answers that switched weights", switched),
            ("flips at rest", flips[0]),
            ("flips in use", flips[1]),
            ("masks that missed their step", sum(|it| it.late_masks)),
            ("accepted draft tokens", sum(|it| it.accepted_draft_tokens)),
            ("rejected draft tokens", sum(|it| it.draft_tokens - it.accepted_draft_tokens)),
            ("preemptions", sum(|it| it.preemptions)),
            ("hand-offs", sum(|it| it.imports)),
            ("failed hand-offs", sum(|it| it.failed_imports)),
            ("aborts", sum(|it| it.aborts)),
            ("evicted pages", sum(|it| it.evicted_pages)),
            ("mixed steps", sum(|it| it.mixed_steps)),
            ("tokens from L1", sum(|it| it.cached_tokens)),
            ("tokens from L2", sum(|it| it.host_tokens)),
            ("tokens from L3", sum(|it| it.storage_tokens)),
            ("tokens from peers", sum(|it| it.peer_tokens)),
            ("tokens from parts of pages", sum(|it| it.partial_page_tokens)),
            ("short restores", sum(|it| it.short_restores)),
            ("swept pages", sum(|it| it.swept_pages)),
            ("checked pages", sum(|it| it.checked_pages)),
            ("damaged pages", sum(|it| it.damaged_pages)),
        ]
    };
    let (threads, totals) = (std::thread::available_parallelism().unwrap().get(), Mutex::new(BTreeMap::new()));
    let add = |(path, count)| *totals.lock().unwrap().entry(path).or_insert(0) += count;
    std::thread::scope(|scope| {
        for first in 0..threads {
            scope.spawn(move || seeds().skip(first).step_by(threads).flat_map(run).for_each(add));
        }
    });
    let (totals, seeds) = (totals.into_inner().unwrap(), seeds().count() as u64);
    println!("{seeds} seeds: {totals:?}");
    for (path, total) in totals {
        assert!(total >= seeds / 4, "{path} are hardly exercised");
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..30 {
        assert_eq!(Simulation::run(seed, None), Simulation::run(seed, None));
    }
}

#[test]
fn each_planted_bug_is_caught() {
    for (bug, symptoms) in [
        (Bug::ReleaseOnTimeout, &["a wrong answer", "is not what it should be", "is bad", "a wrong page"][..]),
        (Bug::SkipIntact, &["a wrong answer", "a wrong page"]),
        (Bug::SkipChecks, &["a wrong answer", "a wrong page"]),
        (Bug::DropSalt, &["two tenants share a page"]),
    ] {
        let fails = |seed| Some((seed, catch_unwind(|| Simulation::run(seed, Some(bug))).err()?));
        let (seed, panic) = (0..2000).find_map(fails).unwrap_or_else(|| panic!("{bug:?} went unnoticed"));
        let said = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied()).unwrap();
        println!("{bug:?} is caught at seed {seed}");
        assert!(symptoms.iter().any(|symptom| said.contains(symptom)), "{bug:?}: {said}");
    }
}
