//! What is timed, and the least work that each case can take.

use std::path::Path;
use std::time::Duration;

use baton_checkpoint::Object;
use baton_kernels::Capacity;
use baton_models::Architecture;
use serde_json::json;

const PAGE_TOKENS: usize = 16;

/// A model's sizes, and the batches to time it on.
#[derive(Clone, Copy)]
pub struct Workload {
    pub name: &'static str,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub vocab: usize,
    /// Timed calls cycle through the layers. There are enough that a layer's weights and pages have left the caches
    /// before its next turn.
    pub layers: usize,
    /// Calls of one kernel in a step. There are enough that the step's own cost counts for little.
    pub calls: usize,
    /// Sequences in a decode batch.
    pub batch: usize,
    /// Tokens in a prefill chunk. It divides the context.
    pub chunk: usize,
    pub context: usize,
    /// Cases beside those that follow from the three sizes above. None has more tokens in all than a decode batch.
    pub further_cases: &'static [Case],
    /// The minimum length of a timed round.
    pub round: Duration,
    pub ceiling_bytes: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kernel {
    /// A layer's three plain GEMMs: QKV, attention's output and down.
    Matmuls,
    GatedMlp,
    Norm,
    RopeAndStore,
    Attention,
    Greedy,
    TopP,
    /// A layer's kernels in their order, which shows what the gaps between them cost.
    Layer,
}

const LAYER_KERNELS: [Kernel; 6] =
    [Kernel::Norm, Kernel::Norm, Kernel::RopeAndStore, Kernel::Attention, Kernel::Matmuls, Kernel::GatedMlp];

/// One kernel, on the last `tokens` of each of some sequences of `context` tokens.
#[derive(Clone, Copy)]
pub struct Case {
    pub kernel: Kernel,
    pub sequences: usize,
    pub tokens: usize,
    pub context: usize,
}

/// How a back end keeps a weight, and an activation.
#[derive(Clone, Copy)]
pub struct Formats {
    /// The average bits for each weight, as the back end has packed its matrices.
    pub weight_bits: f64,
    pub value_bytes: usize,
}

/// The work of one call. `flops` counts only matrix products, and `bytes` each operand once.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cost {
    pub flops: usize,
    pub bytes: usize,
}

impl Case {
    pub fn name(&self) -> &'static str {
        match self.kernel {
            Kernel::Matmuls => "matmuls",
            Kernel::GatedMlp => "gated_mlp",
            Kernel::Norm => "add_and_norm",
            Kernel::RopeAndStore => "rope_and_store",
            Kernel::Attention if self.tokens == 1 => "decode_attention",
            Kernel::Attention => "prefill_attention",
            Kernel::Greedy => "logits_greedy",
            Kernel::TopP => "logits_top_p",
            Kernel::Layer => "layer",
        }
    }
}

impl Workload {
    pub const SMOLLM2_135M: Self = Self {
        name: "SmolLM2-135M",
        hidden: 576,
        intermediate: 1536,
        heads: 9,
        kv_heads: 3,
        head_dim: 64,
        vocab: 49_152,
        layers: 30,
        calls: 30,
        batch: 8,
        chunk: 512,
        context: 4096,
        further_cases: &[],
        round: Duration::from_millis(50),
        ceiling_bytes: 1 << 30,
    };

    pub const LLAMA3_8B: Self = Self {
        name: "Llama 3 8B",
        hidden: 4096,
        intermediate: 14_336,
        heads: 32,
        kv_heads: 8,
        head_dim: 128,
        vocab: 128_256,
        layers: 4,
        calls: 64,
        batch: 32,
        chunk: 4096,
        context: 8192,
        further_cases: &[
            Case { kernel: Kernel::Attention, sequences: 256, tokens: 1, context: 640 },
            Case { kernel: Kernel::Attention, sequences: 1, tokens: 16_384, context: 16_384 },
            Case { kernel: Kernel::Layer, sequences: 1, tokens: 1, context: 640 },
            Case { kernel: Kernel::Layer, sequences: 16, tokens: 1, context: 640 },
            Case { kernel: Kernel::Layer, sequences: 64, tokens: 1, context: 640 },
            Case { kernel: Kernel::Layer, sequences: 256, tokens: 1, context: 640 },
            Case { kernel: Kernel::Layer, sequences: 1, tokens: 512, context: 512 },
            Case { kernel: Kernel::Layer, sequences: 1, tokens: 4096, context: 4096 },
        ],
        ..Self::SMOLLM2_135M
    };

    pub const SMALL: Self = Self {
        name: "small",
        hidden: 64,
        intermediate: 96,
        heads: 2,
        kv_heads: 1,
        head_dim: 32,
        vocab: 320,
        layers: 2,
        calls: 2,
        batch: 3,
        chunk: 32,
        context: 64,
        further_cases: &[],
        round: Duration::ZERO,
        ceiling_bytes: 1 << 18,
    };

    /// A Llama of these sizes, with its embedding tied.
    pub fn architecture(&self) -> Architecture {
        let config = json!({
            "model_type": "llama", "hidden_size": self.hidden, "intermediate_size": self.intermediate,
            "num_hidden_layers": self.layers, "num_attention_heads": self.heads, "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_dim, "vocab_size": self.vocab, "rope_theta": 1e5, "tie_word_embeddings": true,
        });
        Object::parse(Path::new(self.name), &config.to_string()).and_then(Architecture::read).expect("it is a Llama")
    }

    /// A capacity that fits every case.
    pub fn capacity(&self) -> Capacity {
        let most = |size: fn(Case) -> usize| self.cases().map(size).max().unwrap_or(0);
        Capacity {
            max_rows: most(|case| case.sequences * case.tokens),
            max_chunks: most(|case| case.sequences),
            max_context: most(|case| case.context),
            page_tokens: PAGE_TOKENS,
        }
    }

    fn qkv_width(&self) -> usize {
        (self.heads + 2 * self.kv_heads) * self.head_dim
    }

    pub fn cases(&self) -> impl Iterator<Item = Case> {
        let (one, batch) = ((1, 1, self.context), (self.batch, 1, self.context));
        let (first_chunk, last_chunk) = ((1, self.chunk, self.chunk), (1, self.chunk, self.context));
        let cases = [
            (Kernel::Matmuls, vec![one, batch, last_chunk]),
            (Kernel::GatedMlp, vec![one, batch, last_chunk]),
            (Kernel::Norm, vec![batch, last_chunk]),
            (Kernel::RopeAndStore, vec![batch, last_chunk]),
            (Kernel::Attention, vec![one, batch, first_chunk, last_chunk]),
            (Kernel::Greedy, vec![one, batch]),
            (Kernel::TopP, vec![one, batch]),
        ];
        let usual = cases.into_iter().flat_map(|(kernel, sizes)| {
            sizes.into_iter().map(move |(sequences, tokens, context)| Case { kernel, sequences, tokens, context })
        });
        usual.chain(self.further_cases.iter().copied())
    }

    /// K and V take 2 bytes, and the residual stream and logits 4.
    pub fn cost(&self, Case { kernel, sequences, tokens, context }: Case, formats: Formats) -> Cost {
        let (&Self { hidden, intermediate, vocab, .. }, Formats { weight_bits, value_bytes }) = (self, formats);
        let (rows, queries, qkv) = (sequences * tokens, self.heads * self.head_dim, self.qkv_width());
        let product = |weights: usize, row_bytes| Cost {
            flops: 2 * rows * weights,
            bytes: (weights as f64 * weight_bits / 8.0) as usize + rows * row_bytes,
        };
        match kernel {
            Kernel::Matmuls => {
                let values = hidden + qkv + queries + intermediate;
                product(hidden * (qkv + queries + intermediate), values * value_bytes + 2 * hidden * 4)
            }
            Kernel::GatedMlp => product(2 * hidden * intermediate, (hidden + intermediate) * value_bytes),
            Kernel::Norm => product(0, hidden * (3 * 4 + value_bytes)),
            Kernel::RopeAndStore => product(0, (qkv + queries) * value_bytes + (qkv - queries) * 2),
            Kernel::Attention => {
                let seen_keys = sequences * (context - tokens + 1..=context).sum::<usize>();
                let bytes = sequences * context * (qkv - queries) * 2 + 2 * rows * queries * value_bytes;
                Cost { flops: 4 * seen_keys * queries, bytes }
            }
            Kernel::Greedy | Kernel::TopP => product(vocab * hidden, hidden * value_bytes + vocab * 4),
            Kernel::Layer => {
                let costs = LAYER_KERNELS.map(|kernel| self.cost(Case { kernel, sequences, tokens, context }, formats));
                Cost { flops: costs.iter().map(|it| it.flops).sum(), bytes: costs.iter().map(|it| it.bytes).sum() }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn costs_agree_with_the_published_size_of_llama_3_8b_and_count_only_the_keys_that_are_seen() {
        let cost = |kernel, tokens, context| {
            Workload::LLAMA3_8B
                .cost(Case { kernel, sequences: 1, tokens, context }, Formats { weight_bits: 16.0, value_bytes: 2 })
        };
        let weights = |kernel| cost(kernel, 1, 1).flops / 2;
        let layer = weights(Kernel::Matmuls) + weights(Kernel::GatedMlp) + 2 * 4096;
        assert_eq!(32 * layer + 2 * weights(Kernel::Greedy) + 4096, 8_030_261_248);
        assert_eq!(32 * (cost(Kernel::Attention, 1, 9).bytes - cost(Kernel::Attention, 1, 8).bytes), 128 << 10);
        assert_eq!(cost(Kernel::Attention, 3, 10).flops, 4 * 4096 * (8 + 9 + 10));
    }
}
