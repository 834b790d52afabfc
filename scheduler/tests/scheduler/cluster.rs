//! Schedulers joined by fake ranks and a fake network. All that may happen next is in queues, and a test picks the order.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use baton_batch::{Batch, DeferredParams};
use baton_hicache::{CacheGroups, EventChain, EventForm, EventId, Layout, PageKey, Retention, Tag};
use baton_request::{Guide, PeerHint, Request};
use baton_scheduler::{
    Action, CanaryConfig, Command, CommandId, Config, Event, Intake, MemoryCommand, Order, Outcome, Policies, Report,
    RequestId, Tick, VerifyReport,
};
use baton_transfer::Read;
use baton_transfer::protocol::{Endpoint, Holder, RoomId, ToDecode, ToPrefill, TransportKind};

use crate::crashes::Bug;
use crate::damage::Truth;
use crate::model::{Hashing, LAYERS, VOCAB};
use crate::node::Node;
use crate::rank::{Page, Tile};

pub const TIMEOUT: Duration = Duration::from_secs(10);

/// Node `node`'s address is its number.
fn address(node: usize) -> SocketAddr {
    SocketAddr::from(([127, 0, 0, 1], node as u16))
}

pub fn config(ranks: usize, page_tokens: usize, pages: usize) -> Config {
    let layout = Layout { page_tokens, head_dim: 1, layers: (0..LAYERS).collect(), heads: 0..1 };
    Config {
        epoch: crate::updates::epoch(0, 0),
        routes: None,
        vocab_size: VOCAB,
        context_length: 1000,
        layers: LAYERS,
        groups: CacheGroups::new(page_tokens, [Retention::Full]),
        pages: vec![pages],
        canary: CanaryConfig { pages: 4, ..CanaryConfig::default() },
        speculation: Default::default(),
        check_tokens: 16,
        stages: 1,
        host_pages: vec![0],
        has_storage: false,
        has_near_storage: false,
        policies: Policies::default(),
        max_running: 4,
        max_queued: 100,
        chunk_tokens: 16,
        steps_in_flight: 1,
        pauses_for_tiers: false,
        ranks: vec![Holder { endpoints: Vec::new(), layouts: [layout].into_iter().collect() }; ranks],
        boot: 0,
        intake: Intake::Claims,
        min_handoff_tokens: page_tokens,
        handoff_timeout: TIMEOUT,
    }
}

/// Things in one lane happen in order. Lanes interleave freely.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Lane {
    /// A node's rank runs steps, and makes and ends grants.
    Rank(usize, usize),
    /// A node's rank carries out one other command.
    Transfer(usize, usize, CommandId),
    /// Messages of the room that a node opened, to prefill or from it.
    Room(usize, RoomId, bool),
    /// A node works out a request's next mask.
    Mask(usize, RequestId),
}

pub enum Work {
    Layer(Arc<Order>, u32),
    Finish(Arc<Order>),
    Deliver(usize, Event),
    /// A read that nobody waits for any more.
    Land(Arc<Order>),
}

fn deferred_params(order: &Order) -> impl Iterator<Item = &DeferredParams> {
    let batch = if let Command::Step { batch, .. } = &order.command { Some(batch) } else { None };
    batch.into_iter().flat_map(Batch::deferred_params)
}

type Tamper = Box<dyn FnMut(usize, Order) -> Option<Order>>;

#[derive(Default)]
pub struct Cluster {
    pub nodes: Vec<Node>,
    pub now: Tick,
    pub outputs: BTreeMap<RequestId, Vec<baton_request::Event>>,
    /// Every batch that was issued, with its node.
    pub batches: Vec<(usize, Batch)>,
    /// L3, which all nodes share, by cache group.
    pub store: HashMap<(PageKey, usize), Page>,
    /// Given each order on its way to a rank, with the rank's number. It says what arrives.
    pub tamper: Option<Tamper>,
    /// Whether reads are as over RDMA, where a holder cannot refuse one.
    pub one_sided: bool,
    /// If it is set, a request's `sample` numbers its tenant, and this has the tenant that each page was used for.
    pub owners: Option<HashMap<Tag, u32>>,
    /// For the next request that is submitted.
    pub next_guide: Option<Box<dyn Guide>>,
    /// The prompt and the right answer of each request so far, from which the draft model cheats.
    pub texts: Vec<Vec<u32>>,
    pub bug: Option<Bug>,
    pub truth: Truth,
    pub lanes: BTreeMap<Lane, VecDeque<Work>>,
    /// For each room that is open, by its opener: the other node and its number for the room.
    pub rooms: BTreeMap<(usize, RoomId), (usize, RoomId)>,
    opened: u64,
}

impl Cluster {
    pub fn new(configs: impl IntoIterator<Item = Config>) -> Self {
        let node = |(number, mut config): (usize, Config)| {
            let endpoint = Endpoint { kind: TransportKind::Tcp, address: address(number) };
            config.ranks.iter_mut().for_each(|rank| rank.endpoints = vec![endpoint]);
            Node::new(config)
        };
        Self { nodes: configs.into_iter().enumerate().map(node).collect(), ..Self::default() }
    }

    pub fn submit(&mut self, node: usize, request: &Request, prefill: Option<usize>) -> RequestId {
        self.nodes[node].scheduler.check(request).unwrap();
        let id = RequestId(self.outputs.len() as u64);
        self.outputs.insert(id, Vec::new());
        if self.nodes[node].config.speculation.model.is_some() {
            self.texts.push([request.prompt.clone(), crate::model::answer(request)].concat());
        }
        let hashing = request
            .grammar
            .as_ref()
            .map(|_| Box::new(Hashing::after(request.output()).forcing(request)) as Box<dyn Guide>);
        let (mut request, guide) = (Box::new(request.clone()), self.next_guide.take().or(hashing));
        if self.bug == Some(Bug::DropSalt) {
            request.namespace.cache_salt.clear();
        }
        self.handle(node, Event::Submit { id, request, prefill: prefill.map(address), guide });
        id
    }

    /// Says that `holder` has all of `request`'s prompt.
    pub fn hint(&self, holder: usize, request: &Request) -> PeerHint {
        let ids = EventChain::new(&request.namespace).ids(
            EventForm::Default,
            self.nodes[holder].config.page_tokens(),
            &request.prompt,
        );
        PeerHint { peer: address(holder), ids: ids.map(EventId::unsigned).collect() }
    }

    /// The lanes that can go on. A step's last layer waits for its deferred sampling parameters.
    pub fn lanes(&self) -> Vec<Lane> {
        let waits = |work: &Work| matches!(work, Work::Layer(order, layer) if layer + 1 == LAYERS && deferred_params(order).any(|it| it.get().is_none()));
        self.lanes.iter().filter(|(_, works)| !waits(&works[0])).map(|(&lane, _)| lane).collect()
    }

    /// The orders that a rank has yet to carry out, but for steps.
    pub fn waiting_orders(&self) -> Vec<&Order> {
        self.lanes
            .values()
            .flatten()
            .filter_map(|work| if let Work::Finish(order) = work { Some(&**order) } else { None })
            .collect()
    }

    /// Runs the lanes that `allowed` lets through until none has work.
    pub fn run(&mut self, allowed: impl Fn(&Lane) -> bool) {
        while let Some(lane) = self.lanes().into_iter().find(&allowed) {
            self.advance(lane, false);
        }
    }

    pub fn pass_time(&mut self, time: Duration) {
        self.now += time;
        for node in 0..self.nodes.len() {
            if self.nodes[node].scheduler.deadline().is_some_and(|deadline| deadline <= self.now) {
                self.handle(node, Event::Timeout);
            }
        }
    }

    /// Does the next thing in `lane`. With `fault`, a read is torn, a tier loses a page and a room's link breaks.
    pub fn advance(&mut self, lane: Lane, fault: bool) {
        let work = self.lanes.get_mut(&lane).unwrap().pop_front().unwrap();
        self.lanes.retain(|_, queue| !queue.is_empty());
        match (lane, work) {
            (Lane::Room(node, room, _), _) if fault && self.rooms.contains_key(&(node, room)) => {
                let (peer, theirs) = self.rooms.remove(&(node, room)).unwrap();
                self.lanes.retain(|lane, _| !matches!(*lane, Lane::Room(at, id, _) if (at, id) == (node, room)));
                self.handle(node, Event::FromPrefill(room, ToDecode::Revoked("the link broke".into())));
                self.handle(peer, Event::FromDecode(theirs, ToPrefill::Cancel));
            }
            (_, Work::Deliver(node, event)) => self.handle(node, event),
            (Lane::Transfer(node, rank, _), Work::Land(order)) => {
                let Command::Read(read) = &order.command else { unreachable!("only reads land late") };
                self.read(node, rank, read, fault);
            }
            (Lane::Rank(node, rank), Work::Layer(order, layer)) => {
                self.run_layer(node, rank, order.id, &order.command, layer)
            }
            (Lane::Rank(node, rank) | Lane::Transfer(node, rank, _), Work::Finish(order)) => {
                let mut outcome = Outcome::Done;
                match &order.command {
                    Command::Grant(export, pages) => {
                        _ = self.nodes[node].ranks[rank].grants.insert(*export, pages.clone())
                    }
                    Command::Revoke(export) => {
                        _ = self.nodes[node].ranks[rank].grants.remove(export).expect("it was granted")
                    }
                    Command::Read(read) => outcome = self.read(node, rank, read, fault),
                    Command::Check(..) if self.bug == Some(Bug::SkipChecks) => outcome = Outcome::Bad(Vec::new()),
                    Command::Draft(jobs) if rank == 0 => outcome = self.draft(node, jobs),
                    Command::Draft(_) | Command::Step { .. } => {}
                    Command::Memory(command) => {
                        outcome = crate::updates::run(command, &mut self.nodes[node].ranks[rank])
                    }
                    Command::Fence(_) | Command::Cancel(_) | Command::SamplingParams(..) => {}
                    command => {
                        outcome =
                            crate::stores::run(command, &mut self.nodes[node].ranks[rank], &mut self.store, fault);
                    }
                }
                self.handle(node, Event::Rank(rank, Report::Finished(order.id, outcome)));
            }
            _ => unreachable!("the work is in the wrong lane"),
        }
    }

    fn run_layer(&mut self, node: usize, rank: usize, id: CommandId, command: &Command, layer: u32) {
        let Command::Step { batch, streams } = command else { unreachable!("only steps have layers") };
        let ranks = &mut self.nodes[node].ranks;
        let has_logits = rank + 1 == ranks.len();
        let logits_requests = ranks[rank].run_layer(batch, layer);
        self.owners.iter_mut().filter(|_| layer == 0).for_each(|owners| ranks[rank].assert_own_pages(batch, owners));
        if *streams {
            self.handle(node, Event::Rank(rank, Report::Layers(id, layer + 1)));
        }
        if layer + 1 == LAYERS {
            self.nodes[node].ranks[rank].last_sampled.clone_from(&logits_requests);
            self.handle(
                node,
                Event::Rank(
                    rank,
                    Report::Finished(id, if has_logits { Outcome::Sampled(logits_requests) } else { Outcome::Done }),
                ),
            );
        }
    }

    /// A read writes its destination however late it is, and a torn or refused one leaves rubbish there. A one-sided
    /// read of pages that are no longer granted is the worst case: rubbish that passes its check.
    fn read(&mut self, node: usize, rank: usize, read: &Read, torn: bool) -> Outcome {
        let holder = usize::from(read.holders[0].endpoints[0].address.port());
        let mut intact = true;
        for (group, pages) in read.pages.iter().enumerate() {
            for (page, layer) in pages.iter().flat_map(|page| read.layers.clone().map(move |layer| (page, layer))) {
                let source = &self.nodes[holder].ranks[rank % self.nodes[holder].ranks.len()];
                let granted = source.grants.get(&read.export).is_some_and(|pages| pages[group].contains(&page.src));
                let mut tile = Tile::default();
                if granted && !torn {
                    tile = source.tiles[&(group, page.src, layer)].clone();
                    assert_eq!(tile.tag, Some(page.tag), "an announced tile is not what it should be");
                } else if self.one_sided && !torn {
                    tile.tag = Some(page.tag);
                }
                intact &= tile.is(page.tag);
                self.nodes[node].ranks[rank].tiles.insert((group, page.dst, layer), tile);
            }
        }
        if intact { Outcome::Done } else { Outcome::Failed("the read failed".into()) }
    }

    pub fn verify(&mut self, node: usize) -> VerifyReport {
        self.handle(node, Event::Verify);
        self.run(|_| true);
        self.nodes[node].report.take().expect("a verification ends")
    }

    pub fn handle(&mut self, node: usize, event: Event) {
        self.nodes[node].scheduler.handle(self.now, event);
        while let Some(action) = self.nodes[node].scheduler.poll() {
            match action {
                Action::ToRanks(order) => self.command(node, &order),
                Action::Advance(id, guide, advance) => {
                    let (done, outcome) = std::sync::mpsc::channel();
                    guide.advance(*advance, Box::new(move |guide| done.send(guide).unwrap()));
                    let advanced = Event::Advanced(id, outcome.try_recv().unwrap());
                    self.push(Lane::Mask(node, id), Work::Deliver(node, advanced));
                }
                Action::Damaged(_) => {}
                Action::Verified(report) => self.nodes[node].report = Some(report),
                Action::Done(_) => self.nodes[node].operator.has_loaded = true,
                Action::Halt(reason) => self.nodes[node].halted = Some(reason),
                Action::Open(room, peer) => {
                    self.opened += 1;
                    self.rooms.insert((node, room), (usize::from(peer.port()), RoomId(self.opened)));
                }
                Action::ToPrefill(room, message) => {
                    let message = *message;
                    if self.bug == Some(Bug::SkipIntact) && matches!(message, ToPrefill::Release) {
                        let intact = Work::Deliver(node, Event::FromPrefill(room, ToDecode::Intact));
                        self.lanes.entry(Lane::Room(node, room, false)).or_default().push_front(intact);
                    }
                    if let Some(&(peer, theirs)) = self.rooms.get(&(node, room)) {
                        self.push(
                            Lane::Room(node, room, true),
                            Work::Deliver(peer, Event::FromDecode(theirs, message)),
                        );
                    }
                }
                Action::ToDecode(room, message) => {
                    if let Some((&(peer, theirs), _)) = self.rooms.iter().find(|(_, end)| **end == (node, room)) {
                        self.push(
                            Lane::Room(peer, theirs, false),
                            Work::Deliver(peer, Event::FromPrefill(theirs, message)),
                        );
                    }
                }
                Action::Changed(change) => {
                    self.truth.learn(&change);
                    self.nodes[node].follow(change);
                }
                Action::Output(id, event) => self.outputs.get_mut(&id).unwrap().push(event),
            }
        }
        // Counting the pages checks that none is lost.
        if self.nodes[node].scheduler.stats().running == 0 {
            self.nodes[node].in_use.clear();
        }
    }

    fn command(&mut self, node: usize, order: &Arc<Order>) {
        self.follow_pages(node, order);
        match &order.command {
            Command::Step { batch, .. } => self.batches.push((node, batch.clone())),
            // The ranks share each order, and so its deferred sampling parameters.
            Command::SamplingParams(step, all_params) => {
                for work in self.lanes.range(Lane::Rank(node, 0)..Lane::Rank(node + 1, 0)).flat_map(|(_, works)| works)
                {
                    let Work::Layer(order, _) = work else { continue };
                    let deferred = deferred_params(order).filter(|_| order.id == *step);
                    deferred.zip(all_params).for_each(|(deferred, params)| deferred.set(params.clone()));
                }
            }
            Command::Fence(room) if self.bug == Some(Bug::ReleaseOnTimeout) => self.abandon_reads(node, *room),
            _ => {}
        }
        for rank in 0..self.nodes[node].ranks.len() {
            let tamper = |tamper: &mut Tamper| tamper(rank, Order::clone(order)).map(Arc::new);
            let Some(order) = self.tamper.as_mut().map_or(Some(Arc::clone(order)), tamper) else { continue };
            let (checker, in_order) = (&mut self.nodes[node].ranks[rank].checker, Lane::Rank(node, rank));
            match (checker.as_mut().map(|checker| checker.enter(&order)), &order.command) {
                (None, _) => {}
                (Some(Err((id, divergence))), _) => {
                    *checker = None;
                    self.push(in_order, Work::Deliver(node, Event::Rank(rank, Report::Divergence(id, divergence))));
                }
                (_, Command::Step { .. }) => {
                    (0..LAYERS).for_each(|at| self.push(in_order, Work::Layer(order.clone(), at)))
                }
                (
                    _,
                    Command::Grant(..)
                    | Command::Revoke(_)
                    | Command::Draft(_)
                    | Command::Memory(MemoryCommand::Unload(_)),
                ) => self.push(in_order, Work::Finish(order.clone())),
                _ => self.push(Lane::Transfer(node, rank, order.id), Work::Finish(order.clone())),
            }
        }
    }

    pub fn push(&mut self, lane: Lane, work: Work) {
        self.lanes.entry(lane).or_default().push_back(work);
    }

    /// Checks that the request got all of the oracle's answer or, if it was aborted, a prefix of it.
    pub fn assert_answer(&self, id: RequestId, request: &Request, aborted: bool) {
        self.nodes.iter().for_each(|node| assert_eq!(node.halted, None));
        crate::model::assert_answer(&self.outputs[&id], request, aborted);
    }

    pub fn assert_clean(&self) {
        self.store.values().for_each(|page| self.truth.assert_right(page));
        for node in &self.nodes {
            assert!(node.scheduler.stats().is_clean(), "{:?}", node.scheduler.stats());
            assert!(node.ranks.iter().all(|rank| rank.grants.is_empty()));
            let stats = node.scheduler.stats();
            assert_eq!((stats.group_pages.iter().map(|pages| pages.held).sum::<usize>(), &node.halted), (0, &None));
            node.assert_announced();
        }
    }
}
