//! The directory of tensors across a checkpoint's safetensors files.

mod config;
mod modules;
mod parts;
mod quantized;
mod reader;
mod scheme;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use baton_program::{Dtype, Tensor, WeightFormat};
use bytes::Bytes;
use memmap2::MmapOptions;
use safetensors::tensor::Metadata;

pub use self::config::QuantizationConfig;
pub(crate) use self::config::{MODELOPT_CONFIG, with_modelopt_config};
use self::quantized::Quantized;
use crate::card::CONFIG;
use crate::error::{CheckpointError, Result};
use crate::json::{LFS_POINTER, Object};

pub(crate) const SINGLE: &str = "model.safetensors";
pub(crate) const INDEX: &str = "model.safetensors.index.json";
pub(crate) const PYTORCH: &str = "PyTorch pickle (.bin)";

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// Held open, so that the bytes that are fingerprinted and those that are loaded come from the same file.
#[derive(Debug)]
pub(crate) struct Shard {
    pub(crate) path: PathBuf,
    pub(crate) file: File,
}

impl Shard {
    /// Maps a range that was checked against the file's length.
    pub(crate) fn map(&self, offset: u64, len: usize) -> Result<Bytes> {
        // SAFETY: the range is in the file, and the mapping is read-only. As for any mapped file, nobody may rewrite it
        // in place meanwhile; the cache only ever replaces files by renaming.
        let map = unsafe { MmapOptions::new().offset(offset).len(len).map(&self.file) };
        Ok(Bytes::from_owner(map.map_err(CheckpointError::io(&self.path))?))
    }
}

/// Where a tensor lies.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub(crate) shard: Arc<Shard>,
    pub(crate) dtype: safetensors::Dtype,
    pub(crate) shape: Vec<usize>,
    pub(crate) offset: u64,
    pub(crate) len: usize,
}

impl Entry {
    /// `None` unless it holds weights as floats.
    pub(crate) fn float_type(&self) -> Option<Dtype> {
        match self.dtype {
            safetensors::Dtype::BF16 => Some(Dtype::Bf16),
            safetensors::Dtype::F16 => Some(Dtype::F16),
            safetensors::Dtype::F32 => Some(Dtype::F32),
            _ => None,
        }
    }

    /// Each tensor is mapped on its own, so that dropping it takes its pages out of the process's resident memory.
    fn map(&self) -> Result<Bytes> {
        self.shard.map(self.offset, self.len)
    }
}

#[derive(Debug)]
pub(crate) struct Weights {
    pub(crate) entries: BTreeMap<String, Entry>,
    quantized: Option<Box<Quantized>>,
}

impl Weights {
    pub(crate) fn open(folder: &Path) -> Result<Weights> {
        let files = if folder.join(SINGLE).exists() {
            BTreeSet::from([SINGLE.to_owned()])
        } else if folder.join(INDEX).exists() {
            shard_names(&folder.join(INDEX))?
        } else {
            let missing =
                CheckpointError::MissingFile { place: format!("{folder:?}"), file: format!("{SINGLE} or {INDEX}") };
            return Err(foreign_format_in(folder).unwrap_or(missing));
        };
        let mut weights = Weights { entries: BTreeMap::new(), quantized: None };
        files.iter().try_for_each(|file| weights.add_shard(&folder.join(file)))?;
        let config = with_modelopt_config(folder, Object::read_optional(&folder.join(CONFIG))?)?;
        if let Some(config) = QuantizationConfig::read(&config)? {
            weights.quantized = Some(Box::new(Quantized::new(config, &weights.entries)?));
        }
        Ok(weights)
    }

    /// The tensors of one file.
    pub(crate) fn entries_of(path: &Path) -> Result<BTreeMap<String, Entry>> {
        let mut weights = Weights { entries: BTreeMap::new(), quantized: None };
        weights.add_shard(path).map(|()| weights.entries)
    }

    fn add_shard(&mut self, path: &Path) -> Result<()> {
        let file = File::open(path).map_err(CheckpointError::opening(path))?;
        let (data_offset, header) = read_header(path, &file)?;
        let shard = Arc::new(Shard { path: path.to_owned(), file });
        for (name, info) in header.tensors() {
            let name = in_text_model(name);
            if self.entries.contains_key(&name) {
                return Err(CheckpointError::invalid(path, format!("tensor {name:?} is also in another shard")));
            }
            let (start, end) = info.data_offsets;
            let (offset, len) = (data_offset + start as u64, end - start);
            let entry = Entry { shard: shard.clone(), dtype: info.dtype, shape: info.shape.clone(), offset, len };
            self.entries.insert(name, entry);
        }
        Ok(())
    }

    pub(crate) fn quantization(&self) -> Option<&QuantizationConfig> {
        self.quantized.as_ref().map(|quantized| &quantized.config)
    }

    /// A quantized matrix is listed once, with the name that its floats would have and the shape of its codes.
    pub(crate) fn shapes(&self) -> impl Iterator<Item = (&str, &[usize])> {
        let is_listed = |name: &str| !self.quantized.as_ref().is_some_and(|quantized| quantized.accounts_for(name));
        let plain = self.entries.iter().filter(|(name, _)| is_listed(name)).map(|(name, it)| (&**name, &*it.shape));
        BTreeMap::from_iter(plain.chain(self.quantized.iter().flat_map(|quantized| quantized.shapes()))).into_iter()
    }

    pub(crate) fn format(&self, name: &str, shape: &[usize]) -> Result<WeightFormat> {
        match &self.quantized {
            Some(quantized) if quantized.has(name) => quantized.format(name, shape),
            _ => self.floats(name, shape).map(|(_, dtype)| WeightFormat::Float(dtype)),
        }
    }

    pub(crate) fn map(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        match &self.quantized {
            Some(quantized) if quantized.has(name) => quantized.map(name, shape),
            _ => self.floats(name, shape).and_then(|(entry, dtype)| Ok(Tensor::new(dtype, shape, entry.map()?))),
        }
    }

    fn floats(&self, name: &str, shape: &[usize]) -> Result<(&Entry, Dtype)> {
        let entry = self.entries.get(name).ok_or_else(|| CheckpointError::MissingTensor(name.to_owned()))?;
        let dtype = entry.float_type().ok_or_else(|| {
            let supported = "BF16, F16, F32, and codes that have their scales and a quantization_config";
            CheckpointError::unsupported(format!("{} for tensor {name}", entry.dtype), supported)
        })?;
        if entry.shape != shape {
            let (found, expected) = (entry.shape.clone(), shape.to_vec());
            return Err(CheckpointError::WrongShape { name: name.to_owned(), found, expected });
        }
        Ok((entry, dtype))
    }
}

/// A checkpoint with a vision tower keeps its text model under one of two prefixes.
pub(crate) fn in_text_model(name: String) -> String {
    let renamed = [("language_model.", ""), ("model.language_model.", "model.")]
        .into_iter()
        .find_map(|(prefix, plain)| Some(format!("{plain}{}", name.strip_prefix(prefix)?)));
    renamed.unwrap_or(name)
}

/// The files that an index names. Each is a plain name, so that it can leave neither the folder nor its URL.
pub(crate) fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    let index = Object::read(index)?;
    let names: BTreeSet<String> = index.require::<BTreeMap<String, String>>("weight_map")?.into_values().collect();
    match names.iter().find(|name| !(is_plain_name(name) && name.ends_with(".safetensors"))) {
        Some(name) => Err(index.invalid(format!("{name:?} is not the name of a safetensors file beside the index"))),
        None if names.is_empty() => Err(index.invalid("weight_map is empty")),
        None => Ok(names),
    }
}

/// Whether `name` is safe as one component of a path or a URL.
pub(crate) fn is_plain_name(name: &str) -> bool {
    (1..=200).contains(&name.len())
        && !name.starts_with('.')
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

/// Where the data starts, and the header, whose tensors are known to fill the rest of the file exactly.
fn read_header(path: &Path, file: &File) -> Result<(u64, Metadata)> {
    let found = file.metadata().map_err(CheckpointError::io(path))?.len();
    let truncated = |expected| CheckpointError::Truncated { path: path.to_owned(), found, expected };
    let read_next = |len: u64, end: u64| {
        let mut bytes = Vec::new();
        file.take(len).read_to_end(&mut bytes).map_err(CheckpointError::io(path))?;
        if bytes.len() as u64 == len { Ok(bytes) } else { Err(truncated(end)) }
    };
    let prefix = read_next(8, 8)?;
    if LFS_POINTER.as_bytes().starts_with(&prefix) {
        return Err(CheckpointError::LfsPointer(path.to_owned()));
    }
    let header_len = u64::from_le_bytes(prefix.try_into().expect("eight bytes were read"));
    if header_len > MAX_HEADER_BYTES {
        return Err(CheckpointError::invalid(path, "it is not a safetensors file"));
    }
    let data_offset = 8 + header_len;
    let header: Metadata = serde_json::from_slice(&read_next(header_len, data_offset)?)
        .map_err(|error| CheckpointError::invalid(path, format!("bad safetensors header: {error}")))?;
    let expected = data_offset.saturating_add(header.data_len() as u64);
    match found.checked_sub(expected) {
        None => Err(truncated(expected)),
        Some(0) => Ok((data_offset, header)),
        Some(extra) => Err(CheckpointError::invalid(path, format!("{extra} bytes follow its last tensor"))),
    }
}

/// The refusal for a file of weights in another format, if `path` is one.
pub(crate) fn foreign_format(path: &Path) -> Option<CheckpointError> {
    let format = match path.extension()?.to_str()? {
        "bin" | "pt" | "pth" => PYTORCH,
        _ => return None,
    };
    Some(CheckpointError::ForeignFormat { place: format!("{path:?}"), format })
}

/// The same for a folder. One that has safetensors files lacks something else, whatever lies beside them.
pub(crate) fn foreign_format_in(folder: &Path) -> Option<CheckpointError> {
    let files: BTreeSet<PathBuf> = fs::read_dir(folder).ok()?.flatten().map(|entry| entry.path()).collect();
    if files.iter().any(|file| file.extension().is_some_and(|extension| extension == "safetensors")) {
        return None;
    }
    files.iter().find_map(|file| foreign_format(file))
}
