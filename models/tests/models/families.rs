//! What each family makes of its own keys.

use baton_checkpoint::CheckpointError;
use baton_models::Architecture;
use baton_program::{Activation, Op};
use serde_json::{Value, json};

use crate::{architecture, assert_refused, config_in, fixture, with};

const QWEN2: &str = "Qwen2ForCausalLM";
const QWEN3: &str = "Qwen3ForCausalLM";
const MISTRAL: &str = "MistralForCausalLM";
const GEMMA3: &str = "Gemma3ForCausalLM";
const GRANITE: &str = "GraniteForCausalLM";
const OLMO2: &str = "Olmo2ForCausalLM";
const SMOLLM3: &str = "SmolLM3ForCausalLM";

/// Four layers, with heads of eight values.
fn small(name: &str) -> Value {
    json!({
        "architectures": [name], "hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2,
        "num_key_value_heads": 2, "head_dim": 8,
    })
}

fn read(name: &str, extra: Value) -> Result<Architecture, CheckpointError> {
    architecture(&with(small(name), extra))
}

/// The size of the window, and the layers that have it.
fn window(name: &str, extra: Value) -> Option<(usize, Vec<u32>)> {
    let architecture = read(name, extra).unwrap();
    architecture.whole().caches.get(1).map(|group| (group.retention.visible_tokens(), group.layers.clone()))
}

/// Each layer's RoPE frequencies.
fn ropes(architecture: &Architecture) -> Vec<&[f32]> {
    let program = architecture.whole();
    let rope =
        |op: &Op| if let Op::RopeStore { rope, .. } = op { Some(&program.ropes[rope.0].frequencies[..]) } else { None };
    program.ops.iter().filter_map(rope).collect()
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
        ("granite", json!({"rope_theta": 1e4, "rope_scaling": null})),
        ("olmo2", json!({"rope_theta": 1e4, "rope_scaling": null})),
    ] {
        let mut config = config_in(&fixture(&format!("tiny-{family}")));
        let newer = architecture(&config).unwrap();
        let keys = config.as_object_mut().unwrap();
        keys.retain(|key, _| !["rope_parameters", "layer_types", "_sliding_window_pattern"].contains(&key.as_str()));
        keys.extend(older.as_object().unwrap().clone());
        assert_eq!(architecture(&config).unwrap().whole(), newer.whole(), "{family}");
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
    assert_eq!(window(MISTRAL, json!({"sliding_window": null})), None);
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
    let gemma = read(GEMMA3, older).unwrap();
    assert_eq!(gemma.whole(), read(GEMMA3, newer).unwrap().whole());
    assert_eq!(ropes(&gemma), [[1.0, 0.5, 0.25, 0.125], [0.5, 0.125, 0.03125, 0.0078125]].repeat(2));
    let scale = |op: &Op| if let Op::Embed { scale, .. } | Op::Attend { scale, .. } = op { Some(*scale) } else { None };
    assert!(gemma.whole().ops.iter().filter_map(scale).eq([4.0, 0.0625, 0.0625, 0.0625, 0.0625]));
    assert_eq!((gemma.config().activation, gemma.config().tied_embeddings), (Activation::GeluTanh, true));
    assert_eq!(gemma.whole().caches[1].layers, [0, 2]);
}

#[test]
fn a_gemma_with_vision_is_its_text_model() {
    let config = json!({"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "text_config": small(GEMMA3)});
    assert_eq!(architecture(&config).unwrap().whole(), read(GEMMA3, json!({})).unwrap().whole());
}

#[test]
fn a_smollm3_leaves_out_rope_where_it_says_and_has_its_window_there() {
    let has_rope = |extra| Vec::from_iter(ropes(&read(SMOLLM3, extra).unwrap()).iter().map(|rope| rope[0] != 0.0));
    assert_eq!(has_rope(json!({})), [true, true, true, false]);
    assert_eq!(has_rope(json!({"no_rope_layer_interval": 2})), [true, false, true, false]);
    assert_eq!(
        has_rope(json!({"no_rope_layers": [0, 1, 1, 1, 0], "no_rope_layer_interval": 2})),
        [false, true, true, true]
    );
    assert_eq!(window(SMOLLM3, json!({"sliding_window": 9})), None);
    assert_eq!(window(SMOLLM3, json!({"sliding_window": 9, "use_sliding_window": true})), Some((9, vec![3])));
}

#[test]
fn variants_that_would_be_computed_wrongly_are_refused_by_name() {
    let layers = |kind| json!({"layer_types": [kind, kind, kind, kind]});
    for (name, extra, expected) in [
        (QWEN2, json!({"rope_scaling": {"type": "dynamic", "factor": 4}}), "dynamic"),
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
        ("Qwen3MoeForCausalLM", json!({"num_experts": 4, "num_experts_per_tok": 5}), "num_experts_per_tok is 5"),
        ("MixtralForCausalLM", json!({"num_local_experts": 0}), "num_local_experts is 0"),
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
        (GRANITE, json!({"mlp_bias": true}), "mlp_bias"),
        (GRANITE, json!({"logits_scaling": 0}), "logits_scaling is 0"),
        (GRANITE, layers("mamba"), "mamba"),
        ("GraniteMoeSharedForCausalLM", json!({}), "GraniteMoeSharedForCausalLM"),
        (OLMO2, json!({"attention_bias": true}), "attention_bias"),
        (OLMO2, layers("sliding_attention"), "no sliding_window in use"),
        (SMOLLM3, json!({"no_rope_layers": [1, 1]}), "2 entries for 4 layers"),
        (SMOLLM3, json!({"no_rope_layer_interval": 0}), "no_rope_layer_interval"),
    ] {
        assert_refused(read(name, extra), expected);
    }
}
