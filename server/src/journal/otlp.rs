//! Sends spans to a collector, over gRPC or HTTP, on a thread of its own.

use std::error::Error;

use opentelemetry_otlp::tonic_types::transport::ClientTlsConfig;
use opentelemetry_otlp::{WithExportConfig, WithHttpConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SpanData, SpanExporter};
use reqwest::Url;
use tokio::runtime::{Builder, Runtime};

use crate::Trust;

const HTTP_PATH: &str = "/v1/traces";

#[derive(Debug)]
pub(super) struct Exporter {
    inner: opentelemetry_otlp::SpanExporter,
    /// It lasts as long as the process, because a runtime cannot be dropped from within another.
    runtime: &'static Runtime,
}

impl Exporter {
    /// Dials nothing yet. Without an `endpoint`, OpenTelemetry's variables and defaults apply.
    pub fn new(endpoint: Option<&str>) -> Result<Self, Box<dyn Error>> {
        let mut url = endpoint.map(parse_endpoint).transpose()?;
        let is_http = match variable("PROTOCOL").as_deref() {
            None | Some("grpc") => url.as_ref().is_some_and(|url| url.path() != "/"),
            Some("http/protobuf") => true,
            Some(other) => return Err(format!("the protocol must be grpc or http/protobuf, not {other:?}").into()),
        };
        url.iter_mut().filter(|url| is_http && url.path() == "/").for_each(|url| url.set_path(HTTP_PATH));
        // The library takes an empty endpoint for none.
        let endpoint = url.map(String::from).unwrap_or_default();
        let runtime = Builder::new_multi_thread().worker_threads(1).thread_name("traces").enable_all().build()?;
        let runtime = &*Box::leak(Box::new(runtime));
        let (_context, builder) = (runtime.enter(), opentelemetry_otlp::SpanExporter::builder());
        let client = reqwest::Client::builder().no_proxy().tls_backend_preconfigured(Trust::default().client_config());
        let inner = if is_http {
            let client = client.timeout(opentelemetry_otlp::OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT).build()?;
            builder.with_http().with_http_client(client).with_endpoint(endpoint).build()?
        } else {
            let dialled = if endpoint.is_empty() { variable("ENDPOINT").unwrap_or_default() } else { endpoint.clone() };
            let mut builder = builder.with_tonic().with_endpoint(endpoint);
            if dialled.starts_with("https:") {
                builder = builder.with_tls_config(ClientTlsConfig::new().with_enabled_roots());
            }
            builder.build()?
        };
        Ok(Self { inner, runtime })
    }
}

fn variable(name: &str) -> Option<String> {
    let read = |prefix| std::env::var(format!("OTEL_EXPORTER_OTLP_{prefix}{name}")).ok().filter(|it| !it.is_empty());
    read("TRACES_").or_else(|| read(""))
}

/// A URL, or SGLang's `HOST:PORT`, or vLLM's `grpc://HOST:PORT`.
fn parse_endpoint(text: &str) -> Result<Url, &'static str> {
    let text = text.strip_prefix("grpc://").unwrap_or(text);
    let url = Url::parse(&if text.contains("://") { text.to_owned() } else { format!("http://{text}") }).ok();
    // A bare number would be taken for an IPv4 address.
    url.filter(|url| matches!(url.scheme(), "http" | "https") && text.parse::<u32>().is_err())
        .ok_or("the endpoint must be HOST:PORT for gRPC, or a URL such as http://HOST:4318/v1/traces")
}

impl SpanExporter for Exporter {
    /// The SDK calls this on its own thread, which has no runtime.
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.runtime.block_on(self.inner.export(batch))
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.inner.set_resource(resource);
    }
}
