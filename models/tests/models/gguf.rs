//! A GGUF file gives the program and the weights of the checkpoint that it was converted from.

mod refusals;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use baton_checkpoint::{Checkpoint, CheckpointError};
use baton_fixtures::{Blocks, Gguf, GgufTensor, fixture};
use baton_models::Model;
use baton_program::{Dtype, Program, Split, Tensor, WeightError};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{assert_refused, config_in, with};

/// The file is unlinked once it is open.
fn open(file: &Gguf) -> Result<Model, CheckpointError> {
    Model::open(&file.write(TempDir::new().unwrap().path(), "model.gguf"))
}

/// What the tiny checkpoints' configs say that the converter does not write, and that published models do not vary.
fn unwritten_settings(name: &str) -> Value {
    match name {
        "tiny-gemma3" => json!({"layer_types": null, "query_pre_attn_scalar": 64}),
        "tiny-gpt_oss" => json!({"swiglu_limit": 7.0}),
        "tiny-mistral-swa" => json!({"sliding_window": null}),
        "tiny-smollm3" => json!({"layer_types": null, "use_sliding_window": false}),
        _ => json!({}),
    }
}

fn source(name: &str) -> Model {
    let (from, folder) = (fixture(name.trim_end_matches("-fused")), TempDir::new().unwrap());
    let config = with(config_in(&from), unwritten_settings(name));
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    std::os::unix::fs::symlink(from.join("model.safetensors"), folder.path().join("model.safetensors")).unwrap();
    Model::open(folder.path()).unwrap()
}

/// A rank's program without its tensors' names, and its matrices and vectors.
struct Loaded(Program, Vec<Vec<Tensor>>, Vec<Vec<f32>>);

impl Loaded {
    fn of(model: &Model, split: Split) -> Self {
        let program = model.architecture().program(split).unwrap();
        let matrices = program.load_matrices(model.checkpoint(), |_, parts| Ok::<_, WeightError>(parts.to_vec()));
        let vectors = program.load_vectors(model.checkpoint()).unwrap();
        Self(Program { matrices: Vec::new(), vectors: Vec::new(), ..program }, matrices.unwrap(), vectors)
    }

    /// Matrices are compared in `dtype`.
    fn assert_equals(&self, other: &Self, dtype: Dtype, name: &str) {
        assert_eq!(self.0, other.0, "{name}");
        assert_eq!((self.1.len(), self.2.len()), (other.1.len(), other.2.len()), "{name}");
        let bytes = |parts: &[Tensor]| Vec::from_iter(parts.iter().map(|part| part.bytes_as(dtype))).concat();
        for (index, (own, others)) in self.1.iter().zip(&other.1).enumerate() {
            assert!(own[0].columns() == others[0].columns() && bytes(own) == bytes(others), "{name}: matrix {index}");
        }
        for (own, others) in self.2.iter().zip(&other.2) {
            // Only `A_log` is this short. The file has its exponential, which is rounded.
            let is_close = own.len() <= 4 && own.iter().zip(others).all(|(a, b)| (a - b).abs() < 2e-7);
            assert!(own == others || (own.len() == others.len() && is_close), "{name}: {own:?} is not {others:?}");
        }
    }
}

#[test]
fn every_family_has_the_program_and_the_weights_of_its_safetensors() {
    let names = Gguf::names();
    assert!(baton_fixtures::checkpoints().iter().all(|checkpoint| names.contains(checkpoint)), "record it as GGUF");
    for name in names {
        let (converted, source) =
            (open(&Gguf::converted(&name)).unwrap_or_else(|it| panic!("{name}: {it}")), source(&name));
        for split in [Split::WHOLE, Split { tp: 2, rank: 1, ..Split::WHOLE }] {
            Loaded::of(&converted, split).assert_equals(&Loaded::of(&source, split), Dtype::Bf16, &name);
        }
    }
}

#[test]
fn files_from_before_the_converter_took_tensors_apart_give_the_same() {
    for (name, layers, whole, stored, parts) in [
        ("tiny-deepseek_v3", [0, 1, 2], "self_attn.kv_b_proj", "attn_kv_b", ["attn_k_b", "attn_v_b"]),
        ("tiny-qwen3_next", [0, 1, 3], "linear_attn.in_proj_qkvz", "ssm_in", ["attn_qkv", "attn_gate"]),
    ] {
        let (mut file, source) = (Gguf::converted(name), source(name));
        file.tensors.retain(|tensor| !parts.iter().any(|part| tensor.name.ends_with(&format!("{part}.weight"))));
        for layer in layers {
            let whole = format!("model.layers.{layer}.{whole}.weight");
            let (_, shape) = source.checkpoint().shapes().find(|it| it.0 == whole).unwrap();
            let data = source.checkpoint().map(&whole, shape).unwrap().bytes_as(Dtype::Bf16).into();
            let name = format!("blk.{layer}.{stored}.weight");
            file.tensors.push(GgufTensor { name, kind: 30, shape: vec![shape[1], shape[0]], data });
        }
        let converted = Loaded::of(&open(&file).unwrap(), Split::WHOLE);
        converted.assert_equals(&Loaded::of(&source, Split::WHOLE), Dtype::Bf16, name);
    }
}

/// The values of a tensor, read as the output matrix, to which nothing is done.
fn values_of(tensor: &GgufTensor) -> Tensor {
    let (columns, count) = (tensor.shape[0], tensor.shape.iter().product::<usize>());
    let mut file = Gguf::default().with("general.architecture", "STRING", "llama");
    for key in [
        "block_count",
        "context_length",
        "embedding_length",
        "attention.head_count",
        "attention.layer_norm_rms_epsilon",
    ] {
        file = file.with(&format!("llama.{key}"), "UINT32", 1);
    }
    file.tensors.push(GgufTensor { name: "output.weight".into(), ..tensor.clone() });
    let checkpoint = Checkpoint::open(&file.write(TempDir::new().unwrap().path(), "model.gguf")).unwrap();
    checkpoint.map("lm_head.weight", &[count / columns, columns]).unwrap()
}

#[test]
fn each_type_has_the_values_that_the_gguf_package_reads_from_llama_quantizes_blocks() {
    let all = Blocks::all();
    assert_eq!(all.len(), 13);
    for blocks in all {
        let data = blocks.blocks.concat();
        let row_bytes = data.len() / 4;
        let tensor = values_of(&GgufTensor { name: String::new(), kind: blocks.kind, shape: vec![512, 4], data });
        assert!(blocks.have(tensor.values()), "{}", blocks.name);
        assert_eq!(tensor.format().to_string(), blocks.name);
        // Six-bit scales take a byte each.
        assert!((row_bytes..=row_bytes * 6 / 5).contains(&tensor.format().row_bytes(512)), "{}", blocks.name);
    }
}

/// The same file, with the exact values of each quantized tensor as F32.
fn widened(mut file: Gguf) -> Gguf {
    for tensor in file.tensors.iter_mut().filter(|tensor| ![0, 30].contains(&tensor.kind)) {
        (tensor.data, tensor.kind) = (values_of(tensor).bytes_as(Dtype::F32).into(), 0);
    }
    file
}

#[test]
fn quantized_tensors_are_reordered_as_floats_are_and_stay_quantized() {
    for name in
        ["tiny-llama3-fused", "tiny-qwen3_5", "tiny-qwen3_next", "tiny-glm5_next", "tiny-gemma4_moe", "tiny-gpt_oss"]
    {
        let file = Gguf::converted(name).quantized(name.len());
        let quantized = Loaded::of(&open(&file).unwrap(), Split::WHOLE);
        quantized.assert_equals(&Loaded::of(&open(&widened(file)).unwrap(), Split::WHOLE), Dtype::F32, name);
        // The converter keeps only a few small matrices as F32.
        let is_kept = |part: &Tensor| {
            part.format().quantization().is_some() || part.format().row_bytes(1) == 4 && part.rows() <= 64
        };
        assert!(quantized.1.iter().flatten().all(is_kept), "{name}");
    }
}

#[test]
fn value_heads_move_out_of_super_blocks_without_loss() {
    let name = "model.layers.0.linear_attn.out_proj.weight";
    // Heads of 16 values are parts of blocks, so they become floats.
    for (blocks, head_dim) in Blocks::all().iter().flat_map(|blocks| [(blocks, 128), (blocks, 32), (blocks, 16)]) {
        let mut file = Gguf::converted("tiny-qwen3_5").with("qwen35.ssm.inner_size", "UINT32", 512);
        file = file.with("qwen35.ssm.time_step_rank", "UINT32", 512 / head_dim);
        let (kind, data) = (blocks.kind, blocks.blocks.concat());
        file.tensors = vec![GgufTensor { name: "blk.0.ssm_out.weight".into(), kind, shape: vec![512, 4], data }];
        let folder = TempDir::new().unwrap();
        let read = |file: &Gguf, as_name| {
            Checkpoint::open(&file.write(folder.path(), as_name)).unwrap().map(name, &[4, 512]).unwrap()
        };
        let (quantized, floats) = (read(&file, "quantized.gguf"), read(&widened(file), "floats.gguf"));
        assert!(quantized.values().eq(floats.values()), "{} in heads of {head_dim}", blocks.name);
        assert_eq!(quantized.format().quantization().is_some(), head_dim >= 32);
    }
}

#[test]
fn the_fingerprint_follows_types_bytes_and_settings_but_not_splitting_or_names() {
    let (file, folder) = (Gguf::converted("tiny-qwen3"), TempDir::new().unwrap());
    let of = |file: &Gguf| open(file).unwrap().fingerprint().unwrap();
    let parts = Vec::from_iter(file.split("model", 3).iter().map(|(name, part)| part.write(folder.path(), name)));
    for path in [&parts[0], &parts[2], folder.path()] {
        assert_eq!(Model::open(path).unwrap().fingerprint().unwrap(), of(&file));
    }
    assert_eq!(of(&file.clone().with("general.name", "STRING", "another")), of(&file));

    let mut quantized = file.clone().quantized(0);
    let with_table = |kind| {
        let mut file = quantized.clone();
        // Q4_0 and IQ4_NL have blocks of the same size.
        file.tensors.iter_mut().find(|tensor| tensor.kind == 2).unwrap().kind = kind;
        of(&file)
    };
    let mut all =
        vec![of(&file), with_table(2), with_table(20), of(&file.clone().with("qwen3.rope.freq_base", "FLOAT32", 5e3))];
    *quantized.tensor("output.weight").data.last_mut().unwrap() ^= 1;
    all.extend([of(&quantized), Model::open(&fixture("tiny-qwen3")).unwrap().fingerprint().unwrap()]);
    assert_eq!(BTreeSet::from_iter(&all).len(), all.len());
}

#[test]
fn a_folder_is_served_if_it_holds_one_model() {
    let (file, folder) = (Gguf::converted("tiny-qwen3"), TempDir::new().unwrap());
    file.write(folder.path(), "model-Q4_0.gguf");
    for other in ["mmproj-F16.gguf", "imatrix.gguf", "config.json"] {
        fs::write(folder.path().join(other), "{}").unwrap();
    }
    assert_eq!(Model::open(folder.path()).unwrap().config().head_dim, 128);
    // A blob in the hub's cache has no extension.
    assert!(Model::open(&file.write(folder.path(), "blob")).is_ok());
    file.write(folder.path(), "model-Q8_0.gguf");
    assert_refused(Model::open(folder.path()), r#"["model-Q4_0.gguf", "model-Q8_0.gguf"]"#);
}

#[test]
fn the_card_has_the_files_template_special_tokens_and_defaults() {
    let file = Gguf::converted("tiny-qwen3");
    let (card, source) =
        (open(&file).unwrap().card("m").unwrap(), Model::open(&fixture("tiny-qwen3")).unwrap().card("m").unwrap());
    assert_eq!((card.chat_template, card.special_tokens), (source.chat_template, source.special_tokens));
    // The file names only the second. The first is known by its text.
    assert_eq!((card.eos_ids, card.vocab_size, card.context_length), (vec![0, 2], 320, 2048));

    let file = file.with("tokenizer.ggml.eot_token_id", "UINT32", 7).with("general.sampling.temp", "FLOAT32", 0.6);
    let card = open(&file.with("general.sampling.top_k", "INT32", 20)).unwrap().card("m").unwrap();
    assert_eq!((card.eos_ids, card.sampling.temperature, card.sampling.top_k), (vec![0, 2, 7], Some(0.6), Some(20)));
}

#[test]
fn layers_for_multi_token_prediction_are_left_out() {
    let mut file = Gguf::converted("tiny-glm4_moe");
    let extra = GgufTensor { name: "blk.3.nextn.enorm.weight".into(), ..file.tensor("output_norm.weight").clone() };
    file.tensors.push(extra);
    assert_eq!(open(&file).unwrap().config().layers, 3);
}

/// Whether the file at `path` can be served. Every weight of one that can is read.
fn loads(path: &Path) -> Result<(), CheckpointError> {
    let model = Model::open(path)?;
    model.card("model")?;
    Loaded::of(&model, Split::WHOLE);
    Ok(())
}
