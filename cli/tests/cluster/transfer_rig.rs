//! A prefill worker and a decode worker whose pages pass through a relay that can hold, cut or alter them.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use baton_request::Lineage;
use baton_transfer::Format;
use baton_transfer::protocol::Claim;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;
use tokio::task::JoinSet;

use crate::harness::{Process, bits, eventually, prompt, sampled, with};

/// The relay listens here, on the port that the prefill worker has on 127.0.0.1.
const RELAY_HOST: &str = "127.0.0.2";
/// A byte offset inside the second layer of a [`request`]'s pages, so that some of them have landed and passed their
/// check.
const FAULT_AT: usize = 150_000;
pub const PROMPT_TOKENS: u64 = 200;

/// The format that a peer of `prefill` presents, and its claim on `prompt`.
pub async fn as_peer(prefill: &Process, prompt: Vec<u32>) -> (Format, Claim) {
    let mut facts: BTreeMap<String, String> =
        serde_json::from_value(prefill.workers().await[0]["format"].take()).unwrap();
    let claim = Claim { prompt, lineage: Lineage::of(&facts), ..Claim::default() };
    facts.remove("weights");
    (Format::new(facts.iter().map(|(name, value)| (&**name, &**value))), claim)
}

pub fn request(seed: u32) -> Value {
    sampled(&prompt(seed, PROMPT_TOKENS as usize), 8)
}

pub fn transferred(reply: &Value) -> u64 {
    reply["meta_info"]["transferred_tokens"].as_u64().unwrap()
}

/// Where `prefill` really listens for claims, whatever it advertises.
pub async fn control_address(prefill: &Process) -> SocketAddr {
    let advertised: SocketAddr = prefill.workers().await[0]["control"].as_str().unwrap().parse().unwrap();
    ([127, 0, 0, 1], advertised.port()).into()
}

pub async fn kv_address(worker: &Process) -> SocketAddr {
    const LINE: &str = "serving KV pages over tcp at ";
    worker.wait_for_log(LINE).await;
    worker.log().split_once(LINE).unwrap().1.lines().next().unwrap().parse().unwrap()
}

/// `body`, naming `prefill` as the worker to compute its prompt.
pub async fn by(prefill: &Process, body: Value) -> Value {
    let port = control_address(prefill).await.port();
    with(body, json!({"bootstrap_host": "127.0.0.1", "bootstrap_port": port, "bootstrap_room": 1}))
}

pub struct Pair {
    pub prefill: Process,
    pub decode: Process,
    pub relay: Relay,
    unified: Process,
}

impl Pair {
    pub async fn start(prefill_flags: &str, decode_flags: &str) -> Self {
        let prefill_flags = format!("--transport tcp --advertise-host {RELAY_HOST} {prefill_flags}");
        let (prefill, decode, unified) = tokio::join!(
            Process::worker("prefill", &prefill_flags),
            Process::worker("decode", decode_flags),
            Process::worker("decode", ""),
        );
        Self { relay: Relay::before(kv_address(&prefill).await).await, prefill, decode, unified }
    }

    /// Sends [`request`] to the decode worker. The reply must have the bits of a unified server's.
    pub async fn ask(&self, seed: u32) -> Value {
        self.ask_of(&self.decode, seed).await
    }

    pub async fn ask_of(&self, decode: &Process, seed: u32) -> Value {
        let reply = decode.generate(&by(&self.prefill, request(seed)).await).await;
        assert_eq!(bits(&reply), bits(&self.unified.generate(&request(seed)).await));
        reply
    }

    pub async fn assert_clean(&self) {
        self.prefill.assert_clean().await;
        self.decode.assert_clean().await;
    }
}

/// What happens, once, to the bytes that come from the prefill worker.
#[derive(Clone, Debug)]
pub enum Fault {
    Hold,
    FlipBit,
    Cut,
    /// From the start of a transfer, these bytes take its place.
    Replay(Vec<u8>),
}

#[derive(Default)]
struct RelayState {
    fault: Option<Fault>,
    /// What has come since the fault was set.
    seen: Vec<u8>,
    holding: bool,
    accepted: usize,
}

#[derive(Default)]
struct RelayShared {
    state: Mutex<RelayState>,
    release: Notify,
    sever: Notify,
}

pub struct Relay {
    shared: Arc<RelayShared>,
    _tasks: JoinSet<()>,
}

impl Relay {
    async fn before(target: SocketAddr) -> Self {
        let listener = TcpListener::bind((RELAY_HOST, target.port())).await.unwrap();
        let mut relay = Self { shared: Arc::default(), _tasks: JoinSet::new() };
        let shared = Arc::clone(&relay.shared);
        relay._tasks.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((near, _)) = listener.accept().await {
                shared.state.lock().unwrap().accepted += 1;
                connections.spawn(Arc::clone(&shared).carry(near, TcpStream::connect(target).await.unwrap()));
            }
        });
        relay
    }

    /// Gives what has come from the prefill worker since the last call.
    pub fn set(&self, fault: Option<Fault>) -> Vec<u8> {
        let mut state = self.shared.state.lock().unwrap();
        state.fault = fault;
        std::mem::take(&mut state.seen)
    }

    pub async fn wait_until_holding(&self) {
        eventually("the relay holds a transfer", async || self.shared.state.lock().unwrap().holding).await;
    }

    /// Returns once the bytes that it had in hand have been sent on.
    pub async fn release(&self) {
        self.shared.release.notify_one();
        eventually("the relay has let go", async || !self.shared.state.lock().unwrap().holding).await;
    }

    /// Drops every connection.
    pub fn sever(&self) {
        self.shared.sever.notify_waiters();
    }

    pub fn connections_accepted(&self) -> usize {
        self.shared.state.lock().unwrap().accepted
    }
}

impl RelayShared {
    async fn carry(self: Arc<Self>, mut near: TcpStream, mut far: TcpStream) {
        [&near, &far].iter().for_each(|stream| stream.set_nodelay(true).unwrap());
        let ((mut asks, mut to_decode), (mut answers, mut to_prefill)) = (near.split(), far.split());
        // Held bytes outlive the reader's leaving, as they would in a network.
        let up = async {
            let _ = tokio::io::copy(&mut asks, &mut to_prefill).await;
            to_prefill.shutdown().await
        };
        let down = async {
            let mut buffer = vec![0; 32 << 10];
            while let Ok(len @ 1..) = answers.read(&mut buffer).await {
                let fault = self.tamper(&mut buffer[..len]);
                match fault {
                    Some(Fault::Cut) => break,
                    Some(Fault::Hold) => self.release.notified().await,
                    _ => {}
                }
                let _ = to_decode.write_all(&buffer[..len]).await;
                if matches!(fault, Some(Fault::Hold)) {
                    self.state.lock().unwrap().holding = false;
                }
            }
            to_decode.shutdown().await
        };
        tokio::select! {
            _ = async { tokio::join!(up, down) } => {}
            () = self.sever.notified() => {}
        }
    }

    /// Alters `bytes` if it should, and gives the fault that falls on them.
    fn tamper(&self, bytes: &mut [u8]) -> Option<Fault> {
        let mut state = self.state.lock().unwrap();
        let start = state.seen.len();
        state.seen.extend_from_slice(bytes);
        if let Some(Fault::Replay(earlier)) = &state.fault {
            bytes.iter_mut().zip(earlier.iter().skip(start)).for_each(|(byte, earlier)| *byte = *earlier);
            return None;
        }
        let fault = state.fault.take_if(|_| start + bytes.len() > FAULT_AT)?;
        match fault {
            Fault::FlipBit => bytes[FAULT_AT - start] ^= 1,
            Fault::Hold => state.holding = true,
            Fault::Cut | Fault::Replay(_) => {}
        }
        Some(fault)
    }
}
