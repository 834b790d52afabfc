//! The models and pools that the kernels can serve.

use baton_program::{CacheGroup, CacheKind, KvType, Op, Program, SCALE_BLOCK};

use super::driver::Result;
use super::moe;
use super::weights::ROW_MULTIPLE;
use crate::reference::sample::MAX_VOCAB;
use crate::{BackendError, Capacity};

/// Positions are exact as f32 below this.
const MOST_CONTEXT: usize = 1 << 24;
/// Within these limits, offsets in a page, a matmul's tile and a step's heads fit in 32 bits.
const MOST_PAGE_BYTES: usize = 1 << 30;
const MOST_WIDTH: usize = 1 << 20;
/// Up to this width, a row's sums of squares fit in shared memory.
const MOST_QUERY_WIDTH: usize = 1 << 16;
/// Up to this many blocks in the keys of a row, their exponents fit there too.
const MOST_SCALE_BLOCKS: usize = 1 << 10;
/// Rows times the experts of each. A grid has fewer than 65,536 tiles of them.
const MOST_SLOTS: usize = 1 << 21;
const MOST_STEP_VALUES: usize = 1 << 32;

fn require(holds: bool, need: std::fmt::Arguments<'_>) -> Result<()> {
    if holds { Ok(()) } else { Err(BackendError::Unsupported(format!("the CUDA back end needs {need}"))) }
}

pub(super) fn check(program: &Program, capacity: Capacity) -> Result<()> {
    program.check()?;
    let Capacity { max_rows, max_context, page_tokens, .. } = capacity;
    let vocab = program.vocab.width();
    let mut kv_groups = program.caches.iter().filter(|group| group.kind == CacheKind::KeysAndValues);
    kv_groups.try_for_each(|group| check_heads(group, max_rows))?;
    for op in &program.ops {
        if let &Op::RopeStore { qkv, value_norm: Some(_), .. } = op {
            let most = 2 * MOST_QUERY_WIDTH;
            require(program.width(qkv) <= most, format_args!("at most {most} values in the heads of Q, K and V"))?;
        }
        let (Op::RopeStore { rope, .. } | Op::RopeQueries { rope, .. }) = op else { continue };
        let width = program.ropes[rope.0].width();
        require(
            width > 0 && width.is_multiple_of(16),
            format_args!("RoPE on a multiple of 16 values in a head, not {width}"),
        )?;
    }
    for op in moe::mixtures(program) {
        let slots = max_rows.saturating_mul(op.top_k);
        require(
            slots <= MOST_SLOTS,
            format_args!("at most {} tokens in a batch, not {max_rows}", MOST_SLOTS / op.top_k),
        )?;
    }
    let in_experts = moe::mixtures(program).map(|op| op.intermediate);
    if let Some(need) = super::latent::unmet_need(program) {
        return require(false, format_args!("{need}"));
    }
    for width in program.buffers.iter().map(|buffer| buffer.columns.width()).chain(in_experts) {
        require(
            width <= MOST_WIDTH && width.is_multiple_of(ROW_MULTIPLE),
            format_args!(
                "hidden and intermediate sizes that are multiples of {ROW_MULTIPLE}, up to {MOST_WIDTH}, not {width}"
            ),
        )?;
    }
    for op in &program.ops {
        if let Op::NormColumns { columns, kept, at, .. } = op {
            let are_aligned =
                [columns.start, columns.end, kept.start, kept.end, *at].iter().all(|x| x.is_multiple_of(ROW_MULTIPLE));
            require(are_aligned, format_args!("norms over multiples of {ROW_MULTIPLE} values, not {columns:?}"))?;
        }
    }
    require(vocab < MAX_VOCAB, format_args!("a vocabulary below {MAX_VOCAB}, not {vocab}"))?;
    require(max_context <= MOST_CONTEXT, format_args!("a context of at most {MOST_CONTEXT}, not {max_context}"))?;
    require(max_rows > 0, format_args!("a token in a batch"))?;
    let page_bytes = program.cache_specs(page_tokens).iter().map(|spec| spec.layout.page_bytes()).max().unwrap_or(0);
    require(page_tokens > 0, format_args!("a page size above zero"))?;
    require(page_bytes <= MOST_PAGE_BYTES, format_args!("pages of at most 1 GiB, not {page_bytes} bytes"))
}

fn check_heads(group: &CacheGroup, max_rows: usize) -> Result<()> {
    let &CacheGroup { query_heads, head_dim, kv_type, .. } = group;
    require(
        kv_type == KvType::Bf16 || group.kv_heads.len() * head_dim.div_ceil(SCALE_BLOCK) <= MOST_SCALE_BLOCKS,
        format_args!(
            "at most {} values in all KV heads, for --kv-cache-dtype {kv_type}",
            MOST_SCALE_BLOCKS * SCALE_BLOCK
        ),
    )?;
    require(
        ((16..=256).contains(&head_dim) && head_dim.is_multiple_of(16)) || head_dim == 512,
        format_args!("a head size that is a multiple of 16, up to 256, or of 512, not {head_dim}"),
    )?;
    require(
        query_heads * head_dim <= MOST_QUERY_WIDTH,
        format_args!("at most {MOST_QUERY_WIDTH} values in all heads"),
    )?;
    let most_rows = MOST_STEP_VALUES / (query_heads * head_dim);
    require(max_rows <= most_rows, format_args!("1 to {most_rows} tokens in a batch, not {max_rows}"))
}
