//! The messages on a link's TCP connection. Pages never cross it.
//!
//! ```text
//! both    prove the cluster secret
//! reader  how many NICs it has
//! holder  Welcome
//! reader  a QueuePairInfo for each lane
//! holder  true
//! reader  Open                   any number of times
//! holder  true                   or false, and the link closes
//! reader    Stage                for each batch, if the holder's arena is staged
//! holder    true
//! reader  Close                  once its READs are over
//! holder  true                   once it has released the pages, so that their revocation does not close the link
//! ```

use std::io::{self, Write};
use std::net::TcpStream;

use baton_hicache::{PerGroup, Run};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::verbs::{QueuePairInfo, RemoteRegion};
use crate::pipes::{HANDSHAKE_TIMEOUT, PageFetch, closed, stalled};
use crate::secret::Side;
use crate::{TransportConfig, codec, tcp};

/// A batch is one chained post. It is small enough to be checked while the next ones are on the wire.
const BATCH_BYTES: usize = 512 << 10;
pub const MAX_BATCH_PIECES: usize = 128;
/// A fetch of this many pages fits in a frame, with a run for each layer.
pub const MAX_FETCH_PAGES: usize = 4096;
const MAX_FRAME_BYTES: usize = 64 << 10;

#[derive(Serialize, Deserialize)]
pub struct Welcome {
    /// How many NICs the link uses: as many as both ends have.
    pub nics: usize,
    pub page_bytes: PerGroup<usize>,
    pub lanes: Vec<HolderLane>,
}

#[derive(Serialize, Deserialize)]
pub struct HolderLane {
    pub info: QueuePairInfo,
    pub buffer: RemoteRegion,
    /// `None` where an arena is staged.
    pub arenas: PerGroup<Option<RemoteRegion>>,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Asks permission to read, so that a revocation knows whom to disconnect and wait for.
    Open(PageFetch),
    /// Asks the holder to copy the next batch to this lane's staging buffer.
    Stage(usize),
    Close,
}

/// One READ: a run, or some of its tiles, of the fetch's page number `page`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Piece {
    pub page: usize,
    pub run: Run,
}

/// The most bytes in a batch of whole tiles.
pub fn batch_bytes(tile_bytes: usize) -> usize {
    (BATCH_BYTES / tile_bytes).max(1) * tile_bytes
}

/// Divides `runs` of each of `pages` pages into batches. Both ends compute the same batches.
pub fn batches(pages: usize, runs: &[Run], tile_bytes: usize) -> impl Iterator<Item = Vec<Piece>> {
    let most = batch_bytes(tile_bytes);
    let cut = move |Run { src, dst, len }| {
        (0..len).step_by(most).map(move |at| Run { src: src + at, dst: dst + at, len: most.min(len - at) })
    };
    let of_page = move |page| runs.iter().copied().flat_map(cut).map(move |run| Piece { page, run });
    let mut pieces = (0..pages).flat_map(of_page).peekable();
    std::iter::from_fn(move || {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while let Some(piece) = pieces.next_if(|next| batch.len() < MAX_BATCH_PIECES && bytes + next.run.len <= most) {
            bytes += piece.run.len;
            batch.push(piece);
        }
        (!batch.is_empty()).then_some(batch)
    })
}

/// Sets a new connection's socket options, and proves the secret on it.
pub fn handshake(stream: &TcpStream, config: &TransportConfig, side: Side) -> io::Result<()> {
    stream.set_nodelay(true)?;
    stream.set_write_timeout(Some(config.timeout))?;
    stream.set_read_timeout(Some(HANDSHAKE_TIMEOUT.min(config.timeout)))?;
    tcp::authenticate(stream, &config.secret, side, &[])?;
    stream.set_read_timeout(Some(config.timeout))
}

pub fn send(mut stream: &TcpStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&codec::encode(message))
}

pub fn receive<T: DeserializeOwned>(mut stream: &TcpStream) -> io::Result<T> {
    codec::read(&mut stream, MAX_FRAME_BYTES).map_err(|error| match error.kind() {
        io::ErrorKind::WouldBlock => stalled(),
        io::ErrorKind::UnexpectedEof => closed(),
        _ => error,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batches_hold_every_tile_once_and_stay_within_their_limits() {
        for (tile, run_tiles) in [(192, 1), (4160, 90), (4160, 300), (600 << 10, 2)] {
            let len = run_tiles * tile;
            let runs = [Run { src: tile, dst: 0, len }, Run { src: 3 * len, dst: len, len }];
            let tiles_of =
                |Piece { page, run }| (0..run.len).step_by(tile).map(move |at| (page, run.src + at, run.dst + at));
            let all: Vec<_> = batches(100, &runs, tile).collect();
            for batch in &all {
                assert!(batch.len() <= MAX_BATCH_PIECES && batch.iter().all(|piece| piece.run.len % tile == 0));
                assert!(batch.iter().map(|piece| piece.run.len).sum::<usize>() <= batch_bytes(tile));
            }
            let asked = (0..100).flat_map(|page| runs.map(|run| Piece { page, run }));
            assert!(all.into_iter().flatten().flat_map(tiles_of).eq(asked.flat_map(tiles_of)));
        }
    }
}
