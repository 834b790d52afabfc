//! Moving bytes in and out of an arena.

use std::sync::{Arc, mpsc};
use std::{io, thread};

use baton_batch::{Batch, TrailerWrite};
use baton_hicache::{HostArena, PageId, Span, Tag, Tier, trailer};
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{RngCore, SeedableRng};

use crate::common::{self, Model};
use crate::rig::{self, EAGER, on_gpu};

#[test]
fn spans_of_any_number_order_and_alignment_go_to_their_places_and_come_back() {
    needs_gpu!();
    // The arena is over 9 MiB: each staging buffer is used more than once.
    let model = Model::plain([8, 8, 4, 4, 128, 8]);
    let rig = on_gpu(&model.with_capacity(|it| (it.max_context, it.page_tokens) = (1140, 20)), EAGER);
    let (arena, mut rng) = (&*rig.arenas[0], SmallRng::seed_from_u64(1));
    let pages: Vec<_> = (0..arena.pages() as u32).map(|page| arena.layout().page_span(PageId(page))).collect();
    let mut mirror = common::read(arena, &pages);
    let mut shuffled = pages.clone();
    shuffled.shuffle(&mut rng);
    let parts = |step, skip, len| {
        let of_page = move |page: &Span| (page.offset..page.offset + page.len - step).step_by(step);
        shuffled.iter().flat_map(of_page).map(move |offset| Span { offset: offset + skip, len })
    };
    let cases = [
        pages.clone(),
        shuffled.clone(),
        parts(64, 16, 32).take(5000).collect(),
        parts(1000, 3, 501).take(50).chain([Span { offset: 0, len: 0 }]).collect(),
        Vec::new(),
    ];
    for spans in cases {
        let mut bytes = vec![0; spans.iter().map(|span| span.len).sum()];
        rng.fill_bytes(&mut bytes);
        common::write(arena, &spans, &bytes);
        let mut rest = bytes.as_slice();
        for span in &spans {
            mirror[span.offset..][..span.len].copy_from_slice(rest.split_off(..span.len).unwrap());
        }
        assert!(common::read(arena, &spans) == bytes && common::read(arena, &pages) == mirror, "{} spans", spans.len());
    }
}

#[test]
fn pages_go_straight_to_a_pinned_host_arena_and_back_and_it_lives_as_long_as_the_pool() {
    needs_gpu!();
    let rig = on_gpu(&Model::plain([8, 8, 1, 1, 32, 8]), EAGER);
    let (arena, layout) = (&*rig.arenas[0], rig.layout(0));
    let host = Arc::new(HostArena::new(layout.clone(), 9).unwrap());
    arena.pin(&host).unwrap();
    let spans = |pages: &[u32]| Vec::from_iter(pages.iter().map(|&page| layout.page_span(PageId(page))));
    let mut bytes = vec![0; 4 * layout.page_bytes()];
    SmallRng::seed_from_u64(2).fill_bytes(&mut bytes);
    common::write(arena, &spans(&[5, 1, 2, 40]), &bytes);

    for (pages, to) in [([5, 1, 2, 40], Tier::Host), ([9, 7, 30, 11], Tier::Device)] {
        let pairs = Vec::from_iter(pages.into_iter().map(PageId).zip([8, 3, 1, 4].map(PageId)));
        let before = rig::counts();
        // SAFETY: nothing else uses either arena.
        unsafe { arena.copy_pages(&host, &pairs, to) }.unwrap();
        if let Some((before, after)) = before.zip(rig::counts()) {
            assert_eq!(after.pageable_copies, before.pageable_copies);
            assert!(after.synchronisations <= before.synchronisations + 2, "it waits for each page");
        }
        assert!(common::read(&*host, &spans(&[8, 3, 1, 4])) == bytes && common::read(arena, &spans(&pages)) == bytes);
    }
    assert!(common::read(&*host, &spans(&[0, 2, 5, 7])).iter().all(|&byte| byte == 0));
    assert!(common::read(arena, &spans(&[6, 8, 10, 12])).iter().all(|&byte| byte == 0xff));
    assert_eq!(Arc::strong_count(&host), 2);
    drop(rig);
    assert_eq!(Arc::strong_count(&host), 1);
}

#[test]
fn a_stalled_callback_holds_up_neither_steps_nor_other_transfers_and_its_error_is_returned() {
    needs_gpu!();
    let mut rig = on_gpu(&Model::plain([8, 8, 1, 1, 32, 8]), EAGER);
    let arena = rig.arenas[0].clone();
    let page = |page| [arena.layout().page_span(PageId(page))];
    thread::scope(|scope| {
        let (entered, entries) = mpsc::channel();
        let stalled = [false, true].map(|writes| {
            let ((release, released), entered, arena) = (mpsc::channel::<()>(), entered.clone(), &arena);
            let stall = move || {
                entered.send(()).unwrap();
                released.recv().map_err(|_| io::ErrorKind::ConnectionReset.into())
            };
            // SAFETY: nothing else uses these two pages.
            let transfer = move || unsafe {
                if writes { arena.write(&page(1), &mut |_| stall()) } else { arena.read(&page(2), &mut |_| stall()) }
            };
            (release, scope.spawn(transfer))
        });
        assert_eq!(entries.iter().take(2).count(), 2);

        let trailer_write = TrailerWrite { pages: rig.page(0, 0), rows: 1, tag: Tag([1; 16]) };
        rig.issue(&Batch {
            chunks: vec![rig.rows(0, 0, 1)],
            trailer_writes: vec![trailer_write],
            weights: Default::default(),
        })();
        let finished = rig.bytes(0, rig.page(0, 0)[0]);
        common::write(&*arena, &page(3), &finished);
        assert_eq!(trailer::check(arena.layout(), Tag([1; 16]), 0, &common::read(&*arena, &page(3))), Ok(()));

        for (release, transfer) in stalled {
            drop(release);
            assert_eq!(transfer.join().unwrap().unwrap_err().kind(), io::ErrorKind::ConnectionReset);
        }
    });
    assert!(common::read(&*arena, &page(1)).iter().all(|&byte| byte == 0xff));
}
