//! Reads the fields of a header in turn, and never past the file or the limit.

use std::path::Path;

use crate::error::{CheckpointError, Result};

/// Four times the largest published header, most of which is its tokenizer.
pub(crate) const MAX_HEADER_BYTES: usize = 64 << 20;

pub(super) struct Cursor<'a> {
    pub path: &'a Path,
    /// The start of the file: all of it, or at least [`MAX_HEADER_BYTES`].
    pub bytes: &'a [u8],
    pub at: usize,
}

impl<'a> Cursor<'a> {
    pub fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        let end = self.at.saturating_add(len);
        if end > MAX_HEADER_BYTES {
            return Err(self.invalid(format!("its header is larger than {} MiB", MAX_HEADER_BYTES >> 20)));
        }
        let taken = self.bytes.get(self.at..end);
        self.at = end;
        taken.ok_or_else(|| CheckpointError::TruncatedHeader { path: self.path.to_owned(), found: self.bytes.len() })
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N)?.try_into().expect("N bytes were taken"))
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    /// A number of `what`, which is at most `limit`.
    pub fn count(&mut self, what: &str, limit: usize) -> Result<usize> {
        match self.u64()? {
            count if count <= limit as u64 => Ok(count as usize),
            count => Err(self.invalid(format!("it has {count} {what}, but the limit is {limit}"))),
        }
    }

    /// The bytes of a string.
    pub fn string(&mut self) -> Result<&'a [u8]> {
        let len = self.count("bytes in a string", MAX_HEADER_BYTES)?;
        self.take(len)
    }

    /// The name of a key or a tensor.
    pub fn name(&mut self) -> Result<&'a str> {
        let len = self.count("bytes in a name", 1 << 10)?;
        str::from_utf8(self.take(len)?).map_err(|_| self.invalid("a name in its header is not UTF-8"))
    }

    pub fn invalid(&self, problem: impl ToString) -> CheckpointError {
        CheckpointError::invalid(self.path, problem)
    }
}
