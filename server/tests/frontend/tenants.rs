//! API keys, and the namespaces that they lead to.

use std::collections::HashSet;

use baton_request::Namespace;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::rig::*;

const KEY: &str = "the-key-of-tenant-a";
const ROUTES: [&str; 4] = [CHAT, COMPLETIONS, GENERATE, PROBE];

/// The namespace that the service is given, if the request gets that far.
async fn namespace(rig: &Rig, route: &str, key: &str, cache_salt: &str, extra_key: &str) -> Option<Namespace> {
    let mut body = json!({"cache_salt": cache_salt, "extra_key": extra_key});
    match route {
        CHAT => body["messages"] = json!([{"role": "user", "content": "a"}]),
        COMPLETIONS => body["prompt"] = json!("a"),
        _ => body["text"] = json!("a"),
    }
    let response = rig.client.post(rig.url.clone() + route).bearer_auth(key).json(&body).send().await.unwrap();
    assert!([200, 400].contains(&response.status().as_u16()));
    response.status().is_success().then(|| rig.last_request().namespace)
}

#[tokio::test]
async fn the_salt_that_a_tenants_pages_are_stored_under_never_changes() {
    let rig = Rig::with_tenants(&[("a", KEY), ("a", "a-second-key-of-tenant-a")]).await;
    let expected = Namespace {
        cache_salt: "\u{1f}baton-tenant\u{1f}a\u{1f}é".into(),
        extra_key: "k".into(),
        ..Namespace::default()
    };
    for route in ROUTES {
        for key in [KEY, "a-second-key-of-tenant-a"] {
            assert!(namespace(&rig, route, key, "é", "k").await.unwrap() == expected, "{route}");
        }
    }
}

#[tokio::test]
async fn no_salt_or_extra_key_leads_into_another_namespace() {
    let keys = [("a", KEY), ("ab", "the-key-of-tenant-ab"), ("A", "the-key-of-tenant-A")];
    let (guarded, open) = (Rig::with_tenants(&keys).await, Rig::saying("").await);
    let stolen = namespace(&guarded, GENERATE, KEY, "", "").await.unwrap().cache_salt;
    let texts = ["", "a", "b", "\u{1f}", "a\u{1f}", "b\u{1f}", &stolen, &stolen[1..]];
    for route in ROUTES {
        let mut salts = HashSet::new();
        for text in texts {
            for (rig, key) in keys.iter().map(|&(_, key)| (&guarded, key)).chain([(&open, KEY)]) {
                let Some(given) = namespace(rig, route, key, text, &stolen).await else {
                    assert!(std::ptr::eq(rig, &open) && text == stolen, "{route} refused {text:?}");
                    continue;
                };
                // Default event ids ignore the extra key, so the salt must differ by itself.
                assert!(salts.insert(given.cache_salt), "{route} {key} {text:?}");
            }
        }
        assert_eq!(salts.len(), texts.len() * 4 - 1);
    }
}

#[tokio::test]
async fn every_prompt_and_sample_of_a_batch_is_confined() {
    let body = json!({"text": ["a", "b"], "cache_salt": [null, "s"], "sampling_params": {"n": 2}});
    let rig = Rig::with_tenants(&[("a", KEY)]).await;
    let response = rig.client.post(rig.url.clone() + GENERATE).bearer_auth(KEY).json(&body).send().await.unwrap();
    assert_eq!(response.status(), 200);
    let mut salts: Vec<_> = rig.seen().into_iter().map(|(request, _)| request.namespace.cache_salt).collect();
    salts.sort();
    assert_eq!(salts, ["", "", "s", "s"].map(|salt| format!("\u{1f}baton-tenant\u{1f}a\u{1f}{salt}")));

    let open = Rig::saying("").await;
    let error = open.refused(GENERATE, with(&body, "cache_salt", json!(["s", salts[0]])), 400).await;
    assert!(error["param"] == "cache_salt" && open.seen().is_empty());
}

#[tokio::test]
async fn all_but_health_and_metrics_need_exactly_one_known_key() {
    let rig = Rig::with_tenants(&[("a", KEY)]).await;
    let send = async |method: &str, route: &str, headers: &[&str]| {
        let call = rig.client.request(method.parse().unwrap(), rig.url.clone() + route).body("{");
        let call = headers.iter().fold(call, |call, header| call.header("authorization", header.replace("KEY", KEY)));
        call.send().await.unwrap()
    };
    let reads = ["/v1/models", "/status"].map(|route| ("GET", route, 200));
    let others = [("PUT", GENERATE, 400), ("POST", "/abort_request", 400)];
    for (method, route, status) in ROUTES.map(|route| ("POST", route, 400)).into_iter().chain(reads).chain(others) {
        let twice = ["Bearer KEY", "Bearer KEY"];
        for headers in [&[][..], &["Bearer"], &["Bearer a"], &["Bearer KEYx"], &["KEY"], &["Digest KEY"], &twice] {
            let response = send(method, route, headers).await;
            assert_eq!(response.status(), 401, "{method} {route} {headers:?}");
            assert_eq!(response.headers()["www-authenticate"], "Bearer");
            let error = response.json::<Value>().await.unwrap()["error"].take();
            assert!(error["code"] == "invalid_api_key" && !error.to_string().contains(KEY), "{error}");
        }
        assert_eq!(send(method, route, &["bearer  KEY"]).await.status(), status, "{method} {route}");
    }
    assert_eq!((rig.get("/health").await.0, rig.get("/metrics").await.0), (200, 200));
    assert!(rig.seen().is_empty());
}

#[tokio::test]
async fn a_missing_key_is_refused_before_the_body_and_however_large_that_is() {
    let rig = Rig::with_tenants(&[("a", KEY)]).await;
    let mut socket = tokio::net::TcpStream::connect(rig.url.trim_start_matches("http://")).await.unwrap();
    socket.write_all(b"POST /generate HTTP/1.1\r\nhost: localhost\r\ncontent-length: 100\r\n\r\n").await.unwrap();
    let mut status = [0; 12];
    socket.read_exact(&mut status).await.unwrap();
    assert_eq!(&status, b"HTTP/1.1 401");
    rig.refused(GENERATE, " ".repeat(9 << 20), 401).await;
}

#[tokio::test]
async fn no_error_quotes_a_salt() {
    let rig = Rig::saying("").await;
    let good = json!({"text": "a", "prompt": "a"});
    for route in [COMPLETIONS, GENERATE, PROBE] {
        for field in ["cache_salt", "extra_key"] {
            for salt in [json!(271828), json!([271828]), json!("271828".repeat(200))] {
                let error = rig.refused(route, with(&good, field, salt), 400).await;
                assert!(error["param"] == field && !error.to_string().contains("271828"), "{error}");
            }
            let encoded_twice = json!(with(&good, field, "271828").to_string());
            assert!(!rig.refused(route, encoded_twice, 400).await.to_string().contains("271828"));
        }
    }
}
