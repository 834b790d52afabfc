//! Finds, downloads and reads the files of a model. What they mean is the business of `baton-models`.
//!
//! - A file in the cache is whole and checked, or it is not there under its name.
//! - Weights are resident only while a [`Tensor`] holds them.
//! - Fingerprints depend on content alone: not on sharding, key order or white space.

mod card;
mod error;
mod fingerprint;
mod hub;
mod json;
mod tokenizer;
mod weights;

use std::path::{Path, PathBuf};

use baton_program::{Tensor, WeightError, WeightFormat, WeightSource};
use baton_request::ModelCard;

pub use error::CheckpointError;
pub use fingerprint::Fingerprint;
pub use hub::{ConfigCheck, Hub};
pub use json::{Object, read_text};

use weights::Weights;

/// The folder that holds `model_path`, which is a folder itself or a hub name (`owner/name[@revision]`).
///
/// A hub name is downloaded as the environment says ([`Hub::from_env`]), unless it is cached already.
pub async fn locate(model_path: &str, check_config: ConfigCheck) -> Result<PathBuf, CheckpointError> {
    match local_folder(model_path)? {
        Some(folder) => Ok(folder),
        None => Hub::from_env(check_config).fetch(model_path).await,
    }
}

/// The `config.json` of `model_path`, which is as in [`locate`]. No weights are downloaded.
pub async fn locate_config(model_path: &str) -> Result<Object, CheckpointError> {
    read_config(&match local_folder(model_path)? {
        Some(folder) => folder,
        None => Hub::from_env(|_| Ok(())).fetch_config(model_path).await?,
    })
}

/// `None` if there is nothing at `model_path`, so that it may be a hub name.
fn local_folder(model_path: &str) -> Result<Option<PathBuf>, CheckpointError> {
    let path = Path::new(model_path);
    if path.exists() && !path.is_dir() {
        return Err(weights::foreign_format(path).unwrap_or_else(|| CheckpointError::NotAFolder(path.to_owned())));
    }
    Ok(path.is_dir().then(|| path.to_owned()))
}

/// The `config.json` in `folder`.
pub fn read_config(folder: &Path) -> Result<Object, CheckpointError> {
    if !folder.is_dir() {
        return Err(CheckpointError::NoFolder(folder.to_owned()));
    }
    Object::read(&folder.join(card::CONFIG)).map_err(|error| match error {
        CheckpointError::MissingFile { .. } => weights::foreign_format_in(folder).unwrap_or(error),
        error => error,
    })
}

/// A model's folder, whose weight files are open and whole.
#[derive(Debug)]
pub struct Checkpoint {
    folder: PathBuf,
    weights: Weights,
}

impl Checkpoint {
    /// Reads the headers of the weight files.
    pub fn open(folder: &Path) -> Result<Checkpoint, CheckpointError> {
        Ok(Checkpoint { folder: folder.to_owned(), weights: Weights::open(folder)? })
    }

    /// What the API server needs to serve this model as `name`, given its vocabulary size and its longest context.
    pub fn card(&self, name: &str, vocab: usize, context_length: usize) -> Result<ModelCard, CheckpointError> {
        card::read(&self.folder, name, vocab, context_length)
    }

    /// The name and shape of each tensor, in the order of their names.
    pub fn shapes(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.weights.entries.iter().map(|(name, entry)| (&**name, &*entry.shape))
    }

    /// How the tensor `name` is stored. It must be there, with this shape, in a supported format.
    pub fn format(&self, name: &str, shape: &[usize]) -> Result<WeightFormat, CheckpointError> {
        self.weights.find(name, shape).map(|(_, dtype)| WeightFormat::Float(dtype))
    }

    /// Maps the tensor `name`, on the same conditions.
    pub fn map(&self, name: &str, shape: &[usize]) -> Result<Tensor, CheckpointError> {
        self.weights.map(name, shape)
    }

    /// BLAKE3, in hex, of `settings` and of every tensor. It reads all weights.
    pub fn fingerprint(&self, settings: Fingerprint) -> Result<String, CheckpointError> {
        settings.finish(&self.weights)
    }

    /// BLAKE3, in hex, of what the card's tokenizer says.
    pub fn tokenizer_fingerprint(&self) -> Result<String, CheckpointError> {
        fingerprint::of_json(&self.folder.join(tokenizer::TOKENIZER), &tokenizer::read(&self.folder)?)
    }
}

impl WeightSource for Checkpoint {
    fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor, WeightError> {
        self.map(name, shape).map_err(|error| WeightError(error.to_string()))
    }
}
