//! Fake workers behind the real edge.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use baton_request::{Event, Failure, ModelCard, Request, Started};
use baton_router::{Router, RouterConfig, Url};
use baton_server::{ClusterStatus, Generation, Options, Placement, Role, Service, WorkerStatus, async_trait};
use futures_util::{StreamExt, stream};
use tokio::net::TcpListener;

pub const TOKEN: &str = "token";
/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub enum Behaviour {
    /// Sends these and then keeps the stream open.
    Sends(Vec<Event>),
    Refuses(Failure),
    /// Accepts connections and answers nothing.
    Freezes,
}

pub struct State {
    pub status: WorkerStatus,
    pub behaviour: Behaviour,
    pub seen: Vec<Placement>,
}

pub struct Worker {
    pub url: Url,
    state: Mutex<State>,
    /// Each open stream holds a clone.
    streams: Arc<()>,
}

impl Worker {
    pub async fn start(role: Role) -> Arc<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let status = WorkerStatus {
            role,
            healthy: true,
            pid: Some(1),
            control: (role == Role::Prefill).then_some(address),
            format: [("weights".into(), "w1".into()), ("tokenizer".into(), "t1".into())].into(),
            ..Default::default()
        };
        let behaviour = Behaviour::Sends(vec![Event::Started(Started::default())]);
        let state = Mutex::new(State { status, behaviour, seen: Vec::new() });
        let worker = Arc::new(Self { url: url(address), state, streams: Arc::default() });
        serve(listener, worker.clone());
        worker
    }

    pub fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn set_format(&self, field: &str, value: &str) {
        self.state().status.format.insert(field.into(), value.into());
    }

    pub fn open_streams(&self) -> usize {
        Arc::strong_count(&self.streams) - 1
    }
}

#[async_trait]
impl Service for Worker {
    fn card(&self) -> Option<Arc<ModelCard>> {
        Some(Arc::new(ModelCard {
            name: self.state().status.format["tokenizer"].clone(),
            tokenizer: include_str!("../../../ci/fixtures/tiny-llama3/tokenizer.json").into(),
            chat_template: None,
            special_tokens: Default::default(),
            eos_ids: vec![2],
            vocab_size: 320,
            context_length: 2048,
            sampling: Default::default(),
        }))
    }

    async fn generate(&self, _: Request, placement: Placement) -> Result<Generation, Failure> {
        self.state().seen.push(placement);
        let (behaviour, open) = (self.state().behaviour.clone(), self.streams.clone());
        match behaviour {
            Behaviour::Sends(events) => {
                let events = stream::iter(events).chain(stream::pending()).inspect(move |_| _ = &open);
                Ok(Generation { events: events.boxed(), worker: Default::default() })
            }
            Behaviour::Refuses(failure) => Err(failure),
            Behaviour::Freezes => std::future::pending().await,
        }
    }

    async fn status(&self) -> ClusterStatus {
        if matches!(self.state().behaviour, Behaviour::Freezes) {
            std::future::pending::<()>().await;
        }
        ClusterStatus { workers: vec![self.state().status.clone()] }
    }

    async fn health(&self) -> Result<(), Failure> {
        Ok(())
    }

    async fn flush_cache(&self) -> Result<(), Failure> {
        if self.open_streams() == 0 { Ok(()) } else { Err(Failure::invalid("", "requests are running")) }
    }
}

pub fn url(address: SocketAddr) -> Url {
    format!("http://{address}").parse().unwrap()
}

pub fn serve(listener: TcpListener, service: Arc<dyn Service>) {
    tokio::spawn(baton_server::serve(
        listener,
        service,
        Options { link_token: TOKEN.into(), ..Options::default() },
        std::future::pending(),
    ));
}

pub fn config(prefill: &[&Worker], decode: &[&Worker]) -> RouterConfig {
    let urls = |workers: &[&Worker]| workers.iter().map(|worker| worker.url.clone()).collect();
    RouterConfig {
        prefill: urls(prefill),
        decode: urls(decode),
        link_token: TOKEN.into(),
        poll_interval: Duration::from_millis(20),
        deadline: PATIENCE,
    }
}

pub async fn ready(config: RouterConfig) -> Router {
    let router = Router::new(config).unwrap();
    tokio::time::timeout(PATIENCE, router.all_healthy()).await.unwrap();
    router
}

pub async fn until(mut condition: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(PATIENCE, wait).await.unwrap();
}

/// A prompt of `length` tokens that starts like no other topic's.
pub fn request(topic: u32, length: u32) -> Request {
    Request { prompt: (0..length).map(|at| topic + at).collect(), ..Default::default() }
}

/// A request that has had its `Started`.
pub async fn started(router: &Router, request: Request) -> Generation {
    let mut generation = router.generate(request, Placement::default()).await.unwrap();
    let first = generation.events.next().await;
    assert!(matches!(first, Some(Event::Started(_))), "{first:?}");
    generation
}

pub async fn loads(router: &Router) -> Vec<usize> {
    router.status().await.workers.iter().map(|worker| worker.load.unwrap()).collect()
}
