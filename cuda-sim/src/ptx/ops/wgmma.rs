//! A warpgroup's asynchronous multiply. Each warp holds 16 of its 64 rows, in the fragments of `mma`.
//!
//! A race on B is an error. A race on A gives NaN in its own rows, since a kernel with fewer than 64 rows may let the
//! rest fall anywhere in shared memory.

use std::array::from_fn;

use super::tensor::{Tile, input_is_bf16, multiply_add, transpose, whole_warp, widen, words};
use crate::fault::{Result, ensure};
use crate::ptx::decoder::Decoder;
use crate::ptx::kernel::Action;
use crate::ptx::order::Thread;
use crate::ptx::products::{Product, RowSet, named_by};
use crate::ptx::registers::{ALL, LANES, Predicate, Register, Row, WARPGROUP, rows};
use crate::ptx::shared::{Access, SharedMemory};
use crate::ptx::spaces::Spaces;
use crate::ptx::syntax::Operand;
use crate::ptx::types::Type;
use crate::ptx::warp::Warp;
use crate::tensor_map::{CHUNK, swizzle};

type Warpgroup = [Warp; WARPGROUP];

/// Where a matrix lies in shared memory.
struct Descriptor {
    start: usize,
    leading_bytes: usize,
    stride_bytes: usize,
    swizzle_span: usize,
    is_k_major: bool,
}

impl Descriptor {
    fn read(group: &Warpgroup, register: Register, is_k_major: bool) -> Result<Self> {
        let bits = group[0].uniform(register, ALL)?;
        for warp in &group[1..] {
            ensure!(warp.uniform(register, ALL)? == bits, LaunchFailed, "the warps give different descriptors");
        }
        let (mode, base_offset) = (bits >> 62, (bits >> 49) & 7);
        ensure!(mode != 0 && base_offset == 0, NotSupported, "a base offset, or no swizzle, in {bits:#x}");
        let [start, leading_bytes, stride_bytes] = [0, 16, 32].map(|shift| ((bits >> shift) & 0x3fff) as usize * CHUNK);
        Ok(Self { start, leading_bytes, stride_bytes, swizzle_span: 256 >> mode, is_k_major })
    }

    /// The offsets of the lines of an 8x8 tile: the `across`th along M or N, and the `depth`th along K.
    fn tile(&self, across: usize, depth: usize) -> [usize; 8] {
        let (span, per_span) = (self.swizzle_span, self.swizzle_span / CHUNK);
        let corner = if self.is_k_major {
            across * self.stride_bytes + depth * CHUNK
        } else {
            across / per_span * self.leading_bytes + across % per_span * CHUNK + depth * self.stride_bytes
        };
        from_fn(|line| swizzle(self.start + corner + line * span, span))
    }
}

enum Left {
    Registers(Vec<Register>),
    SharedMemory { descriptor: Register, is_k_major: bool },
}

struct Multiply {
    accumulators: Vec<Register>,
    a: Left,
    b: Register,
    b_is_k_major: bool,
    adds: Predicate,
    is_bf16: bool,
}

pub fn decode(op: &mut Decoder) -> Result<Action> {
    op.needs_sm_90a()?;
    match op.one(&["mma_async", "fence", "commit_group", "wait_group"])? {
        "fence" => whole_warp(op, |warp, _| {
            warp.products.is_fenced = true;
            Ok(())
        }),
        "commit_group" => whole_warp(op, |warp, _| {
            warp.products.committed += 1;
            Ok(())
        }),
        "wait_group" => {
            op.all(&["sync", "aligned"])?;
            let spared = op.literal()? as u32;
            Ok(Action::Warpgroup(Box::new(move |group, spaces| {
                let cores = spaces.shared.order.tensor_cores(group[0].index);
                group.iter_mut().try_for_each(|warp| finish(warp, spared, cores, &mut spaces.shared))
            })))
        }
        _ => {
            let multiply = Multiply::decode(op)?;
            Ok(Action::Warpgroup(Box::new(move |group, spaces| multiply.issue(group, spaces))))
        }
    }
}

/// Registers are not modelled, so only its form is checked.
pub fn set_max_registers(op: &mut Decoder) -> Result<Action> {
    op.needs_sm_90a()?;
    op.one(&["inc", "dec"])?;
    op.all(&["sync", "aligned", "u32"])?;
    let count = op.literal()?;
    ensure!(
        (24..=256).contains(&count) && count.is_multiple_of(8),
        InvalidPtx,
        "a thread cannot have {count} registers"
    );
    Ok(Action::Warpgroup(Box::new(|_, _| Ok(()))))
}

impl Multiply {
    fn decode(op: &mut Decoder) -> Result<Self> {
        op.all(&["sync", "aligned", "f32"])?;
        let columns = op.take(|shape| shape.strip_prefix("m64n")?.strip_suffix("k16")?.parse::<usize>().ok());
        let columns = columns.filter(|n| (8..=256).contains(n) && n.is_multiple_of(8)).ok_or_else(|| op.unknown())?;
        let (is_bf16, accumulators) = (input_is_bf16(op)?, op.destinations(columns / 2)?);
        op.builder.kernel.accumulators.extend(accumulators.iter().map(|register| register.low));
        let is_in_registers = matches!(op.remaining().first(), Some(Operand::List(_)));
        let a = op.sources(if is_in_registers { 4 } else { 1 }, Type::U64)?;
        let (b, adds) = (op.source(Type::U64)?, op.predicate()?);
        ensure!([op.literal()?, op.literal()?] == [1, 1], InvalidPtx, "negating A or B is not supported");
        let a = match is_in_registers {
            true => Left::Registers(a),
            false => Left::SharedMemory { descriptor: a[0], is_k_major: op.literal()? == 0 },
        };
        Ok(Self { accumulators, a, b, b_is_k_major: op.literal()? == 0, adds, is_bf16 })
    }

    fn issue(&self, group: &mut Warpgroup, spaces: &mut Spaces) -> Result {
        ensure!(group.iter().all(|warp| warp.products.is_fenced), LaunchFailed, "no wgmma.fence comes before it");
        let adds = group[0].test(self.adds);
        let agrees = matches!(adds, 0 | ALL) && group.iter().all(|warp| warp.test(self.adds) == adds);
        ensure!(agrees, LaunchFailed, "the threads disagree on whether to add to the accumulators");
        let cores = spaces.shared.order.issue(group[0].index..group[0].index + WARPGROUP);
        let b = self.load_b(&Descriptor::read(group, self.b, self.b_is_k_major)?, cores, spaces)?;
        for index in 0..WARPGROUP {
            let mut a_chunks = Vec::new();
            let a = match &self.a {
                Left::Registers(a) => from_fn(|tile| *group[index].row(a[tile].low)),
                &Left::SharedMemory { descriptor, is_k_major } => {
                    let descriptor = Descriptor::read(group, descriptor, is_k_major)?;
                    load_a(&descriptor, index, cores, &spaces.shared, &mut a_chunks)?
                }
            };
            let warp = &mut group[index];
            let register = |index: usize| warp.row(if adds == ALL { self.accumulators[index].low } else { rows::ZERO });
            let a: [[Tile; 2]; 2] = from_fn(|half| from_fn(|depth| widen(&a[half + 2 * depth], self.is_bf16)));
            let mut results = Vec::with_capacity(self.accumulators.len());
            for (b, a) in b.iter().flat_map(|b| a.iter().map(move |a| (b, a))) {
                let sums = from_fn(|pair| warp.products.resolve(register(results.len() + pair)));
                results.extend(multiply_add(a, b, sums));
            }
            let (continues, time) = (named_by(register(0)).map(|(serial, _)| serial), spaces.shared.order.now);
            let product = Product { results, time, a_chunks, continues, spoiled: 0, group: warp.products.committed };
            for (accumulator, placeholder) in self.accumulators.iter().zip(warp.products.push(product)) {
                warp.row_mut(accumulator.low).fill(placeholder);
            }
        }
        Ok(())
    }

    /// Two tiles of `[k][column]` for each eight columns.
    fn load_b(&self, descriptor: &Descriptor, cores: Thread, spaces: &mut Spaces) -> Result<Vec<[Tile; 2]>> {
        let mut tile = |across, depth| {
            let mut fragment = [0; LANES];
            for (line, offset) in fragment.as_chunks_mut().0.iter_mut().zip(descriptor.tile(across, depth)) {
                let place = spaces.shared.own(offset as u64);
                *line = words(spaces.shared.touch(place, CHUNK, Access::Multiply, cores, spaces.step)?);
            }
            Result::Ok(widen(&if descriptor.is_k_major { transpose(&fragment) } else { fragment }, self.is_bf16))
        };
        (0..self.accumulators.len() / 4).map(|across| Ok([tile(across, 0)?, tile(across, 1)?])).collect()
    }
}

/// The fragments that a warp would hold if A were in registers.
fn load_a(
    descriptor: &Descriptor,
    warp: usize,
    cores: Thread,
    shared: &SharedMemory,
    chunks: &mut Vec<(usize, RowSet)>,
) -> Result<[Row; 4]> {
    let mut fragments = [[!0; LANES]; 4];
    for (index, fragment) in fragments.iter_mut().enumerate() {
        let (half, depth) = (index % 2, index / 2);
        for (line, offset) in descriptor.tile(2 * warp + half, depth).into_iter().enumerate() {
            if let Some(bytes) = shared.peek(shared.own(offset as u64), CHUNK, cores)? {
                fragment.as_chunks_mut().0[line] = words(bytes);
                let rows: RowSet = if descriptor.is_k_major { 1 << line } else { 0xff };
                chunks.push((offset, rows << (8 * half)));
            }
        }
        if !descriptor.is_k_major {
            *fragment = transpose(fragment);
        }
    }
    Ok(fragments)
}

/// Gives a warp the results of every committed group but the newest `spared`, and nothing more.
fn finish(warp: &mut Warp, spared: u32, cores: usize, shared: &mut SharedMemory) -> Result {
    let mut finished = Vec::new();
    while let Some((serial, mut product)) = warp.products.pop(spared) {
        let mut spoiled = product.spoiled;
        for &(offset, rows) in &product.a_chunks {
            if shared.is_written_since(shared.own(offset as u64), CHUNK, product.time)? {
                spoiled |= rows;
            }
        }
        warp.products.spoil(serial, &mut product, spoiled);
        shared.order.learn(warp.index, cores, product.time + 1);
        finished.push((serial, product));
    }
    for &row in warp.accumulators.clone().iter() {
        let result = |(serial, index)| finished.iter().find(|(own, _)| *own == serial)?.1.results.get(index);
        if let Some(result) = named_by(warp.row(row)).and_then::<&Row, _>(result) {
            *warp.row_mut(row) = *result;
        }
    }
    Ok(())
}
