//! `fixtures/l3-v1` is a folder as version 1 of the format wrote it. It is never made again: every release must
//! read it. Its pages are from numerics that no back end has.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use baton_hicache::PageKey;
use baton_storage::Scrubbed;

use crate::objects::hex;
use crate::rig::{Rank, chain, model, split};
use crate::stores::{Kind, Store};

on_every_store!(the_fixture_loads_whole_under_any_split);

/// For each of its pages, the TP and PP size of the worker that wrote it.
const SPLITS: [(u32, u32); 3] = [(1, 1), (2, 1), (1, 3)];

fn keys() -> Vec<PageKey> {
    chain("sel de Guérande", SPLITS.len())
}

fn fixture() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/l3-v1/baton-pages")
}

/// Every file in `folder` but the ledger, by its page's key and its part.
fn objects(folder: &Path) -> BTreeMap<(String, String), Vec<u8>> {
    let list = |folder: &Path| fs::read_dir(folder).unwrap().map(|file| file.unwrap().path());
    let name =
        |path: &Path, suffix| path.file_name().unwrap().to_str().unwrap().strip_suffix(suffix).unwrap().to_owned();
    let mut objects = BTreeMap::new();
    for path in list(folder).filter(|path| !path.ends_with("ledger")) {
        if path.is_dir() {
            objects
                .extend(list(&path).map(|part| ((name(&path, ".parts"), name(&part, ".kv")), fs::read(part).unwrap())));
        } else {
            objects.insert((name(&path, ".kv"), "all".into()), fs::read(path).unwrap());
        }
    }
    objects
}

fn the_fixture_loads_whole_under_any_split(store: Store) {
    let keys = keys();
    for ((key, part), object) in objects(&fixture()) {
        store.put(keys.iter().find(|known| hex(known) == key).expect("keys are made as they were"), &part, &object);
    }
    assert_eq!(store.scrub().unwrap(), Scrubbed { sound: 6, damaged: 0, passed_over: 0 });
    for own in [(1, 1), (3, 2)].into_iter().flat_map(|(tp, pp)| split(&model(), tp, pp)) {
        let rank = Rank::new(&store, &own, &model(), None);
        assert_eq!((rank.lookup(&keys), rank.load(&keys)), (3, 3));
    }
}

#[test]
fn todays_writer_makes_the_fixtures_bytes() {
    let store = Store::new(Kind::Folder).unwrap();
    for (page, (tp, pp)) in SPLITS.into_iter().enumerate() {
        split(&model(), tp, pp).iter().for_each(|own| Rank::new(&store, own, &model(), None).save(&keys()[..=page]));
    }
    assert!(objects(&store.folder()) == objects(&fixture()), "a change to the bytes needs a new format version");
}

/// The offsets here are those of `docs/storage.md`.
#[test]
fn an_object_is_laid_out_as_the_manual_says() {
    let (key, objects) = (keys()[1], objects(&fixture()));
    let object = &objects[&(hex(&key), "l0-6h1-3".into())];
    let words = |words: &[u32]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<u8>>();
    let shape = words(&[2, 8, 128, 4, 3, 1, 3, 4, 0, 2, 4, 5]);
    assert_eq!(object[..128], [b"BATONKV\0", &words(&[1, 128])[..], key.as_bytes(), &shape, &[0; 32]].concat());
    let (content, digest) = object.split_at(128 + 4 * 2 * 128);
    assert_eq!(blake3::hash(content), *digest);
    let third_tile = &content[128 + 2 * 128..][..128];
    assert_eq!(third_tile[64..124], [&[0; 36], &key.as_bytes()[..16], &words(&[2, 1])].concat());
}
