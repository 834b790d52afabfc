//! One connection of ZMTP 3.0 (<https://rfc.zeromq.org/spec/23/>), with the NULL mechanism.
//!
//! The `zeromq` crate is not used. In 0.7 it has no high-water mark to set, its PUB socket queues without limit for a
//! subscriber that has stalled, and its decoder allocates whatever length a peer announces, which can end the process.

use std::io;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const MORE: u8 = 1;
const LONG: u8 = 2;
const COMMAND: u8 = 4;
/// Peers send only subscriptions and requests for a replay, which are tiny.
const MAX_FRAME_BYTES: u64 = 4096;
const MAX_FRAMES: usize = 8;

pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

pub(super) struct Connection {
    stream: Box<dyn Stream>,
    incoming: BytesMut,
    outgoing: BytesMut,
    /// The frames so far of the message that is arriving.
    frames: Vec<Bytes>,
}

impl Connection {
    /// Greets the peer as a socket of `socket_type`.
    pub async fn open(mut stream: Box<dyn Stream>, socket_type: &str) -> io::Result<Self> {
        let mut greeting = [0; 64];
        greeting[..16].copy_from_slice(b"\xff\0\0\0\0\0\0\0\0\x7f\x03\0NULL");
        stream.write_all(&greeting).await?;
        stream.read_exact(&mut greeting).await?;
        if greeting[0] != 0xff || greeting[10] < 3 || !greeting[12..].starts_with(b"NULL\0") {
            return Err(io::Error::other("the peer does not speak ZMTP 3 without security"));
        }
        let mut connection = Self { stream, incoming: BytesMut::new(), outgoing: BytesMut::new(), frames: Vec::new() };
        let length = (socket_type.len() as u32).to_be_bytes();
        connection.put(COMMAND, &[b"\x05READY\x0bSocket-Type", &length[..], socket_type.as_bytes()].concat());
        connection.flush().await?;
        Ok(connection)
    }

    pub async fn send(&mut self, frames: &[&[u8]]) -> io::Result<()> {
        for (at, frame) in frames.iter().enumerate() {
            self.put(if at + 1 < frames.len() { MORE } else { 0 }, frame);
        }
        self.flush().await
    }

    /// The next message. Heartbeats are answered meanwhile. Cancelling it loses nothing.
    pub async fn receive(&mut self) -> io::Result<Vec<Bytes>> {
        loop {
            self.flush().await?;
            match self.take_frame()? {
                None if self.stream.read_buf(&mut self.incoming).await? == 0 => {
                    return Err(io::ErrorKind::UnexpectedEof.into());
                }
                None => {}
                Some((flags, body)) if flags & COMMAND != 0 => {
                    if let Some([_, _, context @ ..]) = body.strip_prefix(b"\x04PING") {
                        self.put(COMMAND, &[b"\x04PONG", context].concat());
                    }
                }
                Some((flags, body)) => {
                    self.frames.push(body);
                    if flags & MORE == 0 {
                        return Ok(std::mem::take(&mut self.frames));
                    }
                }
            }
        }
    }

    fn take_frame(&mut self) -> io::Result<Option<(u8, Bytes)>> {
        let Some(&flags) = self.incoming.first() else { return Ok(None) };
        let header = if flags & LONG == 0 { 2 } else { 9 };
        let Some(length) = self.incoming.get(1..header).map(|mut bytes| bytes.get_uint(header - 1)) else {
            return Ok(None);
        };
        if length > MAX_FRAME_BYTES || self.frames.len() == MAX_FRAMES {
            return Err(io::Error::other("the peer's message is too long"));
        }
        let end = header + length as usize;
        Ok((self.incoming.len() >= end).then(|| (flags, self.incoming.split_to(end).freeze().slice(header..))))
    }

    fn put(&mut self, flags: u8, body: &[u8]) {
        match u8::try_from(body.len()) {
            Ok(length) => self.outgoing.put_slice(&[flags, length]),
            Err(_) => {
                self.outgoing.put_u8(flags | LONG);
                self.outgoing.put_u64(body.len() as u64);
            }
        }
        self.outgoing.put_slice(body);
    }

    async fn flush(&mut self) -> io::Result<()> {
        self.stream.write_all_buf(&mut self.outgoing).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_peer_that_announces_too_much_is_refused_before_it_is_read() {
        for bytes in [[&[LONG][..], &[0xff; 8]].concat(), [MORE, 0].repeat(MAX_FRAMES + 1)] {
            let (near, far) = tokio::io::duplex(1024);
            let opened =
                tokio::try_join!(Connection::open(Box::new(near), "PUB"), Connection::open(Box::new(far), "SUB"));
            let (mut near, mut far) = opened.unwrap();
            far.stream.write_all(&bytes).await.unwrap();
            assert_eq!(near.receive().await.unwrap_err().to_string(), "the peer's message is too long");
        }
    }
}
