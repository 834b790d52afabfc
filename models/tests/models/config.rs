//! The keys that the families share, as a Llama reads them.

use baton_checkpoint::CheckpointError;
use baton_models::Architecture;
use serde_json::{Value, json};

use crate::{architecture, assert_refused, with};

fn llama(extra: Value) -> Result<Architecture, CheckpointError> {
    architecture(&with(
        json!({"architectures": ["LlamaForCausalLM"], "hidden_size": 16, "num_attention_heads": 2}),
        extra,
    ))
}

fn frequencies(extra: Value) -> Vec<f32> {
    llama(extra).unwrap().whole().ropes[0].frequencies.clone()
}

#[test]
fn missing_keys_take_the_defaults_of_transformers() {
    let config = *llama(json!({"num_key_value_heads": null})).unwrap().config();
    assert_eq!((config.kv_heads, config.head_dim, config.layers, config.vocab), (2, 8, 32, 32000));
    assert_eq!((config.context_length, config.norm_epsilon, config.tied_embeddings), (2048, 1e-6, false));
    assert_eq!(frequencies(json!({})), [1.0, 0.1, 0.01, 0.001]);
}

#[test]
fn both_layouts_give_the_same_rope() {
    let old = frequencies(json!({"rope_theta": 256, "rope_scaling": {"type": "linear", "factor": 2}}));
    let new = frequencies(json!({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 256.0}}));
    assert_eq!(old, new);
    assert_eq!(new, [0.5, 0.125, 0.03125, 0.0078125]);
}

#[test]
fn llama3_scaling_keeps_fast_pairs_slows_slow_ones_and_blends_between() {
    let pairs = frequencies(json!({"rope_scaling": {
        "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
        "original_max_position_embeddings": 128,
    }}));
    let [fast, blended, slow, slowest] = pairs[..] else { panic!("four pairs") };
    assert_eq!([fast, slow, slowest], [1.0, 0.01 / 8.0, 0.001 / 8.0]);
    // 128 positions are 2.03718 wavelengths, which is 0.345728 of the way from 1 to 4.
    assert!((blended - (0.345728 * 0.1 + 0.654272 * 0.1 / 8.0)).abs() < 1e-7, "{blended}");
}

#[test]
fn partial_rope_has_the_frequencies_of_a_smaller_head_and_text_makes_mrope_plain() {
    assert_eq!(frequencies(json!({"partial_rotary_factor": 0.5})), [1.0, 0.01]);
    assert_eq!(frequencies(json!({"rope_parameters": {"partial_rotary_factor": 0.5}})), [1.0, 0.01]);
    let mrope = json!({"rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}});
    assert_eq!(frequencies(mrope), frequencies(json!({})));
}

/// The expected values are those of transformers' `_compute_yarn_parameters`.
#[test]
fn yarn_has_the_frequencies_and_the_attention_factor_of_transformers() {
    let cases: [(Value, &[f32], f32); 5] = [
        (
            json!({"factor": 4, "original_max_position_embeddings": 512}),
            &[1.00000e+00, 1.61583e-01, 2.32079e-02, 2.50000e-03, 5.38609e-04, 1.16040e-04],
            1.13863e+00,
        ),
        (
            json!({"factor": 32, "original_max_position_embeddings": 256, "truncate": false, "beta_fast": 16, "beta_slow": 2}),
            &[1.00000e+00, 1.55188e-01, 1.45050e-03, 3.12500e-04, 6.73261e-05, 1.45050e-05],
            1.34657e+00,
        ),
        (
            json!({"factor": 40, "original_max_position_embeddings": 4096, "mscale": 0.707, "mscale_all_dim": 1.0}),
            &[1.00000e+00, 2.15443e-01, 3.51020e-02, 5.12500e-03, 5.79004e-04, 1.16040e-05],
            9.21042e-01,
        ),
        (
            json!({"factor": 8, "attention_factor": 1.5, "partial_rotary_factor": 0.5}),
            &[1.00000e+00, 2.61089e-02, 2.69304e-04],
            1.50000e+00,
        ),
        (
            json!({"factor": null, "original_max_position_embeddings": 128}),
            &[1.00000e+00, 1.14454e-01, 2.90099e-03, 6.25000e-04, 1.34652e-04, 2.90099e-05],
            1.27726e+00,
        ),
    ];
    for (scaling, expected, factor) in cases {
        let scaling = with(scaling, json!({"rope_type": "yarn"}));
        let architecture = llama(json!({"head_dim": 12, "rope_scaling": scaling})).unwrap();
        let rope = &architecture.whole().ropes[0];
        let is_close = |(got, expected): (&f32, &f32)| (got / expected - 1.0).abs() < 1e-5;
        let (has_all, mut pairs) = (rope.frequencies.len() == expected.len(), rope.frequencies.iter().zip(expected));
        assert!(has_all && pairs.all(is_close) && is_close((&rope.scale, &factor)), "{scaling}: {rope:?}");
    }
}

#[test]
fn what_would_be_computed_wrongly_is_refused_by_name() {
    for (extra, expected) in [
        (
            json!({"architectures": ["GPT2LMHeadModel"]}),
            "\"GPT2LMHeadModel\", which is not supported (supported: Llama",
        ),
        (json!({"architectures": null, "model_type": "mamba"}), "mamba"),
        (json!({"model_type": "granite"}), "granite"),
        (json!({"architectures": []}), "neither architectures nor model_type"),
        (json!({"quantization_config": {"quant_method": "hqq"}}), "\"hqq\" quantization"),
        (json!({"attention_bias": true}), "attention_bias"),
        (json!({"mlp_bias": true}), "mlp_bias"),
        (json!({"hidden_act": "gelu"}), "gelu"),
        (json!({"rope_scaling": {"type": "longrope", "factor": 4}}), "longrope"),
        (json!({"rope_theta": 1, "rope_scaling": {"type": "yarn", "factor": 4}}), "YaRN needs one above 1"),
        (json!({"rope_scaling": {"factor": 4}}), "lacks rope_type"),
        (json!({"rope_parameters": {"rope_type": "linear"}}), "lacks factor"),
        (json!({"rope_parameters": {"partial_rotary_factor": 1.5}}), "partial_rotary_factor is 1.5"),
        (json!({"partial_rotary_factor": 0}), "partial_rotary_factor is 0"),
        (json!({"rope_interleaved": true}), "rope_interleaved"),
        (json!({"rope_theta": 0}), "rope_theta is 0"),
        (json!({"num_attention_heads": 0}), "num_attention_heads is 0"),
        (json!({"num_hidden_layers": 1_000_000_000_000_u64}), "num_hidden_layers is 1000000000000"),
        (json!({"vocab_size": -1}), "vocab_size"),
        (json!({"hidden_size": "16"}), "hidden_size"),
        (json!({"num_key_value_heads": 3}), "not a multiple"),
        (json!({"head_dim": 7}), "head_dim is 7"),
        (json!({"rms_norm_eps": -1}), "rms_norm_eps"),
    ] {
        assert_refused(llama(extra), expected);
    }
}
