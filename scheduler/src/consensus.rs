//! The consensus checker: each rank tracks its pages' states, and carries out no order unless they agree with the leader's.
//!
//! - Only orders change those states, in their own order, because reads and copies finish in a different one on each rank.
//! - A rank seals a page as what it wrote there itself, and counts generations itself. It copies nothing from the leader.
//! - A rank that disagrees runs nothing more, so no step that could give a wrong token ever ends.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use baton_batch::Batch;
use baton_hicache::{
    Block, CacheGroups, MAX_GROUPS, PageEntry, PageId, PageState, PageStates, PageTransition, PerGroup, Tag, Tier,
};

use crate::{Command, CommandId, Divergence, Order};

const TIERS: [Tier; 2] = [Tier::Device, Tier::Host];
/// A message names at most this many pages.
const PAGES_NAMED: usize = 8;

/// One rank's own record of its pages' states.
pub struct ConsensusChecker {
    groups: CacheGroups,
    /// By tier and cache group.
    pools: [[PageStates; MAX_GROUPS]; 2],
    /// What each filling page was last written as, if it was finished.
    written: HashMap<(usize, usize, PageId), Tag>,
    next: CommandId,
}

impl ConsensusChecker {
    /// A checker whose pages are all free.
    pub fn new(groups: CacheGroups) -> Self {
        Self { groups, pools: Default::default(), written: HashMap::new(), next: CommandId(0) }
    }

    /// Fails unless it has had every order before `next`.
    pub fn expect(&self, next: CommandId) -> Result<(), (CommandId, Divergence)> {
        if next == self.next { Ok(()) } else { Err((self.next, Divergence::Skipped)) }
    }

    /// Takes the next order. After an error the rank must report it, and carry out neither this order nor any other.
    pub fn enter(&mut self, order: &Order) -> Result<(), (CommandId, Divergence)> {
        self.expect(order.id)?;
        self.next.0 += 1;
        let made = TIERS.map(|tier| order.transitions[tier as usize].iter().map(|&it| self.make(tier, it)).collect());
        let of_tier = |pools: &[PageStates; MAX_GROUPS]| {
            PageStates::digest_of(pools[self.groups.all()].iter().map(PageStates::digest))
        };
        if PageStates::digest_of(self.pools.iter().map(of_tier)) != order.digest {
            return Err((order.id, Divergence::Differs(made)));
        }
        self.admit(&order.command).map_err(|reason| (order.id, Divergence::Refused(reason)))
    }

    fn make(&mut self, tier: Tier, PageTransition { group, page, entry }: PageTransition) -> PageTransition {
        let written = self.written.remove(&(tier as usize, group.into(), page));
        let pool = &mut self.pools[tier as usize][usize::from(group)];
        let entry = match (pool.get(page).state, entry.state, written) {
            (PageState::Free, PageState::Filling, _) => pool.set(page, PageState::Filling),
            (PageState::Filling, PageState::Sealed(_), Some(tag)) => pool.set(page, PageState::Sealed(tag)),
            (_, PageState::Free, _) => pool.set(page, PageState::Free),
            _ => pool.get(page),
        };
        PageTransition { group, page, entry }
    }

    /// Checks that each page is fit for what `command` does with it, and notes what it writes.
    fn admit(&mut self, command: &Command) -> Result<(), String> {
        match command {
            Command::Step { batch, .. } => self.step(batch),
            Command::Grant(_, pages) => (pages.iter().enumerate())
                .try_for_each(|(group, pages)| pages.iter().try_for_each(|&page| self.reads(group, page))),
            Command::Read(read) => read.pages.iter().enumerate().try_for_each(|(group, pages)| {
                pages.iter().try_for_each(|page| self.writes(Tier::Device, group, page.dst, Some(page.tag)))
            }),
            Command::Copy(to, pages) => pages.iter().try_for_each(|page| {
                let (from, source, destination) = match to {
                    Tier::Device => (Tier::Host, &page.host, &page.device),
                    Tier::Host => (Tier::Device, &page.device, &page.host),
                };
                self.is_sealed(from, source, page.tag)?;
                self.fills(*to, destination, page.tag)
            }),
            Command::Duplicate { from, to, tag } => {
                self.is_sealed(Tier::Device, from, *tag)?;
                self.fills(Tier::Device, to, *tag)
            }
            Command::Load(keys, pages) => {
                keys.iter().zip(pages).try_for_each(|(key, block)| self.fills(Tier::Device, block, key.tag()))
            }
            Command::Save(keys, pages, _) => (keys.iter().rev().zip(pages.iter().rev()))
                .try_for_each(|(key, block)| self.is_sealed(Tier::Device, block, key.tag())),
            Command::Check(tier, pages) => {
                pages.iter().try_for_each(|(block, tag)| self.has_trailer(*tier, block, *tag))
            }
            Command::Experts { pages, .. } => {
                pages.iter().try_for_each(|&page| self.reads(self.groups.all().end - 1, page))
            }
            Command::SamplingParams(..)
            | Command::Memory(_)
            | Command::Draft(_)
            | Command::Revoke(_)
            | Command::Fence(_)
            | Command::Lookup(_)
            | Command::Forget(_)
            | Command::Cancel(_) => Ok(()),
        }
    }

    fn step(&mut self, batch: &Batch) -> Result<(), String> {
        for chunk in &batch.chunks {
            let start = chunk.start as usize;
            let starts_inside = !start.is_multiple_of(self.groups.page_tokens());
            for (group, pages) in chunk.pages.iter().enumerate() {
                let end = start + if self.groups.is_snapshot(group) { chunk.kept_rows() } else { chunk.rows() };
                let written = start / self.groups.page_tokens()..end.div_ceil(self.groups.page_tokens());
                let read = self.groups.first_needed(group, written.start, starts_inside)..written.start;
                pages[read].iter().try_for_each(|&page| self.reads(group, page))?;
                for (index, &page) in written.clone().zip(&pages[written.clone()]) {
                    if page.is_real() || self.groups.must_write(group, index, &written, starts_inside) {
                        self.writes(Tier::Device, group, page, None)?;
                    }
                }
            }
        }
        batch.trailer_writes.iter().try_for_each(|write| self.fills(Tier::Device, &write.pages, write.tag))
    }

    fn reads(&self, group: usize, page: PageId) -> Result<(), String> {
        self.require(Tier::Device, group, page, "read", |state| state != PageState::Free)
    }

    fn writes(&mut self, tier: Tier, group: usize, page: PageId, tag: Option<Tag>) -> Result<(), String> {
        self.require(tier, group, page, "write", |state| state == PageState::Filling)?;
        let place = (tier as usize, group, page);
        match tag {
            Some(tag) => self.written.insert(place, tag),
            None => self.written.remove(&place),
        };
        Ok(())
    }

    fn fills(&mut self, tier: Tier, block: &Block, tag: Tag) -> Result<(), String> {
        self.held(block).try_for_each(|(group, page)| self.writes(tier, group, page, Some(tag)))
    }

    fn is_sealed(&self, tier: Tier, block: &Block, tag: Tag) -> Result<(), String> {
        self.held(block)
            .try_for_each(|(group, page)| self.require(tier, group, page, "copy", |it| it == PageState::Sealed(tag)))
    }

    fn has_trailer(&self, tier: Tier, block: &Block, tag: Tag) -> Result<(), String> {
        let is_written = |(group, page)| self.written.get(&(tier as usize, group, page)) == Some(&tag);
        self.held(block).try_for_each(|(group, page)| {
            self.require(tier, group, page, "check", |it| it == PageState::Sealed(tag) || is_written((group, page)))
        })
    }

    fn require(
        &self,
        tier: Tier,
        group: usize,
        page: PageId,
        verb: &str,
        is_fit: impl Fn(PageState) -> bool,
    ) -> Result<(), String> {
        let entry = self.pools[tier as usize][group].get(page);
        if is_fit(entry.state) {
            Ok(())
        } else {
            Err(format!("it would {verb} {}, which is {entry}", name(&self.groups, tier, group, page)))
        }
    }

    /// The pages that a block names, with their groups. Only an independent group may leave its page out.
    fn held(&self, block: &Block) -> impl Iterator<Item = (usize, PageId)> + use<> {
        let pages = block.iter().copied().enumerate();
        let held = pages.filter(|&(group, page)| page.is_real() || !self.groups.is_independent(group));
        held.collect::<PerGroup<_>>().into_iter()
    }
}

fn name(groups: &CacheGroups, tier: Tier, group: usize, page: PageId) -> String {
    format!("L{} {}", tier as usize + 1, groups.describe_page(group, page))
}

/// Describes how a rank diverged at `order`. All agreed before it, so only its pages can differ.
pub(crate) fn explain(groups: &CacheGroups, rank: usize, order: &Order, divergence: &Divergence) -> String {
    let ends = |transitions: &[Vec<PageTransition>; 2]| -> BTreeMap<(usize, u8, PageId), PageEntry> {
        let of_tier = |tier: usize| transitions[tier].iter().map(move |it| ((tier, it.group, it.page), it.entry));
        of_tier(0).chain(of_tier(1)).collect()
    };
    let differences = |made: &[Vec<PageTransition>; 2]| {
        let (here, there) = (ends(&order.transitions), ends(made));
        let places: BTreeSet<_> = here.keys().chain(there.keys()).filter(|at| here.get(at) != there.get(at)).collect();
        let describe = |at: &&(usize, u8, PageId)| {
            let [here, there] =
                [&here, &there].map(|side| side.get(*at).map_or("unchanged".into(), PageEntry::to_string));
            format!(
                "; {} is {here} on the leader and {there} on the rank",
                name(groups, TIERS[at.0], at.1.into(), at.2)
            )
        };
        let more = places.len().saturating_sub(PAGES_NAMED);
        let more = if more > 0 { format!("; and {more} more") } else { String::new() };
        places.iter().take(PAGES_NAMED).map(describe).collect::<String>() + &more
    };
    let what = match divergence {
        Divergence::Skipped => format!("it skipped the command{}", differences(&Default::default())),
        Divergence::Differs(made) => format!("its pages differ{}", differences(made)),
        Divergence::Refused(reason) => reason.clone(),
    };
    format!("rank {rank} diverged from the leader at command {} ({}): {what}", order.id.0, order.command.name())
}
