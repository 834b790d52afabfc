//! What each instruction means. An opcode that is not listed here is refused.

mod access;
mod barrier;
mod bits;
mod collective;
mod compare;
mod control;
mod convert;
mod float;
mod integer;
mod tensor;
mod tma;
mod wgmma;

use std::array::from_fn;

use super::decoder::Decoder;
use super::kernel::Action;
use super::registers::{LANES, Mask, Register, lanes};
use super::spaces::Spaces;
use super::types::Type;
use super::warp::Warp;
use crate::fault::Result;

pub fn decode(op: &mut Decoder) -> Result<Action> {
    let ty = op.peek_type();
    match op.opcode {
        "and" | "or" | "xor" | "not" | "mov" if ty == Some(Type::Predicate) => compare::logic(op),
        "add" | "sub" | "mul" | "mad" | "fma" | "div" | "min" | "max" | "neg" | "abs" | "copysign" | "rcp" | "sqrt"
        | "rsqrt" | "ex2" | "lg2" | "sin" | "cos" | "tanh"
            if ty.and_then(Type::format).is_some() =>
        {
            float::decode(op)
        }
        "add" | "sub" | "mul" | "mad" | "addc" | "subc" | "madc" | "div" | "rem" | "min" | "max" | "neg" | "abs" => {
            integer::decode(op)
        }
        "and" | "or" | "xor" | "not" | "shl" | "shr" | "shf" | "lop3" | "prmt" | "bfe" | "bfi" | "clz" | "popc"
        | "brev" | "bfind" => bits::decode(op),
        "setp" => compare::set_predicate(op),
        "selp" => compare::select(op),
        "testp" => compare::classify(op),
        "mov" => convert::copy(op),
        "cvt" => convert::convert(op),
        "cvta" => convert::address(op),
        "mapa" => convert::map_address(op),
        "ld" | "ldu" => access::load(op),
        "st" => access::store(op),
        "atom" | "red" => access::atomic(op),
        "cp" => tensor::copy_async(op),
        "ldmatrix" => tensor::load_matrix(op),
        "mma" => tensor::multiply(op),
        "wgmma" => wgmma::decode(op),
        "setmaxnreg" => wgmma::set_max_registers(op),
        "elect" => collective::elect(op),
        "shfl" => collective::shuffle(op),
        "vote" => collective::vote(op),
        "redux" => collective::reduce(op),
        "match" => collective::match_any(op),
        "activemask" => collective::active_mask(op),
        "bar" | "barrier" => barrier::decode(op),
        "mbarrier" => barrier::mbarrier(op),
        _ => control::decode(op),
    }
}

fn run(body: impl Fn(&mut Warp, &mut Spaces, Mask) -> Result + Send + Sync + 'static) -> Action {
    Action::Run(Box::new(body))
}

/// An operation on registers alone, which cannot fail.
fn pure(body: impl Fn(&mut Warp, Mask) + Send + Sync + 'static) -> Action {
    run(move |warp, _, mask| {
        body(warp, mask);
        Ok(())
    })
}

/// A function of 32-bit words. Idle lanes are computed too, so that it vectorises: it must accept any bits.
fn narrow<const N: usize>(
    (destination, sources): (Register, [Register; N]),
    function: impl Fn([u32; N]) -> u32 + Send + Sync + 'static,
) -> Action {
    pure(move |warp, mask| {
        let rows = sources.map(|source| warp.row(source.low));
        let mut values = [0; LANES];
        for (lane, value) in values.iter_mut().enumerate() {
            *value = function(from_fn(|index| rows[index][lane]));
        }
        warp.set_row(destination.low, &values, mask);
    })
}

/// As [`narrow`], for registers of any width.
fn wide<const N: usize>(
    (destination, sources): (Register, [Register; N]),
    function: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
) -> Action {
    pure(move |warp, mask| {
        let rows = sources.map(|source| (warp.row(source.low), warp.row(source.high)));
        let mut values = [0; LANES];
        for (lane, value) in values.iter_mut().enumerate() {
            *value = function(from_fn(|index| u64::from(rows[index].0[lane]) | (u64::from(rows[index].1[lane]) << 32)));
        }
        warp.set(destination, &values, mask);
    })
}

/// As [`wide`], for a function too costly to spend on idle lanes.
fn costly<const N: usize>(
    (destination, sources): (Register, [Register; N]),
    function: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
) -> Action {
    pure(move |warp, mask| {
        let inputs = sources.map(|source| warp.get(source));
        let mut values = [0; LANES];
        for lane in lanes(mask) {
            values[lane] = function(from_fn(|index| inputs[index][lane]));
        }
        warp.set(destination, &values, mask);
    })
}

/// An operation whose low bits depend only on its operands' low bits, so that one expression serves every width.
macro_rules! any_width {
    ($op:expr, $ty:expr, $function:expr) => {
        if $ty.bits() == 64 {
            super::wide($op.operands($ty)?, $function)
        } else {
            super::narrow($op.operands($ty)?, $function)
        }
    };
}
use any_width;
