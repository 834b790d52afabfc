//! Everything that can go wrong with a checkpoint.

use std::io;
use std::path::{Path, PathBuf};

/// Why a checkpoint cannot be found, fetched or read. Each message is complete: none has a `source`.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum CheckpointError {
    #[error(
        "there is no folder or file {0:?}; give a checkpoint's folder, a GGUF file, or a hub name of the form owner/name"
    )]
    NoFolder(PathBuf),
    #[error("{0:?} is a file, but not a GGUF file; give the folder that holds config.json and the safetensors files")]
    NotAFolder(PathBuf),
    #[error(
        "{repo:?} is neither a folder here nor a model on {hub}; check the spelling, or set HF_TOKEN if it is private"
    )]
    UnknownRepo { repo: String, hub: String },
    #[error("{hub} has no revision {revision:?} of {repo}")]
    UnknownRevision { repo: String, revision: String, hub: String },
    #[error("access to {repo} is gated or denied; accept its terms at {hub}/{repo} and set HF_TOKEN to your token")]
    Gated { repo: String, hub: String },
    #[error("{repo:?} is neither a folder here nor complete in the cache {cache:?}, and HF_HUB_OFFLINE is set")]
    Offline { repo: String, cache: PathBuf },
    #[error("cannot download {what}: {cause}; check the network and HF_ENDPOINT, or give a local folder")]
    Network { what: String, cause: String },
    #[error("cannot download {what}: {problem}")]
    BadDownload { what: String, problem: String },
    #[error("{place} has no {file}; a checkpoint needs config.json, tokenizer.json and safetensors weights")]
    MissingFile { place: String, file: String },
    #[error("{place} holds {format} weights, which are not supported; use the model's safetensors release")]
    ForeignFormat { place: String, format: &'static str },
    #[error("{place} has several GGUF models; name one of {files}")]
    SeveralModels { place: String, files: String },
    #[error("{place} has no GGUF model with {quant:?} in its name; it has {files}")]
    UnknownQuant { place: String, quant: String, files: String },
    #[error("{0} has no safetensors checkpoint; to serve one of its GGUF files, give a name such as {0}:Q4_K_M")]
    NoQuant(String),
    #[error("{0:?} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder")]
    LfsPointer(PathBuf),
    #[error("{path:?} is truncated: it has {found} bytes of {expected}; download it again")]
    Truncated { path: PathBuf, found: u64, expected: u64 },
    #[error("{path:?} is truncated: it has {found} bytes, and ends inside its header; download it again")]
    TruncatedHeader { path: PathBuf, found: usize },
    #[error("{0:?} is missing; a split GGUF model needs all its files in one folder")]
    MissingPart(PathBuf),
    #[error("{path:?} is invalid: {problem}")]
    Invalid { path: PathBuf, problem: String },
    #[error("this model uses {what}, which is not supported (supported: {supported})")]
    Unsupported { what: String, supported: String },
    #[error("--quantization {name} does not apply: {problem}")]
    QuantizationFlag { name: String, problem: String },
    #[error("the checkpoint has no tensor {0}")]
    MissingTensor(String),
    #[error("the model that the config describes has no place for the tensor {0:?}; correct the config, or remove it")]
    UnusedTensor(String),
    #[error("tensor {name} has shape {found:?}, but config.json implies {expected:?}")]
    WrongShape { name: String, found: Vec<usize>, expected: Vec<usize> },
    #[error("this {0} model has no routed experts, so there are no routes to return")]
    NoExperts(&'static str),
    #[error("the checkpoint is not of the model that is being served: {0}")]
    OtherArchitecture(String),
    #[error("the adapter {path:?} cannot be applied: {problem}")]
    Adapter { path: PathBuf, problem: String },
    #[error("cannot use {path:?}: {cause}")]
    Io { path: PathBuf, cause: io::Error },
}

pub(crate) type Result<T> = std::result::Result<T, CheckpointError>;

impl CheckpointError {
    pub(crate) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { path: path.to_owned(), cause }
    }

    /// For opening a file that a checkpoint must have.
    pub(crate) fn opening(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| match (cause.kind(), path.parent(), path.file_name()) {
            (io::ErrorKind::NotFound, Some(folder), Some(file)) => {
                Self::MissingFile { place: format!("{folder:?}"), file: file.to_string_lossy().into_owned() }
            }
            _ => Self::io(path)(cause),
        }
    }

    pub(crate) fn invalid(path: &Path, problem: impl ToString) -> Self {
        Self::Invalid { path: path.to_owned(), problem: one_line(&problem.to_string()) }
    }

    pub(crate) fn adapter(path: &Path, problem: impl ToString) -> Self {
        Self::Adapter { path: path.to_owned(), problem: one_line(&problem.to_string()) }
    }

    /// Refuses a checkpoint in place of another, because of this `difference`.
    pub fn other_architecture(difference: &str) -> Self {
        Self::OtherArchitecture(one_line(difference))
    }

    /// Refuses a model that uses `what`, and says what is `supported` in its place.
    pub fn unsupported(what: impl Into<String>, supported: impl Into<String>) -> Self {
        Self::Unsupported { what: one_line(&what.into()), supported: supported.into() }
    }
}

/// Makes text that quotes a file fit for a log or a terminal.
fn one_line(text: &str) -> String {
    const MOST_CHARS: usize = 2000;
    let shown = |char: char| if char.is_control() { char.escape_default().to_string() } else { char.into() };
    let rest = text.chars().nth(MOST_CHARS).map(|_| "...".to_owned());
    text.chars().take(MOST_CHARS).map(shown).chain(rest).collect()
}
