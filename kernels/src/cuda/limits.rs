//! The models and pools that the kernels can serve.

use super::driver::Result;
use super::plan::PLAN_GROUPS;
use super::weights::ROW_MULTIPLE;
use crate::reference::sample::MAX_VOCAB;
use crate::{BackendError, Group, Shape};

/// Positions are exact as f32 below this.
const MOST_CONTEXT: usize = 1 << 24;
/// Offsets within a page, a matmul's tile and a step's heads then fit in 32 bits.
const MOST_PAGE_BYTES: usize = 1 << 30;
const MOST_WIDTH: usize = 1 << 20;
/// A row's sums of squares then fit in shared memory.
const MOST_QUERY_WIDTH: usize = 1 << 16;
const MOST_STEP_VALUES: usize = 1 << 32;

fn require(holds: bool, need: std::fmt::Arguments<'_>) -> Result<()> {
    if holds { Ok(()) } else { Err(BackendError::Unsupported(format!("the CUDA back end needs {need}"))) }
}

pub(super) fn check_shape(shape: &Shape) -> Result<()> {
    let &Shape { heads, kv_heads, head_dim, vocab, attention_scale, max_rows, max_context, .. } = shape;
    require(
        (16..=256).contains(&head_dim) && head_dim.is_multiple_of(16),
        format_args!("a head size that is a multiple of 16, up to 256, not {head_dim}"),
    )?;
    require(
        heads > 0 && heads.is_multiple_of(kv_heads),
        format_args!("KV heads that divide the query heads, not {kv_heads} and {heads}"),
    )?;
    for (name, width) in [("hidden", shape.hidden), ("intermediate", shape.intermediate)] {
        require(
            (1..=MOST_WIDTH).contains(&width) && width.is_multiple_of(ROW_MULTIPLE),
            format_args!("the {name} size to be a multiple of {ROW_MULTIPLE}, up to {MOST_WIDTH}, not {width}"),
        )?;
    }
    require(heads * head_dim <= MOST_QUERY_WIDTH, format_args!("at most {MOST_QUERY_WIDTH} values in all heads"))?;
    require((1..MAX_VOCAB).contains(&vocab), format_args!("a vocabulary below {MAX_VOCAB}, not {vocab}"))?;
    require(attention_scale > 0.0, format_args!("an attention scale above zero, not {attention_scale}"))?;
    require(max_context <= MOST_CONTEXT, format_args!("a context of at most {MOST_CONTEXT}, not {max_context}"))?;
    let most_rows = MOST_STEP_VALUES / (heads * head_dim);
    require((1..=most_rows).contains(&max_rows), format_args!("1 to {most_rows} tokens in a batch, not {max_rows}"))?;
    Ok(shape.check_split()?)
}

pub(super) fn check_groups(shape: &Shape, groups: &[Group]) -> Result<()> {
    let count = groups.len();
    require((1..=PLAN_GROUPS).contains(&count), format_args!("1 to {PLAN_GROUPS} layer groups, not {count}"))?;
    for Group { layout, pages, window, rope_frequencies } in groups {
        require(
            layout.head_dim == shape.head_dim
                && layout.heads.len() == shape.shard().kv_heads.len()
                && 2 * rope_frequencies.len() == shape.head_dim,
            format_args!("every layer group to have this rank's heads"),
        )?;
        require(
            layout.page_tokens > 0 && layout.page_tokens == groups[0].layout.page_tokens,
            format_args!("one page size, above zero"),
        )?;
        let bytes = layout.page_bytes();
        require(bytes <= MOST_PAGE_BYTES, format_args!("pages of at most 1 GiB, not {bytes} bytes"))?;
        require(*pages > 0 && *window != Some(0), format_args!("a pool and a window that are not empty"))?;
    }
    Ok(())
}
