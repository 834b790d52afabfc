//! Integer arithmetic.

use super::{any_width, costly, narrow, pure, wide};
use crate::fault::Result;
use crate::ptx::decoder::Decoder;
use crate::ptx::kernel::Action;
use crate::ptx::registers::{LANES, Register, rows};
use crate::ptx::types::{Type, Width};

pub fn decode(op: &mut Decoder) -> Result<Action> {
    let ty = op.ty()?;
    let width = ty.width();
    let sets_carry = op.has("cc");
    if sets_carry || matches!(op.opcode, "addc" | "subc" | "madc") {
        return with_carry(op, ty, sets_carry);
    }
    let (sign, is_word) = (width.sign as u32, ty.bits() == 32);
    Ok(match op.opcode {
        "add" => any_width!(op, ty, |[a, b]| a.wrapping_add(b)),
        "sub" => any_width!(op, ty, |[a, b]| a.wrapping_sub(b)),
        "neg" => any_width!(op, ty, |[a]| a.wrapping_neg()),
        "abs" => wide(op.operands(ty)?, move |[a]| (width.extend(a) as i64).unsigned_abs()),
        "min" if is_word => narrow(op.operands(ty)?, move |[a, b]| (a ^ sign).min(b ^ sign) ^ sign),
        "max" if is_word => narrow(op.operands(ty)?, move |[a, b]| (a ^ sign).max(b ^ sign) ^ sign),
        "min" => wide(op.operands(ty)?, move |[a, b]| if width.rank(a) < width.rank(b) { a } else { b }),
        "max" => wide(op.operands(ty)?, move |[a, b]| if width.rank(a) > width.rank(b) { a } else { b }),
        "div" => costly(op.operands(ty)?, move |[a, b]| divide(width, a, b).0),
        "rem" => costly(op.operands(ty)?, move |[a, b]| divide(width, a, b).1),
        _ => multiply(op, ty)?,
    })
}

/// Division by zero does not trap on a GPU: its result is unspecified, and here all ones.
fn divide(width: Width, a: u64, b: u64) -> (u64, u64) {
    match (width.extend(a), width.extend(b)) {
        (_, 0) => (!0, !0),
        (a, b) if width.sign == 0 => (a / b, a % b),
        (a, b) => ((a as i64).wrapping_div(b as i64) as u64, (a as i64).wrapping_rem(b as i64) as u64),
    }
}

fn high_half(ty: Type, a: u64, b: u64) -> u64 {
    (ty.width().value(a).wrapping_mul(ty.width().value(b)) >> ty.bits()) as u64
}

/// `mul` as a `mad` that adds zero.
fn product_operands(op: &mut Decoder, ty: Type) -> Result<(Register, [Register; 3])> {
    let (destination, [a, b]) = op.operands(ty)?;
    Ok((destination, [a, b, if op.opcode == "mul" { op.builder.constant(0) } else { op.source(ty)? }]))
}

fn multiply(op: &mut Decoder, ty: Type) -> Result<Action> {
    let (half, operands, width) = (op.one(&["lo", "hi", "wide"])?, product_operands(op, ty)?, ty.width());
    Ok(match half {
        "hi" => costly(operands, move |[a, b, c]| high_half(ty, a, b).wrapping_add(c)),
        "lo" if ty.bits() <= 32 => narrow(operands, |[a, b, c]| a.wrapping_mul(b).wrapping_add(c)),
        _ => wide(operands, move |[a, b, c]| width.extend(a).wrapping_mul(width.extend(b)).wrapping_add(c)),
    })
}

/// The steps of multi-word arithmetic, which pass a carry or a borrow along.
fn with_carry(op: &mut Decoder, ty: Type, sets_carry: bool) -> Result<Action> {
    let (takes_carry, subtracts) = (op.opcode.ends_with('c'), op.opcode.starts_with("sub"));
    let (high, (destination, sources)) = match op.opcode {
        "mad" | "madc" => (op.one(&["lo", "hi"])? == "hi", op.operands(ty)?),
        "add" | "addc" | "sub" | "subc" => {
            let (destination, [a, b]) = op.operands(ty)?;
            (false, (destination, [a, op.builder.constant(1), b]))
        }
        _ => return Err(op.unknown()),
    };
    Ok(pure(move |warp, mask| {
        let [a, b, c] = sources.map(|source| warp.get(source));
        let (mut values, mut carries) = ([0; LANES], *warp.row(if takes_carry { rows::CARRY } else { rows::ZERO }));
        for lane in 0..LANES {
            let product = if high { high_half(ty, a[lane], b[lane]) } else { a[lane].wrapping_mul(b[lane]) };
            let [first, second] = [product, c[lane]].map(|term| i128::from(term & ty.width().mask));
            let second = second + i128::from(carries[lane] & 1);
            let total = if subtracts { first - second } else { first + second };
            (values[lane], carries[lane]) = (total as u64, (total >> ty.bits()) as u32 & 1);
        }
        warp.set(destination, &values, mask);
        warp.set_row(if sets_carry { rows::CARRY } else { rows::DISCARD }, &carries, mask);
    }))
}
