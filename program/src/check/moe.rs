//! Checks the operations of a mixture of experts.

use super::{Checked, require};
use crate::Precision::{Full, Intermediate, Operand};
use crate::{
    Columns, ExpertSplit, Experts, MAX_EXPERTS, MAX_GROUPS_OF_EXPERTS, MAX_TOP_K, Op, Program, Route, RouteStore,
    RoutesGroup,
};

impl Route {
    pub(super) fn check(&self, program: &Program) -> Checked {
        let &Self { experts, groups, kept_groups, top_k, .. } = self;
        let are_in_range =
            experts <= MAX_EXPERTS && (1..=MAX_TOP_K).contains(&top_k) && groups <= MAX_GROUPS_OF_EXPERTS;
        let are_equal = (1..=groups).contains(&kept_groups) && experts.is_multiple_of(groups);
        let are_enough = || kept_groups * (experts / groups) >= top_k && (groups == 1 || experts / groups > 1);
        require(are_in_range && are_equal && are_enough(), || "so many experts cannot be chosen".to_owned())?;
        program.check_precision(self.input, Operand)?;
        program.check_matrix(self.router, false, program.width(self.input), &Columns::replicated(self.logits()))?;
        program.check_buffer(self.output, Full, Self::width(top_k))?;
        program.check_replicated(self.output, Full)?;
        if let Some(RouteStore { group, layer }) = self.store {
            let (routes, cache) = (RoutesGroup { group, top_k }, &program.caches[group]);
            let has_rows = (cache.kv_heads.len(), cache.token_bytes()) == (1, routes.token_bytes());
            require(program.routes() == Some(routes) && has_rows && cache.layers.contains(&layer), || {
                "the cache group does not hold this layer's routes".to_owned()
            })?;
        }
        let vectors = [self.logit_bias, self.choice_bias, self.expert_scales];
        vectors.into_iter().flatten().try_for_each(|vector| program.check_vector(vector, experts))
    }
}

impl Experts {
    pub(super) fn check(&self, program: &Program) -> Checked {
        let (&Self { top_k, split, intermediate, is_partial, output, .. }, position) = (self, program.split.position());
        let mut routers = program.ops.iter().filter_map(|op| match op {
            Op::Route(route) if route.output == self.routes => Some((route.experts, route.top_k)),
            _ => None,
        });
        let expected = (split.all_experts(), top_k);
        let is_routed = routers.next() == Some(expected) && routers.all(|router| router == expected);
        require(is_routed, || "the routes are not for these experts".to_owned())?;
        program.check_precision(self.input, Operand)?;
        program.check_precision(output, if is_partial { Intermediate } else { Full })?;
        let (hidden, own) = (program.width(output), program.own_columns(output));
        let is_split_so = split == ExpertSplit::new(program.split.tp, split.ep(), split.all_experts(), intermediate)
            && self.matrices.len() == split.experts(position).len()
            && own == if is_partial { 0..hidden } else { program.split.outputs(hidden) };
        require(is_split_so, || "the experts are not this rank's".to_owned())?;
        let [inner, outer] =
            [intermediate, hidden].map(|width| Columns::replicated(split.outputs(position, width).len()));
        let (down_inputs, outer) =
            if is_partial { (inner.width(), Columns::replicated(hidden)) } else { (intermediate, outer) };
        for &[gate_up, down] in &self.matrices {
            program.check_matrix(gate_up, true, program.width(self.input), &inner)?;
            program.check_matrix(down, false, down_inputs, &outer)?;
        }
        if let Some([gate_up, down]) = self.biases {
            program.check_vector(gate_up, self.matrices.len() * 2 * inner.width())?;
            program.check_vector(down, split.all_experts() * hidden)?;
        }
        self.shared.into_iter().try_for_each(|shared| {
            require(shared != output, || "the shared expert's result is the output".to_owned())?;
            program.check_buffer(shared, Full, hidden)
        })
    }
}
