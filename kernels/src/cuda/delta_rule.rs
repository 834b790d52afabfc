//! Plans and launches the gated delta rule. Its launch depends only on the step's padded rows, so any graph can hold it.

use baton_batch::Batch;
use baton_program::{CacheKind, ColumnsFrom, DeltaRule, OutputGate, RecurrentState, VectorId};

use super::compiler::Source;
use super::driver::{Address, DeviceMemory, Kernel, Parameter, Result, Stream};
use super::gpu::Gpu;
use super::group::KvGroup;
use super::pages::KvLayer;
use super::plan::{NONE, Plan, Section};
use super::program::DeviceProgram;

/// The most blocks along a grid's second side.
const MOST_GRID_CHUNKS: usize = 65_535;

/// `Input` in delta_rule.cu.
#[repr(C)]
struct Input {
    first: Address,
    pitch: u64,
}

/// `Arguments` in delta_rule.cu.
#[repr(C)]
struct Arguments {
    plan: Address,
    /// Q, K and V; the betas; the decays; the gates.
    inputs: [Input; 4],
    /// The convolution; the decays' biases; their rates; the norm.
    vectors: [Address; 4],
    output: Address,
    layer: Address,
    section: u32,
    group: u32,
    page_bytes: u32,
    key_heads: u32,
    heads_per_key: u32,
    skipped_heads: u32,
    is_per_channel: u32,
    is_silu_gate: u32,
    lower_bound: f32,
    epsilon: f32,
}

impl Parameter for Arguments {}

fn state_of(group: &KvGroup) -> Option<RecurrentState> {
    if let CacheKind::Recurrent(state) = group.kind { Some(state) } else { None }
}

/// The kernel file of `group`, if that holds a recurrent state.
pub(super) fn source(group: &KvGroup) -> Option<Source> {
    let (RecurrentState { key_dim, value_dim }, layout) = (state_of(group)?, &group.layout);
    let defines = vec![
        ("KEY_DIM", key_dim),
        ("VALUE_DIM", value_dim),
        ("PAGE_TOKENS", layout.page_tokens),
        ("BODY_BYTES", layout.body_bytes()),
        ("TILE_BYTES", layout.tile_bytes()),
    ];
    Some(Source { name: "delta_rule", text: include_str!("../../cuda/delta_rule.cu"), defines })
}

/// Lists the chunks of `batch` for each of `groups` that holds a recurrent state.
pub(super) fn plan(plan: &mut Plan, batch: &Batch, groups: &[KvGroup]) {
    for (index, group) in groups.iter().enumerate().filter(|(_, group)| state_of(group).is_some()) {
        let records = batch.chunks.iter().zip(&plan.qo_indptr).map(|(chunk, &first_row)| {
            let before = (chunk.start as usize).checked_sub(1);
            let source = before.map_or(NONE, |position| chunk.pages[index][position / group.layout.page_tokens].0);
            [first_row, chunk.rows() as u32, source, chunk.kept_rows() as u32]
        });
        plan.set(Section::RecurrentChunks(index), &records.collect::<Vec<_>>());
    }
}

/// The kernel of one cache group.
pub(super) struct Recurrence(Kernel);

impl Recurrence {
    /// `None` if `group` holds no recurrent state.
    pub fn load(gpu: &Gpu, group: &KvGroup) -> Result<Option<Self>> {
        let load = |(source, state): (Source, RecurrentState)| {
            gpu.load_for_pass(&source)?.kernel(c"delta_rule", 2 * state.value_dim, 0).map(Self)
        };
        source(group).zip(state_of(group)).map(load).transpose()
    }

    /// The step has `rows` rows, padding included, and this rank's columns go to `output`.
    pub fn launch(
        &self,
        stream: &Stream,
        (loaded, vectors): (&DeviceProgram, &[DeviceMemory]),
        op: &DeltaRule,
        layer: &KvLayer<'_>,
        (plan, rows): (Address, usize),
        output: Address,
    ) -> Result<()> {
        let DeviceProgram { program, capacity, buffers, .. } = loaded;
        let input = |ColumnsFrom { buffer, first }| Input {
            first: buffers.address(buffer).plus(2 * first),
            pitch: buffers.width(buffer) as u64,
        };
        let vector = |id: VectorId| vectors[id.0].address();
        let arguments = Arguments {
            plan,
            inputs: [ColumnsFrom { buffer: op.qkv, first: 0 }, op.betas, op.decay.inputs, op.gates].map(input),
            vectors: [op.convolution, op.decay.biases, op.decay.log_rates, op.norm.weight].map(vector),
            output,
            layer: layer.address(),
            section: Section::RecurrentChunks(layer.index).index(),
            group: layer.index as u32,
            page_bytes: layer.group.layout.page_bytes() as u32,
            key_heads: op.key_heads(program) as u32,
            heads_per_key: op.heads_per_key as u32,
            skipped_heads: op.skipped_heads as u32,
            is_per_channel: op.decay.is_per_channel.into(),
            is_silu_gate: (op.gate == OutputGate::Silu).into(),
            lower_bound: op.decay.lower_bound.unwrap_or(0.0),
            epsilon: op.norm.epsilon,
        };
        let chunks = rows.min(capacity.max_chunks).clamp(1, MOST_GRID_CHUNKS);
        self.0.launch(stream, (layer.group.layout.heads.len(), chunks), [&arguments])
    }
}
