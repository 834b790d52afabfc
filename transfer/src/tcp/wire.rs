//! What crosses a KV connection.
//!
//! ```text
//! dialer    nonce
//! listener  nonce
//! dialer    proof
//! listener  proof
//! dialer    Fetch              any number of times
//! listener  true, then bytes   or false, and the connection closes
//! ```

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::TcpStream;

use baton_hicache::PageId;
use serde::{Deserialize, Serialize};

use crate::protocol::ExportId;
use crate::secret::{Side, random_bytes};
use crate::{ClusterSecret, codec};

/// Bytes are moved and checked in batches of about this size, so that they are checked while still in the CPU's cache.
const BATCH_BYTES: usize = 256 << 10;

/// Asks for the same runs of each of some pages. It names no address: only granted pages, and offsets inside them.
#[derive(Debug, Serialize, Deserialize)]
pub struct Fetch {
    pub export: ExportId,
    pub group: usize,
    pub pages: Vec<PageId>,
    /// Offset in the page, and length.
    pub runs: Vec<(usize, usize)>,
}

/// How many pages go in a batch when `bytes` of each are moved.
pub fn batch_pages(bytes: usize) -> usize {
    (BATCH_BYTES / bytes.max(1)).max(1)
}

/// Both ends prove the secret. The listener says nothing that depends on it until the dialer has.
pub fn authenticate(mut stream: &TcpStream, secret: &ClusterSecret, side: Side) -> io::Result<()> {
    let receive = |mut stream: &TcpStream| {
        let mut bytes = [0; 32];
        stream.read_exact(&mut bytes).map(|()| bytes)
    };
    let own = random_bytes();
    stream.write_all(&own)?;
    let theirs = receive(stream)?;
    match side {
        Side::Dialer => {
            let challenge = [own, theirs].concat();
            stream.write_all(&secret.proof(Side::Dialer, &challenge))?;
            secret.verify(Side::Listener, &challenge, receive(stream)?)
        }
        Side::Listener => {
            let challenge = [theirs, own].concat();
            secret.verify(Side::Dialer, &challenge, receive(stream)?)?;
            stream.write_all(&secret.proof(Side::Listener, &challenge))
        }
    }
}

pub fn send(mut stream: &TcpStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&codec::encode(message))
}

pub fn write_all(mut stream: &TcpStream, parts: &[&[u8]]) -> io::Result<()> {
    let mut slices: Vec<_> = parts.iter().map(|part| IoSlice::new(part)).collect();
    let mut rest = &mut slices[..];
    while !rest.is_empty() {
        let written = progress(stream.write_vectored(rest))?;
        IoSlice::advance_slices(&mut rest, written);
    }
    Ok(())
}

pub fn read_exact(mut stream: &TcpStream, parts: &mut [&mut [u8]]) -> io::Result<()> {
    let mut slices: Vec<_> = parts.iter_mut().map(|part| IoSliceMut::new(part)).collect();
    let mut rest = &mut slices[..];
    while !rest.is_empty() {
        let read = progress(stream.read_vectored(rest))?;
        IoSliceMut::advance_slices(&mut rest, read);
    }
    Ok(())
}

fn progress(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Ok(0) => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the peer closed the connection")),
        Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(0),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            Err(io::Error::new(io::ErrorKind::TimedOut, "the peer stalled"))
        }
        other => other,
    }
}
