//! Loads, stores and atomics.

use super::run;
use crate::fault::{Result, ensure};
use crate::ptx::decoder::Decoder;
use crate::ptx::kernel::Action;
use crate::ptx::registers::{Address, LANES, Register, lanes, rows};
use crate::ptx::rounding::{Rounding, exact_sum, round};
use crate::ptx::shared::Access;
use crate::ptx::types::{Space, Type};

/// Memory here is sequentially consistent and has no caches, so these change nothing.
pub const ORDERINGS: &[&str] =
    &["weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc", "cta", "cluster", "gpu", "sys"];
#[rustfmt::skip]
pub const CACHE_HINTS: &[&str] = &[
    "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "L2::64B", "L2::128B", "L2::256B",
    "L1::evict_normal", "L1::evict_first", "L1::evict_last", "L1::no_allocate",
];

/// The space, type and number of elements of a load or a store.
fn shape(op: &mut Decoder) -> Result<(Space, Type, usize)> {
    op.ignore(ORDERINGS);
    op.ignore(CACHE_HINTS);
    let count = op.any(&["v2", "v4"]).map_or(1, |vector| if vector == "v2" { 2 } else { 4 });
    let ty = op.ty()?;
    ensure!((1..=16).contains(&(ty.bytes() * count)), InvalidPtx, "an access is of 1 to 16 bytes");
    Ok((op.space(), ty, count))
}

pub fn load(op: &mut Decoder) -> Result<Action> {
    let (space, ty, count) = shape(op)?;
    let (destinations, address) = (op.destinations(count)?, op.address(space, ty.bytes() * count)?);
    let build = [load_of::<1>, load_of::<2>, load_of::<4>, load_of::<8>, load_of::<16>];
    Ok(build[(ty.bytes() * count).ilog2() as usize](destinations, address, ty))
}

fn load_of<const LEN: usize>(destinations: Vec<Register>, address: Address, ty: Type) -> Action {
    let (width, bits) = (ty.width(), ty.bits() as usize);
    run(move |warp, spaces, mask| {
        let addresses = warp.addresses(address);
        // Every lane usually asks for the same parameter.
        let is_broadcast = address.space == Space::Param && addresses == [addresses[0]; LANES];
        let mut halves = [[0; LANES]; 2];
        for lane in lanes(if is_broadcast { 1 } else { mask }) {
            let start = spaces.locate(warp, lane, (address.space, addresses[lane]), LEN, Access::Read)?;
            let mut bytes = [0; 16];
            // SAFETY: `locate` vouches for `LEN` bytes, which is at most 16.
            unsafe { start.copy_to_nonoverlapping(bytes.as_mut_ptr(), LEN) };
            let value = u128::from_le_bytes(bytes);
            (halves[0][lane], halves[1][lane]) = (value as u64, (value >> 64) as u64);
        }
        if is_broadcast {
            halves = halves.map(|half| [half[0]; LANES]);
        }
        for (index, destination) in destinations.iter().enumerate() {
            let (half, shift) = (&halves[index * bits / 64], index * bits % 64);
            warp.set(*destination, &std::array::from_fn(|lane| width.extend(half[lane] >> shift)), mask);
        }
        Ok(())
    })
}

pub fn store(op: &mut Decoder) -> Result<Action> {
    let (space, ty, count) = shape(op)?;
    let (address, sources) = (op.address(space, ty.bytes() * count)?, op.sources(count, ty)?);
    let build = [store_of::<1>, store_of::<2>, store_of::<4>, store_of::<8>, store_of::<16>];
    Ok(build[(ty.bytes() * count).ilog2() as usize](sources, address, ty))
}

fn store_of<const LEN: usize>(sources: Vec<Register>, address: Address, ty: Type) -> Action {
    let (width, bits) = (ty.width(), ty.bits() as usize);
    run(move |warp, spaces, mask| {
        let mut halves = [[0; LANES]; 2];
        for (index, source) in sources.iter().enumerate() {
            for (packed, value) in halves[index * bits / 64].iter_mut().zip(warp.get(*source)) {
                *packed |= (value & width.mask) << (index * bits % 64);
            }
        }
        let addresses = warp.addresses(address);
        for lane in lanes(mask) {
            let bytes = (u128::from(halves[0][lane]) | (u128::from(halves[1][lane]) << 64)).to_le_bytes();
            let start =
                spaces.locate(warp, lane, (address.space, addresses[lane]), LEN, Access::Write(&bytes[..LEN]))?;
            // SAFETY: `locate` vouches for `LEN` writable bytes, which is at most 16.
            unsafe { start.copy_from_nonoverlapping(bytes.as_ptr(), LEN) };
        }
        Ok(())
    })
}

/// How an atomic or a `redux` combines two values of a type.
pub fn combination(op: &mut Decoder) -> Result<fn(Type, u64, u64) -> u64> {
    Ok(match op.one(&["add", "min", "max", "and", "or", "xor", "exch", "inc", "dec"])? {
        "add" => add,
        "min" => |ty, a, b| if ty.width().rank(a) < ty.width().rank(b) { a } else { b },
        "max" => |ty, a, b| if ty.width().rank(a) > ty.width().rank(b) { a } else { b },
        "and" => |_, a, b| a & b,
        "or" => |_, a, b| a | b,
        "xor" => |_, a, b| a ^ b,
        "exch" => |_, _, b| b,
        "inc" => |_, a, limit| if a >= limit { 0 } else { a + 1 },
        _ => |_, a, limit| if a == 0 || a > limit { limit } else { a - 1 },
    })
}

fn add(ty: Type, a: u64, b: u64) -> u64 {
    let Some(format) = ty.format() else { return a.wrapping_add(b) };
    let element = |shift: u32| {
        let (sum, residue) = exact_sum(format.value(a >> shift), format.value(b >> shift));
        round(format, Rounding::Nearest, sum, residue) << shift
    };
    (0..ty.bits()).step_by(format.bits() as usize).map(element).sum()
}

pub fn atomic(op: &mut Decoder) -> Result<Action> {
    op.ignore(ORDERINGS);
    op.ignore(&["noftz"]);
    let combine = if op.has("cas") { None } else { Some(combination(op)?) };
    let (space, ty) = (op.space(), op.ty()?);
    let destination = if op.opcode == "atom" { op.destination()? } else { Register::DISCARD };
    let (address, operand) = (op.address(space, ty.bytes())?, op.source(ty)?);
    let replacement = if combine.is_none() { op.source(ty)? } else { Register::narrow(rows::ZERO) };
    Ok(run(move |warp, spaces, mask| {
        let (addresses, operands, replacements) = (warp.addresses(address), warp.get(operand), warp.get(replacement));
        let mut previous = [0; LANES];
        for lane in lanes(mask) {
            let start = spaces.locate(warp, lane, (address.space, addresses[lane]), ty.bytes(), Access::Atomic)?;
            // SAFETY: `locate` vouches for that many writable bytes, and one lane runs at a time.
            let bytes = unsafe { std::slice::from_raw_parts_mut(start, ty.bytes()) };
            let old = bytes.iter().rev().fold(0, |value, byte| (value << 8) | u64::from(*byte));
            let operand = operands[lane] & ty.width().mask;
            let new = match combine {
                Some(combine) => combine(ty, old, operand),
                None if old == operand => replacements[lane],
                None => old,
            };
            bytes.copy_from_slice(&new.to_le_bytes()[..ty.bytes()]);
            previous[lane] = old;
        }
        warp.set(destination, &previous, mask);
        Ok(())
    }))
}
