//! OpenTelemetry traces. The process that a client talks to writes all of a request's spans, from the timeline that
//! `/explain` shows. So a trace is whole or absent, no two clocks are compared, and a worker's steps do nothing for it.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use axum::http::{HeaderMap, StatusCode};
use baton_request::CachedTokens;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span, SpanBuilder, SpanKind, Status, TraceContextExt, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};

use super::otlp::Exporter;
use crate::tenants::Caller;
use crate::{PromptExplanation, Stage};

/// A process's exporter of spans. It never holds a request up: if the collector is slow or away, spans are dropped.
#[derive(Clone)]
pub struct Traces {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

impl Traces {
    /// Sends spans to the OTLP collector at `endpoint`, or else where OpenTelemetry's variables say.
    pub fn start(endpoint: Option<&str>) -> Result<Self, String> {
        let exporter = Exporter::new(endpoint).map_err(|error| error.to_string())?;
        let name = Resource::builder().build().get(&"service.name".into()).map(|name| name.to_string());
        let name = name.filter(|name| !name.starts_with("unknown_service")).unwrap_or_else(|| "baton".into());
        let resource = Resource::builder().with_service_name(name).build();
        let provider = SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(exporter).build();
        Ok(Self { tracer: provider.tracer("baton"), provider })
    }

    /// Opens a request's span, as a child of its `traceparent` if it has one.
    pub(crate) fn begin(&self, route: &'static str, id: &str, caller: &Caller, headers: &HeaderMap) -> RequestTrace {
        let header = |name: &str| Some((name.to_owned(), headers.get(name)?.to_str().ok()?.to_owned()));
        let carrier: HashMap<_, _> = ["traceparent", "tracestate"].into_iter().filter_map(header).collect();
        let parent = TraceContextPropagator::new().extract_with_context(&Context::new(), &carrier);
        let mut attributes = vec![KeyValue::new("http.route", route), KeyValue::new("baton.request_id", id.to_owned())];
        if let Caller::Tenant(name) = caller {
            attributes.push(KeyValue::new("baton.tenant", name.to_string()));
        }
        let span =
            SpanBuilder::from_name(format!("POST {route}")).with_kind(SpanKind::Server).with_attributes(attributes);
        let context = parent.with_span(span.start_with_context(&self.tracer, &parent));
        RequestTrace { tracer: self.tracer.clone(), context, began: SystemTime::now() }
    }

    pub(crate) async fn flush(self) {
        // The SDK has logged any failure.
        let _ = tokio::task::spawn_blocking(move || self.provider.shutdown()).await;
    }
}

/// A request's span, which ends when the last clone is dropped.
#[derive(Clone)]
pub(crate) struct RequestTrace {
    tracer: SdkTracer,
    context: Context,
    began: SystemTime,
}

impl RequestTrace {
    pub fn is_sampled(&self) -> bool {
        self.context.span().is_recording()
    }

    pub fn set_status(&self, status: StatusCode) {
        let span = self.context.span();
        span.set_attribute(KeyValue::new("http.response.status_code", i64::from(status.as_u16())));
        if status.is_server_error() {
            span.set_status(Status::error(""));
        }
    }

    /// Adds the spans of a prompt that has ended. `outcome` has no cause, because an error may quote the request.
    pub fn add_prompt(&self, prompt: &PromptExplanation, outcome: &'static str, cached: CachedTokens, tiers: &[Stage]) {
        let count = |name, tokens: usize| KeyValue::new(name, tokens as i64);
        let attributes = [
            count("gen_ai.usage.input_tokens", prompt.prompt_tokens),
            count("gen_ai.usage.output_tokens", prompt.completion_tokens.unwrap_or(0)),
            count("gen_ai.usage.cache_read.input_tokens", cached.total() as usize),
            count("baton.cached_tokens.l1", cached.device as usize),
            count("baton.cached_tokens.l2", cached.host as usize),
            count("baton.cached_tokens.l3", cached.storage as usize),
            count("baton.cached_tokens.peer", cached.peer as usize),
            count("baton.transferred_tokens", prompt.transferred_tokens as usize),
            KeyValue::new("gen_ai.response.id", prompt.id.clone()),
            KeyValue::new("baton.outcome", outcome),
        ];
        let whole = SpanBuilder::from_name("generate").with_start_time(self.began).with_attributes(attributes);
        let whole = self.context.with_span(whole.start_with_context(&self.tracer, &self.context));
        if outcome == "failed" {
            whole.span().set_status(Status::error(""));
        }
        let at = |seconds| self.began + Duration::from_secs_f64(seconds);
        for Stage { name, start_seconds, seconds, place, worker, .. } in prompt.timeline.iter().chain(tiers) {
            let worker = worker.iter().map(|url| KeyValue::new("baton.worker", url.clone()));
            let attributes = worker.chain([KeyValue::new("baton.role", place.clone())]);
            let span =
                SpanBuilder::from_name(name.clone()).with_start_time(at(*start_seconds)).with_attributes(attributes);
            span.start_with_context(&self.tracer, &whole).end_with_timestamp(at(start_seconds + seconds));
        }
    }
}
