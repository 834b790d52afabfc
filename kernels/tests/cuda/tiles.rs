//! Checking tiles on the device.

use baton_hicache::trailer::{self, Damage, Label};
use baton_hicache::{HostArena, KvMemory, Layout, PageId, Span, Tag};
use baton_kernels::Shape;
use rand::rngs::SmallRng;
use rand::{Rng, RngCore, SeedableRng};

use crate::model::shape;
use crate::rig::{self, EAGER, Rig};

/// Head size and page size. A tile is less than a round of a warp's loads, a few rounds, and several batches of them.
const SIZES: [(usize, usize); 5] = [(16, 1), (32, 16), (80, 7), (128, 16), (128, 33)];

fn tag(page: usize) -> Tag {
    Tag(std::array::from_fn(|at| (page * 17 + at) as u8))
}

fn stamped(layout: &Layout, pages: usize, rng: &mut SmallRng) -> Vec<u8> {
    let mut bytes = vec![0; pages * layout.page_bytes()];
    rng.fill_bytes(&mut bytes);
    for (at, tile) in (0..).step_by(layout.tile_bytes()).zip(bytes.chunks_mut(layout.tile_bytes())) {
        let (layer, head) = layout.tile_at(at % layout.page_bytes());
        trailer::stamp(tile, layout.body_bytes(), Label { tag: tag(at / layout.page_bytes()), layer, head });
    }
    bytes
}

fn whole(arena: &dyn KvMemory) -> Vec<Span> {
    (0..arena.pages() as u32).map(|page| arena.layout().page_span(PageId(page))).collect()
}

fn check(arena: &dyn KvMemory, spans: &[(Span, Tag)]) -> Vec<trailer::Verdict> {
    // SAFETY: nothing else uses the arena.
    unsafe { arena.check(spans) }.unwrap()
}

fn rig((head_dim, page_tokens): (usize, usize), layers: u32, pages: usize) -> Rig {
    let shape = Shape { max_rows: 1, ..shape([8, 8, 2, 2, head_dim, 8]) };
    let mut groups = rig::groups(&shape, 2 * layers, page_tokens);
    groups.iter_mut().for_each(|group| group.pages = pages);
    Rig::new(&shape, EAGER, groups)
}

#[test]
fn the_device_gives_the_hosts_verdicts_on_sound_damaged_and_misplaced_tiles() {
    needs_gpu!();
    let mut rng = SmallRng::seed_from_u64(1);
    for size in SIZES {
        let rig = rig(size, 2, 90);
        let (device, layout) = (&*rig.arenas[1], rig.arenas[1].layout());
        let (tile_bytes, page_bytes) = (layout.tile_bytes(), layout.page_bytes());
        let mut bytes = stamped(layout, device.pages(), &mut rng);
        for (index, page) in bytes.chunks_mut(page_bytes).enumerate().skip(10) {
            let tile = &mut page[index % 4 * tile_bytes..][..tile_bytes];
            match index - 10 {
                // Each byte of the label is wrong in a tile whose checksum holds.
                at @ 0..24 => {
                    let mut label: [u8; 24] = tile[tile_bytes - 28..][..24].try_into().unwrap();
                    label[at] ^= 1;
                    let word = |at: usize| u32::from_le_bytes(label[at..][..4].try_into().unwrap());
                    let label = Label { tag: Tag(label[..16].try_into().unwrap()), layer: word(16), head: word(20) };
                    trailer::stamp(tile, layout.body_bytes(), label);
                }
                at @ 24..40 => tile[tile_bytes - 64 + 4 * (at - 24)] ^= 1,
                40 => tile[0] ^= 1,
                41 => page.fill(0),
                42 => page.fill(0xff),
                _ => (0..2).for_each(|_| page[rng.random_range(0..page_bytes)] ^= 1 << rng.random_range(0..8)),
            }
        }
        let host = HostArena::new(layout.clone(), device.pages()).unwrap();
        rig::write(device, &whole(device), &bytes);
        rig::write(&host, &whole(device), &bytes);

        let pages: Vec<_> = whole(device).into_iter().enumerate().map(|(page, span)| (span, tag(page))).collect();
        let part = |&(span, tag): &(Span, Tag)| {
            let first = rng.random_range(0..4);
            let len = rng.random_range(0..=4 - first) * tile_bytes;
            (Span { offset: span.offset + first * tile_bytes, len }, tag)
        };
        let parts: Vec<_> = pages.iter().map(part).collect();
        let verdicts = check(device, &pages);
        assert!(verdicts[..10].iter().all(Result::is_ok), "{size:?}");
        assert!(verdicts[10..34].iter().all(|verdict| matches!(verdict, Err(Damage::Identity { .. }))), "{size:?}");
        assert!(verdicts[34..].iter().all(|verdict| matches!(verdict, Err(Damage::Checksum { .. }))), "{size:?}");
        assert_eq!((verdicts, check(device, &parts)), (check(&host, &pages), check(&host, &parts)), "{size:?}");
        assert!(check(device, &[]).is_empty() && rig::read(device, &whole(device)) == bytes);
    }
}

#[test]
fn more_spans_than_one_launch_takes_each_get_their_own_verdict() {
    needs_gpu!();
    let rig = rig(SIZES[0], 1, 7);
    let (arena, pages) = (&*rig.arenas[0], whole(&*rig.arenas[0]));
    rig::write(arena, &pages, &stamped(arena.layout(), 7, &mut SmallRng::seed_from_u64(2)));
    let spans: Vec<_> = (0..4200).map(|at| (pages[at % 7], tag(at % 5))).collect();
    assert!(check(arena, &spans).iter().map(Result::is_ok).eq((0..4200).map(|at| at % 7 == at % 5)));
}
