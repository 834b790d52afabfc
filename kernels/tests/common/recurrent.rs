//! Models with recurrent layers, and a way to run them that keeps only some snapshots.

use std::collections::BTreeMap;
use std::sync::Arc;

use baton_batch::{Batch, Chunk, TrailerWrite};
use baton_hicache::{PageId, Tag, trailer};
use baton_kernels::Backend;
use baton_program::Dtype;
use serde_json::json;

use super::model::{Model, Sizes};
use super::rig::Rig;

/// The cache group that holds the state.
pub const STATE: usize = 1;

/// A model whose second layer attends, and whose others are recurrent. Its MLPs are dense.
pub fn recurrent(
    family: &str,
    sizes: Sizes,
    layers: usize,
    [key_heads, value_heads, key_dim, value_dim]: [usize; 4],
) -> Model {
    let types = (0..layers).map(|layer| if layer == 1 { "full_attention" } else { "linear_attention" });
    let mut config = json!({
        "layer_types": Vec::from_iter(types), "partial_rotary_factor": 0.5, "mlp_only_layers": Vec::from_iter(0..layers),
        "linear_num_key_heads": key_heads, "linear_num_value_heads": value_heads,
        "linear_key_head_dim": key_dim, "linear_value_head_dim": value_dim,
        // These are for the families with KDA.
        "linear_num_heads": value_heads, "linear_head_dim": key_dim, "first_k_dense_replace": layers,
        "kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 32,
    });
    if family == "glm5_next" {
        let ([hidden, intermediate, heads, _, _, vocab], mut text) = (sizes, config.as_object().unwrap().clone());
        let own = json!({
            "hidden_size": hidden, "intermediate_size": intermediate, "num_attention_heads": heads, "vocab_size": vocab,
            "num_hidden_layers": layers, "q_lora_rank": 32, "qk_rope_head_dim": 0, "swiglu_limit": 1.5,
            "index_n_heads": 8, "index_head_dim": 32, "index_topk": 16, "index_kpool": 4,
        });
        text.extend(own.as_object().unwrap().clone());
        config["text_config"] = text.into();
    }
    let model = Model::with(family, sizes, layers, Dtype::Bf16, config);
    model.with_capacity(|capacity| (capacity.max_rows, capacity.max_context) = (256, 128))
}

/// Between them, these have every field of the gated delta rule and every width of its kernels. The last has four
/// residual streams.
pub fn recurrent_models() -> Vec<(&'static str, Model)> {
    let model = |family, layers, heads| recurrent(family, [32, 40, 2, 2, 32, 50], layers, heads);
    vec![
        ("Qwen3.5", model("qwen3_5_text", 3, [1, 3, 32, 32])),
        ("Qwen3.5 with published heads", model("qwen3_5_text", 2, [1, 1, 128, 128])),
        ("Qwen3-Next", model("qwen3_next", 2, [2, 4, 64, 96])),
        ("Kimi Linear", model("kimi_linear", 3, [3, 3, 32, 32])),
        ("GLM-5.3", model("glm5_next", 3, [2, 2, 64, 64])),
    ]
}

/// Leaves `chunk` only the states that it needs, and the snapshot of every `stride`th page.
pub fn keep_snapshots(mut chunk: Chunk, page_tokens: usize, stride: usize) -> Chunk {
    let needed =
        [chunk.start.saturating_sub(1) as usize, chunk.start as usize + chunk.rows() - 1].map(|at| at / page_tokens);
    for (entry, page) in Arc::make_mut(&mut chunk.pages)[STATE].iter_mut().enumerate() {
        if !needed.contains(&entry) && !(entry + 1).is_multiple_of(stride) {
            *page = PageId::SCRATCH;
        }
    }
    chunk
}

/// Finishes the states that [`keep_snapshots`] keeps of a sequence of `tokens`, and returns their checked pages by entry.
pub fn finished_states(
    rig: &mut Rig<impl Backend>,
    sequence: usize,
    tokens: usize,
    stride: usize,
) -> BTreeMap<usize, Vec<u8>> {
    let (pages, tag) = (tokens.div_ceil(rig.model.capacity.page_tokens), Tag([7; 16]));
    let entries = Vec::from_iter((0..pages).filter(|entry| entry + 1 == pages || (entry + 1).is_multiple_of(stride)));
    let states = entries.iter().map(|&entry| rig.page(sequence, entry)[STATE]).chain([PageId::SCRATCH]);
    let pages =
        |state| (0..rig.arenas.len()).map(|group| if group == STATE { state } else { PageId::SCRATCH }).collect();
    let trailer_writes = states.map(|state| TrailerWrite { pages: pages(state), rows: 1, tag }).collect();
    rig.issue(&Batch { chunks: Vec::new(), trailer_writes, weights: Default::default() })();
    assert!(rig.bytes(STATE, PageId::SCRATCH).iter().all(|&byte| byte == 0xff), "the scratch page was written");
    let page = |entry| {
        let bytes = rig.bytes(STATE, rig.page(sequence, entry)[STATE]);
        assert_eq!(trailer::check(rig.layout(STATE), tag, 0, &bytes), Ok(()));
        let body = |tile: &[u8]| {
            tile[..rig.layout(STATE).body_bytes()].as_chunks().0.iter().all(|&x| f32::from_le_bytes(x).is_finite())
        };
        assert!(bytes.chunks(rig.layout(STATE).tile_bytes()).all(body), "some of a state was never written");
        (entry, bytes)
    };
    entries.into_iter().map(page).collect()
}
