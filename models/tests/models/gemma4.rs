//! What Gemma 4 makes of its own keys.

use baton_checkpoint::CheckpointError;
use baton_models::Architecture;
use baton_program::{Op, Split};
use serde_json::{Value, json};

use crate::{architecture, assert_refused, with};

/// 30 layers, of which every sixth is a full one.
fn gemma4(extra: Value) -> Result<Architecture, CheckpointError> {
    architecture(&with(json!({"model_type": "gemma4_text"}), extra))
}

#[test]
fn both_layouts_give_full_layers_their_own_heads_of_which_a_quarter_turns() {
    let older = json!({"num_hidden_layers": 12, "attention_k_eq_v": true, "num_global_key_value_heads": 2});
    let full = json!({"head_dim": 512, "num_key_value_heads": 2});
    let newer =
        json!({"num_hidden_layers": 12, "attention_k_eq_v": true, "per_layer_config": {"05": full, "11": full}});
    let (older, newer) = (gemma4(older).unwrap(), gemma4(newer).unwrap());
    assert_eq!(older.whole(), newer.whole());
    let groups = older.whole().caches.iter().map(|group| (group.layers.len(), group.kv_heads.len(), group.head_dim));
    assert!(groups.eq([(2, 2, 512), (10, 4, 256)]));
    let frequencies = &older.whole().ropes[1].frequencies;
    assert_eq!((frequencies.len(), frequencies.iter().position(|&x| x == 0.0)), (256, Some(64)));
}

#[test]
fn the_last_layers_read_the_last_pages_of_their_type_in_their_own_stage() {
    // The sizes of Gemma 4 E4B.
    let model = gemma4(json!({"num_hidden_layers": 42, "num_kv_shared_layers": 18})).unwrap();
    let read =
        model.whole().ops.iter().filter_map(|op| if let Op::Attend { layer, .. } = op { Some(*layer) } else { None });
    assert!(read.eq((0..24).chain([22, 22, 22, 22, 22, 23].repeat(3))));
    let last_stage = |pp| model.program(Split { pp, rank: pp - 1, ..Split::WHOLE });
    let first_layer = |pp| last_stage(pp).unwrap().caches[1].layers[0];
    assert_eq!([2, 3, 23].map(first_layer), [21, 22, 22]);
    let refusal = last_stage(24).unwrap_err().to_string();
    assert!(refusal.contains("allows at most 23") && refusal.contains("layer 22"), "{refusal}");
}

#[test]
fn variants_that_would_be_computed_wrongly_are_refused_by_name() {
    assert!(gemma4(json!({"use_bidirectional_attention": "vision"})).is_ok());
    for (extra, expected) in [
        (json!({"use_bidirectional_attention": "all"}), "use_bidirectional_attention"),
        (json!({"attention_bias": true}), "attention_bias"),
        (json!({"hidden_activation": "silu"}), "hidden_activation"),
        (json!({"num_kv_shared_layers": 25}), "num_kv_shared_layers (25)"),
        (json!({"num_kv_shared_layers": 99}), "num_kv_shared_layers (99)"),
        (json!({"global_head_dim": 0}), "layer 5 has 4 KV heads of 0 values"),
        (json!({"per_layer_config": {"3": {"num_key_value_heads": 0}}}), "layer 3 has 0 KV heads"),
        (json!({"per_layer_config": {"30": {}}}), "not a layer"),
        (json!({"per_layer_config": {"3": {"sliding_window": 9}}}), "\"sliding_window\" in per_layer_config"),
        (json!({"vocab_size_per_layer_input": 9}), "vocab_size_per_layer_input"),
        (json!({"hidden_size_per_layer_input": 1_u64 << 60}), "hidden_size_per_layer_input"),
        (json!({"enable_moe_block": true}), "moe_intermediate_size is 0"),
    ] {
        assert_refused(gemma4(extra), expected);
    }
}
