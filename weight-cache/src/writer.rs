//! Writes a file: the weights, a block at a time, and then their digest.

use std::io::{self, Write};

use crate::checksum::{self, BLOCK_BYTES};
use crate::folder::{Folder, Partial};
use crate::{Key, WeightCache, Weights};

/// Takes the bytes of a vacant entry. Dropping it leaves the entry vacant.
pub struct Writer {
    cache: WeightCache,
    key: Key,
    partial: Partial,
    /// The start of the next block.
    buffer: Vec<u8>,
    checksums: Vec<u64>,
    len: u64,
}

impl Writer {
    pub(crate) fn new(cache: WeightCache, key: Key, partial: Partial) -> Self {
        Self { cache, key, partial, buffer: Vec::with_capacity(BLOCK_BYTES), checksums: Vec::new(), len: 0 }
    }

    /// Ends the file, lets other workers have it, and maps it.
    pub fn finish(mut self) -> io::Result<Weights> {
        if !self.buffer.is_empty() {
            self.write_buffer()?;
        }
        let Self { cache, key, mut partial, checksums, len, .. } = self;
        let digest = checksum::digest(key, len, &checksums);
        partial.file.write_all(&digest)?;
        partial.file.set_len(len + digest.len() as u64)?;
        // It is not synced, since a file that a crash cuts short fails its check.
        let file = Folder::lock(&cache)?.publish(key, partial)?;
        Weights::load(&file, key, cache.spare_memory)
    }

    fn write_block(&mut self, block: &[u8]) -> io::Result<()> {
        self.checksums.push(checksum::of_block(block));
        self.len += block.len() as u64;
        self.partial.file.write_all(block)
    }

    fn write_buffer(&mut self) -> io::Result<()> {
        let buffer = std::mem::take(&mut self.buffer);
        self.write_block(&buffer)?;
        self.buffer = buffer;
        self.buffer.clear();
        Ok(())
    }
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let taken = &bytes[..bytes.len().min(BLOCK_BYTES - self.buffer.len())];
        if taken.len() == BLOCK_BYTES {
            self.write_block(taken)?;
        } else {
            self.buffer.extend_from_slice(taken);
            if self.buffer.len() == BLOCK_BYTES {
                self.write_buffer()?;
            }
        }
        Ok(taken.len())
    }

    /// Only whole blocks are written before [`finish`](Self::finish).
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
