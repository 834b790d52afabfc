//! The tensor-core pipeline: `cp.async` into shared memory, `ldmatrix` into fragments, and `mma`.
//!
//! In a fragment, lane `4g + t` holds elements `2t` and `2t + 1` of line `g` of an 8x8 tile.

use std::array::from_fn;

use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

use super::access::CACHE_HINTS;
use super::{pure, run};
use crate::fault::{Result, ensure};
use crate::ptx::decoder::Decoder;
use crate::ptx::kernel::Action;
use crate::ptx::order::Thread;
use crate::ptx::registers::{ALL, LANES, Row, lanes};
use crate::ptx::shared::Access;
use crate::ptx::spaces::{Spaces, check_alignment};
use crate::ptx::types::{Space, Type};
use crate::ptx::warp::{PendingCopy, Warp};

pub fn copy_async(op: &mut Decoder) -> Result<Action> {
    op.all(&["async"])?;
    if op.has("bulk") {
        return super::tma::decode(op);
    }
    match op.any(&["commit_group", "wait_group", "wait_all"]) {
        Some("commit_group") => Ok(pure(|warp, mask| lanes(mask).for_each(|lane| warp.copies[lane].committed += 1))),
        Some("wait_group") => Ok(wait(0, op.literal()? as u32)),
        Some(_) => Ok(wait(1, 0)),
        None => start_copy(op),
    }
}

/// Commits `commits` groups, then completes every committed group but the newest `spared`, and nothing more.
fn wait(commits: u32, spared: u32) -> Action {
    run(move |warp, spaces, mask| {
        for lane in lanes(mask) {
            let (thread, queue) = (Thread::new(warp.index, lane), &mut warp.copies[lane]);
            queue.committed += commits;
            let committed = queue.committed;
            while let Some(copy) = queue.pending.pop_front_if(|copy| copy.group + spared < committed) {
                let offset = copy.offset as usize;
                // The usual length gets a copy of constant size, which is faster.
                match copy.len {
                    16 => spaces.shared.land(offset, &copy.data, thread, copy.step),
                    len => spaces.shared.land(offset, &copy.data[..len as usize], thread, copy.step),
                }
            }
        }
        Ok(())
    })
}

fn start_copy(op: &mut Decoder) -> Result<Action> {
    let bypasses_l1 = op.one(&["ca", "cg"])? == "cg";
    op.ignore(CACHE_HINTS);
    ensure!(
        [op.space(), op.space()] == [Space::Shared, Space::Global],
        InvalidPtx,
        "cp.async is from global to shared"
    );
    let (to, from, len) = (op.address(Space::Shared, 16)?, op.address(Space::Global, 16)?, op.literal()? as usize);
    ensure!(len == 16 || (!bypasses_l1 && matches!(len, 4 | 8)), InvalidPtx, "this cp.async cannot copy {len} bytes");
    op.builder.kernel.shared_granule = op.builder.kernel.shared_granule.min(len);
    let source_len = if op.remaining().is_empty() { op.builder.constant(len as u64) } else { op.source(Type::U32)? };
    Ok(run(move |warp, spaces, mask| {
        let (targets, sources, step) = (warp.addresses(to), warp.addresses(from), spaces.step);
        for lane in lanes(mask) {
            spaces.locate(warp, lane, (Space::Shared, targets[lane]), len, Access::Reserve)?;
            let read = warp.row(source_len.low)[lane] as usize;
            ensure!(read <= len, LaunchFailed, "a source of {read} bytes for a copy of {len}");
            check_alignment(sources[lane], len)?;
            let queue = &mut warp.copies[lane];
            let (offset, group) = (targets[lane] as u32, queue.committed);
            let copy = queue.pending.push_back_mut(PendingCopy { data: [0; 16], offset, len: len as u32, group, step });
            if read > 0 {
                // SAFETY: `global` vouches for `read` bytes, which is at most 16.
                let source = unsafe { std::slice::from_raw_parts(spaces.global(sources[lane], read, false)?, read) };
                match source.try_into() {
                    Ok(whole) => copy.data = whole,
                    Err(_) => copy.data[..read].copy_from_slice(source),
                }
            }
        }
        Ok(())
    }))
}

/// A `.sync.aligned` instruction, which all 32 lanes must run at once.
pub fn whole_warp(
    op: &mut Decoder,
    body: impl Fn(&mut Warp, &mut Spaces) -> Result + Send + Sync + 'static,
) -> Result<Action> {
    op.all(&["sync", "aligned"])?;
    Ok(Action::Together(
        op.builder.constant(ALL.into()),
        Box::new(move |warp, spaces, mask| {
            ensure!(mask == ALL, LaunchFailed, "it needs the whole warp, and only lanes {mask:#x} run it");
            body(warp, spaces)
        }),
    ))
}

pub fn load_matrix(op: &mut Decoder) -> Result<Action> {
    op.all(&["m8n8", "b16"])?;
    let count = usize::from(op.one(&["x1", "x2", "x4"])?.as_bytes()[1] - b'0');
    let (transposes, space) = (op.has("trans"), op.space());
    let (destinations, address) = (op.destinations(count)?, op.address(space, 16)?);
    let window = if address.space == Space::Generic { Space::Shared.window() } else { 0 };
    whole_warp(op, move |warp, spaces| {
        let (addresses, thread) = (warp.addresses(address), Thread::whole(warp.index));
        for (destination, lines) in destinations.iter().zip(addresses.chunks_exact(8)) {
            let mut tile = [0; LANES];
            for (line, address) in tile.as_chunks_mut().0.iter_mut().zip(lines) {
                check_alignment(*address, 16)?;
                let place = spaces.shared.own(address.wrapping_sub(window));
                *line = words(spaces.shared.touch(place, 16, Access::Read, thread, spaces.step)?);
            }
            *warp.row_mut(destination.low) = if transposes { transpose(&tile) } else { tile };
        }
        Ok(())
    })
}

/// A tile's line of 16 bytes.
#[inline(always)]
pub fn words(bytes: &[u8]) -> [u32; 4] {
    from_fn(|index| u32::from_le_bytes(bytes.as_chunks().0[index]))
}

#[inline(always)]
pub fn transpose(tile: &Row) -> Row {
    let element = |line: usize, place: usize| (tile[4 * line + place / 2] >> (16 * (place % 2))) & 0xffff;
    let mut transposed = [0; LANES];
    for line in 0..8 {
        for pair in 0..4 {
            transposed[4 * line + pair] = element(2 * pair, line) | (element(2 * pair + 1, line) << 16);
        }
    }
    transposed
}

/// An 8x8 tile, line by line.
pub type Tile = [f32; 64];

#[inline(always)]
pub fn widen(fragment: &Row, is_bf16: bool) -> Tile {
    // SAFETY: the sizes agree, and any bits are a `u16`. On a little-endian host the low half comes first.
    let halves: [u16; 64] = unsafe { std::mem::transmute(*fragment) };
    let mut tile = [0.0; 64];
    if is_bf16 {
        tile.iter_mut().zip(halves).for_each(|(value, half)| *value = f32::from_bits(u32::from(half) << 16));
    } else {
        halves.reinterpret_cast::<half::f16>().convert_to_f32_slice(&mut tile);
    }
    tile
}

/// `sums += a * b`, with `a` as `[row][k]` and `b` as `[k][column]`. Products of 16-bit floats are exact in `f32`.
#[inline(never)]
fn accumulate(sums: &mut Tile, a: &Tile, b: &Tile) {
    for (sums, a) in sums.as_chunks_mut::<8>().0.iter_mut().zip(a.as_chunks::<8>().0) {
        // Without this the compiler vectorises across rows, and spends its time on shuffles.
        std::hint::black_box(());
        let mut row = *sums;
        for (a, b) in a.iter().zip(b.as_chunks::<8>().0) {
            row = from_fn(|column| row[column] + a * b[column]);
        }
        *sums = row;
    }
}

/// Adds a product of depth 16 to an 8x8 tile, whose even and odd columns are in two registers.
#[inline(always)]
pub fn multiply_add(a: &[Tile; 2], b: &[Tile; 2], registers: [&Row; 2]) -> [Row; 2] {
    let (mut sums, mut results) = ([0.0; 64], [[0; LANES]; 2]);
    a.iter().zip(b).for_each(|(a, b)| accumulate(&mut sums, a, b));
    for lane in 0..LANES {
        results[0][lane] = (f32::from_bits(registers[0][lane]) + sums[2 * lane]).to_bits();
        results[1][lane] = (f32::from_bits(registers[1][lane]) + sums[2 * lane + 1]).to_bits();
    }
    results
}

pub fn input_is_bf16(op: &mut Decoder) -> Result<bool> {
    let input = op.one(&["bf16", "f16"])?;
    op.all(&[input]).map(|()| input == "bf16")
}

pub fn multiply(op: &mut Decoder) -> Result<Action> {
    op.all(&["m16n8k16", "row", "col", "f32", "f32"])?;
    let is_bf16 = input_is_bf16(op)?;
    let (d, a, b, c) =
        (op.destinations(4)?, op.sources(4, Type::U32)?, op.sources(2, Type::U32)?, op.sources(4, Type::F32)?);
    whole_warp(op, move |warp, _| {
        // B's lines are its columns.
        let b: [Tile; 2] = from_fn(|depth| widen(&transpose(warp.row(b[depth].low)), is_bf16));
        let mut results = [[[0; LANES]; 2]; 2];
        for (half, results) in results.iter_mut().enumerate() {
            let a = [widen(warp.row(a[half].low), is_bf16), widen(warp.row(a[half + 2].low), is_bf16)];
            *results = multiply_add(&a, &b, [warp.row(c[2 * half].low), warp.row(c[2 * half + 1].low)]);
        }
        d.iter().zip(results.as_flattened()).for_each(|(destination, result)| *warp.row_mut(destination.low) = *result);
        Ok(())
    })
}
