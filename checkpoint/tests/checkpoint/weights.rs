use std::collections::BTreeSet;

use baton_checkpoint::{Fingerprint, locate};
use baton_program::{Dtype, Tensor};
use safetensors::Dtype::{BF16, F16, I8};
use serde_json::json;

use crate::assert_refused;
use crate::folder::{A, B, Folder, Stored, safetensors};

const INDEX: &str = "model.safetensors.index.json";

fn sharded() -> Folder {
    Folder::new()
        .without("model.safetensors")
        .with("1.safetensors", safetensors(&[B]))
        .with("2.safetensors", safetensors(&[A]))
        .with_json(INDEX, json!({"weight_map": {"a": "2.safetensors", "b": "1.safetensors"}}))
}

fn holding(tensors: &[Stored]) -> Folder {
    Folder::new().with("model.safetensors", safetensors(tensors))
}

fn fingerprint(folder: Folder) -> String {
    folder.open().unwrap().fingerprint(Fingerprint::default()).unwrap()
}

#[test]
fn tensors_are_read_from_one_file_or_from_shards() {
    for folder in [Folder::new(), sharded()] {
        let checkpoint = folder.open().unwrap();
        let (a, b) = (checkpoint.map("a", &[2, 2]).unwrap(), checkpoint.map("b", &[1]).unwrap());
        let stored = |dtype, (_, _, shape, bytes): Stored<'static>| Tensor::new(dtype, shape, bytes.into());
        assert_eq!((a, b), (stored(Dtype::Bf16, A), stored(Dtype::F32, B)));
    }
}

#[test]
fn a_tensor_that_is_missing_misshapen_or_quantized_is_named() {
    let checkpoint = holding(&[A, ("q", I8, &[1], b"x")]).open().unwrap();
    assert_refused(checkpoint.map("c", &[1]), "no tensor c");
    assert_refused(checkpoint.map("a", &[4]), "a has shape [2, 2], but config.json implies [4]");
    assert_refused(checkpoint.map("q", &[1]), "I8 for tensor q");
}

#[test]
#[cfg(target_os = "linux")]
fn dropping_a_tensor_unmaps_it() {
    let folder = Folder::new();
    let checkpoint = folder.open().unwrap();
    let is_mapped = || std::fs::read_to_string("/proc/self/maps").unwrap().contains(folder.path().to_str().unwrap());
    let tensor = checkpoint.map("b", &[1]).unwrap();
    assert!(is_mapped());
    drop(tensor);
    assert!(!is_mapped());
}

#[test]
fn a_file_cut_anywhere_is_called_truncated() {
    let whole = safetensors(&[A, B]);
    for len in 0..whole.len() {
        assert_refused(Folder::new().with("model.safetensors", &whole[..len]).open(), "is truncated");
    }
}

#[test]
fn other_files_in_the_place_of_weights_are_recognised() {
    let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n";
    assert_refused(Folder::new().with("model.safetensors", pointer).open(), "git lfs pull");
    assert_refused(
        Folder::new().with("tokenizer.json", pointer).open().unwrap().card("model", 32000, 2048),
        "git lfs pull",
    );
    assert_refused(Folder::new().with("model.safetensors", "<!DOCTYPE html>").open(), "not a safetensors file");
    assert_refused(Folder::new().without("model.safetensors").with("pytorch_model.bin", "").open(), "(.bin)");
    assert_refused(Folder::new().without("model.safetensors").open(), "has no model.safetensors");
}

#[test]
fn a_broken_set_of_shards_is_refused() {
    assert_refused(sharded().without("2.safetensors").open(), "has no 2.safetensors");
    assert_refused(sharded().with("1.safetensors", safetensors(&[A, B])).open(), "also in another shard");
    for name in ["../1.safetensors", "/1.safetensors", "a\\1.safetensors", "config.json"] {
        assert_refused(sharded().with_json(INDEX, json!({"weight_map": {"a": name}})).open(), "beside the index");
    }
}

#[test]
fn the_fingerprint_ignores_sharding() {
    assert_eq!(fingerprint(sharded()), fingerprint(Folder::new()));
}

#[test]
fn the_fingerprint_changes_with_any_tensors_name_type_shape_or_bytes() {
    let mut large = vec![0; 1 << 20];
    let zeros = holding(&[("large", BF16, &[1 << 19], &large)]);
    *large.last_mut().unwrap() = 1;
    let folders = [
        Folder::new(),
        zeros,
        holding(&[("large", BF16, &[1 << 19], &large)]),
        holding(&[A]),
        holding(&[("A", A.1, A.2, A.3), B]),
        holding(&[(A.0, F16, A.2, A.3), B]),
        holding(&[(A.0, A.1, &[4], A.3), B]),
    ];
    let count = folders.len();
    assert_eq!(BTreeSet::from(folders.map(fingerprint)).len(), count);
}

#[tokio::test]
async fn a_path_is_located_as_itself_or_refused() {
    let folder = Folder::new().with("model.gguf", "");
    let path = |name| format!("{}/{name}", folder.path().display());
    assert_eq!(locate(&path(""), |_| Ok(())).await.unwrap(), folder.path());
    assert_eq!(locate(&path("model.gguf"), |_| Ok(())).await.unwrap(), folder.path().join("model.gguf"));
    assert_refused(locate(&path("model.safetensors"), |_| Ok(())).await, "is a file");
    assert_refused(locate(&path("absent"), |_| Ok(())).await, "there is no folder");
}

#[test]
fn the_text_model_of_a_checkpoint_with_vision_is_read_under_either_prefix() {
    for name in ["language_model.model.norm.weight", "model.language_model.norm.weight"] {
        let checkpoint = holding(&[A, (name, BF16, &[1], &[0x80, 0x3f])]).open().unwrap();
        assert!(checkpoint.map("model.norm.weight", &[1]).unwrap().values().eq([1.0]));
    }
}

#[test]
fn a_config_that_is_not_a_json_object_is_refused() {
    for text in ["", "[]", "{\"a\":", &format!("{{\"a\":{}", "[".repeat(100_000))] {
        assert_refused(Folder::new().with("config.json", text).open(), "config.json\" is invalid");
    }
    assert_refused(Folder::new().without("config.json").open(), "has no config.json");
}
