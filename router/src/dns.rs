//! The names that `--discover` takes, and how they are looked up.

use std::io;
use std::net::SocketAddr;
use std::str::FromStr;

use baton_server::{Role, async_trait};

/// Where workers of one role are found. As text it is `ROLE=HOST:PORT` or `ROLE=https://HOST:PORT`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Discover {
    /// The role that they start in.
    pub role: Role,
    /// A name with an address for each worker.
    pub host: String,
    /// Their HTTP port.
    pub port: u16,
    /// `http` or `https`. With `https`, each worker's certificate must be for `host`.
    pub scheme: &'static str,
}

impl Discover {
    pub(crate) fn name(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }
}

impl FromStr for Discover {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (role, name) = match text.split_once('=') {
            Some(("prefill", name)) => (Role::Prefill, name),
            Some(("decode", name)) => (Role::Decode, name),
            _ => return Err("it must be prefill=HOST:PORT or decode=HOST:PORT"),
        };
        let (scheme, name) = name.strip_prefix("https://").map_or(("http", name), |name| ("https", name));
        let (host, port) = name.rsplit_once(':').ok_or("it needs the workers' port, as in decode=HOST:30000")?;
        if host.is_empty() || !host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte)) {
            return Err("HOST must be a DNS name, with no scheme but https://");
        }
        let port = port.parse().ok().filter(|&port| port != 0).ok_or("PORT must be a number from 1 to 65535")?;
        Ok(Self { role, host: host.to_ascii_lowercase(), port, scheme })
    }
}

/// Looks names up.
#[async_trait]
pub trait Resolver: Send + Sync {
    /// The addresses of `host`, with `port`.
    async fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>>;
}

pub(crate) struct SystemResolver;

#[async_trait]
impl Resolver for SystemResolver {
    async fn resolve(&self, host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
        Ok(tokio::net::lookup_host((host, port)).await?.collect())
    }
}
