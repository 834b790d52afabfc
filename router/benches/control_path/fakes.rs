//! Workers that compute nothing, behind the real frontend.

use std::sync::Arc;

use baton_request::{CacheUpdate, Event, Failure, Finish, ModelCard, Request, Scored, Started};
use baton_router::Url;
use baton_server::{
    CacheFeed, ClusterStatus, Generation, Options, PageCounts, Placement, Role, Service, WorkerStatus, async_trait,
};
use futures_util::{StreamExt, stream};
use tokio::net::TcpListener;
use tokio::sync::watch;

pub const PAGE_TOKENS: usize = 16;
/// The character `1`, so that each token is an event of its own.
const TOKEN: u32 = 19;

struct FakeWorker {
    status: WorkerStatus,
    card: Arc<ModelCard>,
    pages: Vec<u64>,
    steps: watch::Receiver<u32>,
}

/// Serves a worker that holds `pages`, and gives each answer one token more than `steps` has counted.
pub async fn start(role: Role, pages: Vec<u64>, steps: watch::Receiver<u32>) -> Url {
    let listener = TcpListener::bind("127.0.0.1:0").await.expect("1,000 workers need `ulimit -n 8192`");
    let address = listener.local_addr().unwrap();
    let mut format =
        ["protocol", "weights", "tokenizer", "numerics", "kv_type"].map(|it| (it.into(), "0".repeat(64))).to_vec();
    format.push(("page_size".into(), PAGE_TOKENS.to_string()));
    let status = WorkerStatus {
        role,
        healthy: true,
        pages: PageCounts { total: 1 << 20, ..PageCounts::default() },
        control: Some(address),
        format: format.into_iter().collect(),
        ..Default::default()
    };
    let card = Arc::new(ModelCard {
        name: "fake".into(),
        tokenizer: include_str!("../../../fixtures/common/tokenizer.json").into(),
        chat_template: None,
        tool_use_template: None,
        tool_call_parser: None,
        reasoning_parser: None,
        special_tokens: Default::default(),
        eos_ids: vec![2],
        vocab_size: 320,
        context_length: 1 << 16,
        sampling: Default::default(),
    });
    let worker = Arc::new(FakeWorker { status, card, pages, steps });
    tokio::spawn(baton_server::serve(listener, worker, Options::default(), std::future::pending()));
    format!("http://{address}").parse().unwrap()
}

#[async_trait]
impl Service for FakeWorker {
    fn card(&self) -> Option<Arc<ModelCard>> {
        Some(Arc::clone(&self.card))
    }

    async fn generate(&self, request: Request, _: Placement) -> Result<Generation, Failure> {
        let token_limit = request.stop.max_tokens.unwrap_or(1);
        let tokens = stream::unfold((self.steps.clone(), 0), move |(mut steps, sent)| async move {
            steps.wait_for(|&steps| steps >= sent).await.ok()?;
            // A real worker's tokens come a step apart, so each is a chunk of its own however late it is read.
            tokio::task::yield_now().await;
            Some((
                Event::Token(Scored { id: TOKEN, logprob: None, top: Vec::new(), asked: Vec::new() }),
                (steps, sent + 1),
            ))
        });
        let events = stream::iter([Event::Started(Box::new(Started { token_limit, ..Default::default() }))])
            .chain(tokens.take(token_limit as usize))
            .chain(stream::iter([Event::Finished(Finish::Length)]));
        Ok(Generation::of(events.boxed()))
    }

    async fn status(&self) -> ClusterStatus {
        ClusterStatus { workers: vec![self.status.clone()] }
    }

    fn cache_feed(&self) -> Option<CacheFeed> {
        let snapshot = CacheUpdate { sequence: 0, cleared: true, stored: self.pages.clone(), ..CacheUpdate::default() };
        Some(stream::iter([snapshot]).chain(stream::pending()).boxed())
    }

    async fn health(&self) -> Result<(), Failure> {
        Ok(())
    }

    async fn flush_cache(&self) -> Result<(), Failure> {
        Ok(())
    }
}
