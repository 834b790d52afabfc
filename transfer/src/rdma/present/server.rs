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
    shared: Arc<Shared>,
    listener: socket2::Socket,
}

struct Shared {
    config: TransportConfig,
    nics: Arc<Nics>,
    grants: Grants,
    /// None once the server has been dropped.
    streams: Mutex<Option<Vec<Arc<TcpStream>>>>,
}

impl Server {
    pub fn start(config: TransportConfig, nics: Arc<Nics>, grants: Grants) -> io::Result<Self> {
        let listener = TcpListener::bind(config.bind)?;
        let shared = Arc::new(Shared { config, nics, grants, streams: Mutex::new(Some(Vec::new())) });
        let server = Self {
            address: listener.local_addr()?,
            shared: Arc::clone(&shared),
            listener: listener.try_clone()?.into(),
        };
        std::thread::Builder::new().name("rdma-accept".into()).spawn(move || {
            while shared.streams.lock().unwrap().is_some() {
                match listener.accept() {
                    Ok((stream, peer)) => shared.host(Arc::new(stream), peer),
                    // Out of descriptors, most likely: trying again at once would spin.
                    Err(_) => std::thread::sleep(Duration::from_millis(50)),
                }
            }
        })?;
        Ok(server)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        for stream in self.shared.streams.lock().unwrap().take().into_iter().flatten() {
            let _ = stream.shutdown(Shutdown::Both);
        }
        // On Linux this wakes `accept`.
        let _ = self.listener.shutdown(Shutdown::Both);
    }
}

impl Shared {
    /// One link too many is dropped.
    fn host(self: &Arc<Self>, stream: Arc<TcpStream>, peer: SocketAddr) {
        match &mut *self.streams.lock().unwrap() {
            Some(streams) if streams.len() < MAX_LINKS => streams.push(Arc::clone(&stream)),
            _ => return,
        }
        let (shared, served) = (Arc::clone(self), Arc::clone(&stream));
        let started = std::thread::Builder::new().name("rdma-serve".into()).spawn(move || {
            let Err(error) = shared.serve(&served, peer);
            tracing::debug!(%peer, %error, "an RDMA link ended");
            shared.forget(&served);
        });
        if started.is_err() {
            self.forget(&stream);
        }
    }

    fn forget(&self, stream: &Arc<TcpStream>) {
        if let Some(streams) = &mut *self.streams.lock().unwrap() {
            streams.retain(|other| !Arc::ptr_eq(other, stream));
        }
    }

    fn serve(&self, stream: &Arc<TcpStream>, peer: SocketAddr) -> io::Result<Infallible> {
        wire::greet(stream, &self.config, Side::Listener)?;
        // The reader is told only that the connection closed, so the cause must be found here.
        let link = HolderLink::accept(&self.nics, stream)
            .inspect_err(|error| tracing::warn!(%peer, %error, "an RDMA link could not be set up"))?;
        stream.set_read_timeout(Some(client::KEEP_IDLE * 2 + self.config.timeout))?;
        link.serve(&self.grants)
    }
}
