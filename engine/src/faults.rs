//! Fault injection for tests. It is compiled only with debug assertions.
//!
//! If `BATON_FAULTS` names a folder, a rank looks there for a file that has its number as a name, just before each order.
//! It deletes the file and does what its line says:
//!
//! ```text
//! skip                      drop this order
//! evict                     at the next eviction from L1, free some other page
//! pause MAX_MS ONE_IN       from now on, sleep for a random time before some orders
//! stall MS                  sleep before this order
//! nan                       from now on, keep free pages and the scratch page of L1 full of NaN
//! flip  L1|L2 LAYER N       flip a bit in this layer of a page
//! cosmic L1|L2 PAGE BIT     flip this bit of this sealed page, in any layer; both numbers wrap around
//! swap  L1|L2 LAYER N M     exchange two pages
//! stale L1|L2 LAYER N       put back what a page held when it was last sealed, or zeros
//! ```
//!
//! `N` and `M` count the sealed pages of the tier in `LAYER`'s group, the oldest seal first.
//!
//! While the folder has a file named `slow`, every rank that uses the folder sleeps for 20 ms before each step. While it
//! has one named `hold`, no update is read, and with one named `cramped`, a rank has room for one set of weights.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use baton_hicache::{KvMemory, PageId, PageState, PerGroup};
use baton_scheduler::{Command, Order};

/// A tier, a cache group and a page.
type Place = (usize, usize, PageId);

const L1: usize = 0;

fn has_file(name: &str) -> bool {
    std::env::var_os("BATON_FAULTS").is_some_and(|folder| PathBuf::from(folder).join(name).exists())
}

pub(crate) fn hold_loading() {
    has_file("hold").then(|| tracing::warn!("injected fault: hold"));
    while has_file("hold") {
        std::thread::sleep(Duration::from_millis(5));
    }
}

pub(crate) fn is_cramped() -> bool {
    has_file("cramped")
}

pub(crate) struct Faults {
    file: PathBuf,
    arenas: [PerGroup<Arc<dyn KvMemory>>; 2],
    /// Pages that are not free.
    used: HashSet<Place>,
    /// The sealed pages, the oldest seal first.
    sealed: Vec<Place>,
    former_contents: HashMap<Place, Vec<u8>>,
    pause: Option<(u64, u64)>,
    evicts_wrongly: bool,
    poisons: bool,
}

impl Faults {
    /// `arenas` are L1's and L2's.
    pub fn from_environment(rank: usize, arenas: [PerGroup<Arc<dyn KvMemory>>; 2]) -> Option<Self> {
        Some(Self {
            file: PathBuf::from(std::env::var_os("BATON_FAULTS")?).join(rank.to_string()),
            arenas,
            used: HashSet::new(),
            sealed: Vec::new(),
            former_contents: HashMap::new(),
            pause: None,
            evicts_wrongly: false,
            poisons: false,
        })
    }

    /// What the rank gets in place of `order`.
    pub fn apply(&mut self, mut order: Arc<Order>) -> Option<Arc<Order>> {
        let line = std::fs::read_to_string(&self.file).unwrap_or_default();
        if !line.is_empty() {
            std::fs::remove_file(&self.file).expect("a fault's file can be deleted");
            tracing::warn!("injected fault: {}", line.trim());
        }
        let words: Vec<&str> = line.split_whitespace().collect();
        if words == ["nan"] {
            self.poison_free_pages();
        }
        self.follow(&order);
        let number = |word: &str| word.parse::<u64>().expect("a fault has a number there");
        let tier = |word: &str| ["L1", "L2"].iter().position(|name| *name == word).expect("a fault's tier is L1 or L2");
        match words[..] {
            [] | ["nan"] => {}
            ["skip"] => return None,
            ["stall", time] => std::thread::sleep(Duration::from_millis(number(time))),
            ["evict"] => self.evicts_wrongly = true,
            ["pause", most, one_in] => self.pause = Some((number(most), number(one_in))),
            ["cosmic", name, page, bit] => self.flip_anywhere(tier(name), number(page) as usize, number(bit) as usize),
            [what, name, layer, ref pages @ ..] => {
                self.damage(
                    what,
                    tier(name),
                    number(layer) as u32,
                    &Vec::from_iter(pages.iter().map(|word| number(word))),
                );
            }
            _ => panic!("there is no fault {line:?}"),
        }
        if self.evicts_wrongly {
            self.evict_wrongly(Arc::make_mut(&mut order));
        }
        if self.poisons && matches!(order.command, Command::Step { .. }) {
            (0..self.arenas[L1].len()).for_each(|group| self.poison((L1, group, PageId::SCRATCH)));
        }
        if matches!(order.command, Command::Step { .. }) && self.file.with_file_name("slow").exists() {
            std::thread::sleep(Duration::from_millis(20));
        }
        let random = |below: u64| RandomState::new().hash_one(order.id) % below;
        if let Some((most, _)) = self.pause.filter(|&(_, one_in)| random(one_in) == 0) {
            std::thread::sleep(Duration::from_millis(random(most + 1)));
        }
        Some(order)
    }

    /// Notes what `order` does to pages.
    fn follow(&mut self, order: &Order) {
        for (tier, transitions) in order.transitions.iter().enumerate() {
            for change in transitions {
                let place = (tier, usize::from(change.group), change.page);
                if let Some(at) = self.sealed.iter().position(|&sealed| sealed == place) {
                    self.sealed.remove(at);
                    self.former_contents.insert(place, self.read(place));
                }
                match change.entry.state {
                    PageState::Filling => _ = self.used.insert(place),
                    PageState::Sealed(_) => self.sealed.push(place),
                    PageState::Free => {
                        self.used.remove(&place);
                        if self.poisons && tier == L1 {
                            self.poison(place);
                        }
                    }
                }
            }
        }
    }

    fn evict_wrongly(&mut self, order: &mut Order) {
        for change in order.transitions[L1].iter_mut().filter(|change| change.entry.state == PageState::Free) {
            let group = usize::from(change.group);
            let was_sealed = self.former_contents.contains_key(&(L1, group, change.page));
            let other = self.sealed.iter().find(|place| (place.0, place.1) == (L1, group) && place.2 != change.page);
            if let (true, Some(other)) = (was_sealed, other) {
                change.page = other.2;
                self.evicts_wrongly = false;
                return;
            }
        }
    }

    fn flip_anywhere(&self, tier: usize, page: usize, bit: usize) {
        let sealed: Vec<&Place> =
            self.sealed.iter().filter(|&&place| place.0 == tier && self.page_bytes(place) > 0).collect();
        let Some(&place) = page.checked_rem(sealed.len()).map(|nth| sealed[nth]) else { return };
        let mut bytes = self.read(place);
        bytes[bit / 8 % self.page_bytes(place)] ^= 1 << (bit % 8);
        self.write(place, &bytes);
        tracing::warn!("flipped a bit");
    }

    fn damage(&self, what: &str, tier: usize, layer: u32, pages: &[u64]) {
        let offsets = self.arenas[tier].iter().map(|arena| arena.layout().layer_offset(layer));
        let held = offsets.enumerate().find_map(|(group, offset)| Some((group, offset?)));
        let (group, offset) = held.expect("a fault names a layer that the rank holds");
        let sealed: Vec<&Place> = self.sealed.iter().filter(|place| (place.0, place.1) == (tier, group)).collect();
        let places: Vec<Place> = pages.iter().map(|&nth| *sealed[nth as usize]).collect();
        match (what, &places[..]) {
            ("flip", &[place]) => {
                let mut bytes = self.read(place);
                bytes[offset] ^= 1;
                self.write(place, &bytes);
            }
            ("swap", &[one, other]) => {
                let bytes = self.read(one);
                self.write(one, &self.read(other));
                self.write(other, &bytes);
            }
            ("stale", &[place]) => {
                self.write(place, self.former_contents.get(&place).unwrap_or(&vec![0; self.page_bytes(place)]));
            }
            _ => panic!("there is no fault {what:?} of {} pages", places.len()),
        }
    }

    fn poison_free_pages(&mut self) {
        self.poisons = true;
        for (group, arena) in self.arenas[L1].iter().enumerate() {
            let places = (0..arena.pages()).map(|page| (L1, group, PageId(page as u32)));
            places.filter(|place| !self.used.contains(place)).for_each(|place| self.poison(place));
        }
    }

    /// Every bit set is a NaN in bf16.
    fn poison(&self, place: Place) {
        self.write(place, &vec![0xff; self.page_bytes(place)]);
    }

    fn page_bytes(&self, (tier, group, _): Place) -> usize {
        self.arenas[tier][group].layout().page_bytes()
    }

    fn read(&self, place @ (tier, group, page): Place) -> Vec<u8> {
        let (arena, mut bytes) = (&self.arenas[tier][group], Vec::new());
        if self.page_bytes(place) > 0 {
            let mut sink = |parts: &[&[u8]]| {
                bytes.extend(parts.concat());
                Ok(())
            };
            // SAFETY: the page was sealed until this order, so nothing writes to it.
            unsafe { arena.read(&[arena.layout().page_span(page)], &mut sink) }.expect("a page can be read");
        }
        bytes
    }

    fn write(&self, (tier, group, page): Place, bytes: &[u8]) {
        let arena = &self.arenas[tier][group];
        let mut source = |parts: &mut [&mut [u8]]| {
            parts[0].copy_from_slice(bytes);
            Ok(())
        };
        if !bytes.is_empty() {
            // SAFETY: the span is one page of the arena. That something else may be using it is the fault.
            unsafe { arena.write(&[arena.layout().page_span(page)], &mut source) }.expect("a page can be written");
        }
    }
}
