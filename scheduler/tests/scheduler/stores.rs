//! A fake rank's L2, and the L3 that all share.

use std::collections::HashMap;

use baton_hicache::{Block, PageKey, Tag, Tier};
use baton_scheduler::{Command, Outcome};

use crate::rank::{FakeRank, Page, held};

type Store = HashMap<(PageKey, usize), Page>;

fn is(page: &Page, tag: Tag) -> bool {
    page.iter().all(|tile| tile.is(tag))
}

fn labelled(page: Page, tag: Tag) -> Page {
    assert!(page.iter().all(|tile| tile.tag == Some(tag)), "a sealed page is not what it should be");
    page
}

/// Carries out a command on a tier. With `fault`, only the first half of the pages that it moves are good.
pub fn run(command: &Command, rank: &mut FakeRank, store: &mut Store, fault: bool) -> Outcome {
    let good = |pages: usize| if fault { pages / 2 } else { pages };
    match command {
        Command::Copy(to, pages) => {
            let mut count = good(pages.len());
            for (at, page) in pages.iter().enumerate() {
                for (device, host) in held(&page.device).zip(held(&page.host)) {
                    let source = if *to == Tier::Host { rank.page(device) } else { rank.host[&host].clone() };
                    let copy = labelled(source, page.tag);
                    count = if is(&copy, page.tag) { count } else { count.min(at) };
                    match to {
                        Tier::Host => _ = rank.host.insert(host, copy),
                        Tier::Device => rank.fill(device, (at < count).then_some(&copy)),
                    }
                }
            }
            Outcome::Pages(count)
        }
        Command::Duplicate { from, to, tag } => {
            let pages: Vec<Page> = held(from).map(|place| rank.page(place)).collect();
            let is_good = !fault && pages.iter().all(|page| is(page, *tag));
            held(to).zip(&pages).for_each(|(place, page)| rank.fill(place, is_good.then_some(page)));
            Outcome::Pages(is_good.into())
        }
        Command::Check(tier, pages) => {
            let page = |place| if *tier == Tier::Host { rank.host[&place].clone() } else { rank.page(place) };
            let bad = pages.iter().enumerate().filter(|(_, (block, tag))| !held(block).all(|at| is(&page(at), *tag)));
            Outcome::Bad(bad.map(|(index, _)| (index, "its tag is wrong".into())).collect())
        }
        Command::Lookup(keys) => {
            let has = |group, end| {
                keys[rank.first_visible(group, end)..end].iter().all(|&it| store.contains_key(&(it, group)))
            };
            let found = (0..=good(keys.len())).rfind(|&end| rank.groups.all().all(|group| has(group, end)));
            Outcome::Pages(found.unwrap())
        }
        Command::Load(keys, blocks) => {
            let stored =
                |(key, block): &(&PageKey, &Block)| held(block).all(|(group, _)| store.contains_key(&(**key, group)));
            let good = good(keys.iter().zip(blocks).take_while(stored).count());
            for (at, block) in blocks.iter().enumerate() {
                held(block).for_each(|place| rank.fill(place, store.get(&(keys[at], place.0)).filter(|_| at < good)));
            }
            Outcome::Pages(good)
        }
        Command::Save(keys, blocks, _) => {
            for (key, block) in keys[keys.len() - blocks.len()..].iter().zip(blocks).take(good(blocks.len())) {
                for place in held(block) {
                    let page = labelled(rank.page(place), key.tag());
                    if !is(&page, key.tag()) {
                        return Outcome::Failed("its tag is wrong".into());
                    }
                    store.insert((*key, place.0), page);
                }
            }
            Outcome::Done
        }
        Command::Forget(keys) => {
            store.retain(|(key, _), _| !keys.contains(key));
            Outcome::Done
        }
        _ => unreachable!("it is not for a tier"),
    }
}
