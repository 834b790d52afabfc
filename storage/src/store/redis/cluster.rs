//! Connections to a Redis Cluster.
//!
//! A prefix has pages on every shard, so the store counts as down while any shard does not answer.

use std::collections::BTreeSet;
use std::io;

use async_trait::async_trait;
use futures_util::future::try_join_all;
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::cluster_routing::{RoutingInfo, SingleNodeRoutingInfo};
use redis::{Cmd, Value, cmd};
use tokio::sync::Mutex;
use url::Url;

use super::{PREFIX, Servers, parse, tcp_settings};
use crate::StorageError;

/// Enough to follow a slot that is moving. A call that still fails is a miss, which costs less than waiting.
const RETRIES: u32 = 2;
const RETRY_WAIT_MILLISECONDS: (u64, u64) = (5, 20);

pub(in crate::store) struct Cluster {
    client: ClusterClient,
    /// It has a connection to each shard, and follows the slots as they move.
    connection: Mutex<Option<ClusterConnection>>,
}

impl Cluster {
    /// Any of `nodes` can name the others.
    pub fn new(nodes: &[Url]) -> Result<Self, StorageError> {
        let builder =
            ClusterClient::builder(nodes.iter().map(Url::as_str)).tcp_settings(tcp_settings()).retries(RETRIES);
        let client =
            builder.min_retry_wait(RETRY_WAIT_MILLISECONDS.0).max_retry_wait(RETRY_WAIT_MILLISECONDS.1).build();
        let client = client.map_err(|error| StorageError::Settings(error.to_string()))?;
        Ok(Self { client, connection: Mutex::default() })
    }

    async fn connection(&self) -> io::Result<ClusterConnection> {
        let mut connection = self.connection.lock().await;
        if let Some(connection) = &*connection {
            return Ok(connection.clone());
        }
        Ok(connection.insert(self.client.get_async_connection().await.map_err(io::Error::other)?).clone())
    }
}

#[async_trait]
impl Servers for Cluster {
    type Shard = (String, u16);

    async fn probe(&self) -> io::Result<()> {
        self.connection.lock().await.take();
        // Every primary is sent PING. The key shows that the cluster agrees to serve, and that the user may read.
        self.run(vec![cmd("PING"), cmd("HKEYS").arg(PREFIX).take()]).await.map(drop)
    }

    async fn run(&self, commands: Vec<Cmd>) -> io::Result<Vec<Value>> {
        let connection = self.connection().await?;
        let send = |command: Cmd| {
            let mut connection = connection.clone();
            async move { command.query_async(&mut connection).await }
        };
        try_join_all(commands.into_iter().map(send)).await.map_err(io::Error::other)
    }

    async fn shards(&self) -> io::Result<Vec<Self::Shard>> {
        // A run of slots is its first, its last, its primary and its replicas. A node starts with its host and its port.
        let runs: Vec<Vec<Value>> = parse(self.run(vec![cmd("CLUSTER").arg("SLOTS").take()]).await?.remove(0))?;
        let primary = |run: Vec<Value>| {
            let node: Vec<Value> = parse(run.into_iter().nth(2).unwrap_or(Value::Nil))?;
            parse(Value::Array(node.into_iter().take(2).collect()))
        };
        let primaries: io::Result<BTreeSet<_>> = runs.into_iter().map(primary).collect();
        Ok(primaries?.into_iter().collect())
    }

    async fn run_on(&self, (host, port): &Self::Shard, command: Cmd) -> io::Result<Value> {
        let routing = RoutingInfo::SingleNode(SingleNodeRoutingInfo::ByAddress { host: host.clone(), port: *port });
        let answer = self.connection().await?.route_command(command, routing).await;
        answer.and_then(Value::extract_error).map_err(io::Error::other)
    }
}
