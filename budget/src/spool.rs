//! Streams output of any size in constant memory: a job writes only as fast as its reader reads.

use std::io::{self, Write};

use baton_request::Failure;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use crate::Share;
use crate::job::{self, Work};

const CHUNK_BYTES: usize = 32 << 10;
const CHUNKS_AHEAD: usize = 4;

/// What a job writes, and then what it returns. Dropping it makes the job's writes fail.
pub struct Spool<T> {
    chunks: mpsc::Receiver<Vec<u8>>,
    job: JoinSet<Result<T, Failure>>,
}

impl Share {
    /// Starts `write` as a job.
    pub fn spool<T: Send + 'static>(
        &self,
        write: impl FnOnce(&mut dyn Write) -> io::Result<T> + Send + 'static,
    ) -> Spool<T> {
        let (share, (sender, chunks)) = (self.clone(), mpsc::channel(CHUNKS_AHEAD));
        let work = move || {
            let mut out = Chunker { chunk: Vec::new(), sender };
            write(&mut out).and_then(|result| out.flush().map(|()| result))
        };
        let job = async move {
            share.run(Work::json(CHUNK_BYTES), work).await?.map_err(|error| Failure::Unavailable(error.to_string()))
        };
        Spool { chunks, job: JoinSet::from_iter([job]) }
    }
}

impl<T: 'static> Spool<T> {
    /// The next part of the output, or none after the last.
    pub async fn next(&mut self) -> Option<Vec<u8>> {
        self.chunks.recv().await
    }

    /// What the job returned. Take all its output first.
    pub async fn finish(mut self) -> Result<T, Failure> {
        let ended = self.job.join_next().await.expect("it has a task");
        ended.unwrap_or_else(|error| Err(Failure::Unavailable(error.to_string())))
    }
}

struct Chunker {
    chunk: Vec<u8>,
    sender: mpsc::Sender<Vec<u8>>,
}

impl Write for Chunker {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.chunk.len() == CHUNK_BYTES {
            self.flush()?;
            job::checkpoint(Work::json(CHUNK_BYTES)).map_err(io::Error::other)?;
        }
        let taken = bytes.len().min(CHUNK_BYTES - self.chunk.len());
        self.chunk.reserve_exact(CHUNK_BYTES - self.chunk.len());
        self.chunk.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.sender.capacity() == 0 {
            job::yield_turn();
        }
        self.sender.blocking_send(std::mem::take(&mut self.chunk)).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}
