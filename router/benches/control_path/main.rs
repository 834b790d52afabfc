//! What the router costs: time added to a first token, tokens relayed, and time to pick among 1,000 workers.
//!
//! The router has one thread, as under `baton route` on a small machine. Fake workers and clients share the main one.

mod fakes;

use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_hicache::{EventChain, EventForm, EventId};
use baton_request::{Namespace, Request};
use baton_router::{Router, RouterConfig, Url};
use baton_server::{Options, Placement, Role, Service};
use futures_util::future::join_all;
use futures_util::{FutureExt, StreamExt};
use reqwest::{Client, Response};
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Handle};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;

const PROMPT_TOKENS: u32 = 1024;
const SAMPLES: usize = 2000;
const STREAMS: usize = 256;
const STEPS: u32 = 100;
const ROUNDS: usize = 5;
const PACED_STREAMS: usize = 500;
const PACED_STEPS: u32 = 2000;
const STEP: Duration = Duration::from_millis(4);

/// A router behind the public frontend, on a thread that ends with this.
struct Running {
    router: Arc<Router>,
    url: Url,
    thread: Handle,
    _end: oneshot::Sender<()>,
}

impl Running {
    async fn start(prefill: Vec<Url>, decode: Vec<Url>) -> Self {
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let (thread, (_end, ended)) = (runtime.handle().clone(), oneshot::channel());
        std::thread::spawn(move || runtime.block_on(ended));
        let started = thread.spawn(async {
            let router = Arc::new(Router::new(RouterConfig { prefill, decode, ..Default::default() }).unwrap());
            router.all_healthy().await;
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let url = format!("http://{}", listener.local_addr().unwrap()).parse().unwrap();
            tokio::spawn(baton_server::serve(listener, router.clone(), Options::default(), std::future::pending()));
            (router, url)
        });
        let (router, url) = started.await.unwrap();
        Self { router, url, thread, _end }
    }

    /// The processor time of the router's thread so far, in user space and in the kernel.
    async fn processor_time(&self) -> Duration {
        let stats = self.thread.spawn(async { std::fs::read_to_string("/proc/thread-self/schedstat").unwrap() });
        Duration::from_nanos(stats.await.unwrap().split(' ').next().unwrap().parse().unwrap())
    }
}

/// A prompt. All prompts share their first half.
fn prompt(topic: usize) -> Vec<u32> {
    let topic = topic as u32;
    let own = [topic % 300, topic / 300].into_iter().cycle();
    (0..PROMPT_TOKENS / 2).map(|at| at % 300).chain(own).take(PROMPT_TOKENS as usize).map(|id| id + 3).collect()
}

fn completion(topic: usize, tokens: u32) -> String {
    format!(r#"{{"prompt": {:?}, "max_tokens": {tokens}, "stream": true}}"#, prompt(topic))
}

async fn send(client: &Client, url: &Url, body: String) -> Response {
    client.post(url.join("v1/completions").unwrap()).body(body).send().await.unwrap().error_for_status().unwrap()
}

/// Reads until so many events have come.
async fn read(response: &mut Response, events: u32) {
    let mut line_ends = 0;
    while line_ends < 2 * events as usize {
        let chunk = response.chunk().await.unwrap().expect("the stream has more events");
        line_ends += chunk.iter().filter(|&&byte| byte == b'\n').count();
    }
}

/// The median and the 99th percentile, in microseconds.
fn quantiles(mut times: Vec<Duration>) -> [u128; 2] {
    times.sort_unstable();
    [50, 99].map(|percent| times[times.len() * percent / 100].as_micros())
}

async fn first_token(client: &Client) {
    let (_step, steps) = watch::channel(0);
    let prefill = fakes::start(Role::Prefill, Vec::new(), steps.clone()).await;
    let decode = fakes::start(Role::Decode, Vec::new(), steps).await;
    let running = Running::start(vec![prefill], vec![decode.clone()]).await;
    let mut times = [Vec::new(), Vec::new()];
    for topic in 0..SAMPLES {
        for (url, times) in [&decode, &running.url].into_iter().zip(&mut times) {
            let (body, began) = (completion(topic, 1), Instant::now());
            let mut response = send(client, url, body).await;
            read(&mut response, 1).await;
            times.push(began.elapsed());
            response.bytes().await.unwrap();
        }
    }
    let [[direct, direct_tail], [routed, routed_tail]] = times.map(quantiles);
    println!(
        "first token: {} us added at the median ({direct} direct, {routed} routed; p99 {direct_tail} and {routed_tail})",
        routed.saturating_sub(direct)
    );
}

/// A router with so many streams past their first token, and what counts the steps of their workers.
async fn streaming(client: &Client, streams: usize) -> (Running, Vec<Response>, watch::Sender<u32>) {
    let (step, steps) = watch::channel(0);
    let decode = join_all((0..4).map(|_| fakes::start(Role::Decode, Vec::new(), steps.clone()))).await;
    let running = Running::start(Vec::new(), decode).await;
    let mut streams = join_all((0..streams).map(|topic| send(client, &running.url, completion(topic, 60_000)))).await;
    join_all(streams.iter_mut().map(|stream| read(stream, 1))).await;
    (running, streams, step)
}

/// Workers take a step every [`STEP`], whether or not the router keeps up.
async fn relay_at_a_pace(client: &Client) {
    let (running, mut streams, step) = streaming(client, PACED_STREAMS).await;
    let (before, began) = (running.processor_time().await, Instant::now());
    tokio::spawn(async move {
        for count in 1..=PACED_STEPS {
            tokio::time::sleep_until((began + count * STEP).into()).await;
            step.send_replace(count);
        }
        step.closed().await;
    });
    let readers = streams.drain(..).map(|mut stream| async move { read(&mut stream, PACED_STEPS).await });
    readers.collect::<JoinSet<()>>().join_all().await;
    let (wall, used) = (began.elapsed(), running.processor_time().await - before);
    let rate = |time: Duration| (f64::from(PACED_STEPS) * PACED_STREAMS as f64 / time.as_secs_f64()) as u64;
    println!(
        "relay, offered {}: {} tokens a second, the last one {} ms late, with the router's thread {:.0}% busy",
        rate(PACED_STEPS * STEP),
        rate(wall),
        (wall - PACED_STEPS * STEP).as_millis(),
        100.0 * used.div_duration_f64(wall)
    );
}

/// Every stream gets `burst` tokens, and no more until all have reached their clients.
async fn relay_in_lockstep(client: &Client, burst: u32) {
    let (running, mut streams, step) = streaming(client, STREAMS).await;
    let mut rates = Vec::new();
    for _ in 0..ROUNDS {
        let before = running.processor_time().await;
        for _ in 0..STEPS {
            step.send_modify(|steps| *steps += burst);
            join_all(streams.iter_mut().map(|stream| read(stream, burst))).await;
        }
        let seconds = (running.processor_time().await - before).as_secs_f64();
        rates.push((f64::from(STEPS * burst) * STREAMS as f64 / seconds) as u64);
    }
    rates.sort_unstable();
    let (least, median, most) = (rates[0], rates[ROUNDS / 2], rates[ROUNDS - 1]);
    println!("relay, {burst} at a time: {median} tokens a second of the router's thread ({least} to {most})");
}

/// Each worker holds one prompt, so all hold half of every prompt.
async fn pick(client: &Client) {
    let (_step, steps) = watch::channel(0);
    let start = |role, topic| {
        let tokens = prompt(topic);
        let ids = EventChain::new(&Namespace::default()).ids(EventForm::Dynamo, fakes::PAGE_TOKENS, &tokens);
        fakes::start(role, ids.map(EventId::unsigned).collect(), steps.clone())
    };
    let prefill = join_all((0..500).map(|topic| start(Role::Prefill, topic))).await;
    let running = Running::start(prefill, join_all((500..1000).map(|topic| start(Role::Decode, topic))).await).await;
    let full = format!(" {}", PROMPT_TOKENS as usize / fakes::PAGE_TOKENS);
    let is_indexed = |line: &&str| line.starts_with("baton_router_worker_indexed_pages") && line.ends_with(&full);
    let metrics = async || client.get(running.url.join("metrics").unwrap()).send().await.unwrap().text().await.unwrap();
    while metrics().await.lines().filter(is_indexed).count() < 1000 {}

    let router = Arc::clone(&running.router);
    let times = running.thread.spawn(async move {
        let mut times = Vec::new();
        for topic in 0..SAMPLES {
            let request = Request { prompt: prompt(topic), ..Default::default() };
            let (mut generation, began) = (router.generate(request, Placement::default()), Instant::now());
            // It first waits for the network, with both workers and the hint chosen and the job written out.
            assert!((&mut generation).now_or_never().is_none());
            times.push(began.elapsed());
            generation.await.unwrap().events.count().await;
        }
        times
    });
    let [median, tail] = quantiles(times.await.unwrap());
    println!("pick among 1,000 workers: {median} us at the median (p99 {tail})");
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    baton_server::install_metrics();
    // A link installs the TLS provider that any client needs.
    drop(baton_server::WorkerClient::new(&"http://127.0.0.1".parse().unwrap(), "", Duration::ZERO));
    let client = Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
    first_token(&client).await;
    relay_at_a_pace(&client).await;
    relay_in_lockstep(&client, 1).await;
    relay_in_lockstep(&client, 8).await;
    pick(&client).await;
}
