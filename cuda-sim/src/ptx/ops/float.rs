//! Floating-point arithmetic. Approximate instructions give the host's best answer, not the GPU's bits.

use super::{costly, narrow};
use crate::fault::Result;
use crate::ptx::decoder::Decoder;
use crate::ptx::kernel::Action;
use crate::ptx::registers::Register;
use crate::ptx::rounding::{Rounding, exact_sum, flush, round, saturate};
use crate::ptx::types::{Format, Type};

#[derive(Clone, Copy)]
struct Mode {
    ty: Type,
    format: Format,
    rounding: Rounding,
    flushes: bool,
    saturates: bool,
}

pub fn decode(op: &mut Decoder) -> Result<Action> {
    let ty = op.ty()?;
    let format = ty.format().ok_or_else(|| op.unknown())?;
    let rounding = op.rounding().unwrap_or(Rounding::Nearest);
    let mode = Mode { ty, format, rounding, flushes: op.has("ftz"), saturates: op.has("sat") };
    if matches!(op.opcode, "div" | "rcp" | "sqrt" | "rsqrt" | "ex2" | "lg2" | "sin" | "cos" | "tanh") {
        op.any(&["approx", "full"]);
    }
    let is_plain_single = ty == Type::F32 && rounding == Rounding::Nearest && !mode.saturates;
    if is_plain_single && let Some(action) = common_single(op, mode.flushes)? {
        return Ok(action);
    }
    any_format(op, mode)
}

/// The instructions that inner loops are made of, in the host's own `f32`.
fn common_single(op: &mut Decoder, flushes: bool) -> Result<Option<Action>> {
    let ty = Type::F32;
    Ok(Some(match op.opcode {
        "add" => single(op.operands(ty)?, flushes, |[a, b]| a + b),
        "sub" => single(op.operands(ty)?, flushes, |[a, b]| a - b),
        "mul" => single(op.operands(ty)?, flushes, |[a, b]| a * b),
        "div" => single(op.operands(ty)?, flushes, |[a, b]| a / b),
        "fma" | "mad" => single(op.operands(ty)?, flushes, |[a, b, c]| a.mul_add(b, c)),
        "neg" => single(op.operands(ty)?, flushes, |[a]| -a),
        "abs" => single(op.operands(ty)?, flushes, |[a]| a.abs()),
        "rcp" => single(op.operands(ty)?, flushes, |[a]| a.recip()),
        "ex2" => single(op.operands(ty)?, flushes, |[a]| a.exp2()),
        "min" | "max" => {
            let pick = extreme(op);
            single(op.operands(ty)?, flushes, move |[a, b]| pick(a.into(), b.into()) as f32)
        }
        _ => return Ok(None),
    }))
}

fn single<const N: usize>(
    operands: (Register, [Register; N]),
    flushes: bool,
    function: impl Fn([f32; N]) -> f32 + Send + Sync + 'static,
) -> Action {
    let kept_of_subnormal = if flushes { 1 << 31 } else { !0 };
    let flush = move |bits: u32| if bits & 0x7f80_0000 == 0 { bits & kept_of_subnormal } else { bits };
    narrow(operands, move |words| {
        let result = function(std::array::from_fn(|index| f32::from_bits(flush(words[index]))));
        // A GPU has one NaN, whose low bits are set: code that rounds it by adding to its bits must cope.
        if result.is_nan() { 0x7fff_ffff } else { flush(result.to_bits()) }
    })
}

/// `min` or `max`: -0 is below +0, and NaN loses unless `.NaN` is given.
fn extreme(op: &mut Decoder) -> impl Fn(f64, f64) -> f64 + Copy + use<> {
    let (is_max, nan_wins) = (op.opcode == "max", op.has("NaN"));
    move |a, b| {
        let a_is_less = (a < b) | ((a == b) & a.is_sign_negative());
        let takes_b = if a.is_nan() | b.is_nan() { a.is_nan() != nan_wins } else { a_is_less == is_max };
        if takes_b { b } else { a }
    }
}

fn any_format(op: &mut Decoder, mode: Mode) -> Result<Action> {
    let ty = mode.ty;
    let quotient = |a: f64, b: f64| (a / b, (-(a / b)).mul_add(b, a) * b.signum());
    Ok(match op.opcode {
        "add" => mode.rounded(op.operands(ty)?, |[a, b]| exact_sum(a, b)),
        "sub" => mode.rounded(op.operands(ty)?, |[a, b]| exact_sum(a, -b)),
        "mul" => mode.rounded(op.operands(ty)?, |[a, b]| (a * b, a.mul_add(b, -(a * b)))),
        // The product of two shorter floats is exact in an `f64`.
        "fma" | "mad" if mode.format != Format::F64 => mode.rounded(op.operands(ty)?, |[a, b, c]| exact_sum(a * b, c)),
        "fma" | "mad" if mode.rounding == Rounding::Nearest => {
            mode.rounded(op.operands(ty)?, |[a, b, c]| (a.mul_add(b, c), 0.0))
        }
        "div" => mode.rounded(op.operands(ty)?, move |[a, b]| quotient(a, b)),
        "rcp" => mode.rounded(op.operands(ty)?, move |[a]| quotient(1.0, a)),
        "sqrt" => mode.rounded(op.operands(ty)?, |[a]| (a.sqrt(), (-a.sqrt()).mul_add(a.sqrt(), a))),
        "copysign" => mode.rounded(op.operands(ty)?, |[sign, magnitude]| (magnitude.copysign(sign), 0.0)),
        "min" | "max" => {
            let pick = extreme(op);
            mode.rounded(op.operands(ty)?, move |[a, b]| (pick(a, b), 0.0))
        }
        name => {
            let function: fn(f64) -> f64 = match name {
                "neg" => |a| -a,
                "abs" => f64::abs,
                "rsqrt" => |a| a.sqrt().recip(),
                "ex2" => f64::exp2,
                "lg2" => f64::log2,
                "sin" => f64::sin,
                "cos" => f64::cos,
                "tanh" => f64::tanh,
                _ => return Err(op.unknown()),
            };
            mode.rounded(op.operands(ty)?, move |[a]| (function(a), 0.0))
        }
    })
}

impl Mode {
    /// `function` returns the nearest `f64` to the exact result, and the sign of the rounding error.
    fn rounded<const N: usize>(
        self,
        operands: (Register, [Register; N]),
        function: impl Fn([f64; N]) -> (f64, f64) + Send + Sync + 'static,
    ) -> Action {
        let flush = move |raw| if self.flushes { flush(self.format, raw) } else { raw };
        let element = move |raw: [u64; N]| {
            let (value, residue) = function(raw.map(|raw| self.format.value(flush(raw))));
            let clamps = self.saturates && !(value > 0.0 && value < 1.0);
            let (value, residue) = if clamps { (saturate(value), 0.0) } else { (value, residue) };
            flush(round(self.format, self.rounding, value, residue))
        };
        let elements = self.ty.bits() / self.format.bits();
        costly(operands, move |raw| {
            (0..elements).map(|index| element(raw.map(|raw| raw >> (16 * index))) << (16 * index)).sum()
        })
    }
}
