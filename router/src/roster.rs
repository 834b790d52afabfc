//! What the router believes about its workers. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use baton_request::{Failure, Lineage, ModelCard};
use baton_server::{Link, Role, WorkerStatus, lineage};

use crate::member::Member;
use crate::worker::{Origin, Standing, Worker};

/// Workers are named by their seats. A new one takes the first that is free.
#[derive(Default)]
pub(crate) struct Roster {
    seats: Vec<Option<Member>>,
    families: Vec<Family>,
    adopted: Option<Adopted>,
    /// Those that hold now, so that each is logged once.
    mismatches: BTreeSet<String>,
    /// The workers are being ended on purpose, so their going is no news.
    pub ending: bool,
}

/// The workers of one format that take work, which can exchange pages.
struct Family {
    page_tokens: Option<usize>,
    lineage: Lineage,
    prefill: Vec<usize>,
    decode: Vec<usize>,
}

/// The model that the router serves.
struct Adopted {
    card: Arc<ModelCard>,
    tokenizer: Option<String>,
    /// The worker that it came from, until that worker goes down or is replaced.
    source: Option<usize>,
}

impl Roster {
    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.seats.iter().flatten()
    }

    /// Those that came as prefill workers, and then the others.
    pub fn listing(&self) -> impl Iterator<Item = &Member> {
        let given_as = |role| self.members().filter(move |member| member.worker.origin.role == role);
        given_as(Role::Prefill).chain(given_as(Role::Decode))
    }

    /// The seat must be known to be taken.
    pub fn member(&self, seat: usize) -> &Member {
        self.seats[seat].as_ref().expect("the seat is taken")
    }

    pub fn is_up(&self, seat: usize) -> bool {
        matches!(self.seats.get(seat), Some(Some(member)) if member.verdict.healthy)
    }

    /// None if it has left, even if its seat is taken again.
    pub fn find(&self, worker: &Worker) -> Option<&Member> {
        self.seats[worker.seat].as_ref().filter(|member| std::ptr::eq(&*member.worker, worker))
    }

    fn find_mut(&mut self, worker: &Worker) -> Option<&mut Member> {
        self.seats[worker.seat].as_mut().filter(|member| std::ptr::eq(&*member.worker, worker))
    }

    pub fn role(&self, worker: &Worker) -> Role {
        self.find(worker).map_or(worker.origin.role, |member| member.verdict.role)
    }

    pub fn card(&self) -> Option<Arc<ModelCard>> {
        self.adopted.as_ref().map(|adopted| Arc::clone(&adopted.card))
    }

    /// The fingerprint of the card's tokenizer.
    pub fn tokenizer(&self) -> Option<String> {
        self.adopted.as_ref()?.tokenizer.clone()
    }

    pub fn health(&self) -> Result<(), Failure> {
        if self.adopted.is_some() && self.decoders().next().is_some() { Ok(()) } else { Err(self.outage()) }
    }

    /// Why nothing can be served.
    pub fn outage(&self) -> Failure {
        let reasons = self.members().filter(|member| member.verdict.role == Role::Decode).map(|member| {
            let otherwise = match (member.verdict.draining, &self.adopted) {
                (true, _) => "it is draining",
                (false, None) => "its model is being fetched",
                (false, Some(_)) => "its weights or numerics are not those that began the answer",
            };
            format!("{}: {}", member.url(), member.verdict.error.as_deref().unwrap_or(otherwise))
        });
        let reasons = reasons.collect::<Vec<_>>().join("; ");
        let reasons = if reasons.is_empty() { "none has been discovered" } else { &reasons };
        Failure::Unavailable(format!("no decode worker is ready ({reasons})"))
    }

    /// The decode workers that can take a request.
    pub fn decoders(&self) -> impl Iterator<Item = usize> {
        self.decoders_of(None)
    }

    /// Those of one lineage, or of any.
    pub fn decoders_of(&self, lineage: Option<Lineage>) -> impl Iterator<Item = usize> {
        let kin = self.families.iter().filter(move |family| lineage.is_none_or(|lineage| lineage == family.lineage));
        kin.flat_map(|family| &family.decode).copied()
    }

    /// The prefill workers that can hand off to `decode`.
    pub fn partners(&self, decode: usize) -> impl Iterator<Item = usize> {
        self.family(decode).into_iter().flat_map(|family| &family.prefill).copied()
    }

    /// The workers of either role whose pages `worker` can use, itself included.
    pub fn alike(&self, worker: usize) -> impl Iterator<Item = usize> {
        self.family(worker).into_iter().flat_map(|family| family.prefill.iter().chain(&family.decode)).copied()
    }

    pub fn page_tokens(&self, worker: usize) -> Option<usize> {
        self.family(worker)?.page_tokens
    }

    /// Those of the healthy workers.
    pub fn page_sizes(&self) -> BTreeSet<usize> {
        self.families.iter().filter_map(|family| family.page_tokens).collect()
    }

    fn family(&self, worker: usize) -> Option<&Family> {
        self.member(worker).family.map(|family| &self.families[family])
    }

    /// None if a worker with that URL is here already.
    pub fn admit(&mut self, link: Link, origin: Origin) -> Option<Arc<Worker>> {
        if self.members().any(|member| member.url() == link.url()) {
            return None;
        }
        let seat = self.seats.iter().position(Option::is_none).unwrap_or_else(|| {
            self.seats.push(None);
            self.seats.len() - 1
        });
        let worker = Arc::new(Worker::new(seat, link, origin));
        self.seats[seat] = Some(Member::new(Arc::clone(&worker)));
        Some(worker)
    }

    /// Notes whether a worker has a DNS record.
    pub fn list(&mut self, worker: &Worker, listed: bool) {
        if let Some(member) = self.find_mut(worker).filter(|member| member.listed != listed) {
            member.listed = listed;
            self.doubt_card_of(worker.seat);
            self.judge();
        }
    }

    /// Frees the seat of a worker that has neither a record nor load, and says whether it did.
    pub fn dismiss_if_done(&mut self, worker: &Worker) -> bool {
        let is_done = self.seats[worker.seat].take_if(|member| member.is_done()).is_some();
        if is_done {
            tracing::info!("{} worker {} is forgotten", worker.origin.role, worker.link.url());
            worker.stand(Standing::Down);
            self.doubt_card_of(worker.seat);
            self.judge();
        }
        is_done
    }

    /// Takes in a worker's answer to a question put at `asked`, unless a later one has been answered.
    pub fn record(&mut self, worker: &Worker, asked: Instant, answer: Result<WorkerStatus, String>) {
        let Some(member) = self.find_mut(worker).filter(|member| asked >= member.asked) else { return };
        let new = member.interpret(answer);
        let (old, new) = (std::mem::replace(&mut member.heard, new), &member.heard);
        member.asked = asked;
        let replaced = (new.pid, &new.model, &new.format) != (old.pid, &old.model, &old.format);
        // Most polls change only counts, and judging costs time for every worker.
        let is_alike = (new.healthy, new.draining, new.role) == (old.healthy, old.draining, old.role)
            && (&new.error, &new.format) == (&old.error, &old.format);
        if replaced || !new.healthy || new.draining {
            self.doubt_card_of(worker.seat);
        }
        if !is_alike {
            self.judge();
        }
    }

    fn doubt_card_of(&mut self, seat: usize) {
        self.adopted.iter_mut().for_each(|adopted| _ = adopted.source.take_if(|source| *source == seat));
    }

    /// The worker whose card should be fetched, if any. The tokenizer changes only when no worker has the old one.
    pub fn card_wanted(&self) -> Option<usize> {
        if self.adopted.as_ref().is_some_and(|adopted| adopted.source.is_some()) {
            return None;
        }
        // Streams on a draining worker still need its tokenizer.
        let is_busy = |it: &Member| it.verdict.healthy && it.verdict.draining && it.heard.requests > 0;
        if self.adopted.is_some() && self.members().any(is_busy) {
            return None;
        }
        let is_up = |it: &&Member| it.heard.healthy && !it.verdict.draining && it.verdict.role == Role::Decode;
        self.decoders().next().or_else(|| Some(self.members().find(is_up)?.worker.seat))
    }

    pub fn adopt(&mut self, source: &Worker, card: ModelCard) {
        // An equal card keeps its `Arc`, and so the edge keeps its loaded tokenizer.
        let card = self.card().filter(|old| **old == card).unwrap_or_else(|| Arc::new(card));
        if let Some(member) = self.find(source).filter(|member| member.heard.healthy) {
            self.adopted = Some(Adopted { card, tokenizer: member.tokenizer().cloned(), source: Some(source.seat) });
            self.judge();
        }
    }

    fn judge(&mut self) {
        let tokenizer = self.adopted.as_ref().map(|adopted| &adopted.tokenizer);
        self.seats.iter_mut().flatten().for_each(|member| member.judge(tokenizer, self.ending));
        self.sort_into_families();
        self.find_mismatches();
    }

    fn sort_into_families(&mut self) {
        let mut places = BTreeMap::new();
        self.families.clear();
        for Member { worker, heard, verdict, family, .. } in self.seats.iter_mut().flatten() {
            *family = (verdict.healthy && !verdict.draining).then(|| {
                let place = *places.entry(&heard.format).or_insert_with(|| {
                    let (page_tokens, lineage) =
                        (Some(heard.page_tokens()).filter(|&it| it > 0), lineage(&heard.format));
                    self.families.push(Family { page_tokens, lineage, prefill: Vec::new(), decode: Vec::new() });
                    self.families.len() - 1
                });
                match verdict.role {
                    Role::Prefill => self.families[place].prefill.push(worker.seat),
                    Role::Decode => self.families[place].decode.push(worker.seat),
                }
                place
            });
        }
    }

    /// A worker has one if others take work in the other role, and none of them is in its family.
    fn find_mismatches(&mut self) {
        let a_prefill = self.families.iter().find_map(|family| family.prefill.first());
        let a_decode = self.families.iter().find_map(|family| family.decode.first());
        let mismatch = |member: &Member| {
            let family = &self.families[member.family?];
            let (partners, stranger) = match member.verdict.role {
                Role::Prefill => (&family.decode, a_decode?),
                Role::Decode => (&family.prefill, a_prefill?),
            };
            partners.is_empty().then(|| member.against(self.member(*stranger)))
        };
        let found: Vec<_> = self.members().map(mismatch).collect();
        let logged = std::mem::replace(&mut self.mismatches, found.iter().flatten().cloned().collect());
        for mismatch in self.mismatches.difference(&logged) {
            tracing::warn!("no hand-off is possible, and decode will compute its own prompts: {mismatch}");
        }
        self.seats.iter_mut().flatten().zip(found).for_each(|(member, mismatch)| member.mismatch = mismatch);
    }
}
