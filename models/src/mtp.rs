//! Where a checkpoint keeps its layer for multi-token prediction (MTP).

use baton_program::{BufferId, Program};

/// The program of a checkpoint's MTP layer, for a lone rank.
#[derive(Debug)]
pub struct Mtp {
    /// A row's token is the one that follows its row of `input`.
    pub program: Program,
    /// It is given [final hidden states](Program::hidden_states): the model's, or the layer's own to draft further.
    pub input: BufferId,
}

/// The names of an MTP layer's modules.
#[derive(Clone, Debug)]
pub(crate) struct MtpNames {
    /// The decoder layer. It has attention, and experts if the model has any.
    pub layer: String,
    pub embedding_norm: String,
    pub hidden_norm: String,
    /// A tensor, and not a module.
    pub projection: String,
    pub final_norm: String,
    /// Whether the norms multiply by one plus their weights.
    pub adds_one: bool,
}

impl MtpNames {
    /// DeepSeek's and GLM's, which follows the model's `layers`.
    pub fn after_layers(layers: usize) -> Self {
        let layer = format!("model.layers.{layers}");
        let [embedding_norm, hidden_norm, projection, final_norm] =
            ["enorm", "hnorm", "eh_proj.weight", "shared_head.norm"].map(|part| format!("{layer}.{part}"));
        Self { layer, embedding_norm, hidden_norm, projection, final_norm, adds_one: false }
    }

    pub fn qwen() -> Self {
        let [layer, embedding_norm, hidden_norm, projection, final_norm] =
            ["layers.0", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc.weight", "norm"]
                .map(|part| format!("mtp.{part}"));
        Self { layer, embedding_norm, hidden_norm, projection, final_norm, adds_one: true }
    }
}
