//! A GGUF file that is damaged, or that would be computed wrongly, gets an error that says why.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use baton_checkpoint::{Checkpoint, CheckpointError};
use baton_fixtures::{Gguf, GgufTensor};
use baton_models::Model;
use baton_program::{Tensor, WeightError};
use serde_json::json;
use tempfile::TempDir;

use super::loads;
use crate::assert_refused;

fn load(bytes: &[u8]) -> Result<(), CheckpointError> {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("model.gguf"), bytes).unwrap();
    loads(&folder.path().join("model.gguf"))
}

#[test]
fn a_file_that_is_truncated_mislabelled_or_oversized_is_refused() {
    let bytes = Gguf::converted("tiny-qwen3").to_bytes();
    for len in [0, 3, 20, 3000, bytes.len() / 2, bytes.len() - 1] {
        assert_refused(load(&bytes[..len]), &format!("is truncated: it has {len} bytes"));
    }
    assert_refused(load(&[&bytes[..], &[0; 5]].concat()), "5 bytes follow its last tensor");
    assert_refused(load(b"<!DOCTYPE html>"), "not a GGUF file");
    assert_refused(load(b"version https://git-lfs.github.com/spec/v1\n"), "git lfs pull");
    let huge = u64::MAX.to_le_bytes();
    let patches: [(usize, &[u8], &str); 7] = [
        (4, &[1, 0, 0, 0], "version 1 of GGUF"),
        (4, &[0, 0, 0, 3], "big-endian"),
        (8, &huge, "tensors, but the limit is 65536"),
        (16, &huge, "keys, but the limit is 65536"),
        (24, &huge, "bytes in a name, but the limit is 1024"),
        (52, &[13], "the unknown type 13"),
        (56, &(64_u64 << 20).to_le_bytes(), "its header is larger than 64 MiB"),
    ];
    for (at, patch, expected) in patches {
        let mut bytes = bytes.clone();
        bytes[at..at + patch.len()].copy_from_slice(patch);
        assert_refused(load(&bytes), expected);
    }
}

#[test]
fn a_tensor_of_a_wrong_or_unsupported_type_shape_or_name_is_refused() {
    let file = Gguf::converted("tiny-qwen3");
    type Change = fn(&mut GgufTensor);
    let changes: [(Change, &str); 9] = [
        (|it| it.kind = 16, "the GGUF type IQ2_XXS for the tensor \"blk.0.attn_k.weight\""),
        (|it| it.kind = 999, "the GGUF type number 999"),
        (|it| it.kind = 8, "but the types and shapes before it end at"),
        (|it| it.kind = 12, "the Q4_K tensor \"blk.0.attn_k.weight\" cannot have the shape [256, 128]"),
        (|it| it.shape = vec![1 << 40; 4], "cannot have the shape"),
        (|it| it.shape = vec![1; 5], "has 5 dimensions"),
        (|it| it.shape.reverse(), "has shape [128, 256], but the metadata implies [256, 128]"),
        (|it| it.name = "blk.0.attn_v.weight".into(), "twice"),
        (|it| it.name = "blk.0.attn_k.scale".into(), "\"blk.0.attn_k.scale\" has no place"),
    ];
    for (change, expected) in changes {
        let mut file = file.clone();
        change(file.tensor("blk.0.attn_k.weight"));
        assert_refused(load(&file.to_bytes()), expected);
    }
}

#[test]
fn settings_that_would_be_computed_wrongly_are_refused_by_name() {
    let mut file = Gguf::converted("tiny-llama3");
    for (key, kind, value, expected) in [
        ("general.architecture", "STRING", json!("mamba"), "the GGUF architecture \"mamba\""),
        ("general.type", "STRING", json!("adapter"), "of the type \"adapter\""),
        ("general.alignment", "UINT32", json!(0), "not a power of two"),
        ("llama.block_count", "UINT32", json!(1 << 20), "must have from 1 to 1024"),
        ("llama.block_count", "UINT32", json!(3), "has no place for the tensor"),
        ("llama.attention.head_count", "UINT32", json!(0), "llama.attention.head_count is 0"),
        ("llama.attention.causal", "BOOL", json!(false), "is_causal"),
        ("llama.attention.temperature_scale", "FLOAT32", json!(0.1), "llama.attention.temperature_scale"),
        ("llama.context_length", "STRING", json!("long"), "llama.context_length: invalid type"),
        ("llama.rope.dimension_count", "UINT32", json!(16), "a RoPE on a part of each head"),
        ("tokenizer.ggml.model", "STRING", json!("bert"), "the GGUF tokenizer \"bert\""),
        ("tokenizer.ggml.pre", "STRING", json!("chameleon"), "the GGUF pre-tokenizer \"chameleon\""),
        ("tokenizer.ggml.merges", "STRING", json!(["a nothing"]), "merge 0 of its tokenizer"),
        ("tokenizer.ggml.token_type", "INT32", json!([1]), "320 tokens, and types for 1"),
    ] {
        assert_refused(load(&file.clone().with(key, kind, value).to_bytes()), expected);
    }
    file.tensor("rope_freqs.weight").data[..4].copy_from_slice(&3_f32.to_le_bytes());
    assert_refused(load(&file.to_bytes()), "a RoPE with other rope_freqs.weight");
    let file = Gguf::converted("tiny-qwen3").with("qwen3.rope.scaling.type", "STRING", "longrope");
    assert_refused(load(&file.to_bytes()), "the RoPE type \"longrope\"");
}

#[test]
fn a_scale_that_is_not_finite_is_refused_as_its_row_is_read() {
    let (mut file, folder) = (Gguf::converted("tiny-qwen3"), TempDir::new().unwrap());
    let tensor = file.tensor("blk.1.attn_v.weight");
    (tensor.kind, tensor.data) = (8, vec![0; tensor.shape.iter().product::<usize>() / 32 * 34]);
    tensor.data[34 * 5 + 1] = 0x7e;
    let model = Model::open(&file.write(folder.path(), "model.gguf")).unwrap();
    let read = |_: &_, parts: &[Tensor]| Ok::<_, WeightError>(parts.iter().flat_map(Tensor::values).count());
    let error = model.architecture().whole().load_matrices(model.checkpoint(), read).unwrap_err();
    assert_eq!(error.0, "tensor model.layers.1.self_attn.v_proj.weight has a weight or a scale that is not finite");
}

#[test]
fn a_vocabulary_whose_merges_would_outgrow_their_limit_is_refused() {
    let runs = ('a'..='e').flat_map(|letter| (1..=256).map(move |count| letter.to_string().repeat(count)));
    let tokens = Vec::from_iter(runs);
    let file = Gguf::converted("tiny-llama3")
        .with("tokenizer.ggml.model", "STRING", "llama")
        .with("tokenizer.ggml.token_type", "INT32", vec![1; tokens.len()])
        .with("tokenizer.ggml.scores", "FLOAT32", vec![0.0; tokens.len()])
        .with("tokenizer.ggml.tokens", "STRING", tokens);
    let folder = TempDir::new().unwrap();
    let checkpoint = Checkpoint::open(&file.write(folder.path(), "model.gguf")).unwrap();
    assert_refused(checkpoint.tokenizer_fingerprint().map(drop), "would take more than 24 MiB");
}

#[test]
fn a_folder_may_name_its_file_in_capitals() {
    let folder = TempDir::new().unwrap();
    Gguf::converted("tiny-qwen3").write(folder.path(), "MODEL.GGUF");
    loads(folder.path()).unwrap();
}

#[test]
fn a_split_model_needs_each_of_its_files_under_its_name() {
    let (parts, folder) = (Gguf::converted("tiny-qwen3").split("model", 3), TempDir::new().unwrap());
    let first = parts[0].1.write(folder.path(), &parts[0].0);
    parts[2].1.write(folder.path(), &parts[2].0);
    assert_refused(loads(&first), "model-00002-of-00003.gguf\" is missing");
    for (second, expected) in [
        (parts[2].1.clone(), "it is file 3 of 3"),
        (Gguf { tensors: parts[0].1.tensors.clone(), ..parts[1].1.clone() }, "also in another file"),
        (Gguf { tensors: Vec::new(), ..parts[1].1.clone() }, "its files should have 25 tensors"),
    ] {
        second.write(folder.path(), &parts[1].0);
        assert_refused(loads(&first), expected);
    }
    assert_refused(load(&parts[0].1.to_bytes()), "its name must be NAME-00001-of-00003.gguf");
}

/// Half of the changes are to the values of keys, since those reach furthest.
#[test]
fn a_header_with_random_changes_is_refused_or_loads_and_never_panics() {
    let rounds: usize = std::env::var("BATON_FUZZ_ROUNDS").map_or(40, |rounds| rounds.parse().unwrap());
    let (folder, mut state, mut outcomes) = (TempDir::new().unwrap(), 1_u64, [0; 2]);
    let mut random = |below: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % below
    };
    for name in Gguf::names() {
        let contents = Gguf::converted(&name).quantized(0);
        let (path, bytes) = (contents.write(folder.path(), "model.gguf"), contents.to_bytes());
        let find = |text: &[u8]| bytes.windows(text.len()).position(|window| window == text).unwrap();
        let header = find(contents.tensors.last().unwrap().name.as_bytes()) + 64;
        let keys = Vec::from_iter(contents.metadata.keys().map(|key| find(key.as_bytes()) + key.len()));
        let file = File::options().write(true).open(&path).unwrap();
        for round in 0..rounds {
            for _ in 0..=random(3) {
                let at = if round.is_multiple_of(2) { keys[random(keys.len())] + 4 } else { random(header) };
                let patches: [&[u8]; 5] = [&[0], &[random(9) as u8], &[random(256) as u8], &[0xff; 4], &[0, 0, 16]];
                file.write_all_at(patches[random(patches.len())], at as u64).unwrap();
            }
            let outcome = std::panic::catch_unwind(|| loads(&path).is_ok());
            outcomes[usize::from(outcome.unwrap_or_else(|_| panic!("round {round} of {name}")))] += 1;
            file.write_all_at(&bytes[..header + 8], 0).unwrap();
        }
    }
    assert!(outcomes.iter().all(|&count| count > rounds), "{outcomes:?} were refused and loaded");
}
