//! Finds, downloads and reads model checkpoints.
//!
//! - A model that would be computed wrongly is refused by name, before its weights are downloaded.
//! - A file in the cache is whole and checked, or it is not there under its name.
//! - Weights are resident only while a [`Tensor`] holds them.
//! - Fingerprints depend on content alone: not on sharding, key order or white space.

mod card;
mod config;
mod error;
mod family;
mod fingerprint;
mod hub;
mod json;
mod rope;
mod tokenizer;
mod weights;

use std::path::{Path, PathBuf};

use baton_request::ModelCard;

pub use config::{Activation, ModelConfig, Window};
pub use error::CheckpointError;
pub use hub::Hub;
pub use json::read_text;
pub use weights::{Dtype, Tensor};

use weights::Weights;

/// The folder that holds `model_path`, which is a folder itself or a hub name (`owner/name[@revision]`).
///
/// A hub name is downloaded as the environment says ([`Hub::from_env`]), unless it is cached already.
pub async fn locate(model_path: &str) -> Result<PathBuf, CheckpointError> {
    let path = Path::new(model_path);
    if path.is_dir() {
        Ok(path.to_owned())
    } else if path.exists() {
        Err(weights::foreign_format(path).unwrap_or_else(|| CheckpointError::NotAFolder(path.to_owned())))
    } else {
        Hub::from_env().fetch(model_path).await
    }
}

/// A supported model on disk, whose config and tensor directory have been checked.
#[derive(Debug)]
pub struct Checkpoint {
    folder: PathBuf,
    config: ModelConfig,
    weights: Weights,
}

impl Checkpoint {
    /// Reads the config and the headers of the weight files. Of the weights, it reads only an output matrix that the
    /// config ties to the embedding: as in transformers, the two are tied only if they are equal.
    pub fn open(folder: &Path) -> Result<Checkpoint, CheckpointError> {
        if !folder.is_dir() {
            return Err(CheckpointError::NoFolder(folder.to_owned()));
        }
        let mut config = ModelConfig::read(folder).map_err(|error| match error {
            CheckpointError::MissingFile { .. } => weights::foreign_format_in(folder).unwrap_or(error),
            error => error,
        })?;
        let weights = Weights::open(folder)?;
        config.tied_embeddings = config.tied_embeddings && !weights.has_own_head()?;
        Ok(Checkpoint { folder: folder.to_owned(), config, weights })
    }

    /// The model's shape.
    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// What the edge needs to serve this model as `name`.
    pub fn card(&self, name: &str) -> Result<ModelCard, CheckpointError> {
        card::read(&self.folder, &self.config, name)
    }

    /// Maps the tensor `name`, which must have this shape.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor, CheckpointError> {
        self.weights.tensor(name, shape)
    }

    /// Refuses a tensor of the decoder that has not been asked for, among those whose names `is_owned` holds for. The model
    /// would be computed without it.
    pub fn refuse_unused(&self, is_owned: impl Fn(&str) -> bool) -> Result<(), CheckpointError> {
        self.weights.refuse_unused(is_owned)
    }

    /// BLAKE3, in hex, of every tensor and of the config values that affect the arithmetic. Reads all weights.
    pub fn fingerprint(&self) -> Result<String, CheckpointError> {
        fingerprint::of_model(&self.config, &self.weights)
    }

    /// BLAKE3, in hex, of what the card's tokenizer says.
    pub fn tokenizer_fingerprint(&self) -> Result<String, CheckpointError> {
        fingerprint::of_json(&self.folder.join(tokenizer::TOKENIZER), &tokenizer::read(&self.folder)?)
    }
}
