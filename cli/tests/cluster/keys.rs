//! What a router and its workers do for a caller with each key or secret, and with none.

mod defaults;

use std::io::Write;
use std::sync::Arc;

use baton_hicache::{HostArena, KvMemory, PageId, PerGroup, Tag};
use baton_request::Request;
use baton_server::{LinkError, Operation, VerifyScope, WorkerClient};
use baton_transfer::protocol::{RoomId, ToDecode, ToPrefill, TransportKind};
use baton_transfer::{
    ClusterSecret, Control, Incoming, PageRead, QuicConfig, Read, ReadError, TransportChoice, TransportConfig,
};
use serde_json::{Value, json};

use crate::harness::{Api, Process, TEST_TIMEOUT, baton, fixture, prompt};
use crate::hints_rig::{TestNamespace, control, hinted, served};
use crate::transfer_rig::{PROMPT_TOKENS, as_peer, control_address, request, transferred};

const SECRET: &str = "this cluster's secret";
const WRONG: &str = "another cluster's secret";
const API: &str = "sk-123";
const TENANT: &str = "the-key-of-a-tenant";
const ADMIN: &str = "the-key-of-the-operator";

/// A flag that names a file with `text`, which lasts as long as the second value.
fn file_flag(flag: &str, text: &str) -> (String, tempfile::NamedTempFile) {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(text.as_bytes()).unwrap();
    (format!("{flag} {}", shlex::try_quote(file.path().to_str().unwrap()).unwrap()), file)
}

/// What no refused call may change, once the workers are idle.
async fn state(server: &Api) -> Value {
    server.assert_clean().await;
    let lasting = |worker: &Value| json!(["role", "draining", "pages", "totals"].map(|field| &worker[field]));
    server.workers().await.iter().map(lasting).collect()
}

#[tokio::test]
async fn the_router_and_both_workers_admit_each_key_to_its_own_routes() {
    let (tenants, _file) = file_flag("--tenants", &format!("acme {TENANT}"));
    let cluster = Process::up(&format!("--api-key {API} --admin-api-key {ADMIN} {tenants}")).await;
    let operator = cluster.with_key(ADMIN);
    let (clients, all) = (&[API, TENANT][..], &[API, TENANT, ADMIN][..]);
    // A route with no body is a GET.
    let routes = [
        ("/generate", Some(request(1)), clients),
        ("/v1/completions", Some(json!({"prompt": "a"})), clients),
        (
            "/v1/chat/completions",
            Some(json!({"messages": [{"role": "user", "content": "a"}], "max_tokens": 1})),
            clients,
        ),
        ("/probe", Some(request(1)), clients),
        ("/tokenize", Some(json!({"prompt": "a"})), clients),
        ("/detokenize", Some(json!({"tokens": [7]})), clients),
        ("/v1/models", None, clients),
        ("/status", None, all),
        ("/server_info", None, all),
        ("/model_info", None, all),
        ("/abort_request", Some(json!({"abort_all": true})), &[TENANT, ADMIN]),
        ("/verify", Some(json!({})), &[ADMIN]),
        ("/flush_cache", None, &[ADMIN]),
        ("/drain", Some(json!({"undo": true})), &[ADMIN]),
    ];
    let workers = [operator.worker_api("prefill").await, operator.worker_api("decode").await];
    for server in workers.iter().chain([&*cluster]) {
        for (route, body, admitted) in &routes {
            for key in ["", "sk-1234", API, TENANT, ADMIN] {
                let caller = if key.is_empty() { Api::new(server.url().into()) } else { server.with_key(key) };
                let status = match body {
                    Some(body) => caller.open(route, body).await.status().as_u16(),
                    None => caller.get(route).await.0,
                };
                assert_eq!(status, if admitted.contains(&key) { 200 } else { 401 }, "{route} with {key:?}");
            }
        }
        for route in ["/get_load", "/v1/loads"] {
            let keyless = if server.url() == cluster.url() { 401 } else { 200 };
            assert_eq!((server.get(route).await.0, server.with_key(API).get(route).await.0), (keyless, 200));
        }
        let told = server.with_key(API).get("/server_info").await.1 + &server.get("/metrics").await.1 + &cluster.log();
        assert!(all.iter().all(|key| !told.contains(key)), "{told}");
    }
    cluster.wait_for_log("the --api-key is short enough to guess").await;
    assert!(!cluster.log().contains("the --admin-api-key is short"));
    assert!(cluster.command(&format!("status --api-key {API}")).contains("prefill"));
}

#[tokio::test]
async fn no_listener_does_anything_for_a_wrong_secret_or_none() {
    let (secret, _file) = file_flag("--cluster-secret-file", SECRET);
    let (wrong, _other_file) = file_flag("--cluster-secret-file", WRONG);
    let cluster = Process::up(&format!("{secret} --api-key {API} --admin-api-key {ADMIN} --transport tcp")).await;
    let (client, operator) = (cluster.with_key(API), cluster.with_key(ADMIN));
    assert_eq!(transferred(&client.generate(&request(1)).await), PROMPT_TOKENS - 1);
    let workers = [operator.worker_api("prefill").await, operator.worker_api("decode").await];
    let before = state(&operator).await;

    for server in workers.iter().chain([&*cluster]) {
        for caller in [server, &server.with_key("a-guess-at-the-admin-key"), &server.with_key(API)] {
            for route in ["/flush_cache", "/verify", "/drain", "/abort_request"] {
                assert_eq!(caller.post(route, &json!({})).await.0, 401, "{route}");
            }
            for role in ["prefill", "decode"] {
                assert_eq!(caller.post("/pd_role_switch", &json!({"new_role": role})).await.0, 401);
            }
        }
    }
    for (text, flags) in [(WRONG, &*wrong), ("", "")] {
        let stranger = Process::worker("decode", flags).await;
        let pages = TestNamespace::NONE.default_ids(&prompt(1, PROMPT_TOKENS as usize));
        for worker in &workers {
            let link =
                WorkerClient::new(&worker.url().parse().unwrap(), &ClusterSecret::new(text).link_token(), TEST_TIMEOUT);
            let (link, job) = (link.unwrap(), Request { prompt: vec![7; 40], ..Request::default() });
            let errors = [
                link.card().await.err(),
                link.status().await.err(),
                link.flush_cache().await.err(),
                link.cache_feed().await.err(),
                link.generate(&job, None).await.err(),
                link.operate(Operation::Drain).await.err(),
                link.take_lease(1).await.err(),
                link.exchange_roster(&Default::default()).await.err(),
                link.probe(&job.prompt, &job.namespace).await.err(),
                link.verify(VerifyScope { memory: true, storage: false }).await.err(),
            ];
            assert!(errors.iter().all(|error| matches!(error, Some(LinkError::SecretRefused))), "{errors:?}");

            // The control port, with a fetch of pages that the worker has, and with a claim.
            let address = control(&worker.with_key(ADMIN)).await;
            stranger.flush().await;
            assert_eq!(served(&stranger.generate(&hinted(&request(1), &address, &pages)).await), [0; 4]);
            let mut claim = request(2);
            claim["bootstrap_host"] = json!("127.0.0.1");
            claim["bootstrap_port"] = json!(address.parse::<std::net::SocketAddr>().unwrap().port());
            let fallback = stranger.generate(&claim).await["meta_info"]["handoff_fallback"].take();
            assert!(fallback.as_str().unwrap().contains("secrets differ"), "{fallback}");
        }
    }
    assert_eq!(state(&operator).await, before);
    assert_eq!(transferred(&client.generate(&request(2)).await), PROMPT_TOKENS - 1);
}

#[tokio::test]
async fn an_offered_page_is_read_only_with_the_secret() {
    let (secret, _file) = file_flag("--cluster-secret-file", SECRET);
    for kind in [TransportKind::Tcp, TransportKind::Quic] {
        let prefill = Process::worker("prefill", &format!("{secret} --transport {kind}")).await;
        let (format, claim) = as_peer(&prefill, prompt(1, 17)).await;
        let (bind, (sender, mut inbox)) = (([127, 0, 0, 1], 0).into(), tokio::sync::mpsc::unbounded_channel());
        let config = QuicConfig { bind, secret: ClusterSecret::new(SECRET), format, idle_timeout: TEST_TIMEOUT };
        let member = Control::start(config, move |message| drop(sender.send(message))).unwrap();
        member.open(RoomId(0), control_address(&prefill).await);
        member.to_prefill(RoomId(0), ToPrefill::Claim(Box::new(claim)));
        let Some(Incoming::FromPrefill(_, ToDecode::Offer(offer))) = inbox.recv().await else { panic!("no offer") };

        for text in ["", WRONG, SECRET] {
            let arena = Arc::new(HostArena::new(offer.holders[0].layouts[0].clone(), 1).unwrap());
            let memory = PerGroup::from_iter([arena as Arc<dyn KvMemory>]);
            let config = TransportConfig { bind, secret: ClusterSecret::new(text), memory, timeout: TEST_TIMEOUT };
            let transport = TransportChoice { only: Some(kind), ..Default::default() }.start(&config).unwrap();
            let page = PageRead { src: offer.pages[0][0], dst: PageId(0), tag: Tag([0; 16]) };
            let (holders, pages) = (offer.holders.clone().into(), PerGroup::from_iter([vec![page]]));
            let (sender, result) = tokio::sync::oneshot::channel();
            let read = Read { room: RoomId(0), export: offer.export, holders, layers: 0..4, pages };
            transport.read(read, Box::new(move |result| drop(sender.send(result))));
            // With the secret the bytes arrive, and only then fail the check against a tag that was made up.
            match result.await.unwrap().unwrap_err() {
                ReadError::Damaged(_) => assert_eq!(text, SECRET),
                error => assert!(text != SECRET && error.to_string().contains("secrets differ"), "{kind}: {error}"),
            }
        }
        member.close().await;
        prefill.assert_clean().await;
    }
}

#[test]
fn no_process_listens_beyond_loopback_without_a_secret() {
    for command in ["prefill", "decode", "route --decode http://127.0.0.1:9"] {
        for host in ["0.0.0.0", "::"] {
            let output = baton(&format!("{command} --host {host} --port 0 --api-key {API}")).output().unwrap();
            let said = String::from_utf8(output.stderr).unwrap();
            assert!(!output.status.success() && output.stdout.is_empty(), "{command}");
            assert!(said.contains(&format!("--host {host} is open to other machines")), "{said}");
        }
    }
}

#[test]
fn a_key_that_cannot_work_stops_the_start_and_is_not_quoted() {
    let (tenants, _file) = file_flag("--tenants", &format!("acme {TENANT}"));
    for (flags, expected) in [
        ("decode --api-key ''".into(), "the --api-key must be 1 to 512 visible ASCII characters"),
        (format!("up --admin-api-key 'Bearer {TENANT}'"), "the --admin-api-key must be"),
        (format!("up --host 0.0.0.0 --api-key {API}"), "needs keys of 16 characters"),
        (format!(r#"decode {tenants} --kv-events-config '{{"publisher": "zmq"}}'"#), "every tenant's prompts"),
        (format!("prefill {tenants} --api-key {TENANT}"), "the --api-key is a tenant's key too"),
    ] {
        let said = Process::refusal(&format!("{flags} --port 0"), &fixture("tiny-llama3"));
        assert!(said.contains(expected) && !said.contains(TENANT), "{said}");
    }
}
