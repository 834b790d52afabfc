//! Finds, downloads and reads the files of a model. What they mean is the business of `baton-models`.
//!
//! - A file in the cache is whole and checked, or it is not there under its name.
//! - Weights are resident only while a [`Tensor`] holds them.
//! - Fingerprints depend on content alone: not on sharding, key order or white space.

mod card;
mod error;
mod fingerprint;
mod gguf;
mod hub;
mod json;
mod peft;
mod tokenizer;
mod weights;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use baton_program::{Tensor, WeightError, WeightFormat, WeightSource};
use baton_request::ModelCard;

pub use error::CheckpointError;
pub use fingerprint::Fingerprint;
pub use hub::{ConfigCheck, Hub};
pub use json::{Object, read_text};
pub use peft::{LoraPair, PeftAdapter};
pub use weights::QuantizationConfig;

use gguf::Gguf;
use weights::Weights;

/// The folder or the GGUF file of `model_path`, which is one itself or a hub name (`owner/name[:quant][@revision]`).
///
/// A hub name is downloaded as the environment says ([`Hub::from_env`]), unless it is cached already.
pub async fn locate(model_path: &str, check_config: ConfigCheck) -> Result<PathBuf, CheckpointError> {
    match local_path(model_path)? {
        Some(path) => Ok(path),
        None => Hub::from_env(check_config).fetch(model_path).await,
    }
}

/// What [`locate`] would give, if it needs to download no weights.
pub async fn locate_offline(model_path: &str) -> Option<PathBuf> {
    match local_path(model_path).ok()? {
        Some(path) => Some(path),
        None => Hub { offline: true, ..Hub::from_env(|_| Ok(())) }.fetch(model_path).await.ok(),
    }
}

/// The `config.json` of `model_path`, which is as in [`locate`] but is not GGUF. No weights are downloaded.
pub async fn locate_config(model_path: &str) -> Result<Object, CheckpointError> {
    read_config(&match local_path(model_path)? {
        Some(folder) => folder,
        None => Hub::from_env(|_| Ok(())).fetch_config(model_path).await?,
    })
}

/// The checkpoint of `model_path`, if it is GGUF. No weights are downloaded, so its tensors may be only listed.
pub async fn locate_gguf(model_path: &str) -> Result<Option<Checkpoint>, CheckpointError> {
    match local_path(model_path)? {
        Some(path) => gguf::files::find(&path)?.map(|file| Checkpoint::open(&file)).transpose(),
        None => Hub::from_env(|_| Ok(())).fetch_gguf_headers(model_path).await,
    }
}

/// `None` if there is nothing at `model_path`, so that it may be a hub name.
fn local_path(model_path: impl AsRef<Path>) -> Result<Option<PathBuf>, CheckpointError> {
    let path = model_path.as_ref();
    if let Some(file) = gguf::files::find(path)? {
        return Ok(Some(file));
    } else if path.exists() && !path.is_dir() {
        return Err(weights::foreign_format(path).unwrap_or_else(|| CheckpointError::NotAFolder(path.to_owned())));
    }
    Ok(path.is_dir().then(|| path.to_owned()))
}

/// What [`locate`] gave, without links that could later be turned to another model.
pub fn resolve_links(path: &Path) -> std::io::Result<PathBuf> {
    match (path.parent(), path.file_name()) {
        // The files of a split model find each other by their names.
        (Some(folder), Some(name)) if gguf::files::parts(path).len() > 1 => {
            Ok(Path::new(".").join(folder).canonicalize()?.join(name))
        }
        _ => path.canonicalize(),
    }
}

/// The `config.json` in `folder`, or the one that a GGUF file stands for.
pub fn read_config(folder: &Path) -> Result<Object, CheckpointError> {
    let found = local_path(folder)?.ok_or_else(|| CheckpointError::NoFolder(folder.to_owned()))?;
    if !found.is_dir() {
        return Ok(Gguf::open(&found)?.config);
    }
    let config = Object::read(&folder.join(card::CONFIG)).map_err(|error| match error {
        CheckpointError::MissingFile { .. } => weights::foreign_format_in(folder).unwrap_or(error),
        error => error,
    })?;
    weights::with_modelopt_config(folder, config)
}

/// A model's files, which are open and whole.
#[derive(Debug)]
pub struct Checkpoint(Files);

#[derive(Debug)]
enum Files {
    /// With the folder, which has the other files.
    Safetensors(Box<Weights>, PathBuf),
    Gguf(Box<Gguf>),
}

impl Checkpoint {
    /// Reads the headers of the weight files. `path` is a folder or a GGUF file.
    pub fn open(path: &Path) -> Result<Checkpoint, CheckpointError> {
        Ok(Checkpoint(match gguf::files::find(path)? {
            Some(file) => Files::Gguf(Gguf::open(&file)?.into()),
            None => Files::Safetensors(Weights::open(path)?.into(), path.to_owned()),
        }))
    }

    /// As [`read_config`].
    pub fn config(&self) -> Result<Object, CheckpointError> {
        match &self.0 {
            Files::Safetensors(_, folder) => read_config(folder),
            Files::Gguf(gguf) => Ok(gguf.config.clone()),
        }
    }

    /// What the API server needs to serve this model as `name`, given its vocabulary size and its longest context.
    pub fn card(&self, name: &str, vocab: usize, context_length: usize) -> Result<ModelCard, CheckpointError> {
        match &self.0 {
            Files::Safetensors(_, folder) => card::read(folder, name, vocab, context_length),
            Files::Gguf(gguf) => gguf.card(name, vocab, context_length),
        }
    }

    /// The name and shape of each tensor, in the order of their names.
    pub fn shapes(&self) -> Box<dyn Iterator<Item = (&str, &[usize])> + '_> {
        match &self.0 {
            Files::Safetensors(weights, _) => Box::new(weights.shapes()),
            Files::Gguf(gguf) => Box::new(gguf.shapes()),
        }
    }

    /// How the tensor `name` is stored. It must be there, with this shape, in a supported format.
    pub fn format(&self, name: &str, shape: &[usize]) -> Result<WeightFormat, CheckpointError> {
        match &self.0 {
            Files::Safetensors(weights, _) => weights.format(name, shape),
            Files::Gguf(gguf) => gguf.format(name, shape),
        }
    }

    /// Maps the tensor `name`, on the same conditions.
    pub fn map(&self, name: &str, shape: &[usize]) -> Result<Tensor, CheckpointError> {
        match &self.0 {
            Files::Safetensors(weights, _) => weights.map(name, shape),
            Files::Gguf(gguf) => gguf.map(name, shape),
        }
    }

    /// BLAKE3, in hex, of `settings` and of every tensor. It reads all weights.
    pub fn fingerprint(&self, settings: Fingerprint) -> Result<String, CheckpointError> {
        match &self.0 {
            Files::Safetensors(weights, _) => settings.finish(weights),
            Files::Gguf(gguf) => gguf.fingerprint(settings),
        }
    }

    /// The id and text of each token. Saving a tokenizer again keeps this, though it may write the rules in another form.
    pub fn tokens(&self) -> Result<BTreeSet<(u64, String)>, CheckpointError> {
        match &self.0 {
            Files::Safetensors(_, folder) => tokenizer::tokens(folder, &tokenizer::read(folder)?),
            Files::Gguf(gguf) => tokenizer::tokens(Path::new(""), &gguf.tokenizer()?),
        }
    }

    /// BLAKE3, in hex, of what the card's tokenizer says.
    pub fn tokenizer_fingerprint(&self) -> Result<String, CheckpointError> {
        match &self.0 {
            Files::Safetensors(_, folder) => {
                fingerprint::of_json(&folder.join(tokenizer::TOKENIZER), &tokenizer::read(folder)?)
            }
            Files::Gguf(gguf) => Ok(blake3::hash(gguf.tokenizer()?.as_bytes()).to_string()),
        }
    }
}

impl WeightSource for Checkpoint {
    fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor, WeightError> {
        self.map(name, shape).map_err(|error| WeightError(error.to_string()))
    }
}
