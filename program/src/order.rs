//! Checks the order of a program's operations, where back ends rely on it.

use crate::check::{Checked, require};
use crate::{Op, Program};

impl Program {
    pub(crate) fn check_order(&self) -> Checked {
        let starts = matches!(self.ops.first(), Some(Op::Embed { .. } | Op::Receive { .. }));
        let ends = matches!(self.ops.last(), Some(Op::Sample { .. } | Op::Send { .. }));
        require(starts && ends, || "it does not start with its input and end with its output".to_owned())?;
        let mut after_cut = self.ops.iter().skip_while(|op| !matches!(op, Op::KeepLogitsRows(_)));
        let stores_late =
            after_cut.any(|op| matches!(op, Op::RopeStore { .. } | Op::LatentStore(_) | Op::DeltaRule(_)));
        require(!stores_late, || "it stores KV after rows were dropped".to_owned())?;
        // On a GPU, all sharded outputs pass through one staging buffer.
        self.ops.windows(2).try_for_each(|pair| match pair[0] {
            Op::Attend { output, .. } if matches!(pair[1], Op::SigmoidGate { output: gated, .. } if gated == output) => Ok(()),
            Op::Linear { output, .. }
            | Op::SigmoidGate { output, .. }
            | Op::DeltaRule(crate::DeltaRule { output, .. })
            | Op::GatedLinear { output, .. }
            | Op::HeadLinear(crate::HeadLinear { output, .. })
            | Op::Attend { output, .. }
            | Op::Experts(crate::Experts { output, .. }) => {
                let buffer = &self.buffers[output.0];
                let is_whole = !buffer.columns.is_sharded() || pair[1] == Op::Gather(output);
                require(is_whole, || format!("{} is not gathered at once", buffer.name))
            }
            _ => Ok(()),
        })
    }
}
