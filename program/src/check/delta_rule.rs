//! Checks the gated delta rule.

use baton_hicache::Retention;

use super::{Checked, require};
use crate::Precision::{Intermediate, Operand};
use crate::{CONVOLUTION_TAPS, CacheKind, ColumnsFrom, DeltaRule, Program};

impl DeltaRule {
    pub(super) fn check(&self, program: &Program) -> Checked {
        let Self { qkv, convolution, betas, decay, norm, gates, group, layer, output, .. } = *self;
        let group = &program.caches[group];
        let is_recurrent = matches!(group.kind, CacheKind::Recurrent(state) if state.is_supported());
        require(is_recurrent && group.retention == Retention::Snapshot && group.layers.contains(&layer), || {
            format!("the layer has no state in {group:?}")
        })?;
        let (state, heads) = self.heads(program);
        require(self.skipped_heads < self.heads_per_key, || "it skips a whole run of heads".to_owned())?;
        let (values, decays) = (heads * state.value_dim, heads * decay.head_inputs(state));
        let (qkv, qkv_width) =
            (ColumnsFrom { buffer: qkv, first: 0 }, 2 * self.key_heads(program) * state.key_dim + values);
        for (ColumnsFrom { buffer, first }, len) in
            [(qkv, qkv_width), (betas, heads), (decay.inputs, decays), (gates, values)]
        {
            program.check_replicated(buffer, Intermediate)?;
            require(first + len <= program.width(buffer), || "the columns are outside the buffers".to_owned())?;
        }
        program.check_vector(convolution, CONVOLUTION_TAPS * qkv_width)?;
        program.check_vector(decay.biases, decays)?;
        program.check_vector(decay.log_rates, heads)?;
        require(decay.lower_bound.is_none_or(|bound| bound < 0.0), || "the bound is not below zero".to_owned())?;
        program.check_norm(Some(norm), state.value_dim)?;
        program.check_precision(output, Operand)?;
        let own = program.own_columns(output);
        require(own.len() == values && own.start.is_multiple_of(state.value_dim), || {
            "the output does not have this rank's heads".to_owned()
        })
    }
}
