//! `owner/name:QUANT` on the hub.

use std::fs;

use baton_checkpoint::{Checkpoint, CheckpointError, Hub, resolve_links};
use baton_fixtures::Gguf;

use crate::assert_refused;
use crate::mock_hub::{COMMIT, MockHub};

const SPLIT: [&str; 2] = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"];

/// Each model's name is that of its first file.
async fn hub() -> MockHub {
    let (mock, file) = (MockHub::start().await, Gguf::converted("tiny-qwen3"));
    let named = |name: &str| file.clone().with("tokenizer.chat_template", "STRING", name);
    let whole = [
        "m-F16.gguf",
        "m-BF16.gguf",
        "m.q2_k.gguf",
        "m-Q2_K_L.gguf",
        "m-Q5_0.gguf",
        "m-UD-Q5_0.gguf",
        "mmproj-F16.gguf",
    ];
    let parts = named(SPLIT[0]).split("", 2).into_iter().zip(SPLIT).map(|((_, part), name)| (name, part.to_bytes()));
    mock.repo().files = whole.into_iter().map(|name| (name, named(name).to_bytes())).chain(parts).collect();
    mock.repo().files.insert("../m-Q6_K.gguf", Vec::new());
    mock
}

fn blobs(mock: &MockHub) -> usize {
    fs::read_dir(mock.hub.cache.join("models--owner--model/blobs")).map_or(0, Iterator::count)
}

#[tokio::test]
async fn a_quant_names_one_model_and_only_its_files_are_fetched() {
    let mock = hub().await;
    for (quant, file, fetched) in [
        ("F16", "m-F16.gguf", 1),
        ("Q2_K", "m.q2_k.gguf", 2),
        ("q8_0@refs/pr/1", SPLIT[0], 4),
        ("m-Q5_0.gguf", "m-Q5_0.gguf", 5),
    ] {
        let name = format!("owner/model:{quant}");
        let path = mock.hub.fetch(&name).await.unwrap();
        assert_eq!(path, mock.hub.cache.join(format!("models--owner--model/snapshots/{COMMIT}/{file}")));
        let card = Checkpoint::open(&resolve_links(&path).unwrap()).unwrap().card("m", 320, 16).unwrap();
        assert_eq!((card.chat_template.unwrap(), blobs(&mock)), (file.to_owned(), fetched));
        let requests = mock.repo().hub_requests;
        assert_eq!(mock.hub.fetch(&name).await.unwrap(), path);
        assert_eq!(mock.repo().hub_requests, requests);
    }
}

#[tokio::test]
async fn a_quant_that_names_no_model_or_several_is_refused_with_the_choices() {
    let mock = hub().await;
    assert_refused(mock.hub.fetch("owner/model:Q6_K").await, r#"with "Q6_K" in its name; it has ["Q8_0/m-Q8_0-00001"#);
    assert_refused(mock.hub.fetch("owner/model:Q5_0").await, r#"name one of ["m-Q5_0.gguf", "m-UD-Q5_0.gguf"]"#);
    assert_refused(mock.hub.fetch("owner/model:F16@v2").await, "has no revision \"v2\"");
    assert_refused(Hub { offline: true, ..mock.hub.clone() }.fetch("owner/model:F16").await, "HF_HUB_OFFLINE");
    assert_refused(Hub { token: None, ..mock.hub.clone() }.fetch("owner/model:F16").await, "HF_TOKEN");
    let requests = mock.repo().hub_requests;
    for name in ["owner/model:", "owner/model:../x", "models/absent.gguf"] {
        assert_refused(mock.hub.fetch(name).await, "there is no folder or file");
    }
    assert_eq!(mock.repo().hub_requests, requests);
}

#[tokio::test]
async fn headers_are_read_first_and_a_model_that_cannot_be_served_is_not_downloaded() {
    let mock = hub().await;
    let outline = mock.hub.fetch_gguf_headers("owner/model:Q8_0").await.unwrap().unwrap();
    assert_eq!((outline.config().unwrap().get("head_dim").unwrap(), outline.shapes().count()), (Some(128), 25));
    let picky = Hub { check_config: |_| Err(CheckpointError::unsupported("this", "that")), ..mock.hub.clone() };
    assert_refused(picky.fetch("owner/model:F16").await, "uses this");

    let mut file = Gguf::converted("tiny-qwen3");
    let (bytes, strange) = (file.to_bytes(), file.clone().with("tokenizer.ggml.pre", "STRING", "strange").to_bytes());
    file.tensors[0].kind = 19;
    for (bytes, expected) in [
        (file.to_bytes(), "the GGUF type IQ1_S"),
        (strange, "pre-tokenizer \"strange\""),
        (bytes[..bytes.len() - 1].to_vec(), "is truncated"),
        (bytes[..100].to_vec(), "is truncated"),
    ] {
        mock.repo().files.insert("m-F16.gguf", bytes);
        assert_refused(mock.hub.fetch("owner/model:F16").await, expected);
    }
    assert_eq!(blobs(&mock), 0);
}
