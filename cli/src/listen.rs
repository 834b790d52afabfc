//! What `up` and `route` share: a runtime, a port, and the signals that end them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::{io, thread};

use anyhow::{Context, anyhow};
use baton_server::{Options, Service, Tenants};
use futures_util::future::select_all;
use tokio::net::TcpListener;
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};

/// The router gets a thread for every so many cores. On a small machine that is the main thread alone.
const CORES_PER_THREAD: usize = 8;

pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// Runs `main` on the calling thread, and does not wait for anything that it leaves behind.
pub fn block_on(main: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = match cores() / CORES_PER_THREAD {
        0 | 1 => Builder::new_current_thread().enable_all().build(),
        threads => Builder::new_multi_thread().worker_threads(threads).enable_all().build(),
    }?;
    baton_server::install_metrics();
    let result = runtime.block_on(main);
    runtime.shutdown_background();
    result
}

/// The listener, and the URL at which this machine reaches it.
pub async fn bind(host: IpAddr, port: u16) -> anyhow::Result<(TcpListener, String)> {
    let address = SocketAddr::new(host, port);
    let listener = TcpListener::bind(address).await.map_err(|error| match error.kind() {
        io::ErrorKind::AddrInUse => anyhow!("port {port} is already in use on {host}; choose another with --port"),
        _ => anyhow!("cannot listen on {address}: {error}"),
    })?;
    let mut local = listener.local_addr()?;
    if host.is_unspecified() {
        local.set_ip(if host.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    Ok((listener, format!("http://{local}")))
}

/// Serves until it is dropped.
pub async fn serve(
    listener: TcpListener,
    service: Arc<dyn Service>,
    tenants: Option<Arc<Tenants>>,
) -> anyhow::Result<()> {
    let options = Options { tenants, ..Options::default() };
    let serving = baton_server::serve(listener, service, options, std::future::pending());
    serving.await.context("the router stopped serving")
}

/// Completes on SIGINT, SIGTERM or SIGHUP. They are caught from this call on, not from the first poll.
pub fn end_signal() -> io::Result<impl Future<Output = ()>> {
    let mut signals = vec![signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?];
    // Catching it would undo `nohup`.
    if !is_ignored(libc::SIGHUP) {
        signals.push(signal(SignalKind::hangup())?);
    }
    Ok(async move {
        select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    })
}

fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}
