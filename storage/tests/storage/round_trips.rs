//! What is saved comes back, under any split.

use baton_hicache::{Layout, PageKey};

use crate::rig::{Rank, chain, model, split, wide_model};
use crate::stores::Store;

on_every_store!(
    another_worker_finds_and_loads_what_was_saved,
    the_last_stored_page_is_found_past_any_gap,
    pages_saved_under_one_split_load_under_every_other,
    a_page_is_present_once_parts_of_any_splits_cover_it,
    only_the_pages_that_the_store_lacks_are_written,
    layer_groups_share_a_store_and_come_and_go_apart,
    pages_of_megabytes_come_back,
    a_page_that_was_damaged_in_memory_is_not_stored,
);

fn ranks(store: &Store, tp: u32, pp: u32) -> Vec<Rank> {
    split(&model(), tp, pp).iter().map(|own| Rank::new(store, own, &model(), None)).collect()
}

fn another_worker_finds_and_loads_what_was_saved(store: Store) {
    let (writer, reader, keys) = (Rank::whole(&store), Rank::whole(&store), chain("", 80));
    assert_eq!((reader.lookup(&keys), reader.load(&keys)), (0, 0));
    writer.save(&keys[..70]);
    for (asked, found) in [(0, 0), (1, 1), (33, 33), (70, 70), (80, 70)] {
        assert_eq!((reader.lookup(&keys[..asked]), reader.load(&keys[..asked])), (found, found));
    }
    assert_eq!(reader.lookup(&chain("another salt", 80)), 0);
    assert_eq!([writer.counter("pages_written"), reader.counter("pages_read")], [70, 174]);
    assert_eq!([writer.counter("errors"), reader.counter("errors"), writer.counter("pages_dropped")], [0; 3]);
}

fn the_last_stored_page_is_found_past_any_gap(store: Store) {
    let (writer, reader, keys) = (Rank::whole(&store), Rank::whole(&store), chain("", 80));
    [5, 9].into_iter().for_each(|page| writer.save(&keys[page..=page]));
    assert_eq!(
        [0, 5, 6, 9, 10, 42, 43, 80].map(|asked| reader.lookup_last(&keys[..asked])),
        [0, 0, 6, 6, 10, 10, 10, 10]
    );
}

/// Under PP 6, two ranks have no layer of the group.
fn pages_saved_under_one_split_load_under_every_other(store: Store) {
    let workers = [(1, 1), (3, 1), (2, 2), (1, 6)].map(|(tp, pp)| ranks(&store, tp, pp));
    for (index, writer) in workers.iter().enumerate() {
        let keys = chain(&index.to_string(), 3);
        writer.iter().for_each(|rank| rank.save(&keys));
        for rank in workers.iter().flatten() {
            assert_eq!((rank.lookup(&keys), rank.load(&keys)), (3, 3), "as written by split {index}");
        }
    }
}

fn a_page_is_present_once_parts_of_any_splits_cover_it(store: Store) {
    let (reader, keys) = (Rank::whole(&store), chain("", 2));
    let (by_head, by_both) = (ranks(&store, 3, 1), ranks(&store, 2, 2));
    for rank in [&by_head[0], &by_head[1], &by_both[1], &by_both[3]] {
        assert_eq!((reader.lookup(&keys), reader.load(&keys)), (0, 0));
        rank.save(&keys);
    }
    assert_eq!((reader.lookup(&keys), reader.load(&keys), by_head[2].load(&keys)), (2, 2, 2));
    reader.save(&keys);
    assert_eq!(reader.counter("pages_written"), 0);
}

fn only_the_pages_that_the_store_lacks_are_written(store: Store) {
    let (first, second, keys) = (Rank::whole(&store), Rank::whole(&store), chain("", 50));
    first.save(&keys[..40]);
    second.save(&keys);
    first.save(&keys);
    assert_eq!([first.counter("pages_written"), second.counter("pages_written")], [40, 10]);
    assert_eq!([first.counter("pages_dropped"), second.counter("pages_dropped")], [0, 0]);
}

/// The keys of the two groups differ in one bit, which a trailer does not hold.
fn layer_groups_share_a_store_and_come_and_go_apart(store: Store) {
    let (keys, window) = (chain("", 4), Layout { layers: vec![1, 3], ..model() });
    let twin = |key: &PageKey| PageKey::from_bytes(std::array::from_fn(|at| key.as_bytes()[at] ^ u8::from(at == 31)));
    let twins: Vec<PageKey> = keys.iter().map(twin).collect();
    let (full, windowed) = (Rank::whole(&store), Rank::new(&store, &window, &window, None));
    full.save(&keys);
    split(&window, 2, 2).iter().for_each(|own| Rank::new(&store, own, &window, None).save(&twins[2..]));
    assert_eq!([full.load(&keys), windowed.load(&twins), windowed.load(&twins[2..])], [4, 0, 2]);
    store.put(&twins[0], "all", &store.get(&keys[0], "all").unwrap());
    assert_eq!((windowed.load(&twins[..1]), windowed.counter("pages_damaged")), (0, 1));
}

fn pages_of_megabytes_come_back(store: Store) {
    let (model, keys) = (wide_model(1536), chain("", 3));
    Rank::new(&store, &model, &model, None).save(&keys);
    assert_eq!(Rank::new(&store, &split(&model, 2, 1)[1], &model, None).load(&keys), 3);
}

fn a_page_that_was_damaged_in_memory_is_not_stored(store: Store) {
    let (rank, keys) = (Rank::whole(&store), chain("", 4));
    rank.arena.compute(&keys);
    rank.arena.edit(2, |_, bytes| bytes[3] ^= 1);
    rank.offer(&keys);
    rank.flush();
    assert_eq!((rank.lookup(&keys), rank.counter("pages_dropped"), rank.counter("errors")), (2, 2, 1));
}
