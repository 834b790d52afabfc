//! The handshake and the framing of KV links, exported for the connections between the ranks of one worker.

use std::io::{self, Read};
use std::net::TcpStream;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::secret::Side;
use crate::{ClusterSecret, codec, tcp};

/// The largest frame. A step names every page of every sequence in it, so it can be far larger than any hand-off message.
pub const MAX_FRAME_BYTES: usize = 256 << 20;

/// Has both ends prove `secret`, on a connection that this end dialed. It leaves the stream's timeouts set to
/// `timeout`.
pub fn handshake_as_dialer(stream: &TcpStream, secret: &ClusterSecret, timeout: Duration) -> io::Result<()> {
    prove(stream, secret, timeout, Side::Dialer)
}

/// Like [`handshake_as_dialer`], on a connection that this end accepted.
pub fn handshake_as_listener(stream: &TcpStream, secret: &ClusterSecret, timeout: Duration) -> io::Result<()> {
    prove(stream, secret, timeout, Side::Listener)
}

fn prove(stream: &TcpStream, secret: &ClusterSecret, timeout: Duration, side: Side) -> io::Result<()> {
    stream.set_nonblocking(false)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(timeout))?;
    stream.set_write_timeout(Some(timeout))?;
    tcp::authenticate(stream, secret, side, &[])
}

/// Encodes `message` as a frame, with its length.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    codec::encode(message)
}

/// Reads one frame of at most `limit` bytes, and nothing after it.
pub fn read<T: DeserializeOwned>(stream: &mut impl Read, limit: usize) -> io::Result<T> {
    codec::read_up_to::<T, { 4 * MAX_FRAME_BYTES }>(|bytes| stream.read_exact(bytes), limit)
}
