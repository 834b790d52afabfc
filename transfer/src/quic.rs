//! Pipes over QUIC, for networks that are not trusted. Each pipe is a stream of the one connection to its peer.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::SetOnce;

use crate::connections::{QuicConfig, QuicConnections, Stream, Traffic};
use crate::pipes::{self, HANDSHAKE_TIMEOUT, Network, Pipe, Server};
use crate::protocol::{Endpoint, TransportKind};
use crate::{Format, TransportConfig};

/// A peer that sends not even a keep-alive for this long is dead.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// One connection keeps one thread busy, so more threads help only with several peers.
const CORES_PER_THREAD: usize = 4;
const MAX_THREADS: usize = 8;

/// The transport's own runtime, so that encrypting pages holds up neither tokens nor the control channel. Every pipe
/// keeps it alive, because a timer panics once its runtime has gone.
struct QuicRuntime {
    handle: Handle,
    runtime: Option<Runtime>,
}

impl Drop for QuicRuntime {
    fn drop(&mut self) {
        // The last owner may be a task, which must not block.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

pub struct Quic {
    connections: Arc<QuicConnections>,
    runtime: Arc<QuicRuntime>,
    timeout: Duration,
}

impl Quic {
    pub fn listen(config: &TransportConfig, server: Arc<Server>) -> io::Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let count = cores.div_ceil(CORES_PER_THREAD).min(MAX_THREADS);
        let runtime = Builder::new_multi_thread().worker_threads(count).thread_name("kv-quic").enable_all().build()?;
        let runtime = Arc::new(QuicRuntime { handle: runtime.handle().clone(), runtime: Some(runtime) });
        let _inside = runtime.handle.enter();
        // The control channel has compared the models. This format only keeps a KV port from being taken for a control
        // port.
        let format = Format::new([("port", "pages")]);
        let link = QuicConfig { bind: config.bind, secret: config.secret.clone(), format, idle_timeout: IDLE_TIMEOUT };
        let connections = Arc::new(QuicConnections::bind(link, Traffic::Pages)?);
        let (pipe_runtime, timeout) = (Arc::clone(&runtime), config.timeout);
        tokio::spawn(Arc::clone(&connections).accept(move |peer, stream| {
            server.spawn_handler(peer, StreamPipe::over(stream, &pipe_runtime, timeout), || Ok(()));
        }));
        Ok(Self { connections, runtime: Arc::clone(&runtime), timeout })
    }
}

impl Network for Quic {
    fn endpoint(&self) -> Endpoint {
        Endpoint { kind: TransportKind::Quic, address: self.connections.address() }
    }

    fn dial(&self, peer: SocketAddr) -> io::Result<Arc<dyn Pipe>> {
        let stream =
            self.runtime.handle.block_on(with_timeout(HANDSHAKE_TIMEOUT, self.connections.open_stream(peer)))?;
        Ok(StreamPipe::over(stream, &self.runtime, self.timeout))
    }
}

impl Drop for Quic {
    fn drop(&mut self) {
        let (connections, runtime) = (Arc::clone(&self.connections), Arc::clone(&self.runtime));
        self.runtime.handle.spawn(async move {
            connections.close().await;
            drop(runtime);
        });
    }
}

struct StreamPipe {
    stream: Mutex<Stream>,
    abort: SetOnce<()>,
    timeout: Duration,
    runtime: Arc<QuicRuntime>,
}

impl StreamPipe {
    fn over(stream: Stream, runtime: &Arc<QuicRuntime>, timeout: Duration) -> Arc<dyn Pipe> {
        Arc::new(Self { stream: Mutex::new(stream), abort: SetOnce::new(), timeout, runtime: Arc::clone(runtime) })
    }

    fn block_on(&self, work: impl Future<Output = io::Result<()>>) -> io::Result<()> {
        self.runtime.handle.block_on(async {
            tokio::select! {
                biased;
                _ = self.abort.wait() => Err(io::ErrorKind::ConnectionAborted.into()),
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
                    rest = &rest[with_timeout(self.timeout, send.write(rest)).await?..];
                }
            }
            Ok(())
        })
    }

    fn receive(&self, parts: &mut [&mut [u8]], timeout: Duration) -> io::Result<()> {
        let (_, receive) = &mut *self.stream.lock().unwrap();
        self.block_on(async {
            for part in parts {
                let mut filled = 0;
                while filled < part.len() {
                    filled +=
                        with_timeout(timeout, receive.read(&mut part[filled..])).await?.ok_or_else(pipes::closed)?;
                }
            }
            Ok(())
        })
    }

    fn abort(&self) {
        let _ = self.abort.set(());
    }
}

async fn with_timeout<T, E: Into<io::Error>>(
    limit: Duration,
    work: impl Future<Output = Result<T, E>>,
) -> io::Result<T> {
    tokio::time::timeout(limit, work).await.map_err(|_| pipes::stalled())?.map_err(Into::into)
}
