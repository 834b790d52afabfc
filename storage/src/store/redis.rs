//! Redis or Valkey as a store. A page is one hash with a field for each part, so the server evicts it whole.

use std::io;
use std::sync::Mutex;

use async_trait::async_trait;
use baton_hicache::PageKey;
use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, ConnectionInfo, FromRedisValue, IntoConnectionInfo, Pipeline, RedisResult, pipe,
};
use url::Url;

use super::{Recency, Store, page_name, parse_page_name};
use crate::StorageError;
use crate::part::Part;

const PREFIX: &str = "baton:page:";
const SCAN_BATCH: usize = 256;
const MAX_IDLE_CONNECTIONS: usize = 16;

pub(super) struct Redis {
    client: Client,
    /// A call has a connection to itself, so that nothing queues behind a stalled or a large answer.
    idle: Mutex<Vec<MultiplexedConnection>>,
}

impl Redis {
    pub fn new(url: &Url) -> Result<Self, StorageError> {
        let prompt = |info: ConnectionInfo| info.set_tcp_settings(TcpSettings::default().set_nodelay(true));
        let client = url.as_str().into_connection_info().map(prompt).and_then(Client::open);
        let client = client.map_err(|error| StorageError::Settings(error.to_string()))?;
        Ok(Self { client, idle: Mutex::default() })
    }

    async fn run<T: FromRedisValue>(&self, commands: &Pipeline) -> io::Result<T> {
        let idle = self.idle.lock().unwrap().pop();
        if let Some(connection) = idle {
            match self.run_on(connection, commands).await {
                // The server may have restarted since these connections were made.
                Err(error) if error.is_io_error() => self.idle.lock().unwrap().clear(),
                answer => return answer.map_err(io::Error::other),
            }
        }
        // The caller applies the timeouts.
        let config = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let connection = self.client.get_multiplexed_async_connection_with_config(&config).await;
        self.run_on(connection.map_err(io::Error::other)?, commands).await.map_err(io::Error::other)
    }

    /// Runs `commands`, and keeps the connection for reuse only if it has answered.
    async fn run_on<T: FromRedisValue>(
        &self,
        mut connection: MultiplexedConnection,
        commands: &Pipeline,
    ) -> RedisResult<T> {
        let answer = commands.query_async(&mut connection).await?;
        let mut idle = self.idle.lock().unwrap();
        if idle.len() < MAX_IDLE_CONNECTIONS {
            idle.push(connection);
        }
        Ok(answer)
    }
}

fn hash_name(key: &PageKey) -> String {
    format!("{PREFIX}{}", page_name(key))
}

#[async_trait]
impl Store for Redis {
    fn concurrency(&self) -> usize {
        4
    }

    async fn probe(&self) -> io::Result<()> {
        // Whatever broke one connection may have left the others silent, and each would take a timeout to show it.
        self.idle.lock().unwrap().clear();
        self.run(pipe().cmd("HKEYS").arg(PREFIX).ignore()).await
    }

    async fn list(&self, keys: &[PageKey]) -> io::Result<Vec<Vec<Part>>> {
        let mut commands = pipe();
        for key in keys {
            commands.cmd("HKEYS").arg(hash_name(key));
        }
        let pages: Vec<Vec<String>> = self.run(&commands).await?;
        Ok(pages.iter().map(|names| names.iter().filter_map(|name| Part::parse(name)).collect()).collect())
    }

    async fn get(&self, key: &PageKey, part: &Part) -> io::Result<Option<Bytes>> {
        let (object,): (Option<Vec<u8>>,) =
            self.run(pipe().cmd("HGET").arg(hash_name(key)).arg(part.to_string())).await?;
        Ok(object.map(Bytes::from))
    }

    async fn put(&self, key: &PageKey, part: &Part, object: Bytes, _: Recency) -> io::Result<bool> {
        let mut commands = pipe();
        commands.cmd("HSET").arg(hash_name(key)).arg(part.to_string()).arg(&object[..]).ignore();
        self.run(&commands).await.map(|()| true)
    }

    async fn remove(&self, key: &PageKey, part: &Part) -> io::Result<()> {
        self.run(pipe().cmd("HDEL").arg(hash_name(key)).arg(part.to_string()).ignore()).await
    }

    async fn touch(&self, chain: &[PageKey], _: Recency) -> io::Result<()> {
        if chain.is_empty() {
            return Ok(());
        }
        self.run(pipe().cmd("TOUCH").arg(chain.iter().rev().map(hash_name).collect::<Vec<_>>()).ignore()).await
    }

    fn walk(&self) -> BoxStream<'_, io::Result<Vec<(PageKey, Part)>>> {
        Box::pin(stream::try_unfold(Some(0), move |cursor: Option<u64>| async move {
            let Some(cursor) = cursor else { return Ok(None) };
            let mut scan = pipe();
            scan.cmd("SCAN").arg(cursor).arg("MATCH").arg(format!("{PREFIX}*")).arg("COUNT").arg(SCAN_BATCH);
            let ((next, names),): ((u64, Vec<Vec<u8>>),) = self.run(&scan).await?;
            let key = |name: Vec<u8>| parse_page_name(String::from_utf8(name).ok()?.strip_prefix(PREFIX)?);
            let keys: Vec<PageKey> = names.into_iter().filter_map(key).collect();
            let listed = if keys.is_empty() { Vec::new() } else { self.list(&keys).await? };
            let objects = keys.into_iter().zip(listed).flat_map(|(key, parts)| std::iter::repeat(key).zip(parts));
            Ok(Some((objects.collect(), (next != 0).then_some(next))))
        }))
    }
}
