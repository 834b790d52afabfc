use std::collections::BTreeSet;

use baton_checkpoint::{Dtype, locate};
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
    folder.open().unwrap().fingerprint().unwrap()
}

#[test]
fn tensors_are_read_from_one_file_or_from_shards() {
    for folder in [Folder::new(), sharded()] {
        let checkpoint = folder.open().unwrap();
        let (a, b) = (checkpoint.tensor("a", &[2, 2]).unwrap(), checkpoint.tensor("b", &[1]).unwrap());
        assert_eq!((a.dtype, a.bytes(), b.dtype, b.bytes()), (Dtype::Bf16, A.3, Dtype::F32, B.3));
    }
}

#[test]
fn a_tensor_that_is_missing_misshapen_or_quantized_is_named() {
    let checkpoint = holding(&[A, ("q", I8, &[1], b"x")]).open().unwrap();
    assert_refused(checkpoint.tensor("c", &[1]), "no tensor c");
    assert_refused(checkpoint.tensor("a", &[4]), "a has shape [2, 2], but config.json implies [4]");
    assert_refused(checkpoint.tensor("q", &[1]), "I8 for tensor q");
}

#[test]
#[cfg(target_os = "linux")]
fn dropping_a_tensor_unmaps_it() {
    let folder = Folder::new();
    let checkpoint = folder.open().unwrap();
    let is_mapped = || std::fs::read_to_string("/proc/self/maps").unwrap().contains(folder.path().to_str().unwrap());
    let tensor = checkpoint.tensor("b", &[1]).unwrap();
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
    assert_refused(Folder::new().with("tokenizer.json", pointer).open().unwrap().card("model"), "git lfs pull");
    assert_refused(Folder::new().with("model.safetensors", "<!DOCTYPE html>").open(), "not a safetensors file");
    assert_refused(Folder::new().without("model.safetensors").with("pytorch_model.bin", "").open(), "(.bin)");
    assert_refused(Folder::empty().with("model.Q4.gguf", "").open(), "GGUF");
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
fn the_fingerprint_ignores_sharding_and_what_does_not_affect_the_arithmetic() {
    let spelled_out = json!({"rope_parameters": {"rope_theta": 1e4}, "head_dim": 8, "max_position_embeddings": 64});
    assert_eq!(fingerprint(sharded().with_config(spelled_out)), fingerprint(Folder::new()));
}

#[test]
fn the_fingerprint_changes_with_anything_that_does() {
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
        Folder::new().with_config(json!({"rope_theta": 10001})),
        Folder::new().with_config(json!({"rms_norm_eps": 1e-5})),
        Folder::new().with_config(json!({"tie_word_embeddings": true})),
        Folder::new().with_config(json!({"num_key_value_heads": 1})),
        Folder::new().with_config(json!({"num_hidden_layers": 1})),
    ];
    let count = folders.len();
    assert_eq!(BTreeSet::from(folders.map(fingerprint)).len(), count);
}

#[tokio::test]
async fn a_path_is_located_as_itself_or_refused() {
    let folder = Folder::new().with("model.gguf", "");
    let path = |name| format!("{}/{name}", folder.path().display());
    assert_eq!(locate(&path("")).await.unwrap(), folder.path());
    assert_refused(locate(&path("model.gguf")).await, "GGUF");
    assert_refused(locate(&path("model.safetensors")).await, "is a file");
    assert_refused(locate(&path("absent")).await, "there is no folder");
}

#[test]
fn a_tied_head_is_untied_only_if_it_differs_from_the_embedding() {
    for (head, is_tied) in [(b"abcdefgh", true), (b"abcdefgi", false)] {
        let tensors = [("model.embed_tokens.weight", A.1, A.2, A.3), ("lm_head.weight", A.1, A.2, head)];
        let checkpoint = holding(&tensors).with_config(json!({"tie_word_embeddings": true})).open().unwrap();
        assert_eq!(checkpoint.config().tied_embeddings, is_tied);
        checkpoint.refuse_unused(|_| is_tied).unwrap();
    }
}
