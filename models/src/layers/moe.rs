//! A mixture of experts (MoE): a router chooses a few gated MLPs for each token, and their outputs are mixed.

use std::ops::Range;

use baton_checkpoint::{CheckpointError, Object};
use baton_program::{
    Activation, BufferId, Columns, ExpertSplit, Experts, InputShard, MAX_EXPERTS, MAX_GROUPS_OF_EXPERTS, MAX_TOP_K,
    MatrixSpec, Op, Precision, Route, Scoring, Stacking, TensorRows, VectorId, VectorSpec,
};

use super::linear::Output;
use super::mlp::activated;
use crate::Result;
use crate::builder::{Builder, Layer};
use crate::config::Config;

/// One layer's mixture of experts. Names are those of tensors or modules inside the layer's module.
#[derive(Clone, Copy)]
pub(crate) struct Moe {
    pub experts: usize,
    /// How many run for each token.
    pub top_k: usize,
    /// The width inside one expert.
    pub intermediate: usize,
    pub activation: Activation,
    pub tensors: ExpertTensors,
    /// Whether this checkpoint has a tensor for each matrix and each bias, with Qwen's names, whatever `tensors` says.
    pub is_separate: bool,
    /// The router's matrix, and a bias on its logits.
    pub router: &'static str,
    pub logit_bias: Option<&'static str>,
    pub scoring: Scoring,
    /// A bias on the scores, which affects only which experts are chosen.
    pub choice_bias: Option<&'static str>,
    /// The experts are in this many groups, and only those in the best `kept_groups` can be chosen.
    pub groups: usize,
    pub kept_groups: usize,
    /// Whether the chosen experts' weights are divided by their sum.
    pub renormalize: bool,
    /// Factors on the weights: one for all experts, and a vector with one for each.
    pub scale: f32,
    pub expert_scales: Option<&'static str>,
    pub shared: Option<SharedExpert>,
}

/// How a checkpoint stores the experts.
#[derive(Clone, Copy)]
pub(crate) enum ExpertTensors {
    /// As `experts.N.NAME.weight`, with these names for gate, up and down. A checkpoint may instead have them fused, as
    /// `experts.gate_up_proj` and `experts.down_proj`.
    Separate([&'static str; 3]),
    /// In two tensors of these names: `[experts, 2 * intermediate, hidden]`, gates first, and `[experts, hidden, intermediate]`.
    Fused([&'static str; 2]),
    /// As gpt-oss does: fused, transposed, with gates and ups alternating, and with biases.
    Interleaved,
}

/// An MLP that runs for every token, beside the chosen experts.
#[derive(Clone, Copy)]
pub(crate) struct SharedExpert {
    pub module: &'static str,
    pub intermediate: usize,
    /// A matrix of one row. The sigmoid of its product is the MLP's weight, which is otherwise 1.
    pub gate: Option<&'static str>,
}

/// The values of absent keys in a family that routes as DeepSeek-V3 does.
pub(crate) struct GroupedDefaults {
    pub groups: usize,
    pub kept_groups: usize,
    pub scale: f32,
    pub shared_experts: usize,
}

const SEPARATE: ExpertTensors = ExpertTensors::Separate(["gate_proj", "up_proj", "down_proj"]);
const FUSED: [&str; 2] = ["experts.gate_up_proj", "experts.down_proj"];

impl Moe {
    /// Reads the sizes, for softmax routing as Mixtral has it and tensors with Qwen's names. `intermediate` is the default of
    /// `moe_intermediate_size`. It is `None` in a family whose experts are as wide as `intermediate_size` says.
    pub fn read(
        json: &Object,
        config: &Config,
        [experts, top_k]: [usize; 2],
        intermediate: Option<usize>,
    ) -> Result<Self> {
        let intermediate = match intermediate {
            Some(default) => size(json, &["moe_intermediate_size"], default, 1..1 << 20)?,
            None => config.intermediate,
        };
        let experts = size(json, &["num_local_experts", "num_experts", "n_routed_experts"], experts, 1..MAX_EXPERTS)?;
        let top_k_keys = ["num_experts_per_tok", "num_experts_per_token", "top_k_experts"];
        Ok(Self {
            experts,
            top_k: size(json, &top_k_keys, top_k, 1..experts.min(MAX_TOP_K))?,
            intermediate,
            activation: config.activation,
            tensors: SEPARATE,
            is_separate: json.get("has_separate_experts")?.unwrap_or(false),
            router: "gate.weight",
            logit_bias: None,
            scoring: Scoring::Softmax,
            choice_bias: None,
            groups: 1,
            kept_groups: 1,
            renormalize: true,
            scale: 1.0,
            expert_scales: None,
            shared: None,
        })
    }

    /// Routes as DeepSeek-V3 does: by sigmoid scores with a bias, among the best groups, beside `shared_experts`.
    pub fn grouped(self, json: &Object, defaults: GroupedDefaults) -> Result<Self> {
        let sigmoid =
            [("scoring_func", "sigmoid"), ("moe_router_activation_func", "sigmoid"), ("topk_method", "noaux_tc")];
        for (key, expected) in sigmoid {
            if let Some(found) = json.get::<String>(key)?.filter(|found| found != expected) {
                return Err(CheckpointError::unsupported(format!("the {key} {found:?}"), expected));
            }
        }
        let groups = size(json, &["n_group", "num_expert_group"], defaults.groups, 1..MAX_GROUPS_OF_EXPERTS)?;
        let kept_groups = size(json, &["topk_group"], defaults.kept_groups, 1..groups)?;
        let (Self { experts, top_k, intermediate, .. }, in_group) = (self, self.experts / groups);
        if !experts.is_multiple_of(groups) || (groups > 1 && in_group < 2) || kept_groups * in_group < top_k {
            let problem =
                format!("{top_k} of {experts} experts cannot be chosen from {kept_groups} of {groups} groups");
            return Err(json.invalid(problem));
        }
        let shared = size(json, &["n_shared_experts", "num_shared_experts"], defaults.shared_experts, 0..64)?;
        let renormalize = json.get("norm_topk_prob")?.or(json.get("moe_renormalize")?).unwrap_or(true);
        Ok(Self {
            scoring: Scoring::Sigmoid,
            choice_bias: Some("gate.e_score_correction_bias"),
            groups,
            kept_groups,
            renormalize,
            scale: json.positive("routed_scaling_factor")?.map_or(defaults.scale, |scale| scale as f32),
            shared: (shared > 0).then_some(SharedExpert {
                module: "shared_experts",
                intermediate: shared * intermediate,
                gate: None,
            }),
            ..self
        })
    }
}

/// The value of the first of `keys` that the config has. It may be either end of `limits`.
pub(super) fn size(json: &Object, keys: &[&str], default: usize, limits: Range<usize>) -> Result<usize> {
    let key =
        keys.iter().find(|key| json.fields().get(**key).is_some_and(|value| !value.is_null())).unwrap_or(&keys[0]);
    let (value, Range { start, end }) = (json.get(key)?.unwrap_or(default), limits);
    if (start..=end).contains(&value) {
        return Ok(value);
    }
    Err(json.invalid(format!("{key} is {value}, but must be from {start} to {end}")))
}

/// Adds the mixture whose tensors are in `module`.
pub(crate) fn moe(model: &mut Builder, module: &Layer, input: BufferId, moe: &Moe) -> Output {
    let routes = route(model, module, input, moe);
    experts(model, module, input, routes, moe)
}

/// The first half of [`moe`], for a family whose router has an input of its own. Every rank routes every token.
pub(crate) fn route(model: &mut Builder, module: &Layer, input: BufferId, moe: &Moe) -> BufferId {
    let &Moe { experts, top_k, scoring, groups, kept_groups, renormalize, scale, .. } = moe;
    let whole = |name, rows| TensorRows::new(module.name(name), rows, 0..rows);
    let shared_gate = moe.shared.and_then(|shared| shared.gate);
    let parts = [whole(moe.router, experts)].into_iter().chain(shared_gate.map(|gate| whole(gate, 1)));
    let parts = parts.map(TensorRows::sensitive).collect();
    let router = model.matrix(MatrixSpec { parts, inputs: model.width(input), is_gated: false });
    let [logit_bias, choice_bias, expert_scales] = [moe.logit_bias, moe.choice_bias, moe.expert_scales]
        .map(|name| name.map(|name| plain_vector(model, vec![whole(name, experts)])));
    let output = model.buffer("routes", Precision::Full, Columns::replicated(Route::width(top_k)));
    let store = model.cache_routes(module);
    model.push(Op::Route(Route {
        input,
        router,
        experts,
        has_shared_gate: shared_gate.is_some(),
        logit_bias,
        scoring,
        choice_bias,
        groups,
        kept_groups,
        top_k,
        renormalize,
        scale,
        expert_scales,
        output,
        store,
    }));
    output
}

/// The second half of [`moe`]. Its output has a buffer of its own, so without a shared expert a dense MLP's output can wait
/// beside it.
pub(crate) fn experts(model: &mut Builder, module: &Layer, input: BufferId, routes: BufferId, moe: &Moe) -> Output {
    let (&Moe { experts, top_k, intermediate, activation, .. }, hidden, rank) = (moe, model.config.hidden, model.split);
    let is_partial = model.all_reduces();
    let shared = moe.shared.and_then(|shared| {
        let module = module.module(shared.module);
        let (inner, down) =
            (activated(model, &module, input, shared.intermediate, activation), module.name("down_proj"));
        if is_partial { inner.project_partly(model, &down) } else { Some(inner.project_out(model, &down).buffer) }
    });
    let split = ExpertSplit::new(rank.tp, model.parallelism.ep, experts, intermediate);
    let tensors = match moe.tensors {
        _ if moe.is_separate => SEPARATE,
        ExpertTensors::Separate(_) if model.config.has_fused_experts => ExpertTensors::Fused(FUSED),
        tensors => tensors,
    };
    let names = Names { module, tensors, experts, intermediate, hidden };
    let [inner, outer] = [intermediate, hidden].map(|width| split.outputs(rank.position(), width));
    let (outer, inputs) = if is_partial { (0..hidden, inner.len()) } else { (outer, intermediate) };
    let input_shard = (inputs < intermediate).then_some(InputShard { first: inner.start, all: intermediate });
    let own = split.experts(rank.position());
    let mut matrices = Vec::new();
    for expert in own.clone() {
        let gate_up = MatrixSpec { parts: names.gate_up(expert, &inner).into(), inputs: hidden, is_gated: true };
        let parts = vec![TensorRows { input_shard, ..names.down(expert, &outer) }];
        let down = MatrixSpec { parts, inputs, is_gated: false };
        matrices.push([gate_up, down].map(|spec| model.matrix(spec)));
    }
    let biases = matches!(moe.tensors, ExpertTensors::Interleaved).then(|| {
        let name =
            |matrix: &str| matrix.strip_suffix("weight").map_or(format!("{matrix}_bias"), |it| format!("{it}bias"));
        let bias = |rows: TensorRows| TensorRows { name: name(&rows.name), ..rows };
        let gate_up = own.flat_map(|expert| names.gate_up(expert, &inner)).map(bias).collect();
        let down = (0..experts).map(|expert| bias(names.down(expert, &(0..hidden)))).collect();
        // Of the ranks that have terms of an expert's result, only the first adds its bias.
        let scale = if is_partial && inner.start > 0 { 0.0 } else { 1.0 };
        [plain_vector(model, gate_up), model.vector(VectorSpec { parts: down, adds_one: false, scale })]
    });
    let output = if is_partial {
        model.buffer("mixed", Precision::Intermediate, Columns::replicated(hidden))
    } else {
        model.buffer("mixed", Precision::Full, Columns::sharded(rank, |rank| rank.outputs(hidden)))
    };
    let op =
        Experts { input, routes, top_k, split, intermediate, is_partial, matrices, biases, activation, shared, output };
    model.push_and_gather(Op::Experts(op), output);
    if is_partial {
        model.push(Op::AllReduce(output));
    }
    Output::of(output)
}

fn plain_vector(model: &mut Builder, parts: Vec<TensorRows>) -> VectorId {
    model.vector(VectorSpec { parts, adds_one: false, scale: 1.0 })
}

/// Finds one expert's rows in the checkpoint.
struct Names<'a> {
    module: &'a Layer,
    tensors: ExpertTensors,
    experts: usize,
    intermediate: usize,
    hidden: usize,
}

impl Names<'_> {
    /// The outputs `own` of its gate matrix, and of its up matrix.
    fn gate_up(&self, expert: usize, own: &Range<usize>) -> [TensorRows; 2] {
        let width = self.intermediate;
        [0, 1].map(|half| match self.tensors {
            ExpertTensors::Separate(names) => self.separate(expert, names[half], width, own),
            ExpertTensors::Fused([name, _]) => {
                self.stacked(expert, name, 2 * width, half * width + own.start..half * width + own.end, None)
            }
            ExpertTensors::Interleaved => self.stacked(expert, FUSED[0], 2 * width, own.clone(), Some((half, 2))),
        })
    }

    /// The outputs `own` of its down matrix.
    fn down(&self, expert: usize, own: &Range<usize>) -> TensorRows {
        match self.tensors {
            ExpertTensors::Separate([_, _, name]) => self.separate(expert, name, self.hidden, own),
            ExpertTensors::Fused([_, name]) => self.stacked(expert, name, self.hidden, own.clone(), None),
            ExpertTensors::Interleaved => self.stacked(expert, FUSED[1], self.hidden, own.clone(), Some((0, 1))),
        }
    }

    fn separate(&self, expert: usize, name: &str, rows: usize, own: &Range<usize>) -> TensorRows {
        TensorRows::new(self.module.name(&format!("experts.{expert}.{name}.weight")), rows, own.clone())
    }

    fn stacked(
        &self,
        index: usize,
        name: &str,
        rows: usize,
        own: Range<usize>,
        transposed: Option<(usize, usize)>,
    ) -> TensorRows {
        let stacking = Some(Stacking { index, count: self.experts, transposed });
        TensorRows { stacking, ..TensorRows::new(self.module.name(name), rows, own) }
    }
}
