//! Connections from or to an endpoint.

use std::io;
use std::os::unix::fs::FileTypeExt;

use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};

use super::wire::Stream;
use crate::config::Endpoint;

/// An endpoint for KV events that cannot be listened on.
#[derive(Debug, thiserror::Error)]
#[error(
    "cannot listen for readers of KV events on {endpoint}; give each worker a local endpoint of its own in \
     --kv-events-config, or set \"bind\" to false to connect to a subscriber"
)]
pub struct BindError {
    endpoint: String,
    source: io::Error,
}

pub(super) enum Listener {
    Tcp(TcpListener),
    Ipc(UnixListener),
}

impl Listener {
    /// Listens at `endpoint`, and logs the address with its `purpose`. The system may have chosen the port.
    pub async fn bind(endpoint: &Endpoint, purpose: &str) -> Result<Self, BindError> {
        let bound = Self::try_bind(endpoint).await;
        let (listener, bound) = bound.map_err(|source| BindError { endpoint: endpoint.to_string(), source })?;
        tracing::info!("{purpose} KV events on {bound}");
        Ok(listener)
    }

    async fn try_bind(endpoint: &Endpoint) -> io::Result<(Self, Endpoint)> {
        match endpoint {
            Endpoint::Tcp(address) => {
                let listener = TcpListener::bind(address).await?;
                let address = listener.local_addr()?;
                warn_unless_loopback(address);
                Ok((Self::Tcp(listener), Endpoint::Tcp(address.to_string())))
            }
            Endpoint::Ipc(path) => {
                // A process that has ended leaves its socket's file behind.
                if path.symlink_metadata().is_ok_and(|file| file.file_type().is_socket())
                    && UnixStream::connect(path).await.is_err_and(|e| e.kind() == io::ErrorKind::ConnectionRefused)
                {
                    std::fs::remove_file(path)?;
                }
                Ok((Self::Ipc(UnixListener::bind(path)?), endpoint.clone()))
            }
        }
    }

    pub async fn accept(&self) -> io::Result<Box<dyn Stream>> {
        match self {
            Self::Tcp(listener) => without_delay(listener.accept().await?.0),
            Self::Ipc(listener) => Ok(Box::new(listener.accept().await?.0)),
        }
    }
}

pub(super) async fn connect(endpoint: &Endpoint) -> io::Result<Box<dyn Stream>> {
    match endpoint {
        Endpoint::Tcp(address) => {
            let stream = TcpStream::connect(address).await?;
            warn_unless_loopback(stream.peer_addr()?);
            without_delay(stream)
        }
        Endpoint::Ipc(path) => Ok(Box::new(UnixStream::connect(path).await?)),
    }
}

fn without_delay(stream: TcpStream) -> io::Result<Box<dyn Stream>> {
    stream.set_nodelay(true)?;
    Ok(Box::new(stream))
}

fn warn_unless_loopback(address: std::net::SocketAddr) {
    if !address.ip().is_loopback() {
        tracing::warn!("KV events carry tokens and salts in the clear, with no authentication, through {address}");
    }
}
