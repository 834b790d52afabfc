//! Instructions that make or use predicates.

use std::array::from_fn;

use super::pure;
use crate::fault::Result;
use crate::ptx::decoder::Decoder;
use crate::ptx::kernel::Action;
use crate::ptx::registers::{ALL, LANES, Mask, Predicate, Register, mask_where, rows};
use crate::ptx::rounding::flush;
use crate::ptx::types::{Format, Type};
use crate::ptx::warp::Warp;

/// Whether a comparison holds when its operands are less, equal, greater and unordered.
const COMPARISONS: [(&str, [u8; 4]); 18] = [
    ("eq", [0, 1, 0, 0]),
    ("ne", [1, 0, 1, 0]),
    ("lt", [1, 0, 0, 0]),
    ("le", [1, 1, 0, 0]),
    ("gt", [0, 0, 1, 0]),
    ("ge", [0, 1, 1, 0]),
    ("lo", [1, 0, 0, 0]),
    ("ls", [1, 1, 0, 0]),
    ("hi", [0, 0, 1, 0]),
    ("hs", [0, 1, 1, 0]),
    ("equ", [0, 1, 0, 1]),
    ("neu", [1, 0, 1, 1]),
    ("ltu", [1, 0, 0, 1]),
    ("leu", [1, 1, 0, 1]),
    ("gtu", [0, 0, 1, 1]),
    ("geu", [0, 1, 1, 1]),
    ("num", [1, 1, 1, 0]),
    ("nan", [0, 0, 0, 1]),
];

fn connective(name: &str) -> fn(Mask, Mask) -> Mask {
    match name {
        "and" => |a, b| a & b,
        "or" => |a, b| a | b,
        _ => |a, b| a ^ b,
    }
}

pub fn logic(op: &mut Decoder) -> Result<Action> {
    op.ty()?;
    let (destination, a, combine) = (op.destination()?, op.predicate()?, connective(op.opcode));
    let b = match op.opcode {
        "mov" => Predicate { row: rows::ZERO, flip: 0 },
        "not" => Predicate { row: rows::ZERO, flip: ALL },
        _ => op.predicate()?,
    };
    Ok(pure(move |warp, mask| warp.set_predicate(destination, combine(warp.test(a), warp.test(b)), mask)))
}

/// The lanes that are less, equal and greater.
#[inline(always)]
fn order<R: Copy, T: PartialOrd>(a: &[R; LANES], b: &[R; LANES], read: impl Fn(R) -> T) -> [Mask; 3] {
    [
        mask_where(|lane| read(a[lane]) < read(b[lane])),
        mask_where(|lane| read(a[lane]) == read(b[lane])),
        mask_where(|lane| read(a[lane]) > read(b[lane])),
    ]
}

fn order_of(warp: &Warp, [a, b]: [Register; 2], ty: Type, flushes: bool) -> [Mask; 3] {
    let width = ty.width();
    match ty {
        Type::Signed(32) | Type::U32 => order(warp.row(a.low), warp.row(b.low), |word| word ^ width.sign as u32),
        Type::F32 if !flushes => order(warp.row(a.low), warp.row(b.low), f32::from_bits),
        Type::Float(format) => {
            order(&warp.get(a), &warp.get(b), |raw| format.value(if flushes { flush(format, raw) } else { raw }))
        }
        _ => order(&warp.get(a), &warp.get(b), |raw| width.rank(raw)),
    }
}

pub fn set_predicate(op: &mut Decoder) -> Result<Action> {
    let holds = COMPARISONS.iter().find(|(name, _)| op.has(name)).ok_or_else(|| op.unknown())?.1;
    let holds = holds.map(|holds| Mask::from(holds).wrapping_neg());
    if matches!(op.peek_type(), Some(Type::Packed(_))) {
        return Err(op.unknown());
    }
    let (ty, flushes) = (op.ty()?, op.has("ftz"));
    let ([result, inverse], pair) = (op.destination_pair()?, [op.source(ty)?, op.source(ty)?]);
    let (combine, other) = match op.any(&["and", "or", "xor"]) {
        Some(name) => (connective(name), op.predicate()?),
        None => (connective("or"), Predicate { row: rows::ZERO, flip: 0 }),
    };
    Ok(pure(move |warp, mask| {
        let [less, equal, greater] = order_of(warp, pair, ty, flushes);
        let truth =
            (less & holds[0]) | (equal & holds[1]) | (greater & holds[2]) | (!(less | equal | greater) & holds[3]);
        let other = warp.test(other);
        warp.set_predicate(result, combine(truth, other), mask);
        warp.set_predicate(inverse, combine(!truth, other), mask);
    }))
}

pub fn select(op: &mut Decoder) -> Result<Action> {
    let ty = op.ty()?;
    let ((destination, [a, b]), condition) = (op.operands(ty)?, op.predicate()?);
    let halves = [[destination.low, a.low, b.low], [destination.high, a.high, b.high]];
    let count = if ty.bits() == 64 { 2 } else { 1 };
    Ok(pure(move |warp, mask| {
        let chosen = warp.test(condition);
        for &[destination, a, b] in &halves[..count] {
            let (a, b) = (warp.row(a), warp.row(b));
            let values = from_fn(|lane| b[lane] ^ ((a[lane] ^ b[lane]) & ((chosen >> lane) & 1).wrapping_neg()));
            warp.set_row(destination, &values, mask);
        }
    }))
}

pub fn classify(op: &mut Decoder) -> Result<Action> {
    let test: fn(f64) -> bool = match op.one(&["finite", "infinite", "number", "notanumber"])? {
        "finite" => f64::is_finite,
        "infinite" => f64::is_infinite,
        "number" => |value| !value.is_nan(),
        _ => f64::is_nan,
    };
    let format = if op.one(&["f32", "f64"])? == "f32" { Format::F32 } else { Format::F64 };
    let (destination, [source]) = op.operands(Type::Float(format))?;
    Ok(pure(move |warp, mask| {
        let values = warp.get(source);
        warp.set_predicate(destination, mask_where(|lane| test(format.value(values[lane]))), mask);
    }))
}
