//! The digest that ends a file: BLAKE3 of the key, the length of the weights, and a CRC-64 of each of their blocks.
//!
//! It guards against accidents, at the speed of memory. Only the file's owner can write it, and so forge it.

use std::io;

use baton_hicache::huge_pages::HUGE_PAGE_BYTES;

use crate::Key;

/// A block is also written in one call, which lets the file system cache it in a huge page.
pub const BLOCK_BYTES: usize = HUGE_PAGE_BYTES;
/// More would only queue for memory.
const MAX_THREADS: usize = 8;

pub type Digest = [u8; blake3::OUT_LEN];

pub fn of_block(block: &[u8]) -> u64 {
    crc_fast::crc64_nvme(block)
}

pub fn digest(key: Key, len: u64, blocks: &[u64]) -> Digest {
    let mut hasher = blake3::Hasher::new_keyed(key.0.as_bytes());
    [len].iter().chain(blocks).for_each(|word| _ = hasher.update(&word.to_le_bytes()));
    hasher.finalize().into()
}

pub fn verify(bytes: &[u8], key: Key, expected: Digest) -> io::Result<()> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
    let shares = bytes.chunks(bytes.len().div_ceil(threads).next_multiple_of(BLOCK_BYTES));
    let blocks: Vec<u64> = std::thread::scope(|scope| {
        let check = |share: &[u8]| Vec::from_iter(share.chunks(BLOCK_BYTES).map(of_block));
        let workers = Vec::from_iter(shares.map(|share| scope.spawn(move || check(share))));
        workers.into_iter().flat_map(|worker| worker.join().expect("a checksum does not panic")).collect()
    });
    if digest(key, bytes.len() as u64, &blocks) == expected { Ok(()) } else { Err(damaged()) }
}

pub fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the file is damaged")
}
