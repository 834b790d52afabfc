//! Checks the order of a program's operations, where back ends rely on it.

use crate::check::{Checked, require};
use crate::{Experts, Op, Program};

impl Program {
    pub(crate) fn check_order(&self) -> Checked {
        let starts = matches!(self.ops.first(), Some(Op::Embed { .. } | Op::Receive { .. }));
        let ends = matches!(self.ops.last(), Some(Op::Sample { .. } | Op::Send { .. }));
        require(starts && ends, || "it does not start with its input and end with its output".to_owned())?;
        let mut after_cut = self.ops.iter().skip_while(|op| !matches!(op, Op::KeepLogitsRows(_)));
        require(!after_cut.any(Op::stores), || "it stores KV after rows were dropped".to_owned())?;
        // On a GPU, all sharded outputs pass through one staging buffer.
        self.ops.windows(2).try_for_each(|pair| {
            let Some(output) = pair[0].output() else { return Ok(()) };
            let is_gated =
                matches!(pair, [Op::Attend { .. }, Op::SigmoidGate { output: gated, .. }] if *gated == output);
            let buffer = &self.buffers[output.0];
            let is_whole = !buffer.columns.is_sharded() || pair[1] == Op::Gather(output);
            require(is_gated || is_whole, || format!("{} is not gathered at once", buffer.name))?;
            let is_used = match pair[1] {
                Op::AllReduce(reduced) => reduced == output,
                Op::Experts(Experts { is_partial, shared, .. }) => is_partial && shared == Some(output),
                _ => false,
            };
            require(is_used || !self.gives_partial_sums(&pair[0]), || format!("{} is not all-reduced", buffer.name))
        })
    }

    fn gives_partial_sums(&self, op: &Op) -> bool {
        match *op {
            Op::Linear { matrix, .. } => self.matrices[matrix.0].parts.iter().any(|part| part.input_shard.is_some()),
            Op::Experts(Experts { is_partial, .. }) => is_partial,
            _ => false,
        }
    }
}
