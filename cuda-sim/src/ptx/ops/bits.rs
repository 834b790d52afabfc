//! Logic, shifts and bit fields.

use super::{any_width, costly, narrow, wide};
use crate::fault::Result;
use crate::ptx::decoder::Decoder;
use crate::ptx::kernel::Action;
use crate::ptx::types::Type;

pub fn decode(op: &mut Decoder) -> Result<Action> {
    let ty = op.ty()?;
    let (width, bits) = (ty.width(), ty.bits());
    Ok(match op.opcode {
        "and" => any_width!(op, ty, |[a, b]| a & b),
        "or" => any_width!(op, ty, |[a, b]| a | b),
        "xor" => any_width!(op, ty, |[a, b]| a ^ b),
        "not" => any_width!(op, ty, |[a]| !a),
        "shl" if bits == 64 => wide(op.operands(ty)?, |[a, by]| a.unbounded_shl(by as u32)),
        "shl" => narrow(op.operands(ty)?, |[a, by]| a.unbounded_shl(by)),
        "shr" => match ty {
            Type::U32 => narrow(op.operands(ty)?, |[a, by]| a.unbounded_shr(by)),
            Type::Signed(32) => narrow(op.operands(ty)?, |[a, by]| ((a as i32) >> by.min(31)) as u32),
            Type::Signed(_) => wide(op.operands(ty)?, move |[a, by]| ((width.extend(a) as i64) >> by.min(63)) as u64),
            _ => wide(op.operands(ty)?, move |[a, by]| width.extend(a).unbounded_shr(by as u32)),
        },
        "shf" => {
            let (left, wraps) = (op.one(&["l", "r"])? == "l", op.one(&["wrap", "clamp"])? == "wrap");
            narrow(op.operands(ty)?, move |[low, high, by]| {
                let by = if wraps { by & 31 } else { by.min(32) };
                (((u64::from(high) << 32) | u64::from(low)) >> if left { 32 - by } else { by }) as u32
            })
        }
        "lop3" => {
            let (operands, table) = (op.operands(ty)?, op.literal()?);
            narrow(operands, move |[a, b, c]| {
                let matches = |row: u64, bit: u64, value: u32| if row & bit == 0 { !value } else { value };
                let term = |row| matches(row, 4, a) & matches(row, 2, b) & matches(row, 1, c);
                (0..8).fold(0, |result, row| result | if (table >> row) & 1 == 1 { term(row) } else { 0 })
            })
        }
        "prmt" => narrow(op.operands(ty)?, permute),
        "bfe" => wide(op.operands(ty)?, move |[a, start, len]| extract(ty, a, start as u32 & 255, len as u32 & 255)),
        "bfi" => wide(op.operands(ty)?, |[field, base, start, len]| {
            let place = |value: u64| (value & ones(len as u32 & 255)).unbounded_shl(start as u32 & 255);
            (base & !place(!0)) | place(field)
        }),
        "clz" => costly(op.operands(ty)?, move |[a]| ((a & width.mask).leading_zeros() - (64 - bits)).into()),
        "popc" => costly(op.operands(ty)?, move |[a]| (a & width.mask).count_ones().into()),
        "brev" => costly(op.operands(ty)?, move |[a]| a.reverse_bits() >> (64 - bits)),
        _ => {
            let as_shift = op.has("shiftamt");
            costly(op.operands(ty)?, move |[a]| {
                let top = ((if a & width.sign == 0 { a } else { !a }) & width.mask).checked_ilog2();
                top.map_or(!0, |top| if as_shift { bits - 1 - top } else { top }).into()
            })
        }
    })
}

#[inline(always)]
fn ones(len: u32) -> u64 {
    !u64::MAX.unbounded_shl(len)
}

#[inline(always)]
fn extract(ty: Type, value: u64, start: u32, len: u32) -> u64 {
    let value = ty.width().extend(value);
    if !ty.is_signed() || len == 0 {
        return value.unbounded_shr(start) & ones(len);
    }
    let spare = 64 - len.min(64);
    ((((value as i64) >> start.min(63)) << spare) >> spare) as u64
}

/// Each nibble of the selector picks one of eight bytes, or with its top bit set, that byte's sign.
#[inline(always)]
fn permute([low, high, selector]: [u32; 3]) -> u32 {
    (0..4).fold(0, |result, place| {
        let nibble = selector >> (4 * place);
        let byte = ((if nibble & 4 == 0 { low } else { high }) >> (8 * (nibble & 3))) & 0xff;
        result | ((if nibble & 8 == 0 { byte } else { (byte >> 7) * 0xff }) << (8 * place))
    })
}
