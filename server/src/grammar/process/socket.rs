//! The worker's end of a socket to a grammar's process.
//!
//! A Unix socket signals that it is writable each time its peer reads. That would wake the runtime once more for every mask,
//! so this one is registered only for reading, except while a write has to wait.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::wire::{self, Report};

pub(super) struct Socket {
    stream: AsyncFd<UnixStream>,
    /// The length of the last reply. Masks have one length, so each comes in the same read as its report.
    reply_bytes: usize,
}

impl Socket {
    /// A socket, and its other end, which blocks.
    pub fn pair() -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        Ok((Self { stream: register(ours, Interest::READABLE)?, reply_bytes: 0 }, theirs.into()))
    }

    /// Whether the other end, which must have nothing to say, has closed.
    pub fn is_closed(&self) -> bool {
        self.stream.get_ref().read(&mut [0]).err().is_none_or(|error| error.kind() != ErrorKind::WouldBlock)
    }

    /// Passes `socket` to the process, and closes it here.
    pub async fn pass(&self, socket: OwnedFd) -> io::Result<()> {
        self.when_writable(|stream| wire::send_socket(stream.as_fd(), socket.as_fd())).await
    }

    /// Sends `message`, and waits for the one report that answers it, with its reply.
    pub async fn exchange(&mut self, mut message: &[u8]) -> io::Result<(Report, Vec<u8>)> {
        while !message.is_empty() {
            let written = self.when_writable(|mut stream| stream.write(message)).await?;
            message = &message[written..];
        }
        let (mut buffer, mut filled) = (vec![0; Report::BYTES + self.reply_bytes], 0);
        loop {
            let mut ready = self.stream.readable().await?;
            let Ok(read) = ready.try_io(|stream| stream.get_ref().read(&mut buffer[filled..])) else { continue };
            filled += Some(read?).filter(|&bytes| bytes > 0).ok_or(ErrorKind::UnexpectedEof)?;
            let Some(report) = buffer[..filled].first_chunk().map(Report::decode) else { continue };
            buffer.resize(Report::BYTES + report.bytes as usize, 0);
            if filled >= buffer.len() {
                // The process says nothing more until it is sent something.
                ready.clear_ready();
                self.reply_bytes = report.bytes as usize;
                buffer.drain(..Report::BYTES);
                return Ok((report, buffer));
            }
        }
    }

    async fn when_writable<T>(&self, mut write: impl FnMut(&UnixStream) -> io::Result<T>) -> io::Result<T> {
        match write(self.stream.get_ref()) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                let writable = register(self.stream.get_ref().try_clone()?, Interest::WRITABLE)?;
                writable.async_io(Interest::WRITABLE, write).await
            }
            written => written,
        }
    }
}

fn register(stream: UnixStream, interest: Interest) -> io::Result<AsyncFd<UnixStream>> {
    // SAFETY: a stream owns its descriptor, and nothing here replaces the stream.
    Ok(unsafe { AsyncFd::register_with_interest(stream, interest) }?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::grammar::process::wire::Status;

    #[tokio::test]
    async fn messages_of_any_size_arrive_whole_and_a_closed_peer_is_an_error() {
        const SIZES: [usize; 6] = [1, 6144, 6144, 3, 4 << 20, 1];
        let (mut socket, theirs) = Socket::pair().unwrap();
        let echo = std::thread::spawn(move || {
            let mut stream = UnixStream::from(theirs);
            for size in SIZES {
                let mut message = vec![0; size];
                stream.read_exact(&mut message).unwrap();
                let report = Report { status: Status::Done, bytes: size as u32, micros: 0, kibibytes: 0 }.encode();
                [&report[..5], &report[5..], &message].iter().for_each(|part| stream.write_all(part).unwrap());
            }
        });
        for size in SIZES {
            assert!(!socket.is_closed());
            let message: Vec<u8> = (0..size).map(|at| (at % 251) as u8).collect();
            assert!(socket.exchange(&message).await.unwrap().1 == message);
        }
        echo.join().unwrap();
        assert!(socket.is_closed() && socket.exchange(&[]).await.is_err());
    }
}
