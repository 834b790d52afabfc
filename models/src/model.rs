//! A checkpoint whose tensors are those of its architecture.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use baton_checkpoint::{Checkpoint, CheckpointError, Object};
use baton_program::KvType;
use baton_request::ModelCard;

use crate::architecture::Architecture;
use crate::config::Config;
use crate::layers::{EMBEDDING, HEAD};
use crate::mtp::Mtp;
use crate::quantization::Quantized;
use crate::{Result, fingerprint};

/// How the name of a tensor ends that has all of a layer's experts.
const FUSED_EXPERTS: &str = ".experts.gate_up_proj";

/// The folder or the GGUF file of `model_path`, which is one itself or a hub name (`owner/name[:quant][@revision]`).
///
/// A hub name is downloaded unless it is cached. If no family accepts its config, its weights are not downloaded.
pub async fn locate(model_path: &str) -> Result<PathBuf> {
    baton_checkpoint::locate(model_path, |json| Architecture::read(json).map(drop)).await
}

/// What `model_path` computes, from its files if they are all here, and otherwise from its config or its GGUF headers. No
/// weights are downloaded.
pub async fn locate_architecture(model_path: &str) -> Result<Architecture> {
    if let Some(Ok(model)) = baton_checkpoint::locate_offline(model_path).await.map(|path| Model::open(&path)) {
        return Ok(model.architecture);
    }
    match baton_checkpoint::locate_gguf(model_path).await? {
        Some(checkpoint) => Ok(Model::new(checkpoint.config()?, || Ok(checkpoint))?.architecture),
        None => Architecture::read(baton_checkpoint::locate_config(model_path).await?),
    }
}

/// A supported model on disk.
#[derive(Debug)]
pub struct Model {
    architecture: Architecture,
    checkpoint: Checkpoint,
}

impl Model {
    /// Reads the config and the headers of the weight files, and checks that they agree.
    ///
    /// Of the weights, it reads only stray biases and an output matrix that the config ties to the embedding. As in
    /// transformers, the two are tied only if they are equal.
    pub fn open(path: &Path) -> Result<Self> {
        Self::new(baton_checkpoint::read_config(path)?, || Checkpoint::open(path))
    }

    fn new(json: Object, open: impl FnOnce() -> Result<Checkpoint>) -> Result<Self> {
        let (architecture, stored) = Architecture::read_unquantized(json)?;
        let checkpoint = open()?;
        let is_fused =
            |name: &str| name.ends_with(FUSED_EXPERTS) && is_in_decoder(name) && !architecture.passes_over(name);
        let config = Config {
            tied_embeddings: architecture.config().tied_embeddings
                && !has_own_head(&checkpoint, architecture.config())?,
            has_fused_experts: checkpoint.shapes().any(|(name, _)| is_fused(name)),
            ..*architecture.config()
        };
        let architecture = architecture.with_config(config)?;
        let quantized = Quantized::find(stored.as_ref(), architecture.whole(), &checkpoint)?;
        let model = Self { architecture: architecture.with_quantized(quantized), checkpoint };
        model.check_tensors().map(|()| model)
    }

    /// The same model under `--quantization name`, if there is a `name`.
    pub fn quantized(self, name: Option<&str>) -> Result<Self> {
        Ok(Self { architecture: self.architecture.quantized(name)?, ..self })
    }

    /// The same model, with its keys, values and latents cached as `kv_type`.
    pub fn with_kv_type(self, kv_type: KvType) -> Self {
        Self { architecture: self.architecture.with_kv_type(kv_type), ..self }
    }

    /// The same model, which caches the experts that each token is routed to in a further group.
    pub fn with_routes(self) -> Result<Self> {
        Ok(Self { architecture: self.architecture.with_routes()?, ..self })
    }

    /// Checks that the weights of `other` can take the place of its own. An error names the first difference.
    ///
    /// Both must have been given the same `--quantization`, KV type and routes. Their floats may be of any types.
    pub fn check_same_architecture(&self, other: &Model) -> Result<()> {
        let difference = match self.architecture.first_difference(&other.architecture) {
            None if have_other_tokenizers(&self.checkpoint, &other.checkpoint)? => {
                Some("its tokenizer has other tokens".into())
            }
            difference => difference,
        };
        difference.map_or(Ok(()), |difference| Err(CheckpointError::other_architecture(&difference)))
    }

    /// What it computes.
    pub fn architecture(&self) -> &Architecture {
        &self.architecture
    }

    /// Its sizes.
    pub fn config(&self) -> &Config {
        self.architecture.config()
    }

    /// Its files.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// Its layer for multi-token prediction, if the checkpoint has one.
    pub fn mtp(&self) -> Result<Option<Mtp>> {
        let has = |tensor: &str| self.checkpoint.shapes().any(|(name, _)| name == tensor);
        let Some(names) = self.architecture.mtp.as_ref().filter(|names| has(&names.projection)) else {
            return Ok(None);
        };
        let mut mtp = self.architecture.build_mtp(has(&format!("{}.mlp{FUSED_EXPERTS}", names.layer)))?;
        let stored = Quantized::find(None, &mtp.program, &self.checkpoint)?;
        self.architecture.quantizer().map_or(stored, Quantized::AtLoad).apply(&mut mtp.program);
        Ok(Some(mtp))
    }

    /// What the API server needs to serve this model as `name`.
    pub fn card(&self, name: &str) -> Result<ModelCard> {
        self.checkpoint.card(name, self.config().vocab, self.config().context_length)
    }

    /// BLAKE3, in hex, of every tensor and of every setting that affects the arithmetic. It reads all weights.
    pub fn fingerprint(&self) -> Result<String> {
        let mut settings = fingerprint::of_settings(self.config(), self.architecture.whole());
        if let Some(quantizer) = self.architecture.quantizer() {
            settings.text(&quantizer.identity());
        }
        self.checkpoint.fingerprint(settings)
    }

    /// Refuses a tensor that the model would be computed without.
    fn check_tensors(&self) -> Result<()> {
        let used: HashSet<_> = self.architecture.whole().tensors().map(|(name, _)| name).chain([HEAD]).collect();
        for (name, shape) in self
            .checkpoint
            .shapes()
            .filter(|(name, _)| is_in_decoder(name) && !self.architecture.passes_over(name) && !used.contains(name))
        {
            // Converters write biases of zeros for layers that have none.
            if !name.ends_with(".bias") || self.checkpoint.map(name, shape)?.values().any(|value| value != 0.0) {
                return Err(CheckpointError::UnusedTensor(name.to_owned()));
            }
        }
        Ok(())
    }
}

/// Trainers often save a model without its tokenizer, and delete old checkpoints. Then there is nothing to compare.
fn have_other_tokenizers(own: &Checkpoint, other: &Checkpoint) -> Result<bool> {
    match (own.tokens(), other.tokens()) {
        (Err(CheckpointError::MissingFile { .. }), _) | (_, Err(CheckpointError::MissingFile { .. })) => Ok(false),
        (own, other) => Ok(own? != other?),
    }
}

/// Whether there is an output matrix that is not a copy of the embedding.
fn has_own_head(checkpoint: &Checkpoint, config: &Config) -> Result<bool> {
    let map = |name| checkpoint.map(name, &[config.vocab, config.hidden]);
    Ok(checkpoint.shapes().any(|(name, _)| name == HEAD) && map(HEAD)? != map(EMBEDDING)?)
}

/// Whether text passes through the tensor. It does not pass through a vision tower or another task's head. The RoPE
/// frequencies that old checkpoints store are computed from the config instead.
fn is_in_decoder(name: &str) -> bool {
    let is_under = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    is_under(&["model.", "lm_head."])
        && !is_under(&["model.vision_tower.", "model.visual.", "model.multi_modal_projector."])
        && !name.contains(".rotary_emb.")
}
