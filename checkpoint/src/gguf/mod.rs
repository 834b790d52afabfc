//! Reads llama.cpp's GGUF files as a config, named tensors and a tokenizer, so that families need not know of GGUF.
//!
//! - A header is checked against its file's length before any tensor is read, and every count in it has a limit.
//! - Quantized weights keep their codes and scales. What the converter reordered is put back as rows are read.
//! - A tensor or a setting that would change the answer is used, or the file is refused.

mod architectures;
mod card;
mod cursor;
pub(crate) mod files;
mod header;
mod layers;
mod metadata;
mod names;
mod pretokenizers;
mod rope;
mod settings;
mod tokenizer;
mod types;
mod view;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use baton_program::{Dtype, Tensor, WeightFormat};
use baton_request::ModelCard;
use bytes::Bytes;

pub(crate) use self::header::Header;
use self::header::Stored;
use self::tokenizer::Vocabulary;
use self::types::TensorType;
use self::view::View;
use crate::error::{CheckpointError, Result};
use crate::fingerprint::{Digested, Fingerprint};
use crate::json::Object;
use crate::weights::Shard;

#[derive(Debug)]
pub(crate) struct Gguf {
    header: Header,
    /// Its files. It has none if only their headers were fetched.
    shards: Vec<Shard>,
    pub config: Object,
    views: BTreeMap<String, View>,
}

impl Gguf {
    /// `path` is the model's file, or any of them if it is split.
    pub fn open(path: &Path) -> Result<Self> {
        let (mut headers, mut shards) = (Vec::new(), Vec::new());
        let parts = files::parts(path);
        if let Some(missing) = parts.iter().find(|part| parts.len() > 1 && !part.exists()) {
            return Err(CheckpointError::MissingPart(missing.clone()));
        }
        for path in parts {
            let shard = Shard { file: File::open(&path).map_err(CheckpointError::io(&path))?, path };
            let len = shard.file.metadata().map_err(CheckpointError::io(&shard.path))?.len();
            let header = Header::parse(&shard.path, &shard.map(0, cursor::MAX_HEADER_BYTES.min(len as usize))?)?;
            header.check_length(len)?;
            headers.push(header);
            shards.push(shard);
        }
        Self::new(headers, shards)
    }

    /// The model whose files have `headers`, without its weights. Its config lacks any scaling that a tensor holds.
    pub fn outline(headers: Vec<Header>) -> Result<Self> {
        Self::new(headers, Vec::new())
    }

    fn new(headers: Vec<Header>, shards: Vec<Shard>) -> Result<Self> {
        let header = Header::join(headers)?;
        let divisors: Option<Vec<f32>> = match header.tensors.get(rope::DIVISORS).filter(|_| !shards.is_empty()) {
            Some(&Stored { part, kind: TensorType::Floats(Dtype::F32), offset, len: len @ ..=4096, .. }) => {
                Some(Dtype::F32.decode(&shards[part].map(offset, len)?).collect())
            }
            Some(_) => return Err(header.metadata.invalid(format!("{} is not a short F32 vector", rope::DIVISORS))),
            None => None,
        };
        let (config, views) = architectures::describe(&header, divisors.as_deref())?;
        Ok(Self { header, shards, config, views })
    }

    pub fn card(&self, name: &str, vocab: usize, context_length: usize) -> Result<ModelCard> {
        card::read(&self.header.metadata, name, vocab, context_length)
    }

    /// The text of a `tokenizer.json`. Equal vocabularies give equal texts.
    pub fn tokenizer(&self) -> Result<String> {
        Vocabulary::read(&self.header.metadata)?.into_json()
    }

    pub fn shapes(&self) -> impl Iterator<Item = (&str, &[usize])> {
        self.views.iter().map(|(name, view)| (&**name, &*view.shape))
    }

    pub fn format(&self, name: &str, shape: &[usize]) -> Result<WeightFormat> {
        let view = self.views.get(name).ok_or_else(|| CheckpointError::MissingTensor(name.to_owned()))?;
        let wrong = || format!("tensor {name} has shape {:?}, but the metadata implies {shape:?}", view.shape);
        view.format(shape).ok_or_else(|| self.header.metadata.invalid(wrong()))
    }

    pub fn map(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let (format, view) = (self.format(name, shape)?, &self.views[name]);
        Ok(view.read(self.bytes(&view.stored)?, shape, format))
    }

    /// Adds the tensors as they are stored, and the architecture, which says how they are read.
    pub fn fingerprint(&self, mut settings: Fingerprint) -> Result<String> {
        settings.text(&format!("GGUF {}", self.header.metadata.require::<String>("general.architecture")?));
        let tensors = self.header.tensors.iter().map(|(name, stored)| {
            let &Stored { kind, ref shape, offset, len, .. } = stored;
            Ok(Digested { name, kind: kind.name(), shape, shard: self.shard(stored)?, offset, len })
        });
        settings.finish_with(&tensors.collect::<Result<Vec<_>>>()?)
    }

    fn bytes(&self, stored: &Stored) -> Result<Bytes> {
        self.shard(stored)?.map(stored.offset, stored.len)
    }

    fn shard(&self, stored: &Stored) -> Result<&Shard> {
        self.shards.get(stored.part).ok_or_else(|| self.header.metadata.invalid("its weights are not downloaded"))
    }
}
