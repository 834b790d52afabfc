//! The one place that reads a checkpoint's text files, so that all of them get the same leniency and errors.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{CheckpointError, Result};

/// Several times the largest published tokenizer.
pub(crate) const MAX_TEXT_BYTES: u64 = 256 << 20;

/// How a file starts when its repository was cloned without Git LFS.
pub(crate) const LFS_POINTER: &str = "version https://git-lfs";

/// A file's text, with no byte-order mark and with Unix line ends.
pub fn read_text(path: &Path) -> Result<String> {
    let file = File::open(path).map_err(CheckpointError::opening(path))?;
    if file.metadata().map_err(CheckpointError::io(path))?.len() > MAX_TEXT_BYTES {
        return Err(CheckpointError::invalid(path, format!("it is larger than {} MiB", MAX_TEXT_BYTES >> 20)));
    }
    let mut bytes = Vec::new();
    file.take(MAX_TEXT_BYTES).read_to_end(&mut bytes).map_err(CheckpointError::io(path))?;
    let text = baton_text::decode(&bytes).ok_or_else(|| CheckpointError::invalid(path, "it is not UTF-8 text"))?;
    if text.starts_with(LFS_POINTER) {
        return Err(CheckpointError::LfsPointer(path.to_owned()));
    }
    Ok(text.replace("\r\n", "\n"))
}

/// Parses `text`, which came from `path`.
pub(crate) fn parse<T: DeserializeOwned>(path: &Path, text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(|error| CheckpointError::invalid(path, error))
}

/// A JSON object that remembers its file, so that errors name the file and the key. `null` counts as absent.
#[derive(Clone, Debug)]
pub struct Object {
    path: PathBuf,
    fields: Map<String, Value>,
}

impl Object {
    /// Reads `text`, which errors will say is from `path`.
    pub fn parse(path: &Path, text: &str) -> Result<Object> {
        Ok(Object { path: path.to_owned(), fields: parse(path, text)? })
    }

    pub(crate) fn read(path: &Path) -> Result<Object> {
        Object::parse(path, &read_text(path)?)
    }

    /// An absent file reads as an empty object.
    pub(crate) fn read_optional(path: &Path) -> Result<Object> {
        match Object::read(path) {
            Err(CheckpointError::MissingFile { .. }) => Ok(Object { path: path.to_owned(), fields: Map::new() }),
            result => result,
        }
    }

    /// All its keys and values.
    pub fn fields(&self) -> &Map<String, Value> {
        &self.fields
    }

    /// The value of `key`, if it has one.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let Some(value) = self.fields.get(key) else { return Ok(None) };
        serde::Deserialize::deserialize(value).map_err(|error| self.invalid(format!("{key}: {error}")))
    }

    /// For a key whose `null` means something else than its absence.
    pub fn nullable<T: DeserializeOwned>(&self, key: &str, absent: Option<T>) -> Result<Option<T>> {
        if self.fields.contains_key(key) { self.get(key) } else { Ok(absent) }
    }

    /// A number from 1e-6 to 1e15. The bounds keep every frequency and scale finite in f32.
    pub fn positive(&self, key: &str) -> Result<Option<f64>> {
        match self.get::<f64>(key)? {
            Some(value) if !(1e-6..=1e15).contains(&value) => {
                Err(self.invalid(format!("{key} is {value:?}, but must be from 1e-6 to 1e15")))
            }
            value => Ok(value),
        }
    }

    pub(crate) fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.invalid(format!("{key} is missing")))
    }

    /// The object under `key`, if there is one.
    pub fn object(&self, key: &str) -> Result<Option<Object>> {
        Ok(self.get(key)?.map(|fields| Object { path: self.path.clone(), fields }))
    }

    /// A copy in which `key` has `value`.
    pub fn with(&self, key: &str, value: Value) -> Object {
        let mut copy = self.clone();
        copy.fields.insert(key.to_owned(), value);
        copy
    }

    /// An error that names its file.
    pub fn invalid(&self, problem: impl ToString) -> CheckpointError {
        CheckpointError::invalid(&self.path, problem)
    }
}
