//! The host's side of experts.cu: a mixture of experts (fused MoE), whose launches depend only on the number of rows.

use std::collections::HashMap;

use baton_program::{Experts, MAX_EXPERTS, MatrixId, Op, Program, Route, Scoring, VectorId};

use super::compiler::{Source, files};
use super::driver::{Address, DeviceMemory, Kernel, Parameter, Result, Stream};
use super::gpu::Gpu;
use super::matmul::{Epilogue, Gating, Gemm, Job, Quantized, Tiling};
use super::nccl::Communicator;
use super::pages::KvLayer;
use super::weights::{Matrix, ROW_MULTIPLE};

const THREADS: usize = 256;
/// Of `Tile` in slots.cuh.
const TILE_BYTES: usize = 16;

/// The grouped GEMMs of experts.cu.
const TILINGS: [Tiling; 2] = [
    Tiling { name: c"matmul_experts_16", rows: 16, columns: 32, depth: 6 * 128, threads: 64 },
    Tiling { name: c"matmul_experts_64", rows: 64, columns: 128, depth: 4 * 64, threads: 128 },
];

pub(super) fn source() -> Source {
    let text = files!("gemm.cuh", "slots.cuh", "experts.cu");
    Source { name: "experts", text, defines: vec![("MAX_EXPERTS", MAX_EXPERTS)] }
}

/// The program's operations that run experts.
pub(super) fn mixtures(program: &Program) -> impl Iterator<Item = &Experts> {
    program.ops.iter().filter_map(|op| if let Op::Experts(op) = op { Some(op) } else { None })
}

/// As in experts.cu.
#[repr(C)]
struct Router {
    logits: Address,
    logit_bias: Address,
    choice_bias: Address,
    expert_scales: Address,
    routes: Address,
    pitches: [u32; 2],
    sizes: [u32; 4],
    flags: [u32; 3],
    scale: f32,
    store: RouteTiles,
}

impl Parameter for Router {}

/// Where a router caches its choices, as in experts.cu.
#[repr(C)]
pub(super) struct RouteTiles {
    plan: Address,
    first_tile: Address,
    /// The group, the bytes and the tokens of a page, and the ids that a token has room for.
    sizes: [u32; 4],
}

impl RouteTiles {
    pub const NONE: Self = Self { plan: Address::NULL, first_tile: Address::NULL, sizes: [0; 4] };

    pub fn new(plan: Address, layer: &KvLayer<'_>) -> Self {
        let (layout, ids) = (&layer.group.layout, layer.group.token_bytes().scales / size_of::<u16>());
        let sizes = [layer.index, layout.page_bytes(), layout.page_tokens, ids].map(|x| x as u32);
        Self { plan, first_tile: layer.address(), sizes }
    }
}

/// As in experts.cu.
#[repr(C)]
struct Grouped {
    tiles: Address,
    sorted: Address,
    matrices: Address,
    biases: Address,
    input: Address,
    output: Address,
    sizes: [u32; 5],
    gating: Gating,
}

impl Parameter for Grouped {}

/// As in experts.cu.
#[repr(C)]
struct Mixture {
    routes: Address,
    results: Address,
    biases: Address,
    shared: Address,
    output: Address,
    sizes: [u32; 8],
}

impl Parameter for Mixture {}

/// The addresses of one [`Experts`] operation's buffers and vectors. What it lacks is null.
pub(super) struct Operands<'a> {
    pub input: Address,
    pub routes: Address,
    pub biases: [Address; 2],
    pub shared: Address,
    /// Where this rank's columns go, packed.
    pub output: Address,
    pub rows: usize,
    /// All of the program's.
    pub matrices: &'a [Matrix],
    pub tables: &'a ExpertTables,
    pub quantized: &'a Quantized,
}

/// Those experts of an operation whose gate and up matrices, or whose down matrices, have one format.
struct Table {
    /// One of the matrices.
    example: MatrixId,
    /// Each expert's matrix, or null if it has another format.
    addresses: DeviceMemory,
}

impl Table {
    fn for_each_format(stream: &Stream, ids: &[MatrixId], matrices: &[Matrix]) -> Result<Vec<Self>> {
        let (mut tables, packing) = (Vec::<Self>::new(), |id: MatrixId| matrices[id.0].packing());
        for &example in ids {
            if tables.iter().any(|table| packing(table.example) == packing(example)) {
                continue;
            }
            let address = |&id: &MatrixId| {
                if packing(id) == packing(example) { matrices[id.0].memory.address() } else { Address::NULL }
            };
            tables.push(Self { example, addresses: stream.addresses(ids.iter().map(address))? });
        }
        Ok(tables)
    }
}

/// Where one set of weights has its experts, by the first expert's gate and up matrix, and by its down matrix.
pub(super) struct ExpertTables(HashMap<usize, Vec<Table>>);

impl ExpertTables {
    pub fn new(stream: &Stream, program: &Program, matrices: &[Matrix]) -> Result<Self> {
        let mut tables = HashMap::new();
        for op in mixtures(program).filter(|op| !op.matrices.is_empty()) {
            for ids in [0, 1].map(|which| Vec::from_iter(op.matrices.iter().map(|ids| ids[which]))) {
                tables.insert(ids[0].0, Table::for_each_format(stream, &ids, matrices)?);
            }
        }
        Ok(Self(tables))
    }
}

/// The kernels and the memory that every mixture of a program uses.
pub(super) struct Moe {
    route: Kernel,
    sort: Kernel,
    products: Vec<Kernel>,
    clear: Kernel,
    mix: Kernel,
    /// f32, padded to a multiple of 8.
    pub logits: DeviceMemory,
    sorted: DeviceMemory,
    tiles: DeviceMemory,
    /// By slot: bf16 activations, and f32 results.
    activated: DeviceMemory,
    results: DeviceMemory,
}

impl Moe {
    /// `None` for a program that has no experts.
    pub fn new(gpu: &Gpu, program: &Program, max_rows: usize) -> Result<Option<Self>> {
        let mixtures: Vec<_> = mixtures(program).collect();
        let most = |size: &dyn Fn(&Experts) -> usize| mixtures.iter().map(|op| size(op)).max().unwrap_or(0);
        if mixtures.is_empty() {
            return Ok(None);
        }
        let module = gpu.load_for_pass(&source())?;
        let allocate = |bytes| DeviceMemory::new(&gpu.context, bytes, "the experts' activations");
        Ok(Some(Self {
            route: module.kernel(c"route", 32, 0)?,
            sort: module.kernel(c"sort_slots", THREADS, 0)?,
            products: TILINGS.iter().map(|tiling| tiling.kernel(&module)).collect::<Result<_>>()?,
            clear: module.kernel(c"clear", THREADS, 0)?,
            mix: module.kernel(c"mix", THREADS, 0)?,
            logits: allocate(4 * max_rows * most(&|op| (op.split.all_experts() + 1).next_multiple_of(ROW_MULTIPLE)))?,
            sorted: allocate(4 * max_rows * most(&|op| op.top_k))?,
            tiles: allocate(TILE_BYTES * most(&|op| most_tiles(op, max_rows, &TILINGS[0])))?,
            activated: allocate(2 * max_rows * most(&|op| op.top_k * kept_intermediate(op, program.split.position())))?,
            results: allocate(4 * max_rows * most(&|op| op.top_k * program.width(op.output)))?,
        }))
    }

    /// Turns [`logits`](Self::logits) into `routes`. `vector` gives the address of a vector, or null.
    pub fn route(
        &self,
        stream: &Stream,
        op: &Route,
        vector: impl Fn(Option<VectorId>) -> Address,
        routes: Address,
        store: RouteTiles,
        rows: usize,
    ) -> Result<()> {
        let router = Router {
            logits: self.logits.address(),
            logit_bias: vector(op.logit_bias),
            choice_bias: vector(op.choice_bias),
            expert_scales: vector(op.expert_scales),
            routes,
            pitches: [op.logits().next_multiple_of(ROW_MULTIPLE), Route::width(op.top_k)].map(|x| x as u32),
            sizes: [op.experts, op.top_k, op.groups, op.kept_groups].map(|x| x as u32),
            flags: [op.scoring == Scoring::Sigmoid, op.renormalize, op.has_shared_gate].map(u32::from),
            scale: op.scale,
            store,
        };
        self.route.launch(stream, (rows, 1), [&router])
    }

    /// Runs the experts and mixes their results. `stage` joins the ranks of the stage, if there are several.
    pub fn run(
        &self,
        stream: &Stream,
        program: &Program,
        op: &Experts,
        Operands { input, routes, biases, shared, output, rows, matrices, tables, quantized }: Operands<'_>,
        stage: Option<&Communicator>,
    ) -> Result<()> {
        let (position, slots, hidden) = (program.split.position(), rows * op.top_k, program.width(op.output));
        let (own, [pitch, top_k]) = (op.split.experts(position), [Route::width(op.top_k), op.top_k].map(|x| x as u32));
        // The larger tile, once an expert's usual rows more than fill the smaller.
        let choice = usize::from(slots > TILINGS[0].rows * op.split.all_experts());
        let (tiling, [sorted, tiles]) = (&TILINGS[choice], [&self.sorted, &self.tiles].map(DeviceMemory::address));
        let tile_count = most_tiles(op, rows, tiling);
        let [count, first, experts, tile_rows, limit] =
            [rows, own.start, own.len(), tiling.rows, tile_count].map(|x| x as u32);
        self.sort.launch(
            stream,
            (1, 1),
            [&routes, &pitch, &count, &top_k, &first, &experts, &tile_rows, &limit, &sorted, &tiles],
        )?;

        // Each value that ranks exchange has one owner, and is zero on the others.
        let product = |is_gated: bool, input, inputs: usize, to: &DeviceMemory, width: usize, is_exchanged: bool| {
            let value_bytes = if is_gated { 2 } else { 4 };
            let columns = if op.is_partial { 0..width } else { op.split.outputs(position, width) };
            if is_exchanged {
                self.clear.launch(stream, (slots, 1), [&to.address(), &((width * value_bytes / 16) as u32)])?;
            }
            let (output, biases) =
                (to.address().plus(columns.start * value_bytes), if is_gated { biases[0] } else { Address::NULL });
            let tables = op.matrices.first().map(|ids| &tables.0[&ids[usize::from(!is_gated)].0]);
            for Table { example, addresses } in tables.into_iter().flatten() {
                let (matrix, matrices) = (&matrices[example.0], addresses.address());
                if let Some(packing) = matrix.packing() {
                    let epilogue = if is_gated { Epilogue::Gated(op.activation) } else { Epilogue::F32 };
                    let job = Job {
                        matrices,
                        tiles,
                        sorted,
                        biases,
                        output_pitch: width as u32,
                        slots_per_input: if is_gated { top_k } else { 1 },
                        ..Job::new(&Gemm { matrix, rows, input, output, epilogue })
                    };
                    // An expert has at most one slot of each row.
                    quantized.of(packing).multiply_experts(stream, &job, tile_count, tiling.rows.min(rows))?;
                    continue;
                }
                let sizes = [inputs, columns.len(), width, op.top_k, is_gated.into()].map(|x| x as u32);
                let job =
                    Grouped { tiles, sorted, matrices, biases, input, output, sizes, gating: op.activation.into() };
                let blocks = (columns.len() << usize::from(is_gated)).div_ceil(tiling.columns);
                self.products[choice].launch(stream, (blocks, tile_count), [&job])?;
            }
            let stage = stage.filter(|_| is_exchanged);
            stage.map_or(Ok(()), |stage| stage.merge_words(stream, to.address(), slots * width * value_bytes / 4))
        };
        let (inner, exchanges) = (kept_intermediate(op, position), !op.is_partial);
        let is_sharded = op.split.ranks_per_expert() > 1;
        product(true, input, program.width(op.input), &self.activated, inner, exchanges && is_sharded)?;
        let is_spread = op.split.is_expert_parallel();
        product(false, self.activated.address(), inner, &self.results, hidden, exchanges && is_spread)?;

        let (columns, mixed) =
            (program.own_columns(op.output), if op.is_partial { own } else { 0..op.split.all_experts() });
        let [width, first, count] = [hidden, columns.start, columns.len()].map(|x| (x / 8) as u32);
        let sizes = [pitch, top_k, width, first, count, mixed.start as u32, mixed.len() as u32, op.is_partial.into()];
        let mixture = Mixture { routes, results: self.results.address(), biases: biases[1], shared, output, sizes };
        self.mix.launch(stream, (rows, (count as usize).div_ceil(THREADS)), [&mixture])
    }
}

/// How many of an expert's activations the rank at `position` needs.
fn kept_intermediate(op: &Experts, position: usize) -> usize {
    if op.is_partial { op.split.outputs(position, op.intermediate).len() } else { op.intermediate }
}

/// The most tiles that this rank's experts can have in a step of `rows` rows. Each busy expert has at most one that is not full.
fn most_tiles(op: &Experts, rows: usize, tiling: &Tiling) -> usize {
    let slots = rows * op.top_k;
    slots / tiling.rows + op.matrices.len().min(slots)
}
