//! A model without its weights: a family, and a config that the family has accepted.

mod comparison;

use baton_checkpoint::{CheckpointError, Object, QuantizationConfig};
use baton_hicache::Retention;
use baton_program::{CacheGroup, KvType, Op, Parallelism, Program, Quantizer, RoutesGroup, Split, SplitError};

use crate::Result;
use crate::builder::Builder;
use crate::config::Config;
use crate::families::{self, Family};
use crate::layers::{Heads, hidden_input};
use crate::mtp::{Mtp, MtpNames};
use crate::quantization::Quantized;

/// What `config.json` says a model computes.
#[derive(Debug)]
pub struct Architecture {
    family: &'static Family,
    /// The text model's keys.
    json: Object,
    config: Config,
    /// The program of a lone rank.
    whole: Program,
    /// As [`Builder::passed_over`].
    passed_over: Vec<String>,
    /// As [`Builder::mtp`].
    pub(crate) mtp: Option<MtpNames>,
    quantized: Quantized,
    kv_type: KvType,
}

impl Architecture {
    /// Reads the contents of `config.json`. It refuses any variant that would be computed wrongly.
    ///
    /// The sizes of a quantized checkpoint's weights are an estimate, which [`Model::open`](crate::Model::open) corrects.
    pub fn read(json: Object) -> Result<Self> {
        let (architecture, stored) = Self::read_unquantized(json)?;
        let quantized = stored.map(|stored| Quantized::estimate(&stored, &architecture.whole)).transpose()?;
        Ok(architecture.with_quantized(quantized.unwrap_or_default()))
    }

    /// The model as floats, and how its checkpoint is quantized.
    pub(crate) fn read_unquantized(json: Object) -> Result<(Self, Option<QuantizationConfig>)> {
        let (family, stored) = (families::of(&json)?, QuantizationConfig::read(&json)?);
        let json = family.text_model(json)?;
        let config = Config::read(&json, &family.defaults)?;
        Ok((Self::new(family, json, config)?, stored))
    }

    fn new(family: &'static Family, json: Object, config: Config) -> Result<Self> {
        let mut builder = build(family, &json, config, Split::WHOLE, Parallelism::default(), &[])?;
        let (passed_over, mtp) = (std::mem::take(&mut builder.passed_over), builder.mtp.take());
        let mut whole = builder.finish();
        // The first group must keep the whole context, even if no layer does.
        let full = whole.caches.iter().position(|group| group.retention == Retention::Full);
        if full != Some(0) {
            let first = full.map_or(Heads::of(&config).cache(Retention::Full), |full| whole.caches[full].clone());
            whole = build(family, &json, config, Split::WHOLE, Parallelism::default(), &[first])?.finish();
        }
        Ok(Self { family, json, config, whole, passed_over, mtp, quantized: Quantized::No, kv_type: KvType::Bf16 })
    }

    /// The same model, with what its tensors have shown about its `config`.
    pub(crate) fn with_config(self, config: Config) -> Result<Self> {
        if config == self.config { Ok(self) } else { Self::new(self.family, self.json, config) }
    }

    /// The same model, with these matrices quantized.
    pub(crate) fn with_quantized(mut self, quantized: Quantized) -> Self {
        quantized.apply(&mut self.whole);
        Self { quantized, ..self }
    }

    /// The same model under `--quantization name`, if there is a `name`.
    pub fn quantized(mut self, name: Option<&str>) -> Result<Self> {
        let Some(name) = name else { return Ok(self) };
        let quantized = std::mem::take(&mut self.quantized).with_flag(name)?;
        Ok(self.with_quantized(quantized))
    }

    /// The same model, with its keys, values and latents cached as `kv_type`.
    pub fn with_kv_type(self, kv_type: KvType) -> Self {
        Self { whole: self.whole.with_kv_type(kv_type), kv_type, ..self }
    }

    /// The same model, which caches the experts that each token is routed to in a further group.
    pub fn with_routes(self) -> Result<Self> {
        let top_k = |op: &Op| if let Op::Route(route) = op { Some(route.top_k) } else { None };
        let top_k = self.whole.ops.iter().find_map(top_k).ok_or(CheckpointError::NoExperts(self.family.model_type))?;
        let mut groups = self.whole.caches.clone();
        if self.routes().is_none() {
            groups.push(RoutesGroup { group: groups.len(), top_k }.cache_group(&groups));
        }
        Ok(Self { whole: self.build_with_groups(Split::WHOLE, Parallelism::default(), &groups), ..self })
    }

    /// The group that [`with_routes`](Self::with_routes) added.
    pub fn routes(&self) -> Option<RoutesGroup> {
        self.whole.routes()
    }

    /// How its keys, values and latents are cached.
    pub fn kv_type(&self) -> KvType {
        self.kv_type
    }

    /// What quantizes its floats as they load.
    pub(crate) fn quantizer(&self) -> Option<Quantizer> {
        if let Quantized::AtLoad(quantizer) = self.quantized { Some(quantizer) } else { None }
    }

    /// The sizes that every family has.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The program of a lone rank, which has the whole model.
    pub fn whole(&self) -> &Program {
        &self.whole
    }

    /// Whether a checkpoint may have the tensor `name`, though the model does not read it.
    pub(crate) fn passes_over(&self, name: &str) -> bool {
        self.passed_over.iter().any(|prefix| name.starts_with(prefix))
    }

    /// Checks that every rank gets a part of the model.
    pub fn check_split(&self, split: Split) -> std::result::Result<(), SplitError> {
        let Config { layers, heads, hidden, vocab, .. } = self.config;
        split.check_stages(layers)?;
        self.check_shared_kv(split.pp)?;
        let recurrent = self.whole.caches.iter().filter(|group| group.retention == Retention::Snapshot);
        split.check_shards(recurrent.map(|group| group.kv_heads.len()).fold(heads, usize::min), hidden, vocab)
    }

    /// A layer can read only the pages of its own stage. The layers that read another's are always a model's last.
    fn check_shared_kv(&self, pp: usize) -> std::result::Result<(), SplitError> {
        let source = |op: &Op| if let Op::RopeQueries { layer, .. } = *op { Some(layer) } else { None };
        let Some(layer) = self.whole.ops.iter().filter_map(source).min() else { return Ok(()) };
        let most = layer as usize + 1;
        if pp <= most { Ok(()) } else { Err(SplitError::SharedKv { pp, layer, most }) }
    }

    /// The program of the rank `split`.
    pub fn program(&self, split: Split) -> std::result::Result<Program, SplitError> {
        self.program_with(split, Parallelism::default())
    }

    /// The same, if the ranks of a stage divide their work as `parallelism` says.
    pub fn program_with(&self, split: Split, parallelism: Parallelism) -> std::result::Result<Program, SplitError> {
        self.check_split(split)?;
        Ok(self.build_with_groups(split, parallelism, &self.whole.caches))
    }

    fn build_with_groups(&self, split: Split, parallelism: Parallelism, groups: &[CacheGroup]) -> Program {
        let builder = build(self.family, &self.json, self.config, split, parallelism, groups);
        let mut program = builder.expect("the config built the whole model").finish();
        self.quantized.apply(&mut program);
        program.with_kv_type(self.kv_type)
    }

    /// The MTP layer of a family that may have one, as floats. Its experts may be stored otherwise than the model's.
    pub(crate) fn build_mtp(&self, has_fused_experts: bool) -> Result<Mtp> {
        let mut builder =
            Builder::new(Config { has_fused_experts, ..self.config }, Split::WHOLE, Parallelism::default(), &[]);
        builder.builds_mtp = true;
        (self.family.build)(&self.json, &mut builder)?;
        Ok(Mtp { input: hidden_input(&mut builder), program: builder.finish().with_all_hidden_states() })
    }
}

fn build(
    family: &Family,
    json: &Object,
    config: Config,
    split: Split,
    parallelism: Parallelism,
    groups: &[CacheGroup],
) -> Result<Builder> {
    let mut builder = Builder::new(config, split, parallelism, groups);
    (family.build)(json, &mut builder)?;
    Ok(builder)
}
