//! The gated delta rule. A task takes one chunk through one value head, and a register spans columns of the state.
//!
//! Tokens go in blocks. Some columns of the state stay in the L1 cache while a block passes through them, and each token
//! takes one sweep: it updates them, reads its output from them, and reads the next token's prediction.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use baton_batch::{Batch, Chunk};
use baton_hicache::{HostArena, KvMemory};
use baton_program::{BufferId, CONVOLUTION_TAPS, ColumnsFrom, DeltaRule, OutputGate, Program, RecurrentState};

use super::buffers::Buffers;
use super::memory::{BLOCK, Grid};
use super::norm::Norm;
use super::thread_pool::ThreadPool;
use super::vector::{Vector, prefetch_far};
use crate::reference::delta_rule::{
    HISTORY, PANEL_COLUMNS, StateTiles, decay, decay_exponent, decay_factor, decay_rate, l2_norms, matrix_index,
};
use crate::reference::{EXP2_LIMIT, sigmoid};

const MAX_DIM: usize = RecurrentState::MAX_DIM;
/// Tokens in a block.
const BLOCK_TOKENS: usize = 64;

/// What the recurrence needs of one token in one head.
#[derive(Clone)]
#[repr(C, align(64))]
struct Token {
    /// The query, the key and the value. The output replaces the value.
    qkv: [[f32; MAX_DIM]; 3],
    decays: [f32; MAX_DIM],
    decayed_key: [f32; MAX_DIM],
    beta: f32,
}

impl Token {
    const EMPTY: Self =
        Self { qkv: [[0.0; MAX_DIM]; 3], decays: [0.0; MAX_DIM], decayed_key: [0.0; MAX_DIM], beta: 0.0 };
}

/// The kernel of [`Op::DeltaRule`](baton_program::Op::DeltaRule).
pub struct Recurrence<'a> {
    pub op: &'a DeltaRule,
    pub program: &'a Program,
    pub vectors: &'a [Vec<f32>],
    pub buffers: &'a Buffers,
    pub arena: &'a HostArena,
}

impl Recurrence<'_> {
    /// Runs the chunks of `batch`, and then writes its trailers in this layer.
    ///
    /// # Safety
    /// The program must have passed its check, and `batch` must be valid. The buffers must hold all its rows, and
    /// nothing else may use them or its pages meanwhile.
    pub unsafe fn run<V: Vector>(&self, batch: &Batch, pool: &mut ThreadPool) {
        let ((state, heads), rows) = (self.op.heads(self.program), batch.rows());
        let tiles = |head| StateTiles { arena: self.arena, state, layer: self.op.layer, head };
        let first_rows = batch.chunks.iter().scan(0, |row, chunk| Some(std::mem::replace(row, *row + chunk.rows())));
        let chunks: Vec<_> = batch.chunks.iter().zip(first_rows).collect();
        // Tasks go head by head, so that every thread's share has the same mix of long and short chunks.
        pool.run(heads * chunks.len(), 1, &|tasks| {
            for task in tasks {
                let (head, (chunk, first_row)) = (task / chunks.len(), chunks[task % chunks.len()]);
                let task = Task::new(self, tiles(head), chunk, first_row, rows);
                V::compiled(
                    #[inline(always)]
                    || task.run::<V>(),
                );
            }
        });
        let writes: Vec<_> = batch.trailer_writes.iter().filter(|write| write.pages[self.op.group].is_real()).collect();
        pool.run(writes.len() * heads, 1, &|tasks| {
            for (write, head) in tasks.map(|task| (writes[task / heads], task % heads)) {
                // SAFETY: a valid batch finishes distinct pages of the arena, and only this task has this tile.
                unsafe { tiles(head).finish(write.pages[self.op.group], write) };
            }
        });
    }
}

/// One head's columns of a buffer that is laid out by row, from a chunk's first row on.
#[derive(Clone, Copy)]
struct Input {
    first: *const f32,
    row_stride: usize,
    len: usize,
}

/// One chunk in one head. Only [`Recurrence::run`] makes one, so its rows and its tiles exist and are its own.
struct Task<'a> {
    kernel: &'a Recurrence<'a>,
    tiles: StateTiles<'a>,
    chunk: &'a Chunk,
    /// The columns of the head's Q, K and V.
    columns: [Range<usize>; 3],
    qkv: [Input; 3],
    betas: Input,
    decays: Input,
    gates: Input,
    /// The output, from the head's first column on, and the chunk's first row in it.
    output: Grid,
    first_row: usize,
}

/// The convolution's weights, and its inputs from before the chunk. Each is given for Q, K and V.
#[repr(C, align(64))]
struct Convolution {
    taps: [[[f32; MAX_DIM]; CONVOLUTION_TAPS]; 3],
    history: [[[f32; MAX_DIM]; HISTORY]; 3],
}

impl<'a> Task<'a> {
    /// The step has `rows` rows.
    fn new(kernel: &'a Recurrence<'a>, tiles: StateTiles<'a>, chunk: &'a Chunk, first_row: usize, rows: usize) -> Self {
        let (&Recurrence { op, program, buffers, .. }, StateTiles { state, head, .. }) = (kernel, tiles);
        let input = |buffer: BufferId, column: usize, len: usize| {
            let grid = buffers[buffer].grid(rows);
            Input { first: grid.at(first_row, column), row_stride: grid.row_stride, len }
        };
        let of_head = |from: ColumnsFrom, len: usize| input(from.buffer, from.first + head * len, len);
        let columns = op.qkv_columns(program, head);
        Self {
            kernel,
            tiles,
            chunk,
            qkv: columns.clone().map(|columns| input(op.qkv, columns.start, columns.len())),
            columns,
            betas: of_head(op.betas, 1),
            decays: of_head(op.decay.inputs, op.decay.head_inputs(state)),
            gates: of_head(op.gates, state.value_dim),
            output: buffers[op.output]
                .grid(rows)
                .starting_at(program.own_columns(op.output).start + head * state.value_dim),
            first_row,
        }
    }

    #[inline(always)]
    fn run<V: Vector>(&self) {
        let (table, page_tokens) = (&self.chunk.pages[self.kernel.op.group], self.tiles.arena.layout().page_tokens);
        let (start, end) = (self.chunk.start as usize, self.chunk.start as usize + self.chunk.kept_rows());
        let mut source = (start > 0).then(|| self.tiles.address(table[(start - 1) / page_tokens]).cast_const());
        let convolution = self.convolution(source);
        let (rows, mut done) = (self.chunk.rows(), 0);
        let mut tokens = vec![Token::EMPTY; BLOCK_TOKENS.min(rows)];
        // The state is computed in the next tile that must hold it, so it is never copied. A draft's goes to a spare one.
        let entries = (start / page_tokens..end.div_ceil(page_tokens)).filter(|&entry| table[entry].is_real());
        let kept = entries.map(|entry| (self.tiles.address(table[entry]), end.min((entry + 1) * page_tokens) - start));
        let mut spare = (start + rows > end).then(|| Vec::with_capacity(self.tiles.state.bytes() / size_of::<f32>()));
        for (tile, goal) in kept.chain(spare.as_mut().map(|spare| (spare.as_mut_ptr(), rows))) {
            if source.is_none() {
                // SAFETY: see the type.
                unsafe { tile.write_bytes(0, self.tiles.state.matrix_values()) };
            }
            while done < goal {
                let block = &mut tokens[..BLOCK_TOKENS.min(goal - done)];
                self.convolve::<V>(&convolution, done, block);
                self.prepare::<V>(done, block);
                self.advance::<V>(done, block, source.replace(tile).unwrap_or(tile), tile);
                self.write_outputs::<V>(done, block);
                done += block.len();
            }
            let mut to = tile.wrapping_add(self.tiles.state.matrix_values());
            for (token, part) in (done..done + HISTORY).flat_map(|token| (0..3).map(move |part| (token, part))) {
                let values = self.window(&convolution, part, token);
                // SAFETY: see the type.
                unsafe { to.copy_from_nonoverlapping(values.as_ptr(), values.len()) };
                to = to.wrapping_add(values.len());
            }
        }
    }

    /// `source` is the tile that the chunk starts from, if it has tokens before it.
    #[inline(always)]
    fn convolution(&self, source: Option<*const f32>) -> Convolution {
        let (weights, _) = self.kernel.vectors[self.kernel.op.convolution.0].as_chunks::<CONVOLUTION_TAPS>();
        let (taps, history) = ([[[0.0; MAX_DIM]; CONVOLUTION_TAPS]; 3], [[[0.0; MAX_DIM]; HISTORY]; 3]);
        let (mut convolution, state, mut channel) = (Convolution { taps, history }, self.tiles.state, 0);
        for (part, columns) in self.columns.iter().enumerate() {
            for (at, weights) in (0..MAX_DIM).zip(&weights[columns.clone()]) {
                for (tap, &weight) in convolution.taps[part].iter_mut().zip(weights) {
                    tap[at] = weight;
                }
            }
            if let Some(source) = source {
                for (token, history) in convolution.history[part].iter_mut().enumerate() {
                    let from = source.wrapping_add(state.matrix_values() + token * state.channels() + channel);
                    // SAFETY: see the type.
                    unsafe { from.copy_to_nonoverlapping(history.as_mut_ptr(), columns.len()) };
                }
            }
            channel += columns.len();
        }
        convolution
    }

    /// The values of the chunk's token `token`.
    #[inline(always)]
    fn read(&self, input: Input, token: usize) -> &[f32] {
        // SAFETY: see the type. No task writes an input.
        unsafe { std::slice::from_raw_parts(input.first.add(token * input.row_stride), input.len) }
    }

    /// Q, K or V before the convolution. `index` counts the history's tokens and then the chunk's.
    #[inline(always)]
    fn window<'b>(&'b self, convolution: &'b Convolution, part: usize, index: usize) -> &'b [f32] {
        match index.checked_sub(HISTORY) {
            Some(token) => self.read(self.qkv[part], token),
            None => &convolution.history[part][index][..self.qkv[part].len],
        }
    }

    /// Fills Q, K and V of `block`, which starts at the chunk's token `first`.
    #[inline(always)]
    fn convolve<V: Vector>(&self, convolution: &Convolution, first: usize, block: &mut [Token]) {
        for (index, token) in (first..).zip(block) {
            for (part, (values, taps)) in token.qkv.iter_mut().zip(&convolution.taps).enumerate() {
                let (all_values, len) = (values, self.qkv[part].len);
                let values = &mut all_values[..len];
                let mut inputs = [&[][..]; CONVOLUTION_TAPS];
                for (tap, input) in inputs.iter_mut().enumerate() {
                    *input = &self.window(convolution, part, index + tap)[..values.len()];
                }
                for (step, values) in values.as_chunks_mut::<BLOCK>().0.iter_mut().enumerate() {
                    let mut sums = [0.0; BLOCK];
                    for (input, weights) in inputs.iter().zip(taps) {
                        let (input, weights) = (&input[step * BLOCK..][..BLOCK], &weights[step * BLOCK..][..BLOCK]);
                        for lane in 0..BLOCK {
                            sums[lane] = input[lane].mul_add(weights[lane], sums[lane]);
                        }
                    }
                    *values = sums;
                }
                activate::<V>(OutputGate::Silu, all_values, len);
            }
        }
    }

    /// Norms the queries and keys, and fills in the rest of each token.
    #[inline(always)]
    fn prepare<V: Vector>(&self, first: usize, block: &mut [Token]) {
        let (Recurrence { op, vectors, .. }, key_dim) = (self.kernel, self.tiles.state.key_dim);
        let (weights, epsilon) = l2_norms(key_dim);
        let weights = weights.map(|weight| [weight; MAX_DIM]);
        for token in &mut *block {
            for (values, weight) in token.qkv.iter_mut().zip(&weights) {
                Norm { weight, epsilon }.in_place::<V>(&mut values[..key_dim]);
            }
        }
        let (head, bound) = (self.tiles.head, op.decay.lower_bound);
        let (biases, rate) =
            (&vectors[op.decay.biases.0][head * self.decays.len..], decay_rate(vectors[op.decay.log_rates.0][head]));
        // What a token has only one of is worked out for many tokens at once.
        let [mut betas, mut of_head] = [[0.0_f32; BLOCK_TOKENS]; 2];
        let (betas, of_head) = (&mut betas[..block.len()], &mut of_head[..block.len()]);
        for (index, (beta, x)) in (first..).zip(betas.iter_mut().zip(&mut *of_head)) {
            (*beta, *x) = (self.read(self.betas, index)[0], self.read(self.decays, index)[0] + biases[0]);
        }
        for (beta, x) in betas.iter_mut().zip(&mut *of_head) {
            (*beta, *x) = (sigmoid(*beta), decay(*x, rate, bound));
        }
        for (at, token) in block.iter_mut().enumerate() {
            token.beta = betas[at];
            if op.decay.is_per_channel {
                for ((factor, x), bias) in token.decays.iter_mut().zip(self.read(self.decays, first + at)).zip(biases) {
                    *factor = decay_exponent(x + bias, rate, bound);
                }
                // Two short loops overlap their steps better than one long one.
                for factor in &mut token.decays[..key_dim] {
                    *factor = decay_factor(*factor);
                }
            } else {
                token.decays = [of_head[at]; MAX_DIM];
            }
            for ((decayed, key), factor) in token.decayed_key.iter_mut().zip(&token.qkv[1]).zip(&token.decays) {
                *decayed = key * factor;
            }
        }
    }

    /// Takes `block` through the matrix in `source`, and leaves the result in `tile`, which may be the same.
    #[inline(always)]
    fn advance<V: Vector>(&self, first: usize, block: &mut [Token], source: *const f32, tile: *mut f32) {
        let (value_dim, mut column) = (self.tiles.state.value_dim, 0);
        while column < value_dim {
            if value_dim - column >= 4 * V::LANES {
                self.advance_columns::<V, 4>(first, block, column, source, tile);
                column += 4 * V::LANES;
            } else {
                self.advance_columns::<V, 2>(first, block, column, source, tile);
                column += 2 * V::LANES;
            }
        }
    }

    /// The same for the columns that `REGISTERS` registers hold, from `column` on, which starts a panel.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "an index names the same register in several arrays")]
    fn advance_columns<V: Vector, const REGISTERS: usize>(
        &self,
        first: usize,
        block: &mut [Token],
        column: usize,
        source: *const f32,
        tile: *mut f32,
    ) {
        let (state, zeros) = (self.tiles.state, [V::splat(0.0); REGISTERS]);
        let (key_dim, start) = (state.key_dim.min(MAX_DIM), matrix_index(state, 0, column));
        let place = |row: usize, register: usize| row * PANEL_COLUMNS + matrix_index(state, 0, register * V::LANES);
        let (mut source, tile, mut predicted) = (source.wrapping_add(start), tile.wrapping_add(start), zeros);
        for row in 0..key_dim {
            let decayed_key = V::splat(block[0].decayed_key[row]);
            for at in 0..REGISTERS {
                // SAFETY: see the type.
                predicted[at] = decayed_key.mul_add(unsafe { V::load(source.add(place(row, at))) }, predicted[at]);
            }
        }
        for index in 0..block.len() {
            if column == 0 {
                self.prefetch(first + index, block.len());
            }
            // The last token of a block has no next, and its prediction is dropped.
            let (token, next) = (&block[index], &block[(index + 1).min(block.len() - 1)]);
            let ([query, key, value], mut changes, mut outputs) = (&token.qkv, zeros, zeros);
            for at in 0..REGISTERS {
                changes[at] = (V::read(&value[column + at * V::LANES..]) - predicted[at]) * V::splat(token.beta);
            }
            predicted = zeros;
            for row in 0..key_dim {
                let (mut values, factor, key) = (zeros, V::splat(token.decays[row]), V::splat(key[row]));
                for at in 0..REGISTERS {
                    // SAFETY: see the type.
                    values[at] = key.mul_add(changes[at], unsafe { V::load(source.add(place(row, at))) } * factor);
                }
                let (query, next_key) = (V::splat(query[row]), V::splat(next.decayed_key[row]));
                for at in 0..REGISTERS {
                    // SAFETY: see the type.
                    unsafe { values[at].store(tile.add(place(row, at))) };
                    outputs[at] = query.mul_add(values[at], outputs[at]);
                    predicted[at] = next_key.mul_add(values[at], predicted[at]);
                }
            }
            for at in 0..REGISTERS {
                outputs[at].write(&mut block[index].qkv[2][column + at * V::LANES..]);
            }
            source = tile;
        }
    }

    /// Prefetches the output of the chunk's token `token`, and the inputs of the one `ahead` of it. Rows are too far
    /// apart for the processor to do so.
    #[inline(always)]
    fn prefetch(&self, token: usize, ahead: usize) {
        for line in 0..self.gates.len / BLOCK {
            prefetch_far(self.output.at(self.first_row + token, line * BLOCK));
        }
        if token + ahead < self.chunk.rows() {
            for input in [self.qkv[0], self.qkv[1], self.qkv[2], self.betas, self.decays, self.gates] {
                let row = input.first.wrapping_add((token + ahead) * input.row_stride);
                // An input may start inside a line.
                for line in 0..=input.len / BLOCK {
                    prefetch_far(row.wrapping_add(line * BLOCK));
                }
            }
        }
    }

    #[inline(always)]
    fn write_outputs<V: Vector>(&self, first: usize, block: &mut [Token]) {
        let (Recurrence { op, vectors, .. }, value_dim) = (self.kernel, self.gates.len);
        let norm = Norm { weight: &vectors[op.norm.weight.0], epsilon: op.norm.epsilon };
        for token in &mut *block {
            norm.in_place::<V>(&mut token.qkv[2][..value_dim]);
        }
        for (index, token) in (first..).zip(block) {
            // The query's room is free now.
            let [gates, _, output] = &mut token.qkv;
            let output = &mut output[..value_dim];
            for (gate, input) in
                gates.chunks_exact_mut(V::LANES).zip(self.read(self.gates, index).chunks_exact(V::LANES))
            {
                V::read(input).write(gate);
            }
            activate::<V>(op.gate, gates, value_dim);
            for (x, gate) in output.chunks_exact_mut(V::LANES).zip(gates.chunks_exact(V::LANES)) {
                (V::read(x) * V::read(gate)).operand().write(x);
            }
            // SAFETY: see the type.
            unsafe { self.output.write(self.first_row + index, 0, output) };
        }
    }
}

/// Applies [`output_gate`](crate::reference::delta_rule::output_gate) to the first `len` of `values`, and perhaps to more.
#[inline(always)]
fn activate<V: Vector>(gate: OutputGate, values: &mut [f32; MAX_DIM], len: usize) {
    const REGISTERS: usize = 8;
    for values in values.chunks_exact_mut(REGISTERS * V::LANES).take(len.div_ceil(REGISTERS * V::LANES)) {
        let (one, mut exponents) = (V::splat(1.0), [V::splat(0.0); REGISTERS]);
        for (at, exponent) in exponents.iter_mut().enumerate() {
            *exponent = V::splat(EXP2_LIMIT).lesser(V::read(&values[at * V::LANES..]) * V::splat(-LOG2_E));
        }
        for (at, &power) in V::exp2_each(exponents).iter().enumerate() {
            let (values, sigmoid) = (&mut values[at * V::LANES..], one / (one + power));
            if gate == OutputGate::Silu { V::read(values) * sigmoid } else { sigmoid }.write(values);
        }
    }
}
