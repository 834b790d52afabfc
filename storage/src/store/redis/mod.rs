//! Redis or Valkey as a store. A page is one hash with a field for each part, so the server evicts it whole.

mod cluster;
mod single;

use std::io;

use async_trait::async_trait;
use baton_hicache::{Owner, PageKey};
use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use redis::io::tcp::TcpSettings;
use redis::{Cmd, FromRedisValue, Value, cmd};

pub(super) use self::cluster::Cluster;
pub(super) use self::single::Single;
use super::{Recency, Store, page_name, parse_page_name};
use crate::part::Part;

const PREFIX: &str = "baton:page:";
const SCAN_BATCH: usize = 256;

/// One server, or a cluster. The caller applies the timeouts.
#[async_trait]
pub(super) trait Servers: Send + Sync {
    /// Names a server that has a share of the keys.
    type Shard: Clone + Send + Sync;

    /// Succeeds if every key can be read. It follows a failure, so it trusts no connection.
    async fn probe(&self) -> io::Result<()>;

    /// Gives an answer for each of `commands`.
    async fn run(&self, commands: Vec<Cmd>) -> io::Result<Vec<Value>>;

    async fn shards(&self) -> io::Result<Vec<Self::Shard>>;

    async fn run_on(&self, shard: &Self::Shard, command: Cmd) -> io::Result<Value>;
}

pub(super) struct Redis<S>(pub S);

fn tcp_settings() -> TcpSettings {
    TcpSettings::default().set_nodelay(true)
}

/// The command `name` on a page's hash.
fn on_page(name: &str, key: &PageKey) -> Cmd {
    cmd(name).arg(hash_name(key)).take()
}

fn hash_name(key: &PageKey) -> String {
    format!("{PREFIX}{}", page_name(key))
}

fn parse<T: FromRedisValue>(answer: Value) -> io::Result<T> {
    T::from_redis_value(answer).map_err(io::Error::other)
}

impl<S: Servers> Redis<S> {
    async fn ask(&self, command: &mut Cmd) -> io::Result<Value> {
        Ok(self.0.run(vec![command.take()]).await?.remove(0))
    }

    /// Lists one shard's objects, in batches.
    fn walk_shard(&self, shard: S::Shard) -> BoxStream<'_, io::Result<Vec<(PageKey, Part)>>> {
        Box::pin(stream::try_unfold((shard, Some(0)), move |(shard, cursor): (_, Option<u64>)| async move {
            let Some(cursor) = cursor else { return Ok(None) };
            let scan =
                cmd("SCAN").arg(cursor).arg("MATCH").arg(format!("{PREFIX}*")).arg("COUNT").arg(SCAN_BATCH).take();
            let (next, names): (u64, Vec<Vec<u8>>) = parse(self.0.run_on(&shard, scan).await?)?;
            let key = |name: Vec<u8>| parse_page_name(String::from_utf8(name).ok()?.strip_prefix(PREFIX)?);
            let keys: Vec<PageKey> = names.into_iter().filter_map(key).collect();
            let listed = if keys.is_empty() { Vec::new() } else { self.list(&keys).await? };
            let objects = keys.into_iter().zip(listed).flat_map(|(key, parts)| std::iter::repeat(key).zip(parts));
            Ok(Some((objects.collect(), (shard, (next != 0).then_some(next)))))
        }))
    }
}

#[async_trait]
impl<S: Servers> Store for Redis<S> {
    fn concurrency(&self) -> usize {
        4
    }

    async fn probe(&self) -> io::Result<()> {
        self.0.probe().await
    }

    async fn list(&self, keys: &[PageKey]) -> io::Result<Vec<Vec<Part>>> {
        let pages = self.0.run(keys.iter().map(|key| on_page("HKEYS", key)).collect()).await?;
        let parts = |names| Ok(parse::<Vec<String>>(names)?.iter().filter_map(|name| Part::parse(name)).collect());
        pages.into_iter().map(parts).collect()
    }

    async fn get(&self, key: &PageKey, part: &Part) -> io::Result<Option<Bytes>> {
        let object: Option<Vec<u8>> = parse(self.ask(on_page("HGET", key).arg(part.to_string())).await?)?;
        Ok(object.map(Bytes::from))
    }

    async fn put(&self, key: &PageKey, part: &Part, object: Bytes, _: Recency, _: Owner) -> io::Result<bool> {
        self.ask(on_page("HSET", key).arg(part.to_string()).arg(&object[..])).await.map(|_| true)
    }

    async fn remove(&self, key: &PageKey, part: &Part) -> io::Result<()> {
        self.ask(on_page("HDEL", key).arg(part.to_string())).await.map(drop)
    }

    async fn touch(&self, chain: &[PageKey], _: Recency) -> io::Result<()> {
        if chain.is_empty() {
            return Ok(());
        }
        self.ask(cmd("TOUCH").arg(chain.iter().rev().map(hash_name).collect::<Vec<_>>())).await.map(drop)
    }

    fn walk(&self) -> BoxStream<'_, io::Result<Vec<(PageKey, Part)>>> {
        let shards = stream::once(self.0.shards()).map_ok(|shards| stream::iter(shards).map(io::Result::Ok));
        shards.try_flatten().map_ok(|shard| self.walk_shard(shard)).try_flatten().boxed()
    }
}
