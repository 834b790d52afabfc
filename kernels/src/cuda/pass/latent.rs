//! Launches the operations of latent and sparse attention. The launches depend only on the number of rows.

use std::f32::consts::LOG2_E;

use baton_program::{CachedKey, HeadLinear, IndexTopK, LatentAttend, LatentStore, RotateHeads, Rotation};

use super::Pass;
use crate::cuda::driver::{Address, Kernel, Parameter, Result};
use crate::cuda::latent::{Latent, MOST_SPLIT_TILES, Readers, SPLITS, TILE_HEADS, TILE_ROWS};
use crate::cuda::matmul::{Epilogue, Gemm, Job};
use crate::cuda::plan::Section;
use crate::cuda::weights::ROW_MULTIPLE;

/// Keys that a block of `score_keys` takes at a time, and how many of its blocks an SM should get.
const SCORED_KEYS: usize = 64;
const SCORING_BLOCKS_PER_SM: usize = 8;
/// Twice as many blocks of `attend` as an SM holds, so that long rows and short ones even out.
const ATTENDING_BLOCKS_PER_SM: usize = 4;

/// `Layer` in keys.cuh.
#[repr(C)]
struct Layer {
    plan: Address,
    first_tile: Address,
    section: u32,
    page_bytes: u32,
}

/// `PartialRope` in heads.cuh.
#[repr(C)]
struct PartialRope {
    frequencies: Address,
    pairs: u32,
    first: u32,
    is_interleaved: u32,
    scale: f32,
}

/// `Arguments` in latent.cu.
#[repr(C)]
struct AttendArguments {
    layer: Layer,
    absorbed: Address,
    queries: Address,
    selection: Address,
    output: Address,
    partials: Address,
    query_units: u32,
    selection_pitch: u32,
    scale: f32,
    unused: u32,
}

/// `Arguments` in index.cu.
#[repr(C)]
struct IndexArguments {
    layer: Layer,
    queries: Address,
    weights: Address,
    orders: Address,
    selection: Address,
    first_row: u32,
    weight_pitch: u32,
    order_pitch: u32,
    selection_pitch: u32,
    top_k: u32,
    unused: u32,
}

impl Parameter for Layer {}
impl Parameter for PartialRope {}
impl Parameter for AttendArguments {}
impl Parameter for IndexArguments {}

impl Pass<'_> {
    pub(super) fn rotate_heads(&self, &RotateHeads { buffer, heads, rotation }: &RotateHeads) -> Result<()> {
        let [heads, head_dim] = [heads, self.loaded.buffers.width(buffer) / heads].map(|x| x as u32);
        let (values, rope) = (self.address(buffer), self.partial_rope(Some(rotation)));
        self.latent().rotate_heads.launch(self.stream, (self.rows, 1), [&self.plan, &values, &heads, &head_dim, &rope])
    }

    pub(super) fn head_linear(&self, &HeadLinear { input, first, heads, output }: &HeadLinear) -> Result<()> {
        let (head_linear, matrix) = (&self.latent().head_linear, &self.weights.matrices[first.0]);
        let addresses = self.weights.addresses.as_ref().expect("a set has them for a program that has this operation");
        let (from, to, matrices) = (self.address(input), self.output(output), addresses.address().plus(8 * first.0));
        let width = self.loaded.buffers.width(input);
        if let Some(packing) = matrix.packing() {
            let job = Job {
                matrices,
                heads: heads as u32,
                input_pitch: width as u32,
                head_input_pitch: (width / heads) as u32,
                output_pitch: (heads * matrix.outputs) as u32,
                head_output_pitch: matrix.outputs as u32,
                ..Job::new(&Gemm { matrix, rows: self.rows, input: from, output: to, epilogue: Epilogue::Bf16 })
            };
            return self.weights.kernels.quantized.of(packing).multiply(self.stream, job);
        }
        let [head_units, input_units, output_units] =
            [width / heads, matrix.inputs, matrix.outputs].map(|x| (x / ROW_MULTIPLE) as u32);
        head_linear.launch(
            self.stream,
            (self.rows.div_ceil(TILE_ROWS), heads),
            [&from, &head_units, &matrices, &input_units, &output_units, &(self.rows as u32), &to],
        )
    }

    pub(super) fn latent_store(&self, op: &LatentStore) -> Result<()> {
        for CachedKey { group, first, norm, bias, rotation, pool_bias } in op.keys() {
            let ((store, readers), layer) = (self.group_kernels(group), self.key_layer(group, op.layer));
            let (input, pitch) = (self.address(op.input).plus(2 * first), self.loaded.buffers.width(op.input) as u32);
            let ((weight, epsilon), bias, rope) =
                (self.norm(Some(norm)), self.vector(bias), self.partial_rope(rotation));
            store.launch(self.stream, (self.rows, 1), [&layer, &input, &pitch, &weight, &bias, &epsilon, &rope])?;
            if let (Readers::IndexKeys { pool, .. }, Some(_)) = (readers, pool_bias) {
                pool.launch(self.stream, (self.rows, 1), [&layer, &self.vector(pool_bias)])?;
            }
        }
        Ok(())
    }

    pub(super) fn index_top_k(&self, op: &IndexTopK) -> Result<()> {
        let Readers::IndexKeys { score, select, orders, slab_rows, most_keys, .. } = &self.group_kernels(op.group).1
        else {
            unreachable!("the program was checked")
        };
        let width = |buffer| self.loaded.buffers.width(buffer) as u32;
        for first in (0..self.rows).step_by(*slab_rows) {
            let arguments = IndexArguments {
                layer: self.key_layer(op.group, op.layer),
                queries: self.address(op.queries),
                weights: self.address(op.weights).plus(2 * op.first_weight),
                orders: orders.address(),
                selection: self.address(op.output),
                first_row: first as u32,
                weight_pitch: width(op.weights),
                order_pitch: *most_keys as u32,
                selection_pitch: width(op.output),
                top_k: op.top_k as u32,
                unused: 0,
            };
            let rows = (self.rows - first).min(*slab_rows);
            let blocks = (SCORING_BLOCKS_PER_SM * self.stream.context.multiprocessors).div_ceil(rows);
            score.launch(self.stream, (rows, blocks.min(most_keys.div_ceil(SCORED_KEYS))), [&arguments])?;
            select.launch(self.stream, (rows, 1), [&arguments])?;
        }
        Ok(())
    }

    pub(super) fn latent_attend(&self, op: &LatentAttend) -> Result<()> {
        let Readers::Latents { attend, merge, groups, partials } = &self.group_kernels(op.group).1 else {
            unreachable!("the program was checked")
        };
        let (heads, buffers) = (self.loaded.program.caches[op.group].query_heads, &self.loaded.buffers);
        let arguments = AttendArguments {
            layer: self.key_layer(op.group, op.layer),
            absorbed: self.address(op.absorbed),
            queries: self.address(op.queries),
            selection: op.selection.map_or(Address::NULL, |selection| self.address(selection)),
            output: self.address(op.output),
            partials: partials.address(),
            query_units: (buffers.width(op.queries) / heads / ROW_MULTIPLE) as u32,
            selection_pitch: op.selection.map_or(0, |selection| buffers.width(selection) as u32),
            scale: op.scale * LOG2_E,
            unused: 0,
        };
        let tiles = self.rows * heads.div_ceil(TILE_HEADS);
        if tiles > MOST_SPLIT_TILES {
            return attend.launch(self.stream, (tiles, 1), [&arguments]);
        }
        let blocks = (ATTENDING_BLOCKS_PER_SM * self.stream.context.multiprocessors).div_ceil(tiles);
        attend.launch(self.stream, (tiles, blocks.clamp(2, SPLITS)), [&arguments])?;
        merge.launch(self.stream, (tiles, *groups), [&arguments])
    }

    fn latent(&self) -> &Latent {
        self.loaded.latent.as_ref().expect("the program has latents")
    }

    fn group_kernels(&self, group: usize) -> &(Kernel, Readers) {
        self.latent().groups[group].as_ref().expect("the program was checked")
    }

    fn key_layer(&self, group: usize, layer: u32) -> Layer {
        let (layer, section) = (self.pages.layer(group, layer), Section::PageTables(group).index());
        Layer {
            plan: self.plan,
            first_tile: layer.address(),
            section,
            page_bytes: layer.group.layout.page_bytes() as u32,
        }
    }

    /// With no rotation, it has no pairs.
    fn partial_rope(&self, rotation: Option<Rotation>) -> PartialRope {
        let Some(Rotation { rope: id, first }) = rotation else {
            return PartialRope { frequencies: Address::NULL, pairs: 0, first: 0, is_interleaved: 0, scale: 1.0 };
        };
        let (rope, frequencies) = (&self.loaded.program.ropes[id.0], self.loaded.ropes[id.0].address());
        let (pairs, is_interleaved) = (rope.frequencies.len() as u32, rope.is_interleaved.into());
        PartialRope { frequencies, pairs, first: first as u32, is_interleaved, scale: rope.scale }
    }
}
