use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use axum::http::StatusCode;
use baton_checkpoint::{Checkpoint, ConfigCheck, Hub};
use baton_program::Dtype;
use serde_json::json;

use crate::assert_refused;
use crate::folder::{A, B, config, safetensors};
use crate::mock_hub::{COMMIT, MockHub, sha256};

const MODEL: &str = "owner/model";

fn in_cache(mock: &MockHub, path: &str) -> PathBuf {
    mock.hub.cache.join("models--owner--model").join(path)
}

fn weights_blob() -> String {
    format!("blobs/{}", sha256(&safetensors(&[A, B])))
}

async fn assert_fetches(mock: &MockHub) {
    let checkpoint = Checkpoint::open(&mock.hub.fetch(MODEL).await.unwrap()).unwrap();
    assert_eq!(checkpoint.map(A.0, A.2).unwrap().bytes_as(Dtype::Bf16), A.3);
    assert_eq!(checkpoint.map(B.0, B.2).unwrap().bytes_as(Dtype::F32), B.3);
}

fn leave_partial(mock: &MockHub, bytes: &[u8]) {
    fs::create_dir_all(in_cache(mock, "blobs")).unwrap();
    fs::write(in_cache(mock, &format!("{}.incomplete", weights_blob())), bytes).unwrap();
}

#[tokio::test]
async fn the_needed_files_land_in_the_standard_layout() {
    let mock = MockHub::start().await;
    let folder = mock.hub.fetch(MODEL).await.unwrap();
    assert_eq!(folder, in_cache(&mock, &format!("snapshots/{COMMIT}")));
    assert_eq!(fs::read_to_string(in_cache(&mock, "refs/main")).unwrap(), COMMIT);
    assert_eq!(fs::read_link(folder.join("model.safetensors")).unwrap(), Path::new("../..").join(weights_blob()));
    let mut files: Vec<_> = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    files.sort();
    assert_eq!(files, ["chat_template.jinja", "config.json", "model.safetensors", "tokenizer.json"]);
}

#[tokio::test]
async fn a_config_is_fetched_without_weights_and_the_model_can_follow() {
    let mock = MockHub::start().await;
    let folder = mock.hub.fetch_config(MODEL).await.unwrap();
    let files = Vec::from_iter(fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().file_name()));
    assert_eq!(files, ["config.json"]);
    assert_fetches(&mock).await;
    assert_eq!(Hub { offline: true, ..mock.hub.clone() }.fetch_config(MODEL).await.unwrap(), folder);
}

#[tokio::test]
async fn the_settings_that_modelopt_leaves_beside_a_config_are_fetched_with_it() {
    let mock = MockHub::start().await;
    let settings = json!({"quantization": {"quant_algo": "NVFP4"}});
    mock.repo().files.insert("hf_quant_config.json", settings.to_string().into());
    let config = baton_checkpoint::read_config(&mock.hub.fetch_config(MODEL).await.unwrap()).unwrap();
    assert_eq!(config.fields()["quantization_config"], settings);
}

#[tokio::test]
async fn a_cached_model_needs_no_request() {
    let mock = MockHub::start().await;
    let offline = Hub { offline: true, ..mock.hub.clone() };
    assert_refused(offline.fetch(MODEL).await, "HF_HUB_OFFLINE");
    assert_eq!(mock.repo().hub_requests, 0);
    let folder = mock.hub.fetch("owner/model@refs/pr/1").await.unwrap();
    mock.repo().hub_requests = 0;
    for hub in [&mock.hub, &offline] {
        for revision in ["refs/pr/1", COMMIT] {
            assert_eq!(hub.fetch(&format!("{MODEL}@{revision}")).await.unwrap(), folder);
        }
    }
    assert_eq!(mock.repo().hub_requests, 0);
}

#[tokio::test]
async fn a_snapshot_that_lacks_an_optional_file_is_completed_when_the_hub_answers() {
    let mock = MockHub::start().await;
    let template = mock.hub.fetch(MODEL).await.unwrap().join("chat_template.jinja");
    fs::remove_file(&template).unwrap();
    mock.repo().refusal = Some((StatusCode::BAD_GATEWAY, ""));
    assert_fetches(&mock).await;
    assert!(!template.exists());
    mock.repo().refusal = None;
    assert_fetches(&mock).await;
    assert!(template.exists());
    assert_eq!(mock.repo().storage_requests.len(), 1);
}

#[tokio::test]
async fn the_token_goes_to_the_hub_and_not_to_storage() {
    let mock = MockHub::start().await;
    assert_refused(Hub { token: None, ..mock.hub.clone() }.fetch(MODEL).await, "set HF_TOKEN to your token");
    assert_fetches(&mock).await;
    assert!(!mock.repo().storage_requests[0].contains_key("authorization"));
}

#[tokio::test]
async fn an_unsupported_model_is_refused_before_its_weights_are_fetched() {
    let mock = MockHub::start().await;
    mock.repo().files.insert("config.json", config(json!({"architectures": ["BertModel"]})).into());
    let check_config: ConfigCheck = |json| Err(json.invalid(&json.fields()["architectures"]));
    assert_refused(Hub { check_config, ..mock.hub.clone() }.fetch(MODEL).await, "BertModel");
    assert!(mock.repo().storage_requests.is_empty());
}

#[tokio::test]
async fn shards_are_fetched_by_their_index() {
    let mock = MockHub::start().await;
    let index = json!({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}).to_string().into();
    mock.repo().files.remove("model.safetensors");
    mock.repo().files.extend([
        ("model.safetensors.index.json", index),
        ("1.safetensors", safetensors(&[A])),
        ("2.safetensors", safetensors(&[B])),
    ]);
    assert_fetches(&mock).await;
    fs::remove_dir_all(in_cache(&mock, "blobs")).unwrap();
    assert_fetches(&mock).await;
}

#[tokio::test]
async fn names_from_the_hub_cannot_leave_the_cache() {
    let mock = MockHub::start().await;
    mock.repo().etag = Some("../../escaped");
    assert_refused(mock.hub.fetch(MODEL).await, "no usable ETag");
    mock.repo().etag = None;
    let index = json!({"weight_map": {"a": "../escaped.safetensors"}}).to_string().into();
    mock.repo().files.remove("model.safetensors");
    mock.repo().files.insert("model.safetensors.index.json", index);
    assert_refused(mock.hub.fetch(MODEL).await, "beside the index");
}

#[tokio::test]
async fn a_download_that_keeps_breaking_resumes_where_it_stopped() {
    let mock = MockHub::start().await;
    mock.repo().cut_after = Some(20);
    assert_fetches(&mock).await;
    assert_eq!(mock.repo().storage_requests[2]["range"], "bytes=40-");
}

#[tokio::test]
async fn a_download_that_gets_no_further_fails_and_the_next_run_resumes_it() {
    let mock = MockHub::start().await;
    leave_partial(&mock, &safetensors(&[A, B])[..30]);
    mock.repo().cut_after = Some(0);
    assert_refused(mock.hub.fetch(MODEL).await, "cannot download model.safetensors of owner/model");
    mock.repo().cut_after = None;
    assert_fetches(&mock).await;
    assert_eq!(mock.repo().storage_requests.last().unwrap()["range"], "bytes=30-");
}

#[tokio::test]
async fn a_partial_file_that_cannot_be_continued_is_started_again() {
    for (partial, ignore_ranges) in [(vec![9; 30], false), (vec![9; 9999], false), (vec![9; 30], true)] {
        let mock = MockHub::start().await;
        leave_partial(&mock, &partial);
        mock.repo().ignore_ranges = ignore_ranges;
        assert_fetches(&mock).await;
    }
}

#[tokio::test]
async fn damaged_bytes_never_enter_the_cache() {
    let mock = MockHub::start().await;
    mock.repo().corrupt = true;
    assert_refused(mock.hub.fetch(MODEL).await, "SHA-256");
    assert!(!in_cache(&mock, &weights_blob()).exists());
    mock.repo().corrupt = false;
    assert_fetches(&mock).await;
}

#[tokio::test]
async fn simultaneous_fetches_download_the_weights_once() {
    let mock = MockHub::start().await;
    tokio::join!(assert_fetches(&mock), assert_fetches(&mock), assert_fetches(&mock));
    assert_eq!(mock.repo().storage_requests.len(), 1);
}

#[tokio::test]
async fn each_way_of_not_finding_a_model_has_its_own_message() {
    let mock = MockHub::start().await;
    for name in ["model", "./owner/model", "../model", "a/b/c", "owner/model@../x", "owner/model@", "owner/m?x"] {
        assert_refused(mock.hub.fetch(name).await, "there is no folder");
    }
    assert_refused(mock.hub.fetch("owner/other").await, "neither a folder here nor a model");
    assert_refused(mock.hub.fetch("owner/model@v9").await, "no revision \"v9\"");
    mock.repo().files.remove("model.safetensors");
    mock.repo().files.insert("pytorch_model.bin", vec![0]);
    assert_refused(mock.hub.fetch(MODEL).await, "(.bin)");
    mock.repo().files.remove("config.json");
    assert_refused(mock.hub.fetch(MODEL).await, "has no config.json");

    // Bound but not listening: connections are refused, and nobody else can take the port.
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let unreachable = Hub { endpoint: format!("http://{}", socket.local_addr().unwrap()), ..mock.hub.clone() };
    assert_refused(unreachable.fetch(MODEL).await, "check the network");
}

fn mark(mock: &MockHub, file: &str) -> PathBuf {
    in_cache(mock, &format!(".no_exist/{COMMIT}/{file}"))
}

#[tokio::test]
async fn only_the_hubs_own_word_marks_a_file_absent() {
    let mock = MockHub::start().await;
    mock.repo().hiccups = Some(("chat_template.jinja", usize::MAX, StatusCode::NOT_FOUND));
    let template = mock.hub.fetch(MODEL).await.unwrap().join("chat_template.jinja");
    assert!(!template.exists() && !mark(&mock, "chat_template.jinja").exists());
    assert!(mark(&mock, "generation_config.json").exists());
    mock.repo().hiccups = None;
    assert_fetches(&mock).await;
    assert!(template.exists());
}

#[tokio::test]
async fn a_wrong_mark_on_a_required_file_is_healed() {
    let mock = MockHub::start().await;
    fs::create_dir_all(mark(&mock, "")).unwrap();
    fs::write(mark(&mock, "model.safetensors"), "").unwrap();
    assert_fetches(&mock).await;
    assert!(!mark(&mock, "model.safetensors").exists());
}

#[tokio::test]
async fn a_passing_refusal_of_any_file_is_retried() {
    for file in ["config.json", "chat_template.jinja", "model.safetensors"] {
        for (count, status) in [(1, 404), (5, 429), (5, 503)] {
            let mock = MockHub::start().await;
            mock.repo().hiccups = Some((file, count, status.try_into().unwrap()));
            assert!(mock.hub.fetch(MODEL).await.unwrap().join(file).exists(), "{file} after {status}");
        }
    }
}

#[tokio::test]
async fn a_hub_that_stays_busy_or_asks_for_a_long_wait_is_given_up() {
    for (retry_after, requests) in [(0, 6), (3600, 1)] {
        let mock = MockHub::start().await;
        mock.repo().hiccups = Some(("config.json", usize::MAX, StatusCode::TOO_MANY_REQUESTS));
        mock.repo().retry_after = retry_after;
        assert_refused(mock.hub.fetch(MODEL).await, "429");
        assert_eq!(mock.repo().hub_requests, requests);
    }
}

#[tokio::test]
async fn a_whole_model_is_served_from_a_cache_that_cannot_be_written_to() {
    let mock = MockHub::start().await;
    let folder = mock.hub.fetch(MODEL).await.unwrap();
    // A file in place of a folder stops root too, which permissions do not.
    for blocked in [in_cache(&mock, ".no_exist"), mock.hub.cache.join(".locks")] {
        fs::remove_dir_all(&blocked).unwrap();
        fs::write(blocked, "").unwrap();
    }
    let reference = || fs::metadata(in_cache(&mock, "refs/main")).unwrap().ino();
    let before = reference();
    assert_fetches(&mock).await;
    assert_eq!(reference(), before);

    fs::remove_file(folder.join("chat_template.jinja")).unwrap();
    assert_refused(mock.hub.fetch(MODEL).await, ".locks");
}
