//! The TCP port where links are set up, with a thread for each link.

use std::convert::Infallible;
use std::io;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::holder::HolderLink;
use super::nics::Nics;
use super::{client, wire};
use crate::TransportConfig;
use crate::grants::Grants;
use crate::secret::Side;

const MAX_LINKS: usize = 1024;

/// Dropping it closes the port and cuts every link.
pub struct Server {
    pub address: SocketAddr,
    state: Arc<ServerState>,
    listener: socket2::Socket,
}

struct ServerState {
    config: TransportConfig,
    nics: Arc<Nics>,
    grants: Grants,
    /// The open connections, or `None` once the server has been dropped.
    streams: Mutex<Option<Vec<Arc<TcpStream>>>>,
}

impl Server {
    pub fn start(config: TransportConfig, nics: Arc<Nics>, grants: Grants) -> io::Result<Self> {
        let listener = TcpListener::bind(config.bind)?;
        let state = Arc::new(ServerState { config, nics, grants, streams: Mutex::new(Some(Vec::new())) });
        let server =
            Self { address: listener.local_addr()?, state: Arc::clone(&state), listener: listener.try_clone()?.into() };
        std::thread::Builder::new().name("rdma-accept".into()).spawn(move || {
            while state.streams.lock().unwrap().is_some() {
                match listener.accept() {
                    Ok((stream, peer)) => state.spawn_handler(Arc::new(stream), peer),
                    // Most likely out of descriptors. Trying again at once would spin.
                    Err(_) => std::thread::sleep(Duration::from_millis(50)),
                }
            }
        })?;
        Ok(server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        for stream in self.state.streams.lock().unwrap().take().into_iter().flatten() {
            let _ = stream.shutdown(Shutdown::Both);
        }
        // On Linux this wakes `accept`.
        let _ = self.listener.shutdown(Shutdown::Both);
    }
}

impl ServerState {
    /// Serves a link on a new thread. A link beyond [`MAX_LINKS`] is dropped.
    fn spawn_handler(self: &Arc<Self>, stream: Arc<TcpStream>, peer: SocketAddr) {
        match &mut *self.streams.lock().unwrap() {
            Some(streams) if streams.len() < MAX_LINKS => streams.push(Arc::clone(&stream)),
            _ => return,
        }
        let (state, served) = (Arc::clone(self), Arc::clone(&stream));
        let started = std::thread::Builder::new().name("rdma-serve".into()).spawn(move || {
            let Err(error) = state.serve(&served, peer);
            tracing::debug!(%peer, %error, "an RDMA link ended");
            state.remove(&served);
        });
        if started.is_err() {
            self.remove(&stream);
        }
    }

    fn remove(&self, stream: &Arc<TcpStream>) {
        if let Some(streams) = &mut *self.streams.lock().unwrap() {
            streams.retain(|other| !Arc::ptr_eq(other, stream));
        }
    }

    fn serve(&self, stream: &Arc<TcpStream>, peer: SocketAddr) -> io::Result<Infallible> {
        wire::handshake(stream, &self.config, Side::Listener)?;
        // The reader sees only a closed connection, so the cause must be logged here.
        let link = HolderLink::accept(&self.nics, stream)
            .inspect_err(|error| tracing::warn!(%peer, %error, "an RDMA link could not be set up"))?;
        stream.set_read_timeout(Some(client::MAX_IDLE_TIME * 2 + self.config.timeout))?;
        link.serve(&self.grants)
    }
}
