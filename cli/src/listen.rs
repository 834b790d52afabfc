//! What `up` and `route` share: a runtime and a port.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::{io, thread};

use anyhow::anyhow;
use baton_daemon::Shutdown;
use baton_server::{Options, Service};
use tokio::net::TcpListener;
use tokio::runtime::Builder;

/// The router gets a thread for every so many cores. On a small machine that is the main thread alone.
const CORES_PER_THREAD: usize = 8;

fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// Runs `main` on the calling thread, and does not wait for anything that it leaves behind.
pub fn block_on(main: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let mut builder = Builder::new_current_thread();
    if let threads @ 2.. = cores() / CORES_PER_THREAD {
        builder = Builder::new_multi_thread();
        builder.worker_threads(threads);
    }
    let runtime = builder.max_blocking_threads(baton_budget::job::MAX_THREADS).enable_all().build()?;
    baton_server::install_metrics();
    let result = runtime.block_on(main);
    runtime.shutdown_background();
    // So that the log comes before any error.
    baton_budget::stderr::drain();
    result
}

/// The listener, and the URL at which this machine reaches it.
pub async fn bind(scheme: &str, host: IpAddr, port: u16) -> anyhow::Result<(TcpListener, String)> {
    let address = SocketAddr::new(host, port);
    let listener = TcpListener::bind(address).await.map_err(|error| match error.kind() {
        io::ErrorKind::AddrInUse => anyhow!("port {port} is already in use on {host}; choose another with --port"),
        _ => anyhow!("cannot listen on {address}: {error}"),
    })?;
    let mut local = listener.local_addr()?;
    if host.is_unspecified() {
        local.set_ip(if host.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    Ok((listener, format!("{scheme}://{local}")))
}

/// Serves until the process is told to end, and then for as long as `shutdown` allows replies in progress.
pub async fn serve(listener: TcpListener, service: Arc<dyn Service>, options: Options, shutdown: &Shutdown) {
    tokio::select! {
        () = baton_server::serve(listener, service, options, shutdown.begun()) => {}
        () = shutdown.deadline_passed() => {}
    }
}
