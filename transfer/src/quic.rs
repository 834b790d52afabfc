//! Pipes over QUIC, for networks that are not trusted. A pipe is a stream of the one connection to its peer.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::SetOnce;

use crate::links::{Links, Stream, Traffic};
use crate::pipes::{self, Network, PROMPTLY, Pipe, Server};
use crate::protocol::{Endpoint, TransportKind};
use crate::{ControlConfig, Format, TransportConfig};

/// A peer that sends not even a keep-alive for this long is dead.
const SILENCE: Duration = Duration::from_secs(4);
/// A connection keeps one thread busy, so more help only with several peers.
const CORES_FOR_A_THREAD: usize = 4;
const MAX_THREADS: usize = 8;

/// Threads of the transport's own, so that encrypting pages holds up neither tokens nor the control channel. Every pipe
/// keeps them alive, because a timer panics once its runtime has gone.
struct Threads {
    handle: Handle,
    runtime: Option<Runtime>,
}

impl Drop for Threads {
    fn drop(&mut self) {
        // The last owner may be a task, which must not block.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

pub struct Quic {
    links: Arc<Links>,
    threads: Arc<Threads>,
    timeout: Duration,
}

impl Quic {
    pub fn listen(config: &TransportConfig, server: Arc<Server>) -> io::Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let count = cores.div_ceil(CORES_FOR_A_THREAD).min(MAX_THREADS);
        let runtime = Builder::new_multi_thread().worker_threads(count).thread_name("kv-quic").enable_all().build()?;
        let threads = Arc::new(Threads { handle: runtime.handle().clone(), runtime: Some(runtime) });
        let _inside = threads.handle.enter();
        // The control channel has compared the models. This keeps the two kinds of port from being mistaken.
        let format = Format::new([("port", "pages")]);
        let link = ControlConfig { bind: config.bind, secret: config.secret.clone(), format, silence: SILENCE };
        let links = Arc::new(Links::bind(link, Traffic::Pages)?);
        let (pipe_threads, timeout) = (Arc::clone(&threads), config.timeout);
        tokio::spawn(Arc::clone(&links).accept(move |peer, stream| {
            server.host(peer, StreamPipe::over(stream, &pipe_threads, timeout), || Ok(()));
        }));
        Ok(Self { links, threads: Arc::clone(&threads), timeout })
    }
}

impl Network for Quic {
    fn endpoint(&self) -> Endpoint {
        Endpoint { kind: TransportKind::Quic, address: self.links.address() }
    }

    fn dial(&self, peer: SocketAddr) -> io::Result<Arc<dyn Pipe>> {
        let stream = self.threads.handle.block_on(patiently(PROMPTLY, self.links.open_stream(peer)))?;
        Ok(StreamPipe::over(stream, &self.threads, self.timeout))
    }
}

impl Drop for Quic {
    fn drop(&mut self) {
        let (links, threads) = (Arc::clone(&self.links), Arc::clone(&self.threads));
        self.threads.handle.spawn(async move {
            links.close().await;
            drop(threads);
        });
    }
}

struct StreamPipe {
    stream: Mutex<Stream>,
    cut: SetOnce<()>,
    timeout: Duration,
    threads: Arc<Threads>,
}

impl StreamPipe {
    fn over(stream: Stream, threads: &Arc<Threads>, timeout: Duration) -> Arc<dyn Pipe> {
        Arc::new(Self { stream: Mutex::new(stream), cut: SetOnce::new(), timeout, threads: Arc::clone(threads) })
    }

    fn block_on(&self, work: impl Future<Output = io::Result<()>>) -> io::Result<()> {
        self.threads.handle.block_on(async {
            tokio::select! {
                biased;
                _ = self.cut.wait() => Err(io::ErrorKind::ConnectionAborted.into()),
                result = work => result,
            }
        })
    }
}

impl Pipe for StreamPipe {
    fn send(&self, parts: &[&[u8]]) -> io::Result<()> {
        let (send, _) = &mut *self.stream.lock().unwrap();
        self.block_on(async {
            for mut rest in parts.iter().copied() {
                while !rest.is_empty() {
                    rest = &rest[patiently(self.timeout, send.write(rest)).await?..];
                }
            }
            Ok(())
        })
    }

    fn receive(&self, parts: &mut [&mut [u8]], patience: Duration) -> io::Result<()> {
        let (_, receive) = &mut *self.stream.lock().unwrap();
        self.block_on(async {
            for part in parts {
                let mut filled = 0;
                while filled < part.len() {
                    filled +=
                        patiently(patience, receive.read(&mut part[filled..])).await?.ok_or_else(pipes::closed)?;
                }
            }
            Ok(())
        })
    }

    fn cut(&self) {
        let _ = self.cut.set(());
    }
}

async fn patiently<T, E: Into<io::Error>>(limit: Duration, work: impl Future<Output = Result<T, E>>) -> io::Result<T> {
    tokio::time::timeout(limit, work).await.map_err(|_| pipes::stalled())?.map_err(Into::into)
}
