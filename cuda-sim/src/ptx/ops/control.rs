//! Branches, fences, and instructions that do nothing here.

use super::access::ORDERINGS;
use super::{pure, run};
use crate::fault::{Result, fault};
use crate::ptx::builder::Binding;
use crate::ptx::decoder::Decoder;
use crate::ptx::kernel::Action;
use crate::ptx::syntax::Operand;
use crate::ptx::types::{Space, Type};

fn target(op: &mut Decoder) -> Result<Binding> {
    match op.operand()? {
        Operand::Name(name) => op.builder.lookup(name),
        other => Err(fault!(InvalidPtx, "{other:?} is not a label")),
    }
}

pub fn decode(op: &mut Decoder) -> Result<Action> {
    op.ignore(&["uni"]);
    let opcode = op.opcode;
    match opcode {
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
        "fence" if op.has("proxy") => {
            op.needs_sm_90()?;
            op.all(&["async"])?;
            let covers_shared = op.space() != Space::Global;
            Ok(run(move |warp, spaces, _| {
                if covers_shared {
                    spaces.shared.fence_async_proxy(warp.index);
                }
                Ok(())
            }))
        }
        "griddepcontrol" => {
            op.needs_sm_90()?;
            let waits = op.one(&["wait", "launch_dependents"])? == "wait";
            Ok(run(move |_, spaces, _| {
                if waits {
                    spaces.wait_for_earlier_grid()
                } else {
                    spaces.launch_dependents()
                }
                Ok(())
            }))
        }
        "createpolicy" => {
            op.all(&["fractional", "b64"])?;
            op.ignore(&["L2::evict_first", "L2::evict_normal", "L2::evict_last", "L2::evict_unchanged"]);
            op.destination()?;
            if !op.remaining().is_empty() {
                op.source(Type::F32)?;
            }
            Ok(pure(|_, _| {}))
        }
        "membar" | "fence" => {
            if op.has("mbarrier_init") {
                op.needs_sm_90()?;
            }
            op.ignore(ORDERINGS);
            op.ignore(&["gl"]);
            Ok(pure(|_, _| {}))
        }
        "prefetch" => {
            if op.has("tensormap") {
                op.needs_sm_90()?;
            }
            op.ignore(&["global", "const", "param", "L1", "L2", "L2::evict_normal", "L2::evict_last"]);
            op.operand().map(|_| pure(|_, _| {}))
        }
        _ => Err(op.unknown()),
    }
}
