//! The framing of messages: a length (u32, little-endian), then that many bytes of bincode. No other module depends on
//! the encoding.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt};

/// The largest frame. A claim for a million tokens fits.
pub const MAX_FRAME_BYTES: usize = 8 << 20;
/// The largest frame from a peer that has not proved the secret yet.
pub const MAX_HELLO_BYTES: usize = 4 << 10;

/// The most memory that a decoded message may take. A one-byte integer can decode to eight bytes.
const MAX_DECODED_BYTES: usize = 8 * MAX_FRAME_BYTES;

pub fn invalid(what: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what.into())
}

/// Encodes `message` as a frame, with its length.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut frame = vec![0; 4];
    let len = bincode::serde::encode_into_std_write(message, &mut frame, bincode::config::standard())
        .expect("messages are plain data");
    frame[..4].copy_from_slice(&u32::try_from(len).unwrap_or(u32::MAX).to_le_bytes());
    frame
}

/// Reads one frame of at most `limit` bytes.
pub fn read<T: DeserializeOwned>(stream: &mut impl io::Read, limit: usize) -> io::Result<T> {
    read_with(|bytes| stream.read_exact(bytes), limit)
}

/// Like [`read`], but the bytes come from `fill`.
pub fn read_with<T: DeserializeOwned>(fill: impl FnMut(&mut [u8]) -> io::Result<()>, limit: usize) -> io::Result<T> {
    read_up_to::<T, MAX_DECODED_BYTES>(fill, limit)
}

/// Like [`read_with`], for a message that may take `DECODED` bytes of memory.
pub fn read_up_to<T: DeserializeOwned, const DECODED: usize>(
    mut fill: impl FnMut(&mut [u8]) -> io::Result<()>,
    limit: usize,
) -> io::Result<T> {
    let mut header = [0; 4];
    fill(&mut header)?;
    let mut body = body_for(header, limit)?;
    fill(&mut body)?;
    decode::<T, DECODED>(&body)
}

/// Like [`read`]. It is not cancel-safe.
pub async fn read_async<T: DeserializeOwned>(stream: &mut (impl AsyncRead + Unpin), limit: usize) -> io::Result<T> {
    let mut header = [0; 4];
    stream.read_exact(&mut header).await?;
    let mut body = body_for(header, limit)?;
    stream.read_exact(&mut body).await?;
    decode::<T, MAX_DECODED_BYTES>(&body)
}

fn body_for(header: [u8; 4], limit: usize) -> io::Result<Vec<u8>> {
    match u32::from_le_bytes(header) as usize {
        len if len <= limit => Ok(vec![0; len]),
        len => Err(invalid(format!("a frame of {len} bytes is over the limit of {limit}"))),
    }
}

fn decode<T: DeserializeOwned, const DECODED: usize>(body: &[u8]) -> io::Result<T> {
    match bincode::serde::decode_from_slice(body, bincode::config::standard().with_limit::<DECODED>()) {
        Ok((message, used)) if used == body.len() => Ok(message),
        Ok((_, used)) => Err(invalid(format!("a frame has {} bytes after its message", body.len() - used))),
        Err(error) => Err(invalid(format!("a frame cannot be decoded: {error}"))),
    }
}

#[cfg(test)]
mod tests {
    use baton_request::{Lineage, Namespace, PromptScoring};

    use super::*;
    use crate::protocol::{Claim, Ready, ToDecode, ToPrefill};

    /// If this fails, the wire format has changed: raise `protocol::VERSION`.
    #[test]
    fn messages_keep_their_bytes() {
        let claim = ToPrefill::Claim(Box::new(Claim {
            prompt: vec![1, 300],
            namespace: Namespace { cache_salt: "s".into(), extra_key: String::new(), adapter: "a".into() },
            have_pages: 2,
            scoring: Some(PromptScoring { from: 1, top: 5 }),
            hint: None,
            id: "r".into(),
            priority: -2,
            cache_share: Some(0.5),
            lineage: Lineage(9),
            asked_tokens: vec![4],
            tenant_tokens: 8,
        }));
        let golden = [
            28, 0, 0, 0, 0, 2, 1, 251, 44, 1, 1, b's', 0, 1, b'a', 2, 1, 1, 5, 0, 1, b'r', 3, 1, 0, 0, 0, 63, 9, 1, 4,
            8,
        ];
        assert_eq!(encode(&claim), golden);
        assert_eq!(read::<ToPrefill>(&mut &golden[..], MAX_FRAME_BYTES).unwrap(), claim);
        assert_eq!(encode(&ToDecode::Ready(Ready { pages: 2..7, layers: 4..8 })), [5, 0, 0, 0, 1, 2, 7, 4, 8]);
        assert_eq!(encode(&ToDecode::Intact), [1, 0, 0, 0, 3]);
    }

    #[test]
    fn oversized_cut_and_padded_frames_are_refused() {
        let huge_list = [10, 0, 0, 0, 0, 253, 255, 255, 255, 255, 255, 255, 255, 127];
        for frame in [&[255, 255, 255, 255][..], &[2, 0, 0, 0, 1], &[2, 0, 0, 0, 1, 0], &[1, 0, 0, 0, 9], &huge_list] {
            assert!(read::<ToPrefill>(&mut &frame[..], MAX_FRAME_BYTES).is_err(), "{frame:?}");
        }
    }
}
