//! Accepts connections and bounds what they can hold, so that a slow or silent client hurts only itself.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::{Request, StatusCode};
use baton_budget::{Budget, Share};
use baton_request::ClientId;
use futures_util::TryFutureExt;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

use crate::error::ApiError;
use crate::{ServerTls, body};

const BACKLOG: i32 = 4096;
/// The limit on a request's head, and on what is buffered for a client that does not read.
const BUFFER_BYTES: usize = 64 << 10;
/// The pause after `accept` fails, which it mostly does for lack of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);
/// The first byte that a TLS client sends.
const TLS_HANDSHAKE: u8 = 0x16;

/// Limits on what clients may hold.
#[derive(Clone, Copy, Debug)]
pub struct ClientLimits {
    /// Choices in progress, over all requests. At a router, each has a connection to a worker.
    pub choices: usize,
    /// Idle connections. Past this many, the one that has been idle longest is closed.
    pub idle: usize,
    /// How long a client may take to send a request's head, or leave a reply unread.
    pub client_timeout: Duration,
    /// The size of a worker's store of responses.
    pub stored_response_bytes: usize,
}

impl Default for ClientLimits {
    fn default() -> Self {
        Self {
            choices: 16_384,
            idle: 16_384,
            client_timeout: Duration::from_secs(75),
            stored_response_bytes: 128 << 20,
        }
    }
}

/// Marks a response to a router. A router reads only as fast as its own client, so it is never cut off for reading
/// slowly.
#[derive(Clone)]
pub(crate) struct ToRouter;

/// The connections that wait for a client to finish a request, oldest first, each with the signal that closes it.
#[derive(Default)]
struct IdleConnections {
    queue: BTreeMap<u64, Arc<Notify>>,
    clock: u64,
}

/// One connection's entry in [`IdleConnections`]. The connection leaves the list while it is owed a reply.
struct IdleSlot {
    idle: Arc<Mutex<IdleConnections>>,
    position: Mutex<Option<u64>>,
    evicted: Arc<Notify>,
}

impl IdleSlot {
    fn mark_idle(&self) {
        self.mark_busy();
        let mut idle = self.idle.lock().unwrap();
        idle.clock += 1;
        let position = idle.clock;
        idle.queue.insert(position, Arc::clone(&self.evicted));
        drop(idle);
        *self.position.lock().unwrap() = Some(position);
    }

    fn mark_busy(&self) {
        let position = self.position.lock().unwrap().take();
        position.and_then(|position| self.idle.lock().unwrap().queue.remove(&position));
    }
}

impl Drop for IdleSlot {
    fn drop(&mut self) {
        self.mark_busy();
    }
}

/// Lives from a request's head to the end of its reply. The connection is then idle again.
struct RequestGuard(Arc<IdleSlot>);

impl Drop for RequestGuard {
    fn drop(&mut self) {
        self.0.mark_idle();
    }
}

/// Lives while a request's body is read, and then marks the connection as busy. Reading may outlast a refusal.
struct BodyGuard(std::sync::Weak<RequestGuard>);

impl Drop for BodyGuard {
    fn drop(&mut self) {
        self.0.upgrade().inspect(|request_guard| request_guard.0.mark_busy());
    }
}

/// Returns once `shutdown` has completed and the replies in progress then have ended.
pub(crate) async fn serve(
    listener: TcpListener,
    tls: Option<ServerTls>,
    routes: Router,
    limits: ClientLimits,
    budget: Budget,
    shutdown: impl Future<Output = ()>,
) {
    // Calling `listen` again only raises the backlog.
    let _ = SockRef::from(&listener).listen(BACKLOG);
    let (idle, stopping) = (Arc::<Mutex<IdleConnections>>::default(), watch::Sender::new(()));
    let evict_from = |most: usize| {
        let queue = &mut idle.lock().unwrap().queue;
        (queue.len() >= most).then(|| queue.pop_first()).flatten().inspect(|(_, evicted)| evicted.notify_one());
    };
    let (mut connections, mut shutdown) = (JoinSet::new(), std::pin::pin!(shutdown));
    loop {
        let accepted = tokio::select! {
            biased;
            () = &mut shutdown => break,
            Some(_) = connections.join_next() => continue,
            accepted = listener.accept() => accepted,
        };
        match accepted {
            Ok((stream, _)) => {
                evict_from(limits.idle);
                let slot = IdleSlot { idle: Arc::clone(&idle), position: Mutex::default(), evicted: Arc::default() };
                slot.mark_idle();
                let share = budget.share(ClientId(crate::random::random()));
                connections.spawn(serve_connection(
                    stream,
                    tls.clone(),
                    routes.clone(),
                    Arc::new(slot),
                    share,
                    limits,
                    stopping.subscribe(),
                ));
            }
            Err(error) => {
                tracing::debug!(%error, "cannot accept a connection");
                evict_from(0);
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
    drop((listener, stopping));
    while connections.join_next().await.is_some() {}
}

async fn serve_connection(
    stream: TcpStream,
    tls: Option<ServerTls>,
    routes: Router,
    slot: Arc<IdleSlot>,
    share: Share,
    ClientLimits { client_timeout, .. }: ClientLimits,
    mut stopping: watch::Receiver<()>,
) {
    if let Err(error) = set_socket_options(&stream, client_timeout) {
        tracing::debug!(%error, "cannot set a connection's options");
    }
    let (descriptor, evicted) = (stream.as_raw_fd(), Arc::clone(&slot.evicted));
    let opened = tokio::select! {
        biased;
        opened = tokio::time::timeout(client_timeout, open(stream, tls, routes)) => opened,
        () = evicted.notified() => return,
        _ = stopping.changed() => return,
    };
    let Ok(Ok((stream, routes))) = opened else { return };
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(share.clone());
        let request_guard = Arc::new(RequestGuard(Arc::clone(&slot)));
        let body_guard = BodyGuard(Arc::downgrade(&request_guard));
        let response = routes.call(request.map(|body| with_guard(Body::new(body), body_guard)));
        response.map_ok(move |response| {
            if response.extensions().get::<ToRouter>().is_some() {
                // SAFETY: only the connection, which owns the stream, polls this future.
                let _ = SockRef::from(&unsafe { BorrowedFd::borrow_raw(descriptor) }).set_tcp_user_timeout(None);
            }
            response.map(|body| with_guard(body, request_guard))
        })
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(client_timeout).max_buf_size(BUFFER_BYTES);
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        biased;
        _ = &mut connection => return,
        () = evicted.notified() => return,
        _ = stopping.changed() => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}

trait Transport: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Transport for T {}

/// Does any handshake, and gives the routes that the client may use. Plain HTTP on a TLS port gets only an error.
async fn open(stream: TcpStream, tls: Option<ServerTls>, routes: Router) -> io::Result<(Box<dyn Transport>, Router)> {
    let Some(ServerTls(acceptor)) = tls else { return Ok((Box::new(stream), routes)) };
    let mut first = [0];
    stream.peek(&mut first).await?;
    if first != [TLS_HANDSHAKE] {
        let refuse = async |request: Request<Body>| {
            body::discard(request.into_body().into_data_stream());
            ApiError::new(StatusCode::FORBIDDEN, "this port speaks TLS, so its URL starts with https://")
        };
        return Ok((Box::new(stream), Router::new().fallback(refuse)));
    }
    let stream =
        acceptor.accept(stream).await.inspect_err(|error| tracing::debug!(%error, "a TLS handshake failed"))?;
    Ok((Box::new(stream), routes))
}

/// Has the kernel end a connection whose client has vanished, or has read nothing for `timeout`.
fn set_socket_options(stream: &TcpStream, timeout: Duration) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let socket = SockRef::from(stream);
    socket.set_tcp_user_timeout(Some(timeout))?;
    let idle = (timeout / 2).clamp(Duration::from_secs(1), Duration::from_secs(3600));
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(idle).with_interval(idle))
}

/// Wraps `body` so that `guard` is dropped with it.
fn with_guard(body: Body, guard: impl Send + 'static) -> Body {
    Body::new(body.map_err(move |error| {
        let _ = &guard;
        error
    }))
}
