//! Instructions in which a warp's lanes exchange values.

use std::array::from_fn;

use super::access::combination;
use super::pure;
use crate::fault::{Result, ensure};
use crate::ptx::decoder::Decoder;
use crate::ptx::kernel::Action;
use crate::ptx::registers::{LANES, Mask, Row, lanes, mask_where};
use crate::ptx::types::Type;
use crate::ptx::warp::Warp;

/// Reads the closing member mask. `body` is given, for each lane, the running lanes that it named.
fn together(op: &mut Decoder, body: impl Fn(&mut Warp, &Row, Mask) + Send + Sync + 'static) -> Result<Action> {
    op.all(&["sync"])?;
    let members = op.source(Type::U32)?;
    Ok(Action::Together(
        members,
        Box::new(move |warp, _, mask| {
            let groups = warp.row(members.low).map(|named| named & mask);
            let strays = mask & mask_where(|lane| (groups[lane] >> lane) & 1 == 0);
            ensure!(strays == 0, LaunchFailed, "lanes {strays:#x} are not in their own member mask");
            body(warp, &groups, mask);
            Ok(())
        }),
    ))
}

pub fn shuffle(op: &mut Decoder) -> Result<Action> {
    const MODES: [&str; 4] = ["up", "down", "bfly", "idx"];
    let mode = MODES.iter().position(|mode| op.has(mode)).ok_or_else(|| op.unknown())?;
    op.all(&["b32"])?;
    let [destination, in_range] = op.destination_pair()?;
    let [value, pick, bounds] = [op.source(Type::U32)?, op.source(Type::U32)?, op.source(Type::U32)?];
    together(op, move |warp, groups, mask| {
        let (values, picks, bounds) = (warp.row(value.low), warp.row(pick.low), warp.row(bounds.low));
        let wanted: [(i32, bool); LANES] = from_fn(|index| {
            let (lane, pick, segment) = (index as i32, picks[index] as i32 & 31, (bounds[index] >> 8) as i32 & 31);
            let limit = (lane & segment) | (bounds[index] as i32 & 31 & !segment);
            let from = [lane - pick, lane + pick, lane ^ pick, (lane & segment) | (pick & !segment)][mode];
            (from, if mode == 0 { from >= limit } else { from <= limit })
        });
        let shuffled = from_fn(|lane| {
            let from = if wanted[lane].1 { wanted[lane].0 as usize % LANES } else { lane };
            // The value from an inactive lane is undefined.
            if (groups[lane] >> from) & 1 == 1 { values[from] } else { !0 }
        });
        warp.set_row(destination.low, &shuffled, mask);
        warp.set_predicate(in_range, mask_where(|lane| wanted[lane].1), mask);
    })
}

pub fn vote(op: &mut Decoder) -> Result<Action> {
    let verdict: Option<fn(Mask, Mask) -> bool> = match op.one(&["all", "any", "uni", "ballot"])? {
        "all" => Some(|yes, group| yes == group),
        "any" => Some(|yes, _| yes != 0),
        "uni" => Some(|yes, group| yes == 0 || yes == group),
        _ => None,
    };
    op.all(&[if verdict.is_some() { "pred" } else { "b32" }])?;
    let (destination, condition) = (op.destination()?, op.predicate()?);
    together(op, move |warp, groups, mask| {
        let yes = groups.map(|group| group & warp.test(condition));
        match verdict {
            Some(verdict) => warp.set_predicate(destination, mask_where(|lane| verdict(yes[lane], groups[lane])), mask),
            None => warp.set_row(destination.low, &yes, mask),
        }
    })
}

pub fn reduce(op: &mut Decoder) -> Result<Action> {
    let combine = combination(op)?;
    let ty = if op.one(&["s32", "u32", "b32"])? == "s32" { Type::Signed(32) } else { Type::U32 };
    let (destination, [source]) = op.operands(ty)?;
    together(op, move |warp, groups, mask| {
        let values = warp.get(source);
        let total = |group| lanes(group).map(|lane| values[lane]).reduce(|a, b| combine(ty, a, b)).unwrap_or(0);
        let first = total(groups[0]);
        warp.set(destination, &groups.map(|group| if group == groups[0] { first } else { total(group) }), mask);
    })
}

pub fn match_any(op: &mut Decoder) -> Result<Action> {
    op.all(&["any"])?;
    let ty = op.ty()?;
    let (destination, [source]) = op.operands(ty)?;
    together(op, move |warp, groups, mask| {
        let values = warp.get(source);
        warp.set_row(
            destination.low,
            &from_fn(|lane| groups[lane] & mask_where(|other| values[other] == values[lane])),
            mask,
        );
    })
}

/// Any lane may be elected, so take the one that a kernel is least likely to assume.
pub fn elect(op: &mut Decoder) -> Result<Action> {
    op.needs_sm_90()?;
    let [leader, is_leader] = op.destinations(2).map(|pair| [pair[0], pair[1]])?;
    together(op, move |warp, groups, mask| {
        let leaders = groups.map(|group| group.checked_ilog2().unwrap_or(0));
        warp.set_row(leader.low, &leaders, mask);
        warp.set_predicate(is_leader, mask_where(|lane| leaders[lane] == lane as u32), mask);
    })
}

pub fn active_mask(op: &mut Decoder) -> Result<Action> {
    op.all(&["b32"])?;
    let destination = op.destination()?;
    Ok(pure(move |warp, mask| warp.set_row(destination.low, &[mask; LANES], mask)))
}
