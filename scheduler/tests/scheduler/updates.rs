//! Updates of weights and adapters: a worker's part in them for the simulator, and particular orders of events.

use std::sync::Arc;
use std::time::Duration;

use baton_batch::{AdapterId, WeightsId};
use baton_hicache::KeyRoot;
use baton_request::{AdmissionClass, Event as Output, Finish, Lineage, Request};
use baton_scheduler::{Adapter, Catalog, Config, Epoch, Event, Loadable, MemoryCommand, Outcome, RequestId};

use crate::cluster::{Cluster, config};
use crate::directed::{DECODE, PREFILL, pair, request, started};
use crate::rank::FakeRank;

pub const VERSIONS: u64 = 3;
/// Each update but the one to version 0 replaces it too.
pub const ADAPTER: &str = "adapter";

pub fn epoch(id: u32, version: u64) -> Epoch {
    let label = version.to_string();
    Epoch { id: WeightsId(id), root: KeyRoot::new([("weights", &*label)]), lineage: Lineage(version), label }
}

pub fn lineage_under(root: KeyRoot) -> Lineage {
    let variants = (0..VERSIONS).map(|version| epoch(0, version)).flat_map(|Epoch { root, lineage, .. }| {
        let digests = (0..VERSIONS).map(|version| version.to_string());
        [(root, lineage)]
            .into_iter()
            .chain(digests.map(move |it| (root.with_adapter(ADAPTER, &it), lineage.with_adapter(&it))))
    });
    variants.into_iter().find(|&(other, _)| other == root).unwrap().1
}

/// A checkpoint's path is its version.
pub fn run(command: &MemoryCommand, rank: &mut FakeRank) -> Outcome {
    match command {
        MemoryCommand::Load(loadable, path) => rank.loaded.push((*loadable, path.to_str().unwrap().parse().unwrap())),
        MemoryCommand::Unload(loadable) => rank.loaded.retain(|(other, _)| other != loadable),
        MemoryCommand::ReleasePool | MemoryCommand::ResumePool => unreachable!("fake ranks have no memory"),
    }
    Outcome::Done
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Settled,
    /// This version is being loaded beside the weights that are served.
    Loading(u64),
    /// There is room for one set, and answers on the old one are ending.
    Draining,
    /// The old set has gone, and the new one is being loaded.
    Reloading,
}

pub struct Operator {
    pub catalog: Catalog,
    pub stage: Stage,
    pub is_paused: bool,
    pub has_loaded: bool,
    loads: u32,
}

impl Operator {
    pub fn new(config: &Config) -> Self {
        let catalog = Catalog::new(config.epoch.clone());
        Self { catalog, stage: Stage::Settled, is_paused: false, has_loaded: false, loads: 0 }
    }

    pub fn version(&self) -> u64 {
        self.catalog.epoch.lineage.0
    }
}

impl Cluster {
    /// Takes a node one stage towards `version`, if it can go on, and says whether it did.
    pub fn operate(&mut self, node: usize, version: u64, is_cramped: bool) -> bool {
        let (stats, operator) = (self.nodes[node].scheduler.stats(), &mut self.nodes[node].operator);
        match operator.stage {
            Stage::Settled if operator.version() != version => {
                operator.loads += 1;
                operator.catalog.former_epoch = None;
                if is_cramped {
                    operator.stage = Stage::Draining;
                    self.switch(node, version, false);
                } else {
                    operator.stage = Stage::Loading(version);
                    self.publish(node);
                    self.load(node, version);
                }
            }
            Stage::Loading(version) if std::mem::take(&mut operator.has_loaded) => {
                operator.stage = Stage::Settled;
                self.switch(node, version, true);
            }
            Stage::Draining if stats.retired + stats.unloading == 0 => {
                let version = operator.version();
                operator.stage = Stage::Reloading;
                assert!(self.nodes[node].ranks[0].loaded.iter().all(|(it, _)| matches!(it, Loadable::Adapter(_))));
                self.load(node, version);
            }
            Stage::Reloading if std::mem::take(&mut operator.has_loaded) => {
                (operator.stage, operator.catalog.has_weights) = (Stage::Settled, true);
                self.publish(node);
            }
            _ => return false,
        }
        true
    }

    fn load(&mut self, node: usize, version: u64) {
        let weights = Loadable::Weights(WeightsId(self.nodes[node].operator.loads));
        self.handle(node, Event::Memory(MemoryCommand::Load(weights, version.to_string().into())));
    }

    fn switch(&mut self, node: usize, version: u64, has_weights: bool) {
        let Operator { catalog, loads, .. } = &mut self.nodes[node].operator;
        let former = std::mem::replace(&mut catalog.epoch, Arc::new(epoch(*loads, version)));
        (catalog.former_epoch, catalog.has_weights) = (has_weights.then_some(former), has_weights);
        catalog.former_adapter = catalog.adapters.pop();
        if version > 0 {
            let id = AdapterId(*loads);
            catalog.adapters.push(Arc::new(Adapter { id, name: ADAPTER.into(), digest: version.to_string() }));
            self.nodes[node].ranks.iter_mut().for_each(|rank| rank.loaded.push((Loadable::Adapter(id), version)));
        }
        self.publish(node);
    }

    fn publish(&mut self, node: usize) {
        self.handle(node, Event::Serve(Box::new(self.nodes[node].operator.catalog.clone())));
    }

    pub fn set_paused(&mut self, node: usize, is_paused: bool) {
        self.nodes[node].operator.is_paused = is_paused;
        self.handle(node, Event::Pause(is_paused));
    }

    /// Whether the ranks of an idle node hold more than its catalog names, or it has yet to load what that names.
    fn is_unsettled(&self, node: usize) -> bool {
        let Operator { catalog, stage, .. } = &self.nodes[node].operator;
        let named =
            1 + catalog.adapters.len() + catalog.former_epoch.iter().len() + catalog.former_adapter.iter().len();
        *stage != Stage::Settled || self.nodes[node].ranks.iter().any(|rank| rank.loaded.len() != named)
    }

    /// Lets a second pass if an unsettled node waits no longer than that, and says whether it did.
    pub fn wait_for_follow_ups(&mut self) -> bool {
        let second = Duration::from_secs(1);
        let is_near = |node: usize| self.nodes[node].scheduler.deadline().is_some_and(|it| it <= self.now + second);
        let waits = (0..self.nodes.len()).any(|node| self.is_unsettled(node) && is_near(node));
        waits.then(|| self.pass_time(second)).is_some()
    }

    /// Checks that an idle node serves `version`, and that its ranks hold nothing but what its catalog names.
    pub fn assert_settled(&self, node: usize, version: u64) {
        assert_eq!(self.nodes[node].operator.version(), version);
        assert!(!self.is_unsettled(node), "{:?}", self.nodes[node].ranks[0].loaded);
    }

    /// Loads `version` on a node that has room for it, and runs no step meanwhile.
    fn update(&mut self, node: usize, version: u64) {
        assert!(self.operate(node, version, false));
        self.run(crate::directed::is_transfer);
        assert!(self.operate(node, version, false));
    }

    fn tokens(&self, id: RequestId) -> usize {
        self.outputs[&id].iter().filter(|event| matches!(event, Output::Token(_))).count()
    }

    /// Submits `request`, and runs until it has three tokens.
    fn begin(&mut self, request: &Request) -> RequestId {
        let id = self.submit(0, request, None);
        while self.tokens(id) < 3 {
            self.advance(*self.lanes().last().unwrap(), false);
        }
        id
    }
}

#[test]
fn answers_on_two_versions_take_turns_and_the_old_pages_return_with_the_old_weights() {
    let (mut cluster, request) = (Cluster::new([config(2, 4, 100)]), request(0, 13, 20));
    let old = cluster.begin(&request);
    cluster.update(0, 1);
    let (new, before) = (cluster.submit(0, &request, None), cluster.batches.len());
    cluster.run(|_| true);
    let turns = Vec::from_iter(cluster.batches[before..][..6].iter().map(|(_, batch)| batch.weights.0));
    assert_eq!(turns, [1, 0, 1, 0, 1, 0]);
    cluster.update(0, 0);
    let again = cluster.submit(0, &request, None);
    cluster.run(|_| true);
    let seen = [old, new, again].map(|id| (started(&cluster, id).lineage.0, started(&cluster, id).cached.device));
    assert_eq!(seen, [(0, 0), (1, 0), (0, 12)]);
    [old, new, again].into_iter().for_each(|id| cluster.assert_answer(id, &request, false));
    cluster.assert_settled(0, 0);
}

#[test]
fn weights_that_must_make_room_wait_a_second_for_the_siblings_of_an_answer_that_has_ended_unless_there_is_a_pause() {
    for (others, is_paused, waits) in [(1, false, true), (1, true, false), (0, false, false)] {
        let mut cluster = Cluster::new([config(1, 4, 100)]);
        let first = Request { admission: AdmissionClass::First { others }, ..request(0, 13, 1) };
        cluster.submit(0, &first, None);
        cluster.run(|_| true);
        cluster.set_paused(0, is_paused);
        assert!(cluster.operate(0, 1, true));
        cluster.run(|_| true);
        let sibling = Request { admission: AdmissionClass::Sibling, lineage: Some(Lineage(0)), ..first };
        assert_eq!(cluster.nodes[0].scheduler.check(&sibling).is_ok(), waits);
        assert_eq!(cluster.nodes[0].scheduler.deadline().is_some(), waits);
        cluster.pass_time(Duration::from_secs(1));
        cluster.run(|_| true);
        assert!(cluster.nodes[0].scheduler.check(&sibling).is_err() && cluster.operate(0, 1, true));
    }
}

#[test]
fn an_update_during_a_pause_moves_answers_to_the_new_weights_and_says_where() {
    let (mut cluster, request) = (Cluster::new([config(1, 4, 100)]), request(0, 13, 20));
    let running = cluster.begin(&request);
    cluster.set_paused(0, true);
    let waiting = cluster.submit(0, &request, None);
    cluster.run(|_| true);
    let sent = cluster.tokens(running);
    cluster.update(0, 2);
    cluster.run(|_| true);
    assert_eq!((cluster.tokens(running), cluster.tokens(waiting)), (sent, 0));
    cluster.set_paused(0, false);
    cluster.run(|_| true);
    assert!(matches!(&cluster.outputs[&running][1 + sent], Output::Switched(version) if version.label == "2"));
    assert_eq!(started(&cluster, waiting).lineage, Lineage(2));
    [running, waiting].into_iter().for_each(|id| cluster.assert_answer(id, &request, false));
}

#[test]
fn a_retracting_pause_lets_the_cache_be_flushed_and_an_aborting_one_ends_every_answer() {
    let (mut cluster, request) = (Cluster::new([config(1, 4, 100)]), request(0, 13, 20));
    let id = cluster.begin(&request);
    cluster.set_paused(0, true);
    cluster.run(|_| true);
    assert!(!cluster.nodes[0].scheduler.flush());
    cluster.handle(0, Event::Retract);
    cluster.run(|_| true);
    assert!(cluster.nodes[0].scheduler.flush());
    cluster.handle(0, Event::AbortAll);
    assert_eq!(cluster.outputs[&id].last(), Some(&Output::Finished(Finish::Abort)));
    cluster.assert_answer(id, &request, true);
    cluster.assert_clean();
}

#[test]
fn a_hand_off_never_joins_two_versions() {
    let (mut cluster, request) = (pair(100), request(0, 13, 4));
    let transferred = |cluster: &mut Cluster| {
        assert!(cluster.nodes[DECODE].scheduler.flush());
        let id = cluster.submit(DECODE, &request, Some(PREFILL));
        cluster.run(|_| true);
        cluster.assert_answer(id, &request, false);
        started(cluster, id).fallback.clone().map_or(Ok(started(cluster, id).transferred_tokens), Err)
    };
    cluster.update(PREFILL, 1);
    assert_eq!(transferred(&mut cluster), Ok(12));
    cluster.update(DECODE, 2);
    assert!(transferred(&mut cluster).unwrap_err().contains("differ in weights"));
}
