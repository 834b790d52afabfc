//! The cache's promises. Threads stand for workers: locks and leases belong to an open file, not to a process.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, SystemTime};

use baton_weight_cache::{Entry, Key, WeightCache, Weights, Writer};
use tempfile::TempDir;

/// Two blocks and a part.
const LEN: usize = (4 << 20) + 1000;
const FILE_BYTES: u64 = LEN as u64 + 32;

/// A cache that has room for so many files.
fn cache(files: u64) -> (WeightCache, TempDir) {
    let root = TempDir::new().unwrap();
    (WeightCache { folder: root.path().join("a/b"), limit: files * FILE_BYTES, spare_memory: 0 }, root)
}

fn contents(name: &str) -> Vec<u8> {
    let mut bytes = vec![0; LEN];
    blake3::Hasher::new().update(name.as_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}

fn key(name: &str) -> Key {
    Key::of(&[name])
}

fn vacant(cache: &WeightCache, name: &str) -> Writer {
    let Entry::Vacant(writer) = cache.entry(key(name), LEN as u64).unwrap() else { panic!("{name} is cached") };
    writer
}

/// The right weights, and whether they had to be written.
fn get(cache: &WeightCache, name: &str) -> (Weights, bool) {
    let expected = contents(name);
    let (weights, was_written) = match cache.entry(key(name), LEN as u64).unwrap() {
        Entry::Occupied(weights) => (weights, false),
        Entry::Vacant(mut writer) => {
            [&expected[..100], &expected[100..]].iter().for_each(|part| writer.write_all(part).unwrap());
            (writer.finish().unwrap(), true)
        }
    };
    assert!(weights.as_ref() == expected && weights.why_private().is_none(), "{:?}", weights.why_private());
    (weights, was_written)
}

fn open_for_writing(path: &Path) -> File {
    fs::set_permissions(path, Permissions::from_mode(0o600)).unwrap();
    File::options().write(true).open(path).unwrap()
}

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

#[test]
fn of_workers_that_start_together_one_writes_a_file_that_only_its_user_can_read() {
    let ((cache, _root), writers) = (cache(1), AtomicUsize::new(0));
    std::thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| writers.fetch_add(get(&cache, "a").1.into(), Ordering::Relaxed));
        }
    });
    assert_eq!((writers.into_inner(), cache.used_bytes().unwrap()), (1, FILE_BYTES));
    assert_eq!([mode(&cache.folder), mode(&cache.path(key("a")))], [0o700, 0o400]);
}

#[test]
fn a_file_that_is_damaged_or_cannot_be_trusted_is_written_again() {
    let (cache, root) = cache(2);
    let (path, elsewhere) = (cache.path(key("a")), root.path().join("elsewhere"));
    let flip = |at: usize| open_for_writing(&path).write_all_at(&[!fs::read(&path).unwrap()[at]], at as u64).unwrap();
    let resize = |len| open_for_writing(&path).set_len(len).unwrap();
    let damages: [&dyn Fn(); 11] = [
        &|| flip(0),
        &|| flip(3 << 20),
        &|| flip(LEN - 1),
        &|| flip(LEN + 31),
        &|| resize(0),
        &|| resize(32),
        &|| resize(FILE_BYTES - 1),
        &|| resize(FILE_BYTES + 1),
        &|| fs::rename(cache.path(key("b")), &path).unwrap(),
        &|| fs::set_permissions(&path, Permissions::from_mode(0o666)).unwrap(),
        &|| fs::rename(&path, &elsewhere).and_then(|()| symlink(&elsewhere, &path)).unwrap(),
    ];
    drop([get(&cache, "a"), get(&cache, "b")]);
    for (index, damage) in damages.iter().enumerate() {
        assert!(!get(&cache, "a").1);
        damage();
        assert!(get(&cache, "a").1, "damage {index}");
    }
}

#[test]
fn weights_in_use_outlive_any_change_to_their_file() {
    let (cache, _root) = cache(1);
    let (mapped, path) = ([get(&cache, "a").0, get(&cache, "a").0], cache.path(key("a")));
    let addresses = mapped.each_ref().map(|weights| weights.as_ref().as_ptr());
    let file = open_for_writing(&path);
    file.write_all_at(&[0; 4096], 0).and_then(|()| file.set_len(8192)).unwrap();
    for (weights, address) in mapped.iter().zip(addresses) {
        assert!(weights.as_ref().as_ptr() == address && weights.as_ref() == contents("a"));
    }
    assert!(get(&cache, "a").1);
}

#[test]
fn a_file_that_is_already_open_for_writing_is_copied() {
    let (cache, _root) = cache(1);
    drop(get(&cache, "a"));
    let file = open_for_writing(&cache.path(key("a")));
    let Entry::Occupied(weights) = cache.entry(key("a"), 1).unwrap() else { panic!("it is not cached") };
    file.set_len(0).unwrap();
    assert!(weights.why_private().is_some() && weights.as_ref() == contents("a"));
}

#[test]
fn the_least_recently_used_file_goes_but_none_that_is_in_use_and_nothing_else() {
    let (cache, _root) = cache(3);
    let cached = || String::from_iter(["a", "b", "c", "d", "e"].into_iter().filter(|it| cache.path(key(it)).exists()));
    let (_in_use, stranger) = (get(&cache, "a"), cache.folder.join("model.weights"));
    fs::write(&stranger, contents("stranger")).unwrap();
    ["b", "c", "b", "d"].into_iter().for_each(|name| drop(get(&cache, name)));
    assert_eq!(cached(), "abd");

    // A file that is being written counts in full. Nothing is evicted for one that cannot fit.
    let _writer = vacant(&cache, "e");
    let error = cache.entry(key("c"), 2 * FILE_BYTES).err().unwrap();
    assert!(error.to_string().contains("its limit is 12.0 MiB"), "{error}");
    assert_eq!((cached(), stranger.exists()), ("ad".into(), true));
}

#[test]
fn weights_that_would_fill_the_disk_or_outgrow_the_limit_leave_no_file() {
    let (cache, _root) = cache(1);
    let error = WeightCache { limit: u64::MAX, ..cache.clone() }.entry(key("a"), 1 << 60).err().unwrap();
    assert!(error.to_string().contains("over half of the"), "{error}");
    let mut writer = vacant(&cache, "a");
    writer.write_all(&vec![1; LEN + 1]).unwrap();
    assert!(writer.finish().is_err());
    assert_eq!(cache.used_bytes().unwrap(), 0);
}

#[test]
fn a_writer_that_fails_or_dies_is_replaced_and_one_that_stalls_is_not_waited_for() {
    let (cache, _root) = cache(2);
    let partial = |name| cache.path(key(name)).with_extension("partial");
    let failing = vacant(&cache, "a");
    std::thread::scope(|scope| {
        scope.spawn(|| assert!(get(&cache, "a").1));
        drop(failing);
    });

    ["b", "c"].into_iter().for_each(|dead| fs::write(partial(dead), "half").unwrap());
    let _stalled = vacant(&cache, "b");
    assert!(!partial("c").exists());
    File::open(partial("b")).unwrap().set_modified(SystemTime::now() - Duration::from_secs(61)).unwrap();
    assert!(cache.entry(key("b"), 1).err().unwrap().to_string().contains("has stalled"));
}
