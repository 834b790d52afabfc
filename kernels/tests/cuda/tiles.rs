//! Checking tiles on the device, and pulling them from another arena.

use baton_hicache::trailer::{self, Damage, Label};
use baton_hicache::{HostArena, KvMemory, Layout, PageId, Pull, SharedArena, Span, Tag};
use baton_kernels::cuda::Cuda;
use baton_program::Dtype;
use rand::rngs::SmallRng;
use rand::{Rng, RngCore, SeedableRng};

use crate::common::{self, Model, Rig};
use crate::rig::{EAGER, on_gpu_with_pages};

/// Head size and page size. A tile is less than a round of a warp's loads, a few rounds, and several batches of them.
const SIZES: [(usize, usize); 5] = [(16, 1), (32, 16), (80, 7), (128, 16), (128, 33)];

fn tag(page: usize) -> Tag {
    Tag(std::array::from_fn(|at| (page * 17 + at) as u8))
}

fn pages_with_trailers(layout: &Layout, pages: usize, rng: &mut SmallRng) -> Vec<u8> {
    let mut bytes = vec![0; pages * layout.page_bytes()];
    rng.fill_bytes(&mut bytes);
    for (at, tile) in (0..).step_by(layout.tile_bytes()).zip(bytes.chunks_mut(layout.tile_bytes())) {
        let (layer, head) = layout.tile_at(at % layout.page_bytes());
        trailer::write(tile, layout.body_bytes(), Label { tag: tag(at / layout.page_bytes()), layer, head });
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

fn rig((head_dim, page_tokens): (usize, usize), layers: usize, pages: usize) -> Rig<Cuda> {
    let model = Model::of("mistral", [8, 8, 2, 2, head_dim, 8], 2 * layers, Dtype::Bf16, None);
    let rig = on_gpu_with_pages(
        &model.with_capacity(|it| (it.max_rows, it.page_tokens) = (1, page_tokens)),
        EAGER,
        &[pages; 2],
    );
    rig.poison(|_| true);
    rig
}

#[test]
fn the_device_gives_the_hosts_verdicts_on_sound_damaged_and_misplaced_tiles() {
    needs_gpu!();
    let mut rng = SmallRng::seed_from_u64(1);
    for size in SIZES {
        let rig = rig(size, 2, 90);
        let (device, layout) = (&*rig.arenas[1], rig.arenas[1].layout());
        let (tile_bytes, page_bytes) = (layout.tile_bytes(), layout.page_bytes());
        let mut bytes = pages_with_trailers(layout, device.pages(), &mut rng);
        for (index, page) in bytes.chunks_mut(page_bytes).enumerate().skip(10) {
            let tile = &mut page[index % 4 * tile_bytes..][..tile_bytes];
            match index - 10 {
                // Each byte of the label is wrong in a tile whose checksum holds.
                at @ 0..24 => {
                    let mut label: [u8; 24] = tile[tile_bytes - 28..][..24].try_into().unwrap();
                    label[at] ^= 1;
                    let word = |at: usize| u32::from_le_bytes(label[at..][..4].try_into().unwrap());
                    let label = Label { tag: Tag(label[..16].try_into().unwrap()), layer: word(16), head: word(20) };
                    trailer::write(tile, layout.body_bytes(), label);
                }
                at @ 24..40 => tile[tile_bytes - 64 + 4 * (at - 24)] ^= 1,
                40 => tile[0] ^= 1,
                41 => page.fill(0),
                42 => page.fill(0xff),
                _ => (0..2).for_each(|_| page[rng.random_range(0..page_bytes)] ^= 1 << rng.random_range(0..8)),
            }
        }
        let host = HostArena::new(layout.clone(), device.pages()).unwrap();
        common::write(device, &whole(device), &bytes);
        common::write(&host, &whole(device), &bytes);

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
        assert!(check(device, &[]).is_empty() && common::read(device, &whole(device)) == bytes);
    }
}

#[test]
fn more_spans_than_one_launch_takes_each_get_their_own_verdict() {
    needs_gpu!();
    let rig = rig(SIZES[0], 1, 7);
    let (arena, pages) = (&*rig.arenas[0], whole(&*rig.arenas[0]));
    common::write(arena, &pages, &pages_with_trailers(arena.layout(), 7, &mut SmallRng::seed_from_u64(2)));
    let spans: Vec<_> = (0..4200).map(|at| (pages[at % 7], tag(at % 5))).collect();
    assert!(check(arena, &spans).iter().map(Result::is_ok).eq((0..4200).map(|at| at % 7 == at % 5)));
}

#[test]
fn a_pull_copies_and_checks_exactly_its_tiles_even_after_their_holder_has_freed_them() {
    needs_gpu!();
    let mut rng = SmallRng::seed_from_u64(3);
    for size in SIZES {
        let (holder, reader) = (rig(size, 2, 6), rig(size, 2, 5));
        let (arena, layout) = (&*reader.arenas[0], reader.arenas[0].layout());
        let (tile, page) = (layout.tile_bytes(), layout.page_bytes());
        let mut theirs = pages_with_trailers(layout, 6, &mut rng);
        theirs[3 * page + 2 * tile + 5] ^= 8;
        common::write(&*holder.arenas[0], &whole(&*holder.arenas[0]), &theirs);
        let peer = reader.arenas[0].clone().map_peer(holder.arenas[0].share().unwrap()).unwrap();
        drop(holder);

        // From a page, to a page, tagged as a page, and the first and the number of the tiles.
        let pulls = [(5, 0, 5, 0, 4), (0, 4, 0, 1, 2), (3, 2, 3, 0, 4), (1, 1, 2, 3, 1)];
        let pulls = pulls.map(|(from, to, tagged, first, count)| Pull {
            from: from * page + first * tile,
            to: Span { offset: to * page + first * tile, len: count * tile },
            tag: tag(tagged),
        });
        let (layer, head) = (2, common::FIRST_HEAD);
        let (damaged, stale) = (Damage::Checksum { layer, head }, Damage::Identity { layer, head: head + 1 });
        // SAFETY: nothing else uses the arena.
        assert_eq!(unsafe { peer.pull(&pulls) }.unwrap(), [Ok(()), Ok(()), Err(damaged), Err(stale)], "{size:?}");
        let mut expected = vec![0xff; 5 * page];
        for Pull { from, to, .. } in pulls {
            expected[to.offset..][..to.len].copy_from_slice(&theirs[from..][..to.len]);
        }
        assert!(common::read(arena, &whole(arena)) == expected, "{size:?}");
    }
}

#[test]
fn a_peer_that_misstates_its_pool_or_a_place_in_it_gets_an_error_and_the_gpu_goes_on() {
    needs_gpu!();
    let (holder, reader) = (rig(SIZES[1], 1, 2), rig(SIZES[1], 1, 2));
    let (theirs, own) = (&*holder.arenas[0], &reader.arenas[0]);
    common::write(theirs, &whole(theirs), &pages_with_trailers(theirs.layout(), 2, &mut SmallRng::seed_from_u64(4)));
    let SharedArena { bytes, .. } = theirs.share().unwrap();
    for bytes in [0, 2 * bytes, bytes + 1, usize::MAX] {
        assert!(own.clone().map_peer(SharedArena { bytes, ..theirs.share().unwrap() }).is_err(), "{bytes}");
    }
    assert!(own.clone().map_peer(SharedArena { file: tempfile::tempfile().unwrap().into(), bytes }).is_err());

    let (peer, tile) = (own.clone().map_peer(theirs.share().unwrap()).unwrap(), own.layout().tile_bytes());
    let pull = |from| Pull { from, to: own.layout().page_span(PageId(1)), tag: tag(0) };
    for from in [1, (bytes / tile - 1) * tile, usize::MAX / tile * tile] {
        // SAFETY: nothing else uses the arena.
        assert_eq!(unsafe { peer.pull(&[pull(from)]) }.unwrap_err().kind(), std::io::ErrorKind::InvalidData);
    }
    // SAFETY: as above.
    assert_eq!(unsafe { peer.pull(&[pull(0)]) }.unwrap(), [Ok(())]);
}
