//! Multi-head latent attention (MLA), in its absorbed form. Ranks share out its heads, and each keeps every latent.
//!
//! `kv_b_proj` would expand a latent into each head's key and value. Instead its key half is applied to the query, and its
//! value half to the mix of latents.

use baton_checkpoint::Object;
use baton_hicache::Retention;
use baton_program::{
    BufferId, CacheGroup, CacheKind, CachedKey, Columns, HeadLinear, KvType, LatentAttend, LatentStore, MAX_KEY_WIDTH,
    MatrixId, MatrixSpec, Op, Precision, RANK_MULTIPLE, RotateHeads, Rotation, TensorRows, Transposed,
};

use super::gqa::default_scale;
use super::indexer::Indexer;
use super::linear::{Inner, Output, project_replicated};
use super::moe::size;
use super::norm::RmsNorm;
use crate::Result;
use crate::builder::{Builder, Layer};
use crate::config::refuse;
use crate::rope::Rope;

/// The sizes of latent attention.
#[derive(Clone, Copy)]
pub(crate) struct Mla {
    /// `q_lora_rank`. Without one, queries come from one matrix.
    pub query_rank: Option<usize>,
    /// `kv_lora_rank`: the values in a latent.
    pub rank: usize,
    /// The values of a head's key that come from the latent, and those that all heads share (the RoPE key).
    pub nope_dim: usize,
    pub rope_dim: usize,
    pub value_dim: usize,
    /// `None` leaves the shared values as they are.
    pub rope: Option<Rope>,
    /// Whether the checkpoint has `kv_b_proj` as each head's two matrices, `k_b_proj.HEAD` (transposed) and `v_b_proj.HEAD`.
    pub is_split: bool,
}

impl Mla {
    /// DeepSeek-V3's sizes, with no RoPE.
    pub const DEEPSEEK_V3: Self = Self {
        query_rank: Some(1536),
        rank: 512,
        nope_dim: 128,
        rope_dim: 64,
        value_dim: 128,
        rope: None,
        is_split: false,
    };

    /// Reads the sizes. Those of `self` are the values of absent keys.
    pub fn read(self, json: &Object) -> Result<Self> {
        refuse(json, &["attention_bias"], "latent attention without biases")?;
        let query_rank = json.nullable("q_lora_rank", self.query_rank)?;
        let read = Self {
            query_rank: query_rank.map(|rank| size(json, &["q_lora_rank"], rank, 1..1 << 17)).transpose()?,
            rank: size(json, &["kv_lora_rank"], self.rank, 1..MAX_KEY_WIDTH)?,
            nope_dim: size(json, &["qk_nope_head_dim"], self.nope_dim, 1..1 << 10)?,
            rope_dim: size(json, &["qk_rope_head_dim"], self.rope_dim, 0..MAX_KEY_WIDTH)?,
            value_dim: size(json, &["v_head_dim"], self.value_dim, 1..1 << 10)?,
            is_split: json.get("has_split_kv_b")?.unwrap_or(false),
            ..self
        };
        let Self { rank, rope_dim, .. } = read;
        if !rank.is_multiple_of(RANK_MULTIPLE) || !rope_dim.is_multiple_of(4) || rank + rope_dim > MAX_KEY_WIDTH {
            return Err(json.invalid(format!(
                "kv_lora_rank is {rank} and qk_rope_head_dim is {rope_dim}, but they must be multiples of {RANK_MULTIPLE} \
                 and of 4, with a sum of at most {MAX_KEY_WIDTH}"
            )));
        }
        Ok(read)
    }

    /// Applies `rope` to the RoPE key, if there is one, and to that part of each query.
    pub fn rotated(self, json: &Object, rope: Rope) -> Result<Self> {
        if rope.for_heads_of(self.rope_dim).width() != self.rope_dim {
            return Err(json.invalid("latent attention takes no partial_rotary_factor"));
        }
        Ok(Self { rope: Some(rope), ..self })
    }

    fn rotation(&self, model: &mut Builder, first: usize) -> Option<Rotation> {
        let rope = self.rope.filter(|_| self.rope_dim > 0)?;
        Some(Rotation { rope: model.rope(rope.for_heads_of(self.rope_dim)), first })
    }
}

/// Adds the attention whose tensors are in `module`. With an `indexer`, it is sparse.
pub(crate) fn mla(
    model: &mut Builder,
    module: &Layer,
    input: BufferId,
    mla: &Mla,
    indexer: Option<&Indexer>,
) -> Output {
    let &Mla { query_rank, rank, nope_dim, rope_dim, .. } = mla;
    let (all_heads, layer, head_dim) = (model.config.heads, module.number as u32, nope_dim + rope_dim);
    let own = model.split.heads(all_heads, 1);
    let own_indexer = indexer.filter(|indexer| indexer.selects_in(module.number));

    // One product gives the latent and its RoPE key, the query's latent, and what the indexer needs.
    let whole = |name: &str, rows| TensorRows::new(module.name(&format!("{name}.weight")), rows, 0..rows);
    let mut parts = vec![whole("kv_a_proj_with_mqa", rank + rope_dim)];
    parts.extend(query_rank.map(|rank| whole("q_a_proj", rank)));
    parts.extend(own_indexer.iter().flat_map(|indexer| indexer.projections(module)));
    let compressed = project_replicated(model, input, parts, "compressed");
    let query_columns = rank + rope_dim..rank + rope_dim + query_rank.unwrap_or(0);

    let (kind, retention) = (CacheKind::Latent { rank }, Retention::Full);
    let cache = CacheGroup {
        kind,
        kv_type: KvType::Bf16,
        layers: Vec::new(),
        kv_heads: 0..1,
        query_heads: all_heads,
        head_dim: (rank + rope_dim) / 2,
        retention,
    };
    let (group, norm) = (model.cache(module, cache), RmsNorm::new(module.name("kv_a_layernorm")).load(model, rank));
    let latent = CachedKey { group, first: 0, norm, bias: None, rotation: mla.rotation(model, rank), pool_bias: None };
    let index = own_indexer.map(|indexer| indexer.key(model, module, query_columns.end));
    model.push(Op::LatentStore(LatentStore { input: compressed, layer, latent, index }));

    let query_input = query_rank.map_or(input, |width| {
        let norm = Some(RmsNorm::new(module.name("q_a_layernorm")).load(model, width));
        let output = model.buffer("query_latent", Precision::Operand, Columns::replicated(width));
        let (columns, kept) = (query_columns.clone(), query_columns);
        model.push(Op::NormColumns { input: compressed, columns, norm, kept, output, at: 0 });
        output
    });
    let all_queries = whole(if query_rank.is_some() { "q_b_proj" } else { "q_proj" }, all_heads * head_dim);
    let own_queries = TensorRows { own: own.start * head_dim..own.end * head_dim, ..all_queries };
    let queries = project_replicated(model, query_input, vec![own_queries], "queries");
    if let Some(rotation) = mla.rotation(model, nope_dim) {
        model.push(Op::RotateHeads(RotateHeads { buffer: queries, heads: own.len(), rotation }));
    }
    let top_k =
        own_indexer.zip(index).map(|(indexer, key)| indexer.top_k(model, module, query_input, compressed, &key));
    let selection = indexer.map(|indexer| indexer.selection(model));
    if module.number + 1 == model.config.layers {
        let of_indexer = top_k.map_or(Vec::from_iter(selection), |op| vec![op.queries, op.weights]);
        let residual = model.residual();
        model.push(Op::KeepLogitsRows([vec![residual, queries], of_indexer].concat()));
    }
    top_k.into_iter().for_each(|op| model.push(Op::IndexTopK(op)));
    attend(model, module, mla, (queries, selection), group).project_out(model, &module.name("o_proj"))
}

/// Takes rotated queries, and any selection, to every head's value.
fn attend(
    model: &mut Builder,
    module: &Layer,
    mla: &Mla,
    (queries, selection): (BufferId, Option<BufferId>),
    group: usize,
) -> Inner {
    let (&Mla { rank, nope_dim, rope_dim, value_dim, rope, .. }, all_heads) = (mla, model.config.heads);
    let (own, name) = (model.split.heads(all_heads, 1), module.name("kv_b_proj.weight"));
    let (heads, head_rows) = (own.len(), nope_dim + value_dim);
    let each_head = |model: &mut Builder, letter, inputs, part: &dyn Fn(usize) -> TensorRows| -> MatrixId {
        let specs = own.clone().map(|head| {
            let mut part = part(head * head_rows);
            if mla.is_split {
                let rows = part.own.len();
                part = TensorRows::new(module.name(&format!("{letter}_b_proj.{head}.weight")), rows, 0..rows);
            }
            MatrixSpec { parts: vec![part.sensitive()], inputs, is_gated: false }
        });
        specs.map(|spec| model.matrix(spec)).collect::<Vec<_>>()[0]
    };
    let [absorbed, mixed] = ["absorbed", "mixed_latents"]
        .map(|name| model.buffer(name, Precision::Intermediate, Columns::replicated(heads * rank)));

    let first = each_head(model, "k", nope_dim, &|first| TensorRows {
        transposed: Some(Transposed { first, rows: all_heads * head_rows }),
        ..TensorRows::new(&name, rank, 0..rank)
    });
    model.push(Op::HeadLinear(HeadLinear { input: queries, first, heads, output: absorbed }));
    let scale = default_scale((nope_dim + rope_dim) as f32) * rope.map_or(1.0, |rope| rope.score_factor() as f32);
    let layer = module.number as u32;
    model.push(Op::LatentAttend(LatentAttend { absorbed, queries, group, layer, scale, selection, output: mixed }));

    let first = each_head(model, "v", rank, &|first| {
        TensorRows::new(&name, all_heads * head_rows, first + nope_dim..first + head_rows)
    });
    let columns = Columns::sharded(model.split, |peer| {
        let own = peer.heads(all_heads, 1);
        own.start * value_dim..own.end * value_dim
    });
    let attended @ Inner { buffer: output, .. } = Inner::new(model, "attended", columns);
    model.push_and_gather(Op::HeadLinear(HeadLinear { input: mixed, first, heads, output }), output);
    attended
}
