//! HTTP to a running cluster: a [`BlockingClient`] for commands that do one thing at a time, and a [`AsyncClient`] for the rest.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use baton_server::Trust;
use reqwest::header::{AUTHORIZATION, HeaderValue};
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::runtime::Runtime;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// The timeout of every call but generation, which may wait in a queue for any time.
const REPLY_TIMEOUT: Duration = Duration::from_secs(15);
/// The limit on a reply, or on one event of a stream.
const MAX_REPLY_BYTES: usize = 16 << 20;
const MAX_QUOTED_CHARS: usize = 500;

#[derive(clap::Args)]
pub struct Target {
    /// The router, or one worker
    #[arg(long, default_value = "http://127.0.0.1:30000", value_parser = parse_url)]
    url: Url,
    /// The API key, if the server has --api-key, --tenants or --admin-api-key. The variable keeps it out of the list of processes
    #[arg(long, value_name = "KEY", env = "BATON_API_KEY", hide_env_values = true, allow_hyphen_values = true)]
    api_key: Option<String>,
    #[command(flatten)]
    trust: TrustFlag,
}

#[derive(Default, clap::Args)]
pub struct TrustFlag {
    /// A PEM file of the authorities, or the self-signed certificates, to accept at https URLs [default: the system's]
    #[arg(long, value_name = "FILE", env = "BATON_SSL_CA_CERTS")]
    ssl_ca_certs: Option<PathBuf>,
}

impl TrustFlag {
    pub fn load(&self) -> anyhow::Result<Trust> {
        Trust::load(self.ssl_ca_certs.as_deref()).map_err(|why| anyhow!("cannot use --ssl-ca-certs: {why}"))
    }
}

/// An HTTP URL, or `HOST:PORT`.
pub fn parse_url(text: &str) -> Result<Url, String> {
    let full = if text.contains("://") { text.to_owned() } else { format!("http://{text}") };
    let url = Url::parse(&full).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    // A bare number would be taken for an IPv4 address.
    url.filter(|_| text.parse::<u32>().is_err()).ok_or_else(|| "expected a URL such as http://127.0.0.1:30000".into())
}

fn is_local(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback() || ip.is_unspecified())
}

/// As much of a server's message as an error quotes.
pub fn excerpt(message: &str) -> String {
    message.trim().chars().take(MAX_QUOTED_CHARS).collect()
}

pub struct BlockingClient {
    runtime: Runtime,
    inner: AsyncClient,
}

impl BlockingClient {
    pub fn new(target: &Target) -> anyhow::Result<BlockingClient> {
        Ok(BlockingClient { runtime: runtime()?, inner: AsyncClient::new(target)? })
    }

    pub fn get(&self, route: &str) -> anyhow::Result<Value> {
        self.query(route, &[])
    }

    pub fn query(&self, route: &str, query: &[(&str, &str)]) -> anyhow::Result<Value> {
        let reply = self.exchange(self.inner.request_with(Method::GET, route, query))?;
        serde_json::from_slice(&reply).map_err(|_| self.not_baton())
    }

    pub fn post(&self, route: &str) -> anyhow::Result<()> {
        self.exchange(self.inner.request(Method::POST, route)).map(drop)
    }

    /// Posts `body`, for a reply that comes at once.
    pub fn post_json(&self, route: &str, body: &Value) -> anyhow::Result<Value> {
        let reply = self.exchange(self.inner.request(Method::POST, route).json(body))?;
        serde_json::from_slice(&reply).map_err(|_| self.not_baton())
    }

    /// Posts nothing but `query`, for a reply that may take any time.
    pub fn post_without_timeout(&self, route: &str, query: &[(&str, &str)]) -> anyhow::Result<Value> {
        let request = self.inner.request_with(Method::POST, route, query);
        let reply = self.runtime.block_on(async { self.inner.read_body(self.inner.send(request).await?).await })?;
        serde_json::from_slice(&reply).map_err(|_| self.not_baton())
    }

    /// See [`AsyncClient::stream`].
    pub fn stream(
        &self,
        route: &str,
        body: &Value,
        on_event: impl FnMut(Value) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        self.runtime.block_on(self.inner.stream(route, body, on_event))
    }

    /// Parses a reply as one of Baton's types. The reply is only borrowed, because `--json` prints it as it came.
    pub fn parse<T: DeserializeOwned>(&self, reply: &Value) -> anyhow::Result<T> {
        T::deserialize(reply).map_err(|_| self.not_baton())
    }

    /// The error for a reply that Baton would not give.
    fn not_baton(&self) -> anyhow::Error {
        self.inner.not_baton()
    }

    fn exchange(&self, request: RequestBuilder) -> anyhow::Result<Vec<u8>> {
        self.runtime.block_on(self.inner.exchange(request))
    }
}

/// A runtime that runs on the calling thread.
pub fn runtime() -> std::io::Result<Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

pub struct AsyncClient {
    http: reqwest::Client,
    url: Url,
}

impl AsyncClient {
    pub fn new(target: &Target) -> anyhow::Result<AsyncClient> {
        // No connection is kept: nothing would notice it closing while the user types.
        let mut builder = reqwest::Client::builder().connect_timeout(CONNECT_TIMEOUT).pool_max_idle_per_host(0);
        if is_local(&target.url) {
            builder = builder.no_proxy();
        }
        builder = builder.tls_backend_preconfigured(target.trust.load()?.client_config());
        if let Some(key) = target.api_key.as_deref().map(str::trim).filter(|key| !key.is_empty()) {
            let value = HeaderValue::try_from(format!("Bearer {key}"));
            let mut value = value.ok().context("the API key has a control character")?;
            value.set_sensitive(true);
            builder = builder.default_headers([(AUTHORIZATION, value)].into_iter().collect());
        }
        Ok(AsyncClient { http: builder.build()?, url: target.url.clone() })
    }

    pub async fn get(&self, route: &str) -> anyhow::Result<Vec<u8>> {
        self.exchange(self.request(Method::GET, route)).await
    }

    /// Posts `body`, and passes on each server-sent event until `[DONE]`.
    pub async fn stream(
        &self,
        route: &str,
        body: &Value,
        mut on_event: impl FnMut(Value) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let mut response = self.send(self.request(Method::POST, route).json(body)).await?;
        let mut line = Vec::new();
        while let Some(chunk) = response.chunk().await.context("the answer was cut off")? {
            for piece in chunk.split_inclusive(|&byte| byte == b'\n') {
                line.extend_from_slice(piece);
                ensure!(line.len() <= MAX_REPLY_BYTES, self.not_baton());
                if !line.ends_with(b"\n") {
                    continue;
                }
                match line.strip_prefix(b"data:").map(<[u8]>::trim_ascii) {
                    Some(b"[DONE]") => return Ok(()),
                    Some(data) => on_event(serde_json::from_slice(data).map_err(|_| self.not_baton())?)?,
                    None => {}
                }
                line.clear();
            }
        }
        bail!("the answer was cut off")
    }

    pub fn not_baton(&self) -> anyhow::Error {
        anyhow!("the server at {} does not answer like Baton; check --url", self.origin())
    }

    async fn exchange(&self, request: RequestBuilder) -> anyhow::Result<Vec<u8>> {
        self.read_body(self.send(request.timeout(REPLY_TIMEOUT)).await?).await
    }

    fn request(&self, method: Method, route: &str) -> RequestBuilder {
        self.request_with(method, route, &[])
    }

    fn request_with(&self, method: Method, route: &str, query: &[(&str, &str)]) -> RequestBuilder {
        let mut url = self.url.clone();
        if !query.is_empty() {
            url.query_pairs_mut().clear().extend_pairs(query);
        }
        // People paste the base URL that they give to OpenAI clients.
        url.set_path(&format!("{}/{route}", self.url.path().trim_end_matches('/').trim_end_matches("/v1")));
        self.http.request(method, url)
    }

    async fn send(&self, request: RequestBuilder) -> anyhow::Result<Response> {
        let response = request.send().await.map_err(|error| {
            let cause = anyhow::Error::new(error).root_cause().to_string();
            if cause.contains("certificate") {
                let cause = cause.replace("Other(OtherError(CaUsedAsEndEntity))", "it is self-signed");
                let is_unknown = ["UnknownIssuer", "BadSignature", "self-signed"].iter().any(|it| cause.contains(it));
                let advice = if is_unknown { "; --ssl-ca-certs names its authority" } else { "" };
                return anyhow!("cannot trust {} ({cause}){advice}", self.origin());
            }
            if cause.contains("corrupt message") {
                return anyhow!("{} does not speak TLS; try http://", self.origin());
            }
            anyhow!("nothing answers at {} ({cause}); start a cluster with `baton up`, or give --url", self.origin())
        })?;
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let body = self.read_body(response).await?;
        let json: Value = serde_json::from_slice(&body).unwrap_or_default();
        let message = json["error"]["message"].as_str().map_or(String::from_utf8_lossy(&body), Into::into);
        let message = excerpt(&message);
        let advice = if status == StatusCode::UNAUTHORIZED { "; set BATON_API_KEY or give --api-key" } else { "" };
        bail!("{} answered {status}{}{message}{advice}", self.origin(), if message.is_empty() { "" } else { ": " })
    }

    async fn read_body(&self, mut response: Response) -> anyhow::Result<Vec<u8>> {
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.context("the reply was cut off")? {
            body.extend_from_slice(&chunk);
            ensure!(body.len() <= MAX_REPLY_BYTES, self.not_baton());
        }
        Ok(body)
    }

    pub fn origin(&self) -> String {
        self.url.origin().ascii_serialization()
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Read, Write};
    use std::net::TcpListener;

    use serde_json::json;

    use super::*;

    /// A client of a server that answers one request, whose body is `null`.
    fn answering(status: &str, body: &str) -> BlockingClient {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = parse_url(&listener.local_addr().unwrap().to_string()).unwrap();
        let reply = format!("HTTP/1.1 {status}\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        std::thread::spawn(move || {
            let mut stream = BufReader::new(listener.accept().unwrap().0);
            stream.by_ref().lines().find(|line| line.as_ref().unwrap().is_empty());
            stream.read_exact(&mut [0; 4]).unwrap();
            stream.get_mut().write_all(reply.as_bytes()).unwrap();
        });
        BlockingClient::new(&Target { url, api_key: None, trust: TrustFlag::default() }).unwrap()
    }

    fn events(client: &BlockingClient) -> anyhow::Result<Vec<Value>> {
        let mut events = Vec::new();
        client.stream("route", &Value::Null, |event| {
            events.push(event);
            Ok(())
        })?;
        Ok(events)
    }

    #[test]
    fn a_stream_yields_its_events_and_skips_comments() {
        let client = answering("200 OK", "data: 1\n\n: ping\n\ndata:\"[DONE]\"\r\n\r\ndata: [DONE]\n\n");
        assert_eq!(events(&client).unwrap(), [json!(1), json!("[DONE]")]);
    }

    #[test]
    fn a_stream_that_ends_early_is_an_error() {
        assert_eq!(events(&answering("200 OK", "data: 1\n\n")).unwrap_err().to_string(), "the answer was cut off");
    }

    #[test]
    fn a_refusal_shows_the_servers_message() {
        let error = events(&answering("400 Bad Request", r#"{"error": {"message": "too long"}}"#)).unwrap_err();
        assert!(error.to_string().ends_with("400 Bad Request: too long"), "{error}");
    }

    #[test]
    fn only_addresses_of_this_machine_skip_the_proxy() {
        for (text, local) in [("localhost:1", true), ("127.0.0.2", true), ("[::1]:1", true), ("example.com", false)] {
            assert_eq!(is_local(&parse_url(text).unwrap()), local, "{text}");
        }
    }

    #[test]
    fn what_is_not_an_http_url_is_refused() {
        for text in ["", "30000", "ftp://host", "http://host:port"] {
            assert!(parse_url(text).is_err(), "{text}");
        }
    }
}
