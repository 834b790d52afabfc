//! A client of one router or worker.

use serde_json::{Value, json};

use super::{TEST_TIMEOUT, eventually, with};

pub struct Api {
    url: String,
    client: reqwest::Client,
}

/// It loads no certificates, which would block the test for tens of milliseconds with each new client.
fn client_builder() -> reqwest::ClientBuilder {
    reqwest::Client::builder().no_proxy().tls_certs_only([])
}

impl Api {
    pub fn new(url: String) -> Self {
        #[allow(deprecated, reason = "the provider that the product uses")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        Self { url, client: client_builder().timeout(TEST_TIMEOUT).build().unwrap() }
    }

    pub fn trusting(url: &str, trust: &baton_server::Trust) -> Self {
        let client = client_builder().tls_backend_preconfigured(trust.client_config());
        Self { url: url.into(), client: client.timeout(TEST_TIMEOUT).build().unwrap() }
    }

    /// A client of the same server that sends an API key.
    pub fn with_key(&self, key: &str) -> Self {
        let headers = [(reqwest::header::AUTHORIZATION, format!("Bearer {key}").try_into().unwrap())];
        let client = client_builder().default_headers(headers.into_iter().collect());
        Self { url: self.url.clone(), client: client.timeout(TEST_TIMEOUT).build().unwrap() }
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    pub async fn get(&self, path: &str) -> (u16, String) {
        let response = self.client.get(format!("{}{path}", self.url)).send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    }

    /// Returns at the status line. Dropping the response is a client leaving.
    pub async fn open(&self, path: &str, body: &Value) -> reqwest::Response {
        self.try_open(path, body).await.unwrap()
    }

    /// The same, for a server that may be gone.
    pub async fn try_open(&self, path: &str, body: &Value) -> reqwest::Result<reqwest::Response> {
        self.client.post(format!("{}{path}", self.url)).json(body).send().await
    }

    pub async fn post(&self, path: &str, body: &Value) -> (u16, Value) {
        let response = self.open(path, body).await;
        (response.status().as_u16(), response.json().await.unwrap())
    }

    /// A reply that must be a success.
    pub async fn ask(&self, path: &str, body: &Value) -> Value {
        let (status, reply) = self.post(path, body).await;
        assert_eq!(status, 200, "{reply}");
        reply
    }

    pub async fn generate(&self, body: &Value) -> Value {
        self.ask("/generate", body).await
    }

    pub async fn open_stream(&self, path: &str, body: &Value) -> reqwest::Response {
        self.open(path, &with(body.clone(), json!({"stream": true}))).await
    }

    /// The events of a stream that must succeed, be valid UTF-8, and end properly.
    pub async fn events(response: reqwest::Response) -> Vec<Value> {
        assert_eq!(response.status(), 200);
        let text = String::from_utf8(response.bytes().await.unwrap().into()).unwrap();
        let events =
            text.strip_suffix("data: [DONE]\n\n").expect("the stream ends with [DONE]").split_terminator("\n\n");
        events.map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap()).collect()
    }

    pub async fn stream(&self, path: &str, body: &Value) -> Vec<Value> {
        Self::events(self.open_stream(path, body).await).await
    }

    /// Empties the caches, once the checks and copies that follow a request have let go of their pages.
    pub async fn flush(&self) {
        eventually("the cache is flushed", async || {
            let (status, text) = self.get("/flush_cache").await;
            assert!(status == 200 || text.contains("requests are in progress"), "{status}: {text}");
            status == 200
        })
        .await;
    }

    pub async fn workers(&self) -> Vec<Value> {
        let status: Value = serde_json::from_str(&self.get("/status").await.1).unwrap();
        status["workers"].as_array().unwrap().clone()
    }

    pub async fn wait_for_workers(&self) {
        eventually("every worker is healthy", async || self.workers().await.iter().all(|it| it["healthy"] == true))
            .await;
    }

    /// The first worker of `role`, to ask directly.
    pub async fn worker_api(&self, role: &str) -> Api {
        let workers = self.workers().await;
        Api::new(workers.iter().find(|worker| worker["role"] == role).unwrap()["url"].as_str().unwrap().into())
    }

    /// A metric with no labels, summed over the workers of `role`.
    pub async fn metric(&self, role: &str, name: &str) -> u64 {
        let mut sum = 0;
        for worker in self.workers().await.iter().filter(|worker| worker["role"] == role) {
            let text = Api::new(worker["url"].as_str().unwrap().into()).get("/metrics").await.1;
            let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
            sum += value.unwrap_or_else(|| panic!("no {name} in:\n{text}")).parse::<u64>().unwrap();
        }
        sum
    }

    /// Waits until every worker is healthy and has no request, room or held page, and the router has no load.
    pub async fn assert_clean(&self) {
        let clean = |worker: &Value| {
            let pages = |kind: &str| worker["pages"][kind].as_u64().unwrap();
            assert_eq!(pages("total"), pages("free") + pages("cached") + pages("held"), "{worker}");
            let idle = worker["requests"] == 0 && worker["rooms"] == 0 && worker["load"].as_u64().unwrap_or(0) == 0;
            worker["healthy"] == true && idle && pages("held") == 0 && worker["host_pages"]["held"] == 0
        };
        eventually("the cluster is clean", async || self.workers().await.iter().all(clean)).await;
    }
}
