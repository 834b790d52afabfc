//! Accepts connections and bounds what they can hold, so that a slow or silent client hurts only itself.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::http::Request;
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
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;

const BACKLOG: i32 = 4096;
/// Of a request's head, and of what is buffered for a client that does not read.
const BUFFER_BYTES: usize = 64 << 10;
/// After the system has refused to accept, which is mostly for want of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(20);

/// What clients may hold.
#[derive(Clone, Copy, Debug)]
pub struct ClientLimits {
    /// Choices in progress, over all requests. At a router, each has a connection to a worker.
    pub choices: usize,
    /// Connections that wait for their client. Past them, the one that has waited longest is closed.
    pub idle: usize,
    /// How long a client may take to send a request's head, or leave a reply unread.
    pub client_timeout: Duration,
}

impl Default for ClientLimits {
    fn default() -> Self {
        Self { choices: 16_384, idle: 16_384, client_timeout: Duration::from_secs(75) }
    }
}

/// On a response to a router. That reads only as fast as its own client, so it is never cut off for not reading.
#[derive(Clone)]
pub(crate) struct ToRouter;

/// The connections that wait for a client to finish a request, the longest first, and how to close each.
#[derive(Default)]
struct Waiting {
    queue: BTreeMap<u64, Arc<Notify>>,
    clock: u64,
}

/// One connection's place in [`Waiting`], which it gives up while a reply is owed.
struct Seat {
    waiting: Arc<Mutex<Waiting>>,
    place: Mutex<Option<u64>>,
    evicted: Arc<Notify>,
}

impl Seat {
    fn wait(&self) {
        self.leave();
        let mut waiting = self.waiting.lock().unwrap();
        waiting.clock += 1;
        let place = waiting.clock;
        waiting.queue.insert(place, Arc::clone(&self.evicted));
        drop(waiting);
        *self.place.lock().unwrap() = Some(place);
    }

    fn leave(&self) {
        let place = self.place.lock().unwrap().take();
        place.and_then(|place| self.waiting.lock().unwrap().queue.remove(&place));
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.leave();
    }
}

/// Lasts from a request's head to the end of its reply.
struct Exchange(Arc<Seat>);

impl Drop for Exchange {
    fn drop(&mut self) {
        self.0.wait();
    }
}

/// Lasts while a request's body is being read, which may go on after a refusal has been sent.
struct Reading(std::sync::Weak<Exchange>);

impl Drop for Reading {
    fn drop(&mut self) {
        self.0.upgrade().inspect(|exchange| exchange.0.leave());
    }
}

/// Returns once `shutdown` has completed and the replies in progress then have ended.
pub(crate) async fn serve(
    listener: TcpListener,
    routes: Router,
    limits: ClientLimits,
    budget: Budget,
    shutdown: impl Future<Output = ()>,
) {
    // Listening again only lengthens the queue.
    let _ = SockRef::from(&listener).listen(BACKLOG);
    let (waiting, ending) = (Arc::<Mutex<Waiting>>::default(), watch::Sender::new(()));
    let evict_from = |most: usize| {
        let queue = &mut waiting.lock().unwrap().queue;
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
                let seat = Seat { waiting: Arc::clone(&waiting), place: Mutex::default(), evicted: Arc::default() };
                seat.wait();
                let share = budget.share(ClientId(crate::api::random()));
                connections.spawn(converse(stream, routes.clone(), Arc::new(seat), share, limits, ending.subscribe()));
            }
            Err(error) => {
                tracing::debug!(%error, "cannot accept a connection");
                evict_from(0);
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
    drop((listener, ending));
    while connections.join_next().await.is_some() {}
}

async fn converse(
    stream: TcpStream,
    routes: Router,
    seat: Arc<Seat>,
    share: Share,
    ClientLimits { client_timeout, .. }: ClientLimits,
    mut ending: watch::Receiver<()>,
) {
    if let Err(error) = tune(&stream, client_timeout) {
        tracing::debug!(%error, "cannot set a connection's options");
    }
    let (routes, evicted) = (TowerToHyperService::new(routes), Arc::clone(&seat.evicted));
    let descriptor = stream.as_raw_fd();
    let service = service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(share.clone());
        let exchange = Arc::new(Exchange(Arc::clone(&seat)));
        let reading = Reading(Arc::downgrade(&exchange));
        let response = routes.call(request.map(|body| holding(Body::new(body), reading)));
        response.map_ok(move |response| {
            if response.extensions().get::<ToRouter>().is_some() {
                // SAFETY: only the connection, which owns the stream, polls this future.
                let _ = SockRef::from(&unsafe { BorrowedFd::borrow_raw(descriptor) }).set_tcp_user_timeout(None);
            }
            response.map(|body| holding(body, exchange))
        })
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(client_timeout).max_buf_size(BUFFER_BYTES);
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        biased;
        _ = &mut connection => return,
        () = evicted.notified() => return,
        _ = ending.changed() => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}

/// The kernel ends a connection whose client has vanished, or has taken nothing for `patience`.
fn tune(stream: &TcpStream, patience: Duration) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    let socket = SockRef::from(stream);
    socket.set_tcp_user_timeout(Some(patience))?;
    let idle = (patience / 2).clamp(Duration::from_secs(1), Duration::from_secs(3600));
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(idle).with_interval(idle))
}

/// `body`, which drops `guard` when it is dropped.
fn holding(body: Body, guard: impl Send + 'static) -> Body {
    Body::new(body.map_err(move |error| {
        let _ = &guard;
        error
    }))
}
