//! A file's header: its metadata, and where its tensors lie. The headers of a split model's files join into one.

use std::collections::BTreeMap;
use std::path::Path;

use bytes::Bytes;

use super::cursor::Cursor;
use super::metadata::Metadata;
use super::types::TensorType;
use crate::error::{CheckpointError, Result};
use crate::json::LFS_POINTER;

pub(super) const MAGIC: [u8; 4] = *b"GGUF";
const MAX_KEYS: usize = 1 << 16;
const MAX_TENSORS: usize = 1 << 16;
const MAX_DIMENSIONS: u32 = 4;

#[derive(Debug)]
pub(crate) struct Header {
    pub(super) metadata: Metadata,
    pub(super) tensors: BTreeMap<String, Stored>,
    /// The length of its file, with and without the padding after the last tensor.
    lengths: [u64; 2],
}

/// Where a tensor lies.
#[derive(Clone, Debug)]
pub(super) struct Stored {
    /// Which of a split model's files has it.
    pub part: usize,
    pub kind: TensorType,
    /// The outermost dimension is first, as in safetensors. None is zero.
    pub shape: Vec<usize>,
    pub offset: u64,
    pub len: usize,
}

impl Header {
    /// `bytes` are the start of the file at `path`. If they end too soon, the error says that it is truncated.
    pub fn parse(path: &Path, bytes: &Bytes) -> Result<Self> {
        let mut cursor = Cursor { path, bytes, at: 0 };
        if bytes.starts_with(LFS_POINTER.as_bytes()) {
            return Err(CheckpointError::LfsPointer(path.to_owned()));
        } else if cursor.array()? != MAGIC {
            return Err(cursor.invalid("it is not a GGUF file"));
        }
        let unsupported = |what: String| CheckpointError::unsupported(what, "versions 2 and 3, little-endian");
        match cursor.u32()? {
            2 | 3 => {}
            version if version.swap_bytes() < 4 && version > 0 => return Err(unsupported("big-endian GGUF".into())),
            version => return Err(unsupported(format!("version {version} of GGUF"))),
        }
        let (count, keys) = (cursor.count("tensors", MAX_TENSORS)?, cursor.count("keys", MAX_KEYS)?);
        let metadata = Metadata::read(&mut cursor, bytes, keys)?;
        let alignment: u32 = metadata.get("general.alignment")?.unwrap_or(32);
        if !alignment.is_power_of_two() {
            return Err(cursor.invalid(format!("general.alignment is {alignment}, which is not a power of two")));
        }
        let mut listed = (0..count).map(|_| Stored::read(&mut cursor)).collect::<Result<Vec<_>>>()?;
        listed.sort_by_key(|(_, stored)| stored.offset);

        // Tensors follow each other with no gap but their padding, so a wrong type or shape shows as a wrong offset.
        let padded = |offset: u64| offset.next_multiple_of(alignment.into());
        let (mut tensors, mut end) = (BTreeMap::new(), cursor.at as u64);
        let start = padded(end);
        for (name, stored) in listed {
            let (offset, expected) = (padded(end), padded(end) - start);
            if stored.offset != expected {
                let place = format!("the tensor {name:?} is at byte {} of the data", stored.offset);
                return Err(cursor.invalid(format!("{place}, but the types and shapes before it end at {expected}")));
            }
            end = offset + stored.len as u64;
            if tensors.insert(name.to_owned(), Stored { offset, ..stored }).is_some() {
                return Err(cursor.invalid(format!("it has the tensor {name:?} twice")));
            }
        }
        Ok(Self { metadata, tensors, lengths: [end, padded(end)] })
    }

    /// Checks that its tensors fill a file of `found` bytes.
    pub fn check_length(&self, found: u64) -> Result<()> {
        let [expected, padded] = self.lengths;
        if found < expected {
            Err(CheckpointError::Truncated { path: self.metadata.path.clone(), found, expected })
        } else if found > padded {
            Err(self.metadata.invalid(format!("{} bytes follow its last tensor", found - padded)))
        } else {
            Ok(())
        }
    }

    /// The header of the model whose files have `parts`, in order. The first has the metadata.
    pub(super) fn join(parts: Vec<Self>) -> Result<Self> {
        let (count, mut whole) = (parts.len(), None::<Self>);
        for (part, mut header) in parts.into_iter().enumerate() {
            let number = |key| header.metadata.get::<usize>(key).map(Option::unwrap_or_default);
            let (own, of) = (number("split.no")?.saturating_add(1), number("split.count")?.max(1));
            if (own, of) != (part + 1, count) {
                let name = format!("NAME-{own:05}-of-{of:05}.gguf");
                return Err(header.metadata.invalid(format!("it is file {own} of {of}, so its name must be {name}")));
            }
            let Some(whole) = &mut whole else {
                whole = Some(header);
                continue;
            };
            for (name, stored) in std::mem::take(&mut header.tensors) {
                if whole.tensors.insert(name.clone(), Stored { part, ..stored }).is_some() {
                    return Err(header.metadata.invalid(format!("the tensor {name:?} is also in another file")));
                }
            }
        }
        let whole = whole.expect("a model has a file");
        match (whole.metadata.get::<usize>("split.tensors.count")?, whole.tensors.len()) {
            (Some(said), found) if count > 1 && said != found => {
                Err(whole.metadata.invalid(format!("its files should have {said} tensors, but they have {found}")))
            }
            _ => Ok(whole),
        }
    }
}

impl Stored {
    /// No tensor is larger, so the sum of their sizes cannot overflow.
    const MAX_BYTES: usize = 1 << 40;

    fn read<'a>(cursor: &mut Cursor<'a>) -> Result<(&'a str, Self)> {
        let (name, dimensions) = (cursor.name()?, cursor.u32()?);
        if !(1..=MAX_DIMENSIONS).contains(&dimensions) {
            return Err(cursor.invalid(format!("the tensor {name:?} has {dimensions} dimensions")));
        }
        let mut shape = (0..dimensions).map(|_| Ok(cursor.u64()? as usize)).collect::<Result<Vec<_>>>()?;
        let (kind, offset) = (TensorType::of(cursor.u32()?, name)?, cursor.u64()?);
        let len =
            kind.row_bytes(shape[0]).and_then(|row| shape[1..].iter().try_fold(row, |len, &n| len.checked_mul(n)));
        shape.reverse();
        match len {
            Some(len @ 1..=Self::MAX_BYTES) => Ok((name, Self { part: 0, kind, shape, offset, len })),
            _ => Err(cursor.invalid(format!("the {} tensor {name:?} cannot have the shape {shape:?}", kind.name()))),
        }
    }

    /// The tensors that are stacked along its first dimension.
    pub fn entries(&self) -> impl Iterator<Item = Self> {
        let (count, shape) =
            if self.shape.len() > 1 { (self.shape[0], &self.shape[1..]) } else { (1, &self.shape[..]) };
        let len = self.len / count;
        (0..count).map(move |index| Self {
            shape: shape.to_vec(),
            offset: self.offset + (index * len) as u64,
            len,
            ..*self
        })
    }
}
