//! What default settings keep out: web pages, tenants from each other's cache, and routers and programs that would skip keys.

use std::io::Write;
use std::process::Stdio;

use baton_server::{Keys, LinkError, WorkerClient};
use baton_transfer::ClusterSecret;
use serde_json::json;

use super::file_flag;
use crate::harness::{Api, Process, TEST_TIMEOUT, baton, eventually, fixture, pid, program, prompt, sampled};

const SECRET: &str = "this cluster's secret";
const ACME: &str = "the-key-of-tenant-acme";
const GLOBEX: &str = "the-key-of-tenant-globex";

fn tenants() -> (String, tempfile::NamedTempFile) {
    file_flag("--tenants", &format!("acme {ACME}\nglobex {GLOBEX}"))
}

fn route(worker: &Process, flags: &str) -> std::process::Command {
    baton(&format!("route --port 0 --decode {} {flags}", worker.url()))
}

/// Starts a router that must come to say `why` it cannot use its worker, and generates nothing.
async fn assert_cannot_route(mut command: std::process::Command, why: &str) {
    let router = Process::listening(&mut command).await;
    eventually("it says why", async || router.get("/health").await.1.contains(why)).await;
    assert_eq!(router.with_key(ACME).post("/generate", &sampled(&prompt(1, 8), 1)).await.0, 503);
}

#[tokio::test]
async fn every_port_of_a_cluster_lets_in_only_the_listed_pages_and_names() {
    let cluster =
        Process::up("--cors-allowed-origins https://a.test https://b.test --allowed-hosts c.test,d.test").await;
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    for server in [&*cluster, &cluster.worker_api("prefill").await, &cluster.worker_api("decode").await] {
        for (name, value, status) in [
            ("origin", "https://other.test", 403),
            ("sec-fetch-site", "cross-site", 403),
            ("host", "other.test", 403),
            ("origin", "https://a.test", 200),
            ("origin", "https://b.test", 200),
            ("host", "d.test", 200),
        ] {
            let body = if status == 200 { r#"{"undo": true}"# } else { "{}" };
            let request = client.post(format!("{}/drain", server.url())).header(name, value).body(body);
            assert_eq!(request.send().await.unwrap().status(), status, "{name}: {value}");
            assert_eq!(server.get("/health").await.0, 200);
        }
    }
}

#[tokio::test]
async fn a_tenant_cannot_empty_or_read_through_the_cache_of_others() {
    let (tenants, _file) = tenants();
    let cluster = Process::up(&tenants).await;
    let (acme, request) = (cluster.with_key(ACME), sampled(&prompt(1, 70), 1));
    acme.generate(&request).await;
    for server in [&*cluster, &acme.worker_api("prefill").await, &acme.worker_api("decode").await] {
        for route in ["/flush_cache", "/verify", "/drain"] {
            let (status, reply) = server.with_key(GLOBEX).post(route, &json!({})).await;
            assert!(status == 401 && reply.to_string().contains("--admin-api-key"), "{route}: {reply}");
        }
    }
    assert_eq!(acme.generate(&request).await["meta_info"]["cached_tokens"], 64);
}

#[tokio::test]
async fn a_router_with_the_secret_but_no_keys_gets_nothing_from_a_worker_with_keys() {
    let ((tenants, _file), (secret, _other)) = (tenants(), file_flag("--cluster-secret-file", SECRET));
    let worker = Process::worker("decode", &format!("{tenants} {secret}")).await;
    assert_cannot_route(route(&worker, &secret), "the worker has --tenants and the router does not").await;
}

#[tokio::test]
async fn workers_with_keys_and_no_secret_pair_with_each_other_and_with_no_stranger() {
    let flags = format!("--api-key {ACME}");
    let (prefill, decode) = tokio::join!(Process::worker("prefill", &flags), Process::worker("decode", &flags));
    let keys = Keys { api: baton_server::ApiKey::new("any"), ..Keys::default() };
    let link = WorkerClient::new(&decode.url().parse().unwrap(), &ClusterSecret::default().link_token(), TEST_TIMEOUT)
        .unwrap();
    assert!(matches!(link.with_keys(&keys).status().await, Err(LinkError::SecretRefused)));
    assert_cannot_route(route(&decode, ""), "the same keys").await;

    let router = Process::start(&mut route(&decode, &format!("--prefill {} {flags}", prefill.url()))).await;
    let client = router.with_key(ACME);
    client.wait_for_workers().await;
    assert_eq!(client.generate(&sampled(&prompt(1, 70), 1)).await["meta_info"]["transferred_tokens"], 69);
}

#[tokio::test]
async fn a_worker_that_is_open_to_local_programs_serves_a_router_with_a_key_but_no_tenants() {
    let (worker, (tenants, _file)) = (Process::worker("decode", "").await, tenants());
    let router = Process::start(&mut route(&worker, &format!("--api-key {ACME}"))).await;
    router.with_key(ACME).generate(&sampled(&prompt(1, 8), 1)).await;
    assert_cannot_route(route(&worker, &tenants), "the cluster secret").await;
}

#[tokio::test]
async fn a_restarted_worker_has_the_files_and_the_program_that_the_cluster_started_with() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let [binary, model, template] = ["baton", "model", "template"].map(|name| folder.path().join(name));
    std::fs::hard_link(program(), &binary).or_else(|_| std::fs::copy(program(), &binary).map(drop)).unwrap();
    std::os::unix::fs::symlink(fixture("tiny-llama3"), &model).unwrap();
    std::fs::write(&template, "{{ messages[0].content }}").unwrap();
    let (tenants, file) = tenants();
    // The secret comes through a pipe, which can be read only once.
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(SECRET.as_bytes()).unwrap();
    drop(writer);
    let flags = format!("up --port 0 --prefill 0 --device cpu --pp-size 2 {tenants} --cluster-secret-file /dev/stdin");
    let mut command = std::process::Command::new(&binary);
    command.args(baton(&flags).get_args()).arg("--model-path").arg(&model).arg("--chat-template").arg(&template);
    let cluster = Process::reading(&mut command, Stdio::from(reader)).await;
    let client = cluster.with_key(ACME);
    let old = pid(&client.workers().await[0]);

    std::fs::write(file.path(), "a typo").unwrap();
    [&binary, &model, &template].into_iter().for_each(|path| std::fs::remove_file(path).unwrap());
    Process::signal(old, libc::SIGKILL);
    let is_back = |worker: &serde_json::Value| worker["healthy"] == true && pid(worker) != old;
    eventually("it is back", async || is_back(&client.workers().await[0])).await;
    let worker: Api = client.worker_api("decode").await.with_key(GLOBEX);
    assert_eq!(worker.ask("/tokenize", &json!({"messages": [{"role": "user", "content": "a"}]})).await["count"], 1);
}
