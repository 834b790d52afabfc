//! `--config`, and the command lines of other servers.

use serde_json::{Value, json};

use crate::harness::{Process, baton, fixture, pid, prompt, sampled};

const KEY: &str = "a-key-from-the-config-file";

#[tokio::test]
async fn a_file_configures_a_cluster_and_its_key_stays_off_every_command_line() {
    let (file, model) = (tempfile::NamedTempFile::new().unwrap(), json!(fixture("tiny-llama3")));
    let settings = format!("model-path: {model}\nport: 0\ndevice: cpu\ntp_size: 2\npage-size: 8\napi-key: {KEY}\n");
    std::fs::write(&file, settings + "trust-remote-code: true\nmax-model-len: 100\ndisaggregation-bootstrap-port: 0\n")
        .unwrap();
    for (command, workers) in [("up", 2), ("decode", 1)] {
        let server = Process::start(baton(&format!("{command} --max-model-len 200 --config")).arg(file.path())).await;
        let client = server.with_key(KEY);
        client.generate(&sampled(&prompt(1, 150), 2)).await;
        assert_eq!(client.workers().await.len(), workers);
        for worker in client.workers().await {
            let line = std::fs::read_to_string(format!("/proc/{}/cmdline", pid(&worker))).unwrap();
            assert!(!line.contains(KEY) && worker["ranks"].as_array().unwrap().len() == 2, "{line}");
        }
        let worker = client.worker_api("decode").await;
        assert_eq!(worker.get("/server_info").await.0, 401);
        let info: Value = serde_json::from_str(&worker.with_key(KEY).get("/server_info").await.1).unwrap();
        assert_eq!(info["page_size"], 8);
    }
}

#[tokio::test]
async fn a_router_takes_sglang_routers_command_line_or_its_workers_from_a_file() {
    let (prefill, decode) = tokio::join!(Process::worker("prefill", ""), Process::worker("decode", ""));
    let (file, prefill, decode) = (tempfile::NamedTempFile::new().unwrap(), prefill.url(), decode.url());
    std::fs::write(&file, format!("prefill: {prefill}\ndecode:\n  - {decode}\n")).unwrap();
    let given = format!("--pd-disaggregation --prefill {prefill} 8998 --decode {decode}");
    for flags in [given, format!("--config {}", file.path().display())] {
        let router = Process::start(&mut baton(&format!("route --port 0 {flags}"))).await;
        assert_eq!(Vec::from_iter(router.workers().await.iter().map(|it| &it["url"])), [prefill, decode]);
    }
}
