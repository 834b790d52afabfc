use std::collections::BTreeSet;
use std::path::Path;

use baton_checkpoint::{Activation, ModelConfig};
use safetensors::Dtype::BF16;
use serde_json::{Value, json};

use crate::assert_refused;
use crate::folder::{A, Folder, safetensors};

const QWEN2: &str = "Qwen2ForCausalLM";
const QWEN3: &str = "Qwen3ForCausalLM";
const MISTRAL: &str = "MistralForCausalLM";
const GEMMA3: &str = "Gemma3ForCausalLM";

/// Four layers, with heads of eight values.
fn folder(architecture: &str, extra: Value) -> Folder {
    let mut config =
        json!({"architectures": [architecture], "num_hidden_layers": 4, "num_key_value_heads": 2, "head_dim": 8});
    config.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
    Folder::new().with_config(config)
}

fn read(architecture: &str, extra: Value) -> ModelConfig {
    folder(architecture, extra).open().unwrap().config().clone()
}

fn window(architecture: &str, extra: Value) -> Option<(usize, Vec<u32>)> {
    read(architecture, extra).window.map(|window| (window.tokens, window.layers))
}

#[test]
fn each_family_reads_the_same_in_the_older_layout_as_transformers_5_saves_it() {
    let qwen = json!({"rope_theta": 1e4, "rope_scaling": null, "sliding_window": 32768});
    let llama3 = json!({
        "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
        "original_max_position_embeddings": 64,
    });
    let gemma = json!({
        "rope_theta": 1e6, "rope_local_base_freq": 1e4, "rope_scaling": null, "sliding_window_pattern": 3,
    });
    for (family, older) in [
        ("llama3", json!({"rope_theta": 5e5, "rope_scaling": llama3})),
        ("qwen2", qwen.clone()),
        ("qwen3", qwen),
        ("mistral-swa", json!({"rope_theta": 1e4})),
        ("gemma3", gemma),
    ] {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../fixtures/tiny-{family}/config.json"));
        let mut config: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        let newer = Folder::new().with_json("config.json", config.clone()).open().unwrap();
        let keys = config.as_object_mut().unwrap();
        keys.retain(|key, _| !["rope_parameters", "layer_types", "_sliding_window_pattern"].contains(&key.as_str()));
        keys.extend(older.as_object().unwrap().clone());
        assert_eq!(Folder::new().with_json("config.json", config).open().unwrap().config(), newer.config(), "{family}");
    }
}

#[test]
fn a_qwen_has_a_window_only_if_it_asks_and_only_on_its_later_layers() {
    for qwen in [QWEN2, QWEN3] {
        assert_eq!(window(qwen, json!({"sliding_window": 9, "max_window_layers": 1})), None);
        let asked = |layers| json!({"use_sliding_window": true, "sliding_window": 9, "max_window_layers": layers});
        assert_eq!(window(qwen, asked(1)), Some((9, vec![1, 2, 3])));
        assert_eq!(window(qwen, asked(4)), None);
    }
}

#[test]
fn a_mistral_has_a_window_unless_it_is_null() {
    assert_eq!(window(MISTRAL, json!({})), Some((4096, vec![0, 1, 2, 3])));
    assert_eq!(read(MISTRAL, json!({"sliding_window": null})).window, None);
}

#[test]
fn gemma_scales_the_rope_of_its_full_layers_alone_in_both_layouts() {
    let older = json!({
        "rope_theta": 256, "rope_scaling": {"rope_type": "linear", "factor": 2}, "rope_local_base_freq": 16,
        "sliding_window_pattern": 2,
    });
    let newer = json!({
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 2, "rope_theta": 256},
            "sliding_attention": {"rope_type": "default", "rope_theta": 16},
        },
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"],
    });
    let config = read(GEMMA3, older);
    assert_eq!(config, read(GEMMA3, newer));
    assert_eq!(config.rope_frequencies(), [0.5, 0.125, 0.03125, 0.0078125]);
    assert_eq!((config.attention_scale, config.embedding_scale), (1.0 / 16.0, 4.0));
    assert_eq!((config.activation, config.tied_embeddings), (Activation::GeluTanh, true));
    let window = config.window.unwrap();
    assert_eq!((window.rope_frequencies(8), window.layers), (vec![1.0, 0.5, 0.25, 0.125], vec![0, 2]));
}

#[test]
fn the_text_model_of_a_gemma_with_vision_is_read_under_either_prefix() {
    let text = json!({"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 4, "num_key_value_heads": 2, "head_dim": 8});
    let config =
        json!({"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "text_config": text});
    for name in ["language_model.model.norm.weight", "model.language_model.norm.weight"] {
        let weights = safetensors(&[A, (name, BF16, &[1], &[0x80, 0x3f])]);
        let checkpoint =
            Folder::new().with_json("config.json", config.clone()).with("model.safetensors", weights).open().unwrap();
        assert_eq!(*checkpoint.config(), read(GEMMA3, json!({})));
        assert_eq!(checkpoint.tensor("model.norm.weight", &[1]).unwrap().values(), [1.0]);
    }
}

#[test]
fn variants_that_would_be_computed_wrongly_are_refused_by_name() {
    let layers = |kind| json!({"layer_types": [kind, kind, kind, kind]});
    for (architecture, extra, expected) in [
        (QWEN2, json!({"rope_scaling": {"type": "yarn", "factor": 4}}), "yarn"),
        (QWEN2, json!({"dual_chunk_attention_config": {"chunk_size": 8}}), "dual_chunk_attention_config"),
        (
            QWEN2,
            json!({"rope_parameters": {"full_attention": {"rope_theta": 5}}}),
            "RoPE settings under full_attention",
        ),
        (QWEN2, layers("sliding_attention"), "no sliding_window in use"),
        ("LlamaForCausalLM", layers("sliding_attention"), "no sliding_window in use"),
        (QWEN3, json!({"is_causal": false}), "is_causal"),
        (QWEN3, json!({"attention_bias": true}), "attention_bias"),
        (QWEN3, layers("linear_attention"), "linear_attention"),
        ("Qwen3MoeForCausalLM", json!({}), "Qwen3MoeForCausalLM"),
        (MISTRAL, json!({"sliding_window": 0}), "sliding_window is 0"),
        (MISTRAL, json!({"num_hidden_layers": 1_u64 << 50}), "num_hidden_layers"),
        (GEMMA3, json!({"layer_types": ["full_attention"]}), "1 entries for 4 layers"),
        (GEMMA3, json!({"attn_logit_softcapping": 50.0}), "attn_logit_softcapping"),
        (GEMMA3, json!({"final_logit_softcapping": 30.0}), "final_logit_softcapping"),
        (GEMMA3, json!({"use_bidirectional_attention": true}), "use_bidirectional_attention"),
        (GEMMA3, json!({"hidden_activation": "gelu"}), "\"gelu\""),
        (GEMMA3, json!({"query_pre_attn_scalar": 0}), "query_pre_attn_scalar is 0"),
        (GEMMA3, json!({"sliding_window_pattern": 0}), "sliding_window_pattern"),
        (GEMMA3, json!({"rope_parameters": {"rope_theta": 5}}), "by layer type"),
        ("Gemma3ForConditionalGeneration", json!({}), "text_config is missing"),
    ] {
        assert_refused(folder(architecture, extra).open(), expected);
    }
}

#[test]
fn the_fingerprint_tells_families_and_their_settings_apart() {
    let same_sizes = |mut extra: Value| {
        (extra["intermediate_size"], extra["vocab_size"]) = (json!(8), json!(8));
        extra
    };
    let cases = [
        ("LlamaForCausalLM", json!({})),
        ("LlamaForCausalLM", json!({"hidden_act": "gelu_pytorch_tanh"})),
        (QWEN2, json!({})),
        (QWEN3, json!({})),
        (MISTRAL, json!({})),
        (MISTRAL, json!({"sliding_window": 4095})),
        (GEMMA3, json!({})),
        (GEMMA3, json!({"sliding_window_pattern": 2})),
        (GEMMA3, json!({"rope_local_base_freq": 10001})),
        (GEMMA3, json!({"query_pre_attn_scalar": 255})),
    ];
    let fingerprints =
        cases.map(|(family, extra)| folder(family, same_sizes(extra)).open().unwrap().fingerprint().unwrap());
    assert_eq!(BTreeSet::from_iter(&fingerprints).len(), fingerprints.len());
}

/// Stored pages are found by it, so it must outlast a release.
#[test]
fn the_fingerprint_of_a_llama_is_fixed() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/tiny-llama3");
    let fingerprint = baton_checkpoint::Checkpoint::open(&folder).unwrap().fingerprint().unwrap();
    assert_eq!(fingerprint, "8506259c6b53dabfe3e187d36df8393f50eec66811ca335477220043d20646f9");
}
