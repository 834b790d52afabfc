//! Moves and conversions.

use super::{costly, narrow, pure, wide};
use crate::fault::{Result, ensure};
use crate::ptx::decoder::Decoder;
use crate::ptx::kernel::Action;
use crate::ptx::rounding::{Rounding, flush, round, saturate};
use crate::ptx::shared::map_to_rank;
use crate::ptx::syntax::Operand;
use crate::ptx::types::{Format, Type};

/// `mov`, which also packs a vector into a register and unpacks one.
pub fn copy(op: &mut Decoder) -> Result<Action> {
    let ty = op.ty()?;
    let (count, packs) = match op.remaining() {
        [_, Operand::List(parts)] => (parts.len(), true),
        [Operand::List(parts), _] => (parts.len(), false),
        _ if ty.bits() == 64 => return Ok(wide(op.operands(ty)?, |[a]| a)),
        _ => {
            let (destination, [source]) = op.operands(ty)?;
            op.builder.moves.push([source.low, destination.low]);
            return Ok(narrow((destination, [source]), |[a]| a));
        }
    };
    ensure!(matches!(count, 1 | 2 | 4), InvalidPtx, "a vector of {count}");
    let bits = ty.bits() / count as u32;
    let part_mask = Type::Unsigned(bits).width().mask;
    if packs {
        let (destination, mut parts) = (op.destination()?, op.sources(count, Type::Unsigned(bits))?);
        parts.resize(4, op.builder.constant(0));
        return Ok(match (count, bits) {
            (2, 16) => narrow((destination, [parts[0], parts[1]]), |[low, high]| (low & 0xffff) | (high << 16)),
            _ => wide((destination, [parts[0], parts[1], parts[2], parts[3]]), move |parts| {
                parts.iter().rev().fold(0, |whole, part| whole.unbounded_shl(bits) | (part & part_mask))
            }),
        });
    }
    let (parts, source) = (op.destinations(count)?, op.source(ty)?);
    Ok(pure(move |warp, mask| {
        let whole = warp.get(source);
        for (shift, part) in (0..).step_by(bits as usize).zip(&parts) {
            warp.set(*part, &whole.map(|value| (value >> shift) & part_mask), mask);
        }
    }))
}

/// `cvta`, between a space's own addresses and generic ones.
pub fn address(op: &mut Decoder) -> Result<Action> {
    let window = op.space().window();
    let shift = if op.has("to") { window.wrapping_neg() } else { window };
    op.all(&["u64"])?;
    Ok(wide(op.operands(Type::U64)?, move |[address]| address.wrapping_add(shift)))
}

/// `mapa`, to the same variable in another block of the cluster.
pub fn map_address(op: &mut Decoder) -> Result<Action> {
    op.needs_sm_90()?;
    op.ignore(&["shared::cluster"]);
    let ty = op.ty()?;
    Ok(wide(op.operands(ty)?, |[address, rank]| map_to_rank(address, rank as u32)))
}

#[inline(always)]
fn to_bf16(single: u32) -> u32 {
    if f32::from_bits(single).is_nan() { 0x7fff } else { single.wrapping_add(0x7fff + ((single >> 16) & 1)) >> 16 }
}

pub fn convert(op: &mut Decoder) -> Result<Action> {
    let (to, from) = (op.ty()?, op.ty()?);
    let (source, target) = (from.width(), to.width());
    Ok(match (to, from) {
        (Type::Float(format) | Type::Packed(format), Type::Float(old)) => between_floats(op, to, format, old)?,
        (_, Type::Packed(_)) | (Type::Packed(_), _) => return Err(op.unknown()),
        (Type::Float(format), _) => {
            let rounding = op.rounding().ok_or_else(|| op.unknown())?;
            costly(op.operands(from)?, move |[raw]| {
                let nearest =
                    if from.is_signed() { source.extend(raw) as i64 as f64 } else { source.extend(raw) as f64 };
                let residue = if from.bits() == 64 { (source.value(raw) - nearest as i128) as f64 } else { 0.0 };
                round(format, rounding, nearest, residue)
            })
        }
        (_, Type::Float(format)) => {
            let (rounding, flushes) = (op.integer_rounding().ok_or_else(|| op.unknown())?, op.has("ftz"));
            // It saturates whether or not it is asked to.
            op.ignore(&["sat"]);
            costly(op.operands(from)?, move |[raw]| {
                let value = format.value(if flushes { flush(format, raw) } else { raw });
                let is_long = format == Format::F64 || to.bits() == 64;
                if value.is_nan() && is_long {
                    1 << (to.bits() - 1)
                } else {
                    target.saturate(rounding.to_integer(value) as i128)
                }
            })
        }
        _ if op.has("sat") => costly(op.operands(from)?, move |[raw]| target.saturate(source.value(raw))),
        _ => wide(op.operands(from)?, move |[raw]| target.extend(source.extend(raw))),
    })
}

fn between_floats(op: &mut Decoder, to: Type, format: Format, old: Format) -> Result<Action> {
    let (rounding, to_integer) = (op.rounding().unwrap_or(Rounding::Nearest), op.integer_rounding());
    let (flushes, saturates, rectifies) = (op.has("ftz"), op.has("sat"), op.has("relu"));
    let is_plain = rounding == Rounding::Nearest && to_integer.is_none() && !(flushes || saturates || rectifies);
    let flush = move |format, raw| if flushes && format == Format::F32 { flush(format, raw) } else { raw };
    let element = move |raw: u64| {
        let value = old.value(flush(old, raw));
        let value = to_integer.map_or(value, |rounding| rounding.to_integer(value));
        let value = if saturates || (rectifies && value < 0.0) { saturate(value) } else { value };
        flush(format, round(format, rounding, value, 0.0))
    };
    let from = Type::Float(old);
    Ok(match (to, old) {
        (Type::F32, Format::Bf16) if is_plain => narrow(op.operands(from)?, |[a]| a << 16),
        (Type::Float(Format::Bf16), Format::F32) if is_plain => narrow(op.operands(from)?, |[a]| to_bf16(a)),
        (Type::Packed(Format::Bf16), Format::F32) if is_plain => {
            narrow(op.operands(from)?, |[high, low]| (to_bf16(high) << 16) | to_bf16(low))
        }
        (Type::Packed(_), _) => costly(op.operands(from)?, move |[high, low]| (element(high) << 16) | element(low)),
        _ => costly(op.operands(from)?, move |[raw]| element(raw)),
    })
}
