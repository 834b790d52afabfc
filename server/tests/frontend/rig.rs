//! A scripted service behind a real listener, and a client for it.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use baton_request::{
    CachedTokens, Event, Failure, Finish, Logprob, ModelCard, Namespace, Request, Scored, Started, TokenId,
};
use baton_server::{
    CachedPrefixes, ClusterStatus, Generation, Keys, Options, Placement, Role, Service, Tenants, WorkerId, WorkerProbe,
    WorkerStatus, async_trait,
};
use futures_util::{StreamExt, stream};
use serde_json::Value;
use tokenizers::Tokenizer;
use tokio::net::TcpListener;
use tokio::sync::watch;

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
pub const GENERATE: &str = "/generate";
pub const PROBE: &str = "/probe";
pub const EOS: TokenId = 2;
pub const CONTEXT: usize = 2048;
pub const LINK_TOKEN: &str = "a token\nthat no header could hold";
pub const HELD: CachedPrefixes = CachedPrefixes { device: 1, host: 2, storage: 3 };
pub const WORKER: WorkerId = WorkerId(7);
/// Only a failing test waits this long.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(30);

pub fn card() -> ModelCard {
    ModelCard {
        name: "tiny".into(),
        tokenizer: include_str!("../../../fixtures/common/tokenizer.json").into(),
        chat_template: Some(include_str!("../../../fixtures/common/chat_template.jinja").into()),
        tool_use_template: None,
        tool_call_parser: None,
        reasoning_parser: None,
        special_tokens: [("bos_token".into(), "<|im_start|>".into())].into(),
        eos_ids: vec![EOS],
        vocab_size: 320,
        context_length: CONTEXT as u32,
        sampling: Default::default(),
    }
}

pub fn encode(text: &str) -> Vec<TokenId> {
    Tokenizer::from_bytes(card().tokenizer).unwrap().encode(text, false).unwrap().get_ids().to_vec()
}

/// A token's scripted logprob. Printing it exactly takes all of an f32's digits.
pub fn logprob(id: TokenId) -> f32 {
    -(id as f32 + 1.0) / 7.0
}

/// What an engine whose model always says `script` would send.
pub fn answer(request: &Request, script: &[TokenId]) -> Vec<Event> {
    let score = |id: TokenId, top: Option<u32>| Scored {
        id,
        logprob: top.map(|_| logprob(id)),
        top: (40..40 + top.unwrap_or(0)).map(|id| Logprob { id, logprob: logprob(id) }).collect(),
        asked: Vec::new(),
    };
    let prompt_scores = request.prompt_scoring.map_or(Vec::new(), |scoring| {
        request.prompt[scoring.from as usize..].iter().map(|&id| score(id, Some(scoring.top))).collect()
    });
    // Later samples find the whole prompt cached.
    let device = if request.sampling.sample == 0 { 1 } else { request.prompt.len() as u32 };
    let cached = CachedTokens { device, host: 2, ..Default::default() };
    let mut events =
        vec![Event::Started(Box::new(Started { cached, transferred_tokens: 4, prompt_scores, ..Started::default() }))];
    let mut finish = Finish::Length;
    for &id in script.iter().take(request.stop.max_tokens.unwrap_or(u32::MAX) as usize) {
        events.push(Event::Token(score(id, request.logprobs)));
        if request.stop.ids.contains(&id) {
            finish = Finish::Stop(id);
            break;
        }
    }
    events.push(Event::Finished(finish));
    events
}

pub type Script = Box<dyn Fn(&Request) -> Result<Vec<Event>, Failure> + Send + Sync>;

/// A scripted service. Its streams stay open after their scripted events, as those of a slow model would.
struct FakeService {
    card: Arc<ModelCard>,
    script: Script,
    seen: Mutex<Vec<(Request, Placement)>>,
    open: watch::Sender<usize>,
}

struct OpenStream(watch::Sender<usize>);

impl Drop for OpenStream {
    fn drop(&mut self) {
        self.0.send_modify(|open| *open -= 1);
    }
}

#[async_trait]
impl Service for FakeService {
    fn card(&self) -> Option<Arc<ModelCard>> {
        Some(self.card.clone())
    }

    async fn generate(&self, request: Request, placement: Placement) -> Result<Generation, Failure> {
        let events = (self.script)(&request)?;
        self.seen.lock().unwrap().push((request, placement));
        self.open.send_modify(|open| *open += 1);
        let guard = OpenStream(self.open.clone());
        let events = stream::iter(events).chain(stream::pending()).inspect(move |_| _ = &guard);
        Ok(Generation { worker: WORKER, ..Generation::of(events.boxed()) })
    }

    async fn status(&self) -> ClusterStatus {
        let control = Some("0.0.0.0:9".parse().unwrap());
        let worker = WorkerStatus { healthy: true, requests: *self.open.borrow(), control, ..Default::default() };
        ClusterStatus { workers: vec![worker] }
    }

    /// A probe is seen as a request with nothing but its prompt and namespace.
    async fn probe(&self, prompt: Vec<TokenId>, namespace: Namespace) -> Result<Vec<WorkerProbe>, Failure> {
        self.seen.lock().unwrap().push((Request { prompt, namespace, ..Request::default() }, Placement::default()));
        Ok(vec![WorkerProbe { url: "here".into(), role: Role::Decode, cached_tokens: Some(HELD), error: None }])
    }

    async fn health(&self) -> Result<(), Failure> {
        Ok(())
    }

    async fn flush_cache(&self) -> Result<(), Failure> {
        if *self.open.borrow() == 0 { Ok(()) } else { Err(Failure::invalid("", "requests are running")) }
    }
}

pub fn tenants(keys: &[(&str, &str)]) -> Arc<Tenants> {
    let mut tenants = Tenants::default();
    keys.iter().for_each(|(name, key)| tenants.add(name, key).unwrap());
    Arc::new(tenants)
}

pub struct Rig {
    pub url: String,
    pub client: reqwest::Client,
    fake: Arc<FakeService>,
}

impl Rig {
    pub async fn new(
        card: ModelCard,
        script: impl Fn(&Request) -> Result<Vec<Event>, Failure> + Send + Sync + 'static,
    ) -> Self {
        Self::start(card, Box::new(script), Options::default()).await
    }

    /// A server that needs one of these (tenant, key) pairs.
    pub async fn with_tenants(keys: &[(&str, &str)]) -> Self {
        let options = Options { keys: Keys { tenants: Some(tenants(keys)), ..Keys::default() }, ..Options::default() };
        Self::start(card(), Box::new(|request| Ok(answer(request, &[]))), options).await
    }

    pub async fn start(card: ModelCard, script: Script, options: Options) -> Self {
        let card = Arc::new(card);
        let fake = Arc::new(FakeService { card, script, seen: Mutex::default(), open: watch::Sender::new(0) });
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let options = Options { link_token: LINK_TOKEN.into(), ..options };
        tokio::spawn(baton_server::serve(listener, fake.clone(), options, std::future::pending()));
        #[allow(deprecated, reason = "the provider that the product uses")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).timeout(TEST_TIMEOUT).build().unwrap();
        Self { url, client, fake }
    }

    pub async fn saying(text: &str) -> Self {
        let script = encode(text);
        Self::new(card(), move |request| Ok(answer(request, &script))).await
    }

    pub fn seen(&self) -> Vec<(Request, Placement)> {
        self.fake.seen.lock().unwrap().clone()
    }

    pub fn last_request(&self) -> Request {
        self.seen().pop().unwrap().0
    }

    pub async fn until_open(&self, streams: usize) {
        let mut open = self.fake.open.subscribe();
        tokio::time::timeout(TEST_TIMEOUT, open.wait_for(|&open| open == streams)).await.unwrap().unwrap();
    }

    pub async fn get(&self, route: &str) -> (u16, String) {
        let response = self.client.get(self.url.clone() + route).send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    }

    /// Posts `body` with no content type.
    pub async fn send(&self, route: &str, body: impl ToString) -> reqwest::Response {
        self.client.post(self.url.clone() + route).body(body.to_string()).send().await.unwrap()
    }

    pub async fn whole(&self, route: &str, body: &Value) -> Value {
        let response = self.send(route, body).await;
        let (status, reply) = (response.status(), response.json().await.unwrap());
        assert_eq!(status, 200, "{body} gave {reply}");
        reply
    }

    /// The events before `[DONE]`.
    pub async fn streamed(&self, route: &str, body: &Value) -> Vec<Value> {
        let response = self.send(route, with(body, "stream", true)).await;
        assert_eq!(response.status(), 200);
        let text = String::from_utf8(response.bytes().await.unwrap().into()).unwrap();
        let events = text.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
        events.map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap()).collect()
    }

    /// The `error` object of a reply that must have this status.
    pub async fn refused(&self, route: &str, body: impl ToString, status: u16) -> Value {
        let body = body.to_string();
        let response = self.send(route, &body).await;
        assert_eq!(response.status(), status, "{body:.200}");
        let error = response.json::<Value>().await.unwrap()["error"].take();
        assert!(error["message"].as_str().is_some_and(|message| (1..1000).contains(&message.len())), "{error}");
        assert!(error["type"].is_string());
        error
    }
}

pub fn with(body: &Value, field: &str, value: impl Into<Value>) -> Value {
    let mut body = body.clone();
    body[field] = value.into();
    body
}

/// The strings at `pointer` in each event, joined.
pub fn joined(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

/// The lists at `pointer` in each event, joined.
pub fn gathered(events: &[Value], pointer: &str) -> Value {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_array()).flatten().cloned().collect()
}
