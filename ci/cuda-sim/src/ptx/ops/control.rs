//! Branches, barriers, and instructions that do nothing here.

use super::access::ORDERINGS;
use super::{pure, run};
use crate::fault::{Result, ensure, fault};
use crate::ptx::builder::Binding;
use crate::ptx::decoder::Decoder;
use crate::ptx::syntax::Operand;
use crate::ptx::types::Type;
use crate::ptx::warp::{ALL, Action, Tally};

fn target(op: &mut Decoder) -> Result<Binding> {
    match op.operand()? {
        Operand::Name(name) => op.builder.lookup(name),
        other => Err(fault!(InvalidPtx, "{other:?} is not a label")),
    }
}

pub fn decode(op: &mut Decoder) -> Result<Action> {
    op.ignore(&["uni"]);
    match op.opcode {
        "bra" => match target(op)? {
            Binding::Label(label) => Ok(Action::Branch(label)),
            _ => Err(op.unknown()),
        },
        "brx" => match (op.all(&["idx"]).and_then(|()| op.source(Type::U32))?, target(op)?) {
            (index, Binding::Targets(labels)) => Ok(Action::Switch(index, labels)),
            _ => Err(op.unknown()),
        },
        "ret" => Ok(op.builder.returns.last().map_or(Action::Exit, |label| Action::Branch(*label))),
        "exit" => Ok(Action::Exit),
        "trap" => Ok(run(|_, _, _| Err(fault!(LaunchFailed, "the kernel trapped")))),
        "membar" | "fence" => {
            op.ignore(ORDERINGS);
            op.ignore(&["gl"]);
            Ok(pure(|_, _| {}))
        }
        "prefetch" => {
            op.ignore(&["global", "L1", "L2"]);
            op.operand().map(|_| pure(|_, _| {}))
        }
        _ => Err(op.unknown()),
    }
}

pub fn barrier(op: &mut Decoder) -> Result<Action> {
    op.ignore(&["cta", "aligned"]);
    if op.has("warp") {
        op.all(&["sync"])?;
        return Ok(Action::Together(
            op.source(Type::U32)?,
            Box::new(|warp, spaces, _| {
                spaces.shared.sync_warp(warp.index);
                Ok(())
            }),
        ));
    }
    let reduces = op.one(&["sync", "red"])? == "red";
    let destination = reduces.then(|| op.destination()).transpose()?;
    let is_whole_block = op.literal()? == 0 && op.remaining().len() == usize::from(reduces);
    ensure!(is_whole_block, InvalidPtx, "only barrier 0, of the whole block, is supported");
    let Some(destination) = destination else { return Ok(Action::Barrier(None)) };
    op.ty()?;
    let tally: Tally = match op.one(&["popc", "and", "or"])? {
        "popc" => |yes, _| yes,
        "and" => |yes, arrived| if yes == arrived { ALL } else { 0 },
        _ => |yes, _| if yes > 0 { ALL } else { 0 },
    };
    Ok(Action::Barrier(Some((destination, op.predicate()?, tally))))
}
