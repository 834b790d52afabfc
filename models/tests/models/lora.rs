//! PEFT's adapters: what is applied, what is refused by name, and what the digest covers.

use std::collections::BTreeMap;
use std::fs;

use baton_checkpoint::CheckpointError;
use baton_fixtures::{PROJECTIONS, SeededLora, committed, fixture};
use baton_models::{Lora, Model};
use baton_program::Split;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{assert_refused, with};

const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
const A: &str = "base_model.model.model.layers.1.self_attn.q_proj.lora_A.weight";
const B: &str = "base_model.model.model.layers.1.self_attn.q_proj.lora_B.weight";

type Tensors = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

/// An adapter's folder, which a test may edit.
struct Folder {
    folder: TempDir,
    base: Model,
}

impl Folder {
    fn of(base: &str, lora: SeededLora<'_>) -> Self {
        let folder = tempfile::tempdir().unwrap();
        lora.write(&fixture(base), folder.path());
        Self { folder, base: Model::open(&fixture(base)).unwrap() }
    }

    /// It has all the keys that PEFT saves.
    fn new() -> Self {
        let this = Self::of("tiny-llama3", SeededLora::new(1, 8, PROJECTIONS));
        fs::copy(committed("lora/llama3").join(CONFIG), this.folder.path().join(CONFIG)).unwrap();
        this
    }

    fn with_options(self, options: Value) -> Self {
        let path = self.folder.path().join(CONFIG);
        fs::write(&path, with(serde_json::from_slice(&fs::read(&path).unwrap()).unwrap(), options).to_string())
            .unwrap();
        self
    }

    fn with_tensors(self, edit: impl FnOnce(&mut Tensors)) -> Self {
        let path = self.folder.path().join(WEIGHTS);
        let bytes = fs::read(&path).unwrap();
        let own = |(name, view): (String, TensorView)| (name, (view.dtype(), view.shape().into(), view.data().into()));
        let mut tensors: Tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(own).collect();
        edit(&mut tensors);
        let views = tensors.iter().map(|(name, it)| (name, TensorView::new(it.0, it.1.clone(), &it.2).unwrap()));
        fs::write(&path, safetensors::serialize(views, None).unwrap()).unwrap();
        self
    }

    fn with_tensor(self, name: &str) -> Self {
        self.with_tensors(|tensors| _ = tensors.insert(name.to_owned(), (Dtype::F32, vec![1], vec![0; 4])))
    }

    fn open(&self) -> Result<Lora, CheckpointError> {
        Lora::open(self.folder.path(), self.base.architecture())
    }

    fn digest(&self) -> String {
        self.open().unwrap().digest().to_owned()
    }
}

#[test]
fn every_option_that_is_not_applied_is_refused_by_name() {
    let options = json!({
        "peft_type": "IA3", "task_type": "SEQ_CLS", "use_dora": true, "bias": "lora_only", "lora_bias": true,
        "modules_to_save": ["lm_head"], "layer_replication": [[0, 2], [1, 2]], "alora_invocation_tokens": [5],
        "target_parameters": ["mlp.experts.down_proj"], "trainable_token_indices": [0], "fan_in_fan_out": true,
        "use_qalora": true, "megatron_config": {"a": 1}, "monteclora_config": {"a": 1}, "use_bdlora": {"nblocks": 2},
        "arrow_config": {"top_k": 3}, "kasa_config": {"beta": 1}, "an_option_of_next_year": 0,
    });
    let inits = ["pissa", "pissa_niter_4", "OLoRA", "corda", "astra", "loftq", "lora_ga", "new"];
    let inits = inits.map(|init| ("init_lora_weights".to_owned(), init.into()));
    for (key, value) in options.as_object().unwrap().clone().into_iter().chain(inits) {
        assert_refused(Folder::new().with_options(json!({&key: value})).open(), &format!("{key} = {value}"));
    }
    assert_refused(Folder::new().with_options(json!({"bias": "all", "peft_type": "OFT"})).open(), "peft_type");
}

#[test]
fn a_rank_a_scale_or_a_pattern_that_cannot_be_used_is_refused() {
    for (options, expected) in [
        (json!({"r": 257}), "is 257, but must be from 1 to 256"),
        (json!({"r": 0}), "is 0, but must be from 1 to 256"),
        (json!({"r": -1}), "r: invalid value"),
        (json!({"r": 4}), "has shape [8, 256], but its rank and the model imply [4, 256]"),
        (json!({"rank_pattern": {"k_proj": 300}}), "k_proj is 300"),
        (json!({"rank_pattern": {"(": 8}}), "rank_pattern has \"(\""),
        (json!({"alpha_pattern": {"q_proj": "big"}}), "q_proj: invalid type"),
        (json!({"lora_alpha": 1e300}), "a scale that is not finite"),
    ] {
        assert_refused(Folder::new().with_options(options).open(), expected);
    }
}

#[test]
fn every_tensor_that_is_not_applied_is_refused_by_name() {
    for (base, name, why) in [
        ("tiny-llama3", "model.layers.0.self_attn.q_proj.lora_magnitude_vector", "is not of the form"),
        ("tiny-llama3", "model.layers.0.self_attn.q_proj.lora_B.bias", "is not of the form"),
        ("tiny-llama3", "model.embed_tokens.lora_embedding_A", "is not of the form"),
        ("tiny-llama3", "lm_head.weight", "is not of the form"),
        ("tiny-llama3", "lm_head.lora_A.weight", "is for an embedding or the output matrix"),
        ("tiny-qwen3", "lm_head.lora_B.weight", "is for an embedding or the output matrix"),
        ("tiny-llama3", "model.layers.99.mlp.up_proj.lora_A.weight", "is for a module that is not among"),
        ("tiny-llama3", "model.vision_tower.layers.0.q_proj.lora_A.weight", "is for a module that is not among"),
        ("tiny-qwen3_moe", "model.layers.2.mlp.experts.0.up_proj.lora_A.weight", "is for a router or a routed expert"),
        ("tiny-qwen3_moe", "model.layers.2.mlp.experts.lora_A.weight", "is for a router or a routed expert"),
        ("tiny-mixtral", "model.layers.1.block_sparse_moe.gate.lora_A.weight", "is for a router or a routed expert"),
        ("tiny-deepseek_v3", "model.layers.0.self_attn.kv_b_proj.lora_A.weight", "is for a matrix that latent"),
    ] {
        let (folder, name) = (Folder::of(base, SeededLora::new(1, 2, &["o_proj"])), format!("base_model.model.{name}"));
        folder.open().unwrap();
        assert_refused(folder.with_tensor(&name).open(), &format!("tensor {name} {why}"));
    }
}

#[test]
fn a_tensor_that_is_missing_misshapen_or_not_finite_is_refused() {
    let edited = |edit: &dyn Fn(&mut Tensors)| Folder::new().with_tensors(edit).open();
    for name in [A, B] {
        assert_refused(edited(&|tensors| _ = tensors.remove(name)), &format!("it has no tensor {name}"));
        assert_refused(edited(&|tensors| tensors.get_mut(name).unwrap().1.reverse()), &format!("{name} has shape"));
        assert_refused(edited(&|tensors| tensors.get_mut(name).unwrap().0 = Dtype::I32), &format!("{name} is I32"));
        for bad in [f32::NAN, f32::NEG_INFINITY, f32::MAX] {
            let spoil =
                |tensors: &mut Tensors| tensors.get_mut(name).unwrap().2[40..44].copy_from_slice(&bad.to_le_bytes());
            assert_refused(edited(&spoil), &format!("{name} has a weight that is not finite"));
        }
    }
    assert_refused(edited(&Tensors::clear), "has no tensors");
    let twice = |tensors: &mut Tensors| {
        tensors.extend([A, B].map(|name| (name.replace(".layers", ".language_model.layers"), tensors[name].clone())));
    };
    assert_refused(edited(&twice), "q_proj.weight under two names");
}

#[test]
fn a_folder_that_is_not_a_whole_adapter_is_refused() {
    let folder = Folder::new();
    let [config, weights] = [CONFIG, WEIGHTS].map(|file| folder.folder.path().join(file));
    assert_refused(Lora::open(&config, folder.base.architecture()), "there is no such folder");
    fs::File::options().write(true).open(&weights).unwrap().set_len(20_000).unwrap();
    assert_refused(folder.open(), "is truncated");
    fs::rename(&weights, weights.with_extension("bin")).unwrap();
    assert_refused(folder.open(), "it has no adapter_model.safetensors, and PyTorch pickle");
    fs::remove_file(config).unwrap();
    assert_refused(folder.open(), "it has no adapter_config.json");
}

#[test]
fn the_digest_follows_the_arithmetic_and_nothing_else() {
    let digest = Folder::new().digest();
    for options in [
        json!({"base_model_name_or_path": "other", "lora_dropout": 0.1, "init_lora_weights": "gaussian"}),
        json!({"an_option_of_next_year": null, "modules_to_save": [], "init_lora_weights": false}),
        json!({"lora_alpha": 1, "alpha_pattern": {".*_proj": 16, "q_proj": 3}}),
        json!({"alpha_pattern": {"proj": 3, "model.layers": 3}}),
    ] {
        assert_eq!(Folder::new().with_options(options.clone()).digest(), digest, "{options}");
    }
    for dtype in ["BF16", "F32"] {
        assert_eq!(
            Folder::of("tiny-llama3", SeededLora { dtype, ..SeededLora::new(1, 8, PROJECTIONS) }).digest(),
            digest
        );
    }
    let mut others = vec![
        digest,
        Folder::of("tiny-llama3", SeededLora::new(2, 8, PROJECTIONS)).digest(),
        Folder::new().with_options(json!({"lora_alpha": 17})).digest(),
        Folder::new().with_options(json!({"use_rslora": true})).digest(),
        Folder::new().with_options(json!({"alpha_pattern": {"1.mlp.up_proj": 3}})).digest(),
        Folder::new().with_tensors(|tensors| tensors.get_mut(A).unwrap().2[2] ^= 1).digest(),
        Folder::new().with_tensors(|tensors| tensors.get_mut(B).unwrap().2[2] ^= 1).digest(),
        Folder::new().with_tensors(|tensors| tensors.retain(|name, _| name != A && name != B)).digest(),
    ];
    others.sort();
    assert!(others.is_sorted_by(|a, b| a < b), "{others:?}");
}

#[test]
fn ranks_share_out_b_and_need_no_file_once_the_adapter_is_open() {
    let Folder { folder, base } = Folder::of("tiny-llama3", SeededLora::new(1, 8, &["down_proj"]));
    let lora = Lora::open(folder.path(), base.architecture()).unwrap();
    fs::write(folder.path().join(WEIGHTS), []).unwrap();
    let rows_of_b = |split| {
        let program = base.architecture().program(split).unwrap();
        let adapter = lora.for_program(&program).unwrap();
        adapter.check(&program).unwrap();
        adapter.matrices.iter().flat_map(|matrix| &matrix.parts).flatten().map(|part| part.b.rows()).sum::<usize>()
    };
    let (config, shared) = (base.config(), (0..4).map(|rank| rows_of_b(Split { tp: 2, pp: 2, rank })));
    assert_eq!([rows_of_b(Split::WHOLE), shared.sum()], [config.layers * config.hidden; 2]);
    assert_eq!(lora.bytes(), 2 * config.layers * 8 * (config.hidden + config.intermediate));
}
