//! A folder stays within its cap, and keeps what is most worth keeping.

use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::thread;
use std::time::{Duration, SystemTime};

use baton_hicache::{Layout, Owner, TenantId};
use baton_storage::DEFAULT_CAPACITY_BYTES;

use crate::objects::hex;
use crate::rig::{Rank, chain, model, split, wide_model};
use crate::stores::{Kind, Store, disk_use};

/// What a page of [`model`] takes on disk, and what the folder needs besides.
const PAGE_BYTES: u64 = 4 << 10;
const OVERHEAD_BYTES: u64 = 36 << 10;

fn folder() -> Store {
    Store::new(Kind::Folder).unwrap()
}

fn with_room_for(pages: u64, store: &Store) -> Rank {
    Rank::new(store, &model(), &model(), Some(OVERHEAD_BYTES + pages * PAGE_BYTES))
}

#[test]
fn workers_that_write_ten_times_the_cap_across_a_restart_stay_within_it() {
    const CAP: u64 = 64 << 20;
    let (store, model) = (folder(), wide_model(256));
    // A page is 512 KiB, so each of the two workers writes 160 MiB in a run. The second has two ranks.
    let work = |run: u32, worker: u32| {
        let open = |own: &Layout| Rank::new(&store, own, &model, Some(CAP));
        let ranks: Vec<Rank> = split(&model, worker, 1).iter().map(open).collect();
        for sequence in 0..40 {
            ranks.iter().for_each(|rank| rank.save(&chain(&format!("{run} {worker} {sequence}"), 8)));
        }
        assert!(ranks.iter().all(|rank| rank.counter("pages_written") == 320 && rank.counter("errors") == 0));
    };
    let mut most = 0;
    for run in 0..2 {
        thread::scope(|scope| {
            let workers = [1, 2].map(|worker| scope.spawn(move || work(run, worker)));
            while !workers.iter().all(|worker| worker.is_finished()) {
                most = most.max(disk_use(store.address().as_ref()));
            }
        });
    }
    assert!((CAP / 10 * 9..=CAP).contains(&most), "{most}");
}

#[test]
fn a_folder_has_a_cap_by_default() {
    let (store, keys) = (folder(), chain("", 12));
    for key in &keys {
        store.put(key, "all", b"");
        // The file is sparse, and takes no room on disk.
        File::options().write(true).open(store.path(key, "all")).unwrap().set_len(DEFAULT_CAPACITY_BYTES / 10).unwrap();
    }
    assert_eq!((Rank::whole(&store).counter("pages_evicted"), store.files().len()), (3, 9));
}

#[test]
fn the_least_recently_used_chain_goes_first_and_from_its_end() {
    let (store, [old, used, new]) = (folder(), ["old", "used", "new"].map(|salt| chain(salt, 4)));
    let rank = with_room_for(10, &store);
    [&used, &old, &used, &new].iter().for_each(|keys| rank.save(keys));
    assert_eq!([&old, &used, &new].map(|keys| rank.lookup(keys)), [2, 4, 4]);
    assert_eq!(rank.counter("pages_evicted"), 2);
}

#[test]
fn a_tenant_that_floods_the_folder_leaves_another_its_share() {
    // The flood gets what is left of 800 pages, and the quiet tenant keeps an equal share, or its limit if that is less.
    // Victims are chosen an eighth of the folder at a time, so a share holds to within 100 pages.
    for (quiet_pages, limit, kept) in [(200, None, 200..=200), (600, None, 300..=500), (600, Some(0.25), 100..=300)] {
        let (store, quiet) = (folder(), Vec::from_iter((0..quiet_pages / 20).map(|at| chain(&format!("q{at}"), 20))));
        let mut rank = with_room_for(800, &store);
        rank.owner = Owner { tenant: TenantId(1), limit };
        quiet.iter().for_each(|keys| rank.save(keys));
        rank.owner = Owner { tenant: TenantId(2), limit: None };
        (0..100).for_each(|at| rank.save(&chain(&at.to_string(), 20)));
        let left: usize = quiet.iter().map(|keys| rank.lookup(keys)).sum();
        assert!(kept.contains(&left), "{left} of {quiet_pages} pages under {limit:?}");
        assert_eq!(rank.lookup(&chain("99", 20)), 20);
    }
}

#[test]
fn a_chain_that_is_longer_than_the_cap_keeps_its_start() {
    let (store, keys) = (folder(), chain("", 30));
    let rank = with_room_for(10, &store);
    rank.save(&keys);
    assert_eq!((rank.load(&keys), rank.counter("errors")), (10, 0));
}

#[test]
fn a_lower_cap_takes_effect_at_the_start() {
    let (store, keys) = (folder(), chain("", 30));
    Rank::whole(&store).save(&keys);
    assert_eq!((with_room_for(5, &store).load(&keys), store.files().len()), (5, 5));
}

#[test]
fn a_damaged_ledger_a_torn_write_and_an_emptied_folder_are_all_put_right() {
    let store = folder();
    let rank = with_room_for(6, &store);
    let faults: [&dyn Fn(); 4] = [
        &|| fs::write(store.folder().join("ledger"), [0; 16]).unwrap(),
        &|| fs::write(store.folder().join("incoming"), vec![1; 1 << 20]).unwrap(),
        &|| store.files().into_iter().for_each(|file| fs::remove_file(file).unwrap()),
        &|| fs::remove_dir_all(store.address()).unwrap(),
    ];
    rank.save(&chain("", 6));
    for (index, fault) in faults.iter().enumerate() {
        fault();
        let keys = chain(&index.to_string(), 6);
        rank.save(&keys);
        assert_eq!((rank.lookup(&keys), store.files().len()), (6, 6), "fault {index}");
        assert!(disk_use(store.address().as_ref()) <= OVERHEAD_BYTES + 6 * PAGE_BYTES, "fault {index}");
    }
}

#[test]
fn a_page_dated_in_the_future_is_not_kept_for_ever() {
    let (store, old, new) = (folder(), chain("old", 1), chain("new", 2));
    Rank::whole(&store).save(&old);
    File::open(&store.files()[0]).unwrap().set_modified(SystemTime::now() + Duration::from_secs(1 << 20)).unwrap();
    let rank = with_room_for(2, &store);
    rank.save(&new);
    assert_eq!([rank.lookup(&old), rank.lookup(&new)], [0, 2]);
}

#[test]
fn files_that_are_not_its_own_are_never_removed() {
    let (store, elsewhere) = (folder(), tempfile::tempdir().unwrap());
    let [a, b, c, d] = [0, 1, 2, 3].map(|index| hex(&chain("theirs", 4)[index]));
    fs::create_dir(store.folder()).unwrap();
    symlink(elsewhere.path(), store.folder().join(format!("{d}.parts"))).unwrap();
    let theirs = [
        "notes.kv".into(),
        format!("../{a}.kv"),
        format!("{a}.kv.bak"),
        format!("{}.kv", a.to_uppercase()),
        format!("{b}.kv/notes"),
        format!("{c}.parts/notes"),
        format!("{c}.parts/l0-1h0-1.kv/notes"),
        format!("{d}.parts/l0-1h0-1.kv"),
    ]
    .map(|name: String| store.folder().join(name));
    for file in &theirs {
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, "theirs").unwrap();
    }
    let rank = with_room_for(4, &store);
    (0..5).for_each(|round| rank.save(&chain(&round.to_string(), 3)));
    assert_eq!([rank.counter("pages_written"), rank.counter("errors")], [15, 0]);
    theirs.iter().for_each(|file| assert_eq!(fs::read_to_string(file).unwrap(), "theirs"));
}

#[test]
fn a_folder_that_is_full_of_what_cannot_be_evicted_takes_nothing() {
    let store = folder();
    chain("theirs", 8).iter().for_each(|key| store.put(key, "notes", b"theirs"));
    let rank = with_room_for(4, &store);
    rank.save(&chain("", 1));
    assert_eq!(["pages_dropped", "pages_evicted", "errors"].map(|name| rank.counter(name)), [1, 0, 0]);
}

#[test]
fn only_their_owner_can_read_pages() {
    let store = folder();
    Rank::whole(&store).save(&chain("", 1));
    let modes = [&store.folder(), &store.files()[0]].map(|path| fs::metadata(path).unwrap().permissions().mode());
    assert_eq!(modes.map(|mode| mode & 0o077), [0, 0]);
}
