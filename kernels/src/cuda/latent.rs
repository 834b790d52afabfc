//! The kernels and the workspace of latent attention (MLA) and of its sparse indexer (DSA), and their part of a plan.

use baton_batch::Batch;
use baton_program::{CacheGroup, CacheKind, HeadLinear, KeyShape, Op, Program};

use super::compiler::{PORTABLE_SHARED_BYTES, Source, files};
use super::driver::{Context, DeviceMemory, Kernel, Result};
use super::gpu::Gpu;
use super::group::type_define;
use super::plan::{NONE, Plan, Section};
use super::weights::ROW_MULTIPLE;
use crate::{BackendError, Capacity};

/// Threads in a block of every kernel but `select_tokens`, and in one of that.
const THREADS: usize = 128;
const SELECT_THREADS: usize = 256;
/// The heads of a block of attention, the keys that it holds at once, and the rows of a block of `head_linear`.
pub(super) const TILE_HEADS: usize = 16;
const TILE_KEYS: usize = 32;
pub(super) const TILE_ROWS: usize = 16;
/// The shared memory that a block of attention has for its scores, up to where its dynamic shared memory may start.
const SCORE_BYTES: usize = 3 << 10;
/// The values of a head that a block of `merge_splits` takes.
const GROUP_VALUES: usize = 64;
/// The most splits that a row's keys are cut into. It is part of the numerics.
pub(super) const SPLITS: usize = 64;
/// A step with more tiles of heads than this fills the GPU without running their splits side by side.
pub(super) const MOST_SPLIT_TILES: usize = 128;
/// The indexer scores as many rows at a time as have their scores fit in this.
const MOST_SCORE_BYTES: usize = 128 << 20;

macro_rules! text {
    ($($file:literal),+) => {
        files!("rope.cuh", "fragments.cuh", "bytes.cuh", "heads.cuh", $($file),+)
    };
}

fn heads_source() -> Source {
    Source { name: "heads", text: text!("heads.cu"), defines: Vec::new() }
}

fn group_source(group: &CacheGroup, page_tokens: usize) -> Option<Source> {
    let (KeyShape { width, normed, pool }, heads) = (group.key_shape()?, group.query_heads);
    let sizes = [("WIDTH", width), ("NORMED", normed), ("POOL", pool), ("HEADS", heads)];
    let defines = sizes
        .into_iter()
        .chain([
            ("PAGE_TOKENS", page_tokens),
            ("SPLITS", SPLITS),
            ("STAGES", stages(width)),
            type_define(group.kv_type),
        ])
        .collect();
    Some(match group.kind {
        CacheKind::Latent { .. } => {
            Source { name: "latent", text: text!("kv_codes.cuh", "keys.cuh", "latent.cu"), defines }
        }
        _ => Source { name: "index", text: text!("kv_codes.cuh", "keys.cuh", "index.cu"), defines },
    })
}

/// It is empty for a program that has no latents.
pub(super) fn sources(program: &Program, page_tokens: usize) -> Vec<Source> {
    let mut sources: Vec<_> = program.caches.iter().filter_map(|group| group_source(group, page_tokens)).collect();
    sources.extend((!sources.is_empty()).then(heads_source));
    sources
}

/// What these kernels need of `program`, if it lacks that.
pub(super) fn unmet_need(program: &Program) -> Option<String> {
    let of_group = |group: &CacheGroup| {
        let (KeyShape { width, normed, .. }, heads) = (group.key_shape()?, group.query_heads);
        if !width.is_multiple_of(32) || !normed.is_multiple_of(32) {
            Some(format!("latents, RoPE keys and indexer keys of multiples of 32 values, not {width} in all"))
        } else if matches!(group.kind, CacheKind::IndexKeys { .. }) && !heads.is_multiple_of(8) {
            Some(format!("a multiple of 8 heads in an indexer, not {heads}"))
        } else {
            None
        }
    };
    let of_op = |op: &Op| {
        let Op::HeadLinear(HeadLinear { first, .. }) = op else { return None };
        let sizes = [program.matrices[first.0].inputs, program.matrices[first.0].outputs()];
        let size = sizes.into_iter().find(|size| !size.is_multiple_of(ROW_MULTIPLE))?;
        Some(format!("a qk_nope_head_dim and a v_head_dim that are multiples of {ROW_MULTIPLE}, not {size}"))
    };
    program.caches.iter().find_map(of_group).or_else(|| program.ops.iter().find_map(of_op))
}

/// How many tiles of keys a block of attention holds. On an H100, two such blocks share an SM.
fn stages(width: usize) -> usize {
    if shared_bytes(width, 2) + SCORE_BYTES <= PORTABLE_SHARED_BYTES { 2 } else { 1 }
}

fn shared_bytes(width: usize, stages: usize) -> usize {
    (TILE_HEADS + stages * TILE_KEYS) * (2 * width + 16)
}

/// The dynamic shared memory of a block of attention.
fn attend_shared_bytes(width: usize) -> usize {
    shared_bytes(width, stages(width))
}

/// Refuses latents that are too wide for the shared memory of this GPU.
pub(super) fn check_fit(context: &Context, program: &Program) -> Result<()> {
    let room = context.block_shared_bytes.saturating_sub(SCORE_BYTES);
    let latents = program.caches.iter().filter(|group| matches!(group.kind, CacheKind::Latent { .. }));
    let Some(KeyShape { width, .. }) =
        latents.filter_map(CacheGroup::key_shape).find(|it| attend_shared_bytes(it.width) > room)
    else {
        return Ok(());
    };
    let most = (1..).map(|blocks| 32 * blocks).take_while(|&width| attend_shared_bytes(width) <= room).last();
    Err(BackendError::Unsupported(format!(
        "{} gives a block {} KiB of shared memory, so kv_lora_rank and qk_rope_head_dim can come to at most {}, not {width}",
        context.name,
        context.block_shared_bytes >> 10,
        most.unwrap_or(0)
    )))
}

/// The kernels that read one cache group, with their workspace.
pub(super) enum Readers {
    Latents { attend: Kernel, merge: Kernel, groups: usize, partials: DeviceMemory },
    IndexKeys { pool: Kernel, score: Kernel, select: Kernel, orders: DeviceMemory, slab_rows: usize, most_keys: usize },
}

/// Everything of a program that has latents.
pub(super) struct Latent {
    pub rotate_heads: Kernel,
    pub head_linear: Kernel,
    /// For each cache group of latents or of an indexer's keys, the kernel that stores them and those that read them.
    pub groups: Vec<Option<(Kernel, Readers)>>,
}

impl Latent {
    pub fn new(gpu: &Gpu, program: &Program, capacity: Capacity) -> Result<Option<Self>> {
        let sources = sources(program, capacity.page_tokens);
        let mut modules = gpu.load_all_for_pass(&sources)?;
        let Some(heads) = modules.pop() else { return Ok(None) };
        let workspace = |words: usize| DeviceMemory::new(&gpu.context, 4 * words, "latent attention's workspace");
        let mut modules = modules.into_iter();
        let load = |group: &CacheGroup| {
            let Some(KeyShape { width, normed, pool }) = group.key_shape() else { return Ok(None) };
            let module = modules.next().expect("each such group has a source");
            let kernel = |name| module.kernel(name, THREADS, 0);
            let readers = if let CacheKind::Latent { .. } = group.kind {
                let tiles = MOST_SPLIT_TILES.min(capacity.max_rows * group.query_heads.div_ceil(TILE_HEADS));
                let groups = normed.div_ceil(GROUP_VALUES);
                Readers::Latents {
                    groups,
                    attend: module.kernel(c"attend", THREADS, attend_shared_bytes(width))?,
                    merge: kernel(c"merge_splits")?,
                    partials: workspace(tiles * SPLITS * THREADS * (4 + 8 * groups))?,
                }
            } else {
                let most_keys = capacity.max_context.div_ceil(pool);
                let slab_rows = (MOST_SCORE_BYTES / (4 * most_keys)).clamp(1, capacity.max_rows);
                Readers::IndexKeys {
                    pool: kernel(c"pool_keys")?,
                    score: kernel(c"score_keys")?,
                    select: module.kernel(c"select_tokens", SELECT_THREADS, 0)?,
                    orders: workspace(slab_rows * most_keys)?,
                    slab_rows,
                    most_keys,
                }
            };
            Ok(Some((kernel(c"store_key")?, readers)))
        };
        Ok(Some(Self {
            groups: program.caches.iter().map(load).collect::<Result<_>>()?,
            rotate_heads: heads.kernel(c"rotate_heads", THREADS, 0)?,
            head_linear: heads.kernel(c"head_linear", THREADS, 0)?,
        }))
    }

    /// Gives each row of a plan that has been started the page table of its chunk, in each of these groups.
    pub fn plan(&self, plan: &mut Plan, batch: &Batch, page_tokens: usize) {
        for group in (0..self.groups.len()).filter(|&group| self.groups[group].is_some()) {
            let mut tables = Vec::new();
            for chunk in &batch.chunks {
                let pages = &chunk.pages[group][..(chunk.start as usize + chunk.rows()).div_ceil(page_tokens)];
                tables.resize(tables.len() + chunk.rows(), [plan.append(pages.iter().map(|page| page.0))]);
            }
            tables.resize(plan.qo_indptr.last().map_or(0, |&rows| rows as usize), [NONE]);
            plan.set(Section::PageTables(group), &tables);
        }
    }
}
