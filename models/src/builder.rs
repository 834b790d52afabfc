//! Collects one rank's program while a family composes it.

use std::ops::Range;

use baton_checkpoint::Object;
use baton_program::{
    Buffer, BufferId, CacheGroup, CacheKind, Columns, KvType, MatrixId, MatrixSpec, Op, Parallelism, Precision,
    Program, Rope, RopeId, RouteStore, Split, TensorRows, VectorId, VectorSpec,
};

use crate::Result;
use crate::config::Config;
use crate::mtp::MtpNames;

/// A program under construction. Layers add to it, and they alone know how the model is split among ranks.
pub(crate) struct Builder {
    pub config: Config,
    pub split: Split,
    pub parallelism: Parallelism,
    /// The last layer that stores anything in the cache. After it, only rows with logits requests matter.
    pub last_storing_layer: usize,
    /// The last pipeline stage starts no later than this layer.
    pub last_stage_by: usize,
    /// What the names start with of the tensors that a checkpoint may have, though the model does not read them.
    pub passed_over: Vec<String>,
    /// Where the family's checkpoints may have an MTP layer. A family says so before it embeds the tokens.
    pub mtp: Option<MtpNames>,
    /// Whether the program is that layer, in place of the model's own. The layer's number follows their last.
    pub builds_mtp: bool,
    program: Program,
    /// The whole model's heads in each of the program's cache groups. Their layers are left out.
    groups: Vec<CacheGroup>,
}

/// A decoder layer, or a module inside one.
pub(crate) struct Layer {
    /// In the whole model.
    pub number: usize,
    /// What its tensors' names start with.
    prefix: String,
}

impl Layer {
    /// The name of its module `part`.
    pub fn name(&self, part: &str) -> String {
        format!("{}.{part}", self.prefix)
    }

    /// Its module `part`.
    pub fn module(&self, part: &str) -> Self {
        Self { number: self.number, prefix: self.name(part) }
    }
}

impl Builder {
    /// `groups` are the whole model's cache groups. The program has each, even if none of its layers is in it.
    pub fn new(config: Config, split: Split, parallelism: Parallelism, groups: &[CacheGroup]) -> Self {
        let vocab = Columns::sharded(split, |rank| rank.outputs(config.vocab));
        let (buffers, matrices, vectors, ropes, caches, ops) = Default::default();
        let program = Program { split, vocab, buffers, matrices, vectors, ropes, caches, ops };
        let last_storing_layer = config.layers - 1;
        let mut builder = Self {
            last_stage_by: config.layers,
            passed_over: Vec::new(),
            mtp: None,
            builds_mtp: false,
            last_storing_layer,
            config,
            split,
            parallelism,
            program,
            groups: Vec::new(),
        };
        groups.iter().for_each(|group| _ = builder.cache_group(group.clone()));
        builder
    }

    pub fn finish(mut self) -> Program {
        // The last layer routes its rows after its attention, where it would otherwise have dropped some.
        let ops = &mut self.program.ops;
        if let Some(cut) = ops.iter().position(|op| matches!(op, Op::KeepLogitsRows(_)))
            && ops[cut..].iter().any(|op| matches!(op, Op::Route(_)) && op.stores())
        {
            ops.remove(cut);
        }
        self.program
    }

    /// The MTP layer, if that is what the program runs.
    pub fn built_mtp(&self) -> Option<MtpNames> {
        self.mtp.clone().filter(|_| self.builds_mtp)
    }

    /// The layers of this rank's pipeline stage.
    pub fn layers(&self) -> Vec<Layer> {
        if let Some(mtp) = self.built_mtp() {
            return vec![Layer { number: self.config.layers, prefix: mtp.layer }];
        }
        let layer = |number| Layer { number: number as usize, prefix: format!("model.layers.{number}") };
        self.split.layers_with_last_stage_by(self.config.layers, self.last_stage_by).map(layer).collect()
    }

    /// Lets a checkpoint have tensors whose names start with any of `prefixes`.
    pub fn pass_over(&mut self, prefixes: impl IntoIterator<Item = String>) {
        self.passed_over.extend(prefixes);
    }

    /// Lets a checkpoint have the layers for multi-token prediction (MTP) that its config puts after the last one. Only
    /// the first is ever run.
    pub fn allow_mtp_layers(&mut self, json: &Object) -> Result<()> {
        let count: u8 = json.get("num_nextn_predict_layers")?.unwrap_or(1);
        self.pass_over((self.config.layers..).take(count.into()).map(|number| format!("model.layers.{number}.")));
        self.mtp = Some(MtpNames::after_layers(self.config.layers));
        Ok(())
    }

    pub fn push(&mut self, op: Op) {
        self.program.ops.push(op);
    }

    /// Adds `op`, which writes this rank's columns of `output`, and then makes `output` whole.
    pub fn push_and_gather(&mut self, op: Op, output: BufferId) {
        self.push(op);
        if self.program.buffers[output.0].columns.is_sharded() {
            self.push(Op::Gather(output));
        }
    }

    /// Whether the stage has several ranks, which add up partial sums.
    pub fn all_reduces(&self) -> bool {
        self.parallelism.all_reduces && self.split.tp > 1
    }

    /// Says that `buffers` too are needed after the last layer has dropped the rows that have no logits request.
    pub fn keep_logits_rows_of(&mut self, buffers: impl IntoIterator<Item = BufferId>) {
        if let Some(Op::KeepLogitsRows(kept)) =
            self.program.ops.iter_mut().rfind(|op| matches!(op, Op::KeepLogitsRows(_)))
        {
            kept.extend(buffers);
        }
    }

    /// The buffer of this description. All layers that ask for the same one share it.
    pub fn buffer(&mut self, name: &'static str, precision: Precision, columns: Columns) -> BufferId {
        BufferId(intern(&mut self.program.buffers, Buffer { name, precision, columns }))
    }

    /// The residual stream.
    pub fn residual(&mut self) -> BufferId {
        self.buffer("residual", Precision::Full, Columns::replicated(self.config.hidden))
    }

    /// How exactly `buffer` keeps its values.
    pub fn precision(&self, buffer: BufferId) -> Precision {
        self.program.buffers[buffer.0].precision
    }

    /// Values in a whole row of `buffer`.
    pub fn width(&self, buffer: BufferId) -> usize {
        self.program.width(buffer)
    }

    pub fn matrix(&mut self, spec: MatrixSpec) -> MatrixId {
        self.program.matrices.push(spec);
        MatrixId(self.program.matrices.len() - 1)
    }

    pub fn vector(&mut self, spec: VectorSpec) -> VectorId {
        self.program.vectors.push(spec);
        VectorId(self.program.vectors.len() - 1)
    }

    /// The values `own` of the tensor `name`, which has `length`, as they are stored.
    pub fn plain_vector(&mut self, name: String, length: usize, own: Range<usize>) -> VectorId {
        self.vector(VectorSpec { parts: vec![TensorRows::new(name, length, own)], adds_one: false, scale: 1.0 })
    }

    pub fn rope(&mut self, rope: Rope) -> RopeId {
        RopeId(intern(&mut self.program.ropes, rope))
    }

    /// Puts `layer` in the cache group that has the kind, heads and retention of `whole`, and returns the group's index.
    /// The heads are the whole model's, so that every rank makes the same groups.
    pub fn cache(&mut self, layer: &Layer, whole: CacheGroup) -> usize {
        let group = self.cache_group(whole);
        self.program.caches[group].layers.push(layer.number as u32);
        group
    }

    /// Puts `layer` in the group of routes, if the model has one.
    pub fn cache_routes(&mut self, layer: &Layer) -> Option<RouteStore> {
        let routes = self.groups.iter().find(|group| matches!(group.kind, CacheKind::Routes { .. }))?;
        Some(RouteStore { group: self.cache(layer, routes.clone()), layer: layer.number as u32 })
    }

    /// The index of that group, for a layer that only reads it.
    pub fn cache_group(&mut self, whole: CacheGroup) -> usize {
        let group = intern(&mut self.groups, CacheGroup { layers: Vec::new(), kv_type: KvType::Bf16, ..whole });
        if group == self.program.caches.len() {
            self.program.caches.push(self.groups[group].of_rank(self.split));
        }
        group
    }
}

/// The index of `item` in `items`, to which it is added if it is new.
fn intern<T: PartialEq>(items: &mut Vec<T>, item: T) -> usize {
    items.iter().position(|other| *other == item).unwrap_or_else(|| {
        items.push(item);
        items.len() - 1
    })
}
