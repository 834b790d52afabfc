//! What a connection between two ranks of one worker has in common with a KV link: the proof of the secret, and frames.

use std::io::{self, Read};
use std::net::TcpStream;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::secret::Side;
use crate::{ClusterSecret, codec, tcp};

/// The largest frame. A step names every page of every sequence in it, so it can be far larger than any hand-off message.
pub const MAX_FRAME_BYTES: usize = 256 << 20;

/// Has both ends prove `secret`, on a connection that this end dialed. It leaves the stream's timeouts at `patience`.
pub fn greet(stream: &TcpStream, secret: &ClusterSecret, patience: Duration) -> io::Result<()> {
    prove(stream, secret, patience, Side::Dialer)
}

/// The same on a connection that this end accepted.
pub fn admit(stream: &TcpStream, secret: &ClusterSecret, patience: Duration) -> io::Result<()> {
    prove(stream, secret, patience, Side::Listener)
}

fn prove(stream: &TcpStream, secret: &ClusterSecret, patience: Duration, side: Side) -> io::Result<()> {
    stream.set_nonblocking(false)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(patience))?;
    stream.set_write_timeout(Some(patience))?;
    tcp::authenticate(stream, secret, side, &[])
}

/// A whole frame.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    codec::encode(message)
}

/// Reads one frame of at most `limit` bytes, and nothing after it.
pub fn read<T: DeserializeOwned>(stream: &mut impl Read, limit: usize) -> io::Result<T> {
    codec::read_up_to::<T, { 4 * MAX_FRAME_BYTES }>(|bytes| stream.read_exact(bytes), limit)
}
