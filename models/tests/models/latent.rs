//! What the families with latent attention make of their own keys.

use baton_program::{CacheKind, Op, Split};
use serde_json::{Value, json};

use crate::{architecture, assert_refused, config_in, fixture, with};

fn glm(extra: Value) -> Value {
    let unlisted = json!({"num_hidden_layers": 8, "indexer_types": null, "layer_types": null, "mlp_layer_types": null});
    with(with(config_in(&fixture("tiny-glm_moe_dsa")), unlisted), extra)
}

#[test]
fn the_default_configs_have_the_published_parameters_and_keep_one_latent_for_each_layer() {
    for (model_type, billions, layers, values) in [("deepseek_v3", 671, 61, 576), ("deepseek_v32", 672, 61, 576 + 128)]
    {
        let architecture = architecture(&json!({"model_type": model_type})).unwrap();
        assert_eq!((architecture.whole().parameters() + 500_000_000) / 1_000_000_000, billions, "{model_type}");
        // Trailers add a little.
        let per_token = architecture.whole().cache_bytes(16, 16).growing / 16;
        assert!(
            (2 * layers * values..2 * layers * values * 101 / 100).contains(&per_token),
            "{model_type}: {per_token}"
        );
    }
}

#[test]
fn a_list_a_pattern_and_a_period_all_name_the_layers_that_have_an_indexer() {
    let types = ["full", "full", "shared", "shared", "full", "shared", "shared", "full"];
    for extra in
        [json!({"indexer_types": types}), json!({"index_topk_pattern": "FFSSFSSF"}), json!({"index_topk_freq": 3})]
    {
        let architecture = architecture(&glm(extra)).unwrap();
        let keys = &architecture.whole().caches[1];
        assert_eq!((keys.kind, &keys.layers[..]), (CacheKind::IndexKeys { pool: 1 }, &[0, 1, 4, 7][..]));
    }
}

#[test]
fn a_selection_goes_to_the_next_stage_only_if_that_stage_starts_by_reusing_it() {
    let architecture = architecture(&glm(json!({"index_topk_pattern": "FFSSFSSF"}))).unwrap();
    let exchanges = [0, 1, 2, 3].map(|rank| {
        let ops = architecture.program(Split { tp: 1, pp: 4, rank }).unwrap().ops;
        let receives = ops.iter().filter(|op| matches!(op, Op::Receive { .. })).count();
        (receives, ops.iter().filter(|op| matches!(op, Op::Send { .. })).count())
    });
    assert_eq!(exchanges, [(0, 2), (2, 1), (1, 2), (2, 0)]);
}

#[test]
fn variants_that_would_be_computed_wrongly_are_refused_by_name() {
    for (extra, expected) in [
        (json!({"attention_bias": true}), "attention_bias"),
        (json!({"kv_lora_rank": 48}), "kv_lora_rank is 48"),
        (json!({"kv_lora_rank": 1024}), "a sum of at most 1024"),
        (json!({"v_head_dim": 0}), "v_head_dim is 0"),
        (json!({"q_lora_rank": null}), "an indexer needs one"),
        (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        (json!({"index_head_dim": 16}), "index_head_dim is 16"),
        (json!({"index_topk": 0}), "index_topk is 0"),
        (json!({"index_topk_pattern": "FS"}), "2 indexer types for 8 layers"),
        (json!({"index_topk_pattern": "SFFFFFFF"}), "no earlier selection"),
        (json!({"index_topk_pattern": "FFFFFFFX"}), "the indexer type \"X\""),
        (json!({"layer_types": vec!["sliding_attention"; 8]}), "sliding_attention"),
        (json!({"mlp_layer_types": ["dense"]}), "mlp_layer_types"),
        (json!({"scoring_func": "softmax"}), "scoring_func"),
        (json!({"architectures": null, "model_type": "deepseek_v3"}), "index_topk"),
    ] {
        assert_refused(architecture(&glm(extra)), expected);
    }
}
