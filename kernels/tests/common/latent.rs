//! Models with latent and sparse attention.

use baton_program::Dtype;
use serde_json::{Value, json};

use super::model::Model;

impl Model {
    /// Dense layers of a `family` with latent attention. `sizes` are the heads, `kv_lora_rank`, `qk_nope_head_dim`,
    /// `qk_rope_head_dim` and `v_head_dim`.
    pub fn latent(family: &str, sizes: [usize; 5], layers: usize, dtype: Dtype, extra: Value) -> Self {
        let [heads, rank, nope_dim, rope_dim, value_dim] = sizes;
        let mut config = json!({
            "kv_lora_rank": rank, "qk_nope_head_dim": nope_dim, "qk_rope_head_dim": rope_dim, "v_head_dim": value_dim,
            "q_lora_rank": 24, "first_k_dense_replace": layers, "layer_types": null, "n_group": 1, "topk_group": 1,
            "rope_scaling": {"type": "yarn", "factor": 8, "mscale": 1.0, "mscale_all_dim": 0.7},
        });
        config.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
        Self::with(family, [64, 64, heads, heads, 32, 72], layers, dtype, config)
    }

    /// The same with indexers, which select `top_k` tokens in pools of `pool`. Its second layer reuses a selection.
    pub fn sparse(sizes: [usize; 5], layers: usize, [heads, top_k, pool]: [usize; 3]) -> Self {
        let pattern: String = (0..layers).map(|layer| if layer == 1 { 'S' } else { 'F' }).collect();
        let indexer = json!({
            "index_n_heads": heads, "index_head_dim": 32, "index_topk": top_k, "index_kpool": pool,
            "index_topk_pattern": pattern,
        });
        Self::latent("glm_moe_dsa", sizes, layers, Dtype::Bf16, indexer)
    }
}
