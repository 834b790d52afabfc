//! Connections to one Redis server.

use std::io;
use std::sync::Mutex;

use async_trait::async_trait;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, Cmd, IntoConnectionInfo, Pipeline, RedisResult, Value, cmd};
use url::Url;

use super::{PREFIX, Servers, tcp_settings};
use crate::StorageError;

const MAX_IDLE_CONNECTIONS: usize = 16;

pub(in crate::store) struct Single {
    client: Client,
    /// A call has a connection to itself, so that nothing queues behind a stalled or a large answer.
    idle: Mutex<Vec<MultiplexedConnection>>,
}

impl Single {
    pub fn new(url: &Url) -> Result<Self, StorageError> {
        let info = url.as_str().into_connection_info().map(|info| info.set_tcp_settings(tcp_settings()));
        let client = info.and_then(Client::open).map_err(|error| StorageError::Settings(error.to_string()))?;
        Ok(Self { client, idle: Mutex::default() })
    }

    /// Runs `commands`, and keeps the connection for reuse only if it has answered.
    async fn send(&self, mut connection: MultiplexedConnection, commands: &Pipeline) -> RedisResult<Vec<Value>> {
        let answers = commands.query_async(&mut connection).await?;
        let mut idle = self.idle.lock().unwrap();
        if idle.len() < MAX_IDLE_CONNECTIONS {
            idle.push(connection);
        }
        Ok(answers)
    }
}

#[async_trait]
impl Servers for Single {
    type Shard = ();

    async fn probe(&self) -> io::Result<()> {
        // Whatever broke one connection may have left the others silent, and each would take a timeout to show it.
        self.idle.lock().unwrap().clear();
        self.run_on(&(), cmd("HKEYS").arg(PREFIX).take()).await.map(drop)
    }

    async fn run(&self, commands: Vec<Cmd>) -> io::Result<Vec<Value>> {
        let mut pipeline = Pipeline::with_capacity(commands.len());
        commands.into_iter().for_each(|command| _ = pipeline.add_command(command));
        let idle = self.idle.lock().unwrap().pop();
        if let Some(connection) = idle {
            match self.send(connection, &pipeline).await {
                // The server may have restarted since these connections were made.
                Err(error) if error.is_io_error() => self.idle.lock().unwrap().clear(),
                answers => return answers.map_err(io::Error::other),
            }
        }
        let config = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let connection = self.client.get_multiplexed_async_connection_with_config(&config).await;
        self.send(connection.map_err(io::Error::other)?, &pipeline).await.map_err(io::Error::other)
    }

    async fn shards(&self) -> io::Result<Vec<()>> {
        Ok(vec![()])
    }

    async fn run_on(&self, (): &(), command: Cmd) -> io::Result<Value> {
        Ok(self.run(vec![command]).await?.remove(0))
    }
}
