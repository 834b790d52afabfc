//! One streamed completion, and its times.

use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use serde::Serialize;
use serde_json::{Map, Value, json};
use tokio::time::Instant;

use super::load::Request;
use crate::client::{AsyncClient, Target, excerpt};

#[derive(clap::Args)]
#[group(id = "request_flags")]
pub struct Flags {
    /// The model to ask for [default: the first in /v1/models]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// More fields for each request, such as '{"temperature": 0.8}'. Requests are greedy and have ignore_eos
    #[arg(long, value_name = "JSON", default_value = "{}", hide_default_value = true, value_parser = parse_fields)]
    extra_body: Map<String, Value>,
    /// A request that takes longer has failed
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = baton_daemon::parse_seconds)]
    timeout: Duration,
}

fn parse_fields(text: &str) -> Result<Map<String, Value>, String> {
    let fields: Map<_, _> = serde_json::from_str(text).map_err(|error| format!("it must be a JSON object: {error}"))?;
    if fields.get("stream").is_some_and(|stream| matches!(stream, Value::Null | Value::Bool(false))) {
        return Err("`stream` must stay on, because tokens are timed as they arrive".into());
    }
    Ok(fields)
}

/// What became of a request. Times are seconds since the run began.
#[derive(Default, Serialize)]
pub struct Timeline {
    pub sent: f64,
    /// How late the request was sent, as when a turn had to wait for the one before.
    pub late: f64,
    /// When each event with output arrived. One may hold several tokens.
    pub events: Vec<f64>,
    pub ended: f64,
    pub prompt_tokens: u64,
    /// The cached tokens, if the server reports them.
    pub cached_tokens: Option<u64>,
    /// The server's count, or else that of the events.
    pub output_tokens: u64,
    pub wanted_tokens: u64,
    pub error: Option<String>,
}

impl Timeline {
    pub fn ttft(&self) -> Option<f64> {
        self.events.first().map(|first| first - self.sent)
    }

    /// The mean time for each token after the first.
    pub fn tpot(&self) -> Option<f64> {
        let span = self.events.last()? - self.events.first()?;
        (self.output_tokens > 1).then(|| span / (self.output_tokens - 1) as f64)
    }

    pub fn gaps(&self) -> impl Iterator<Item = f64> {
        self.events.windows(2).map(|pair| pair[1] - pair[0])
    }

    fn add(&mut self, event: &Value, at: f64) -> anyhow::Result<()> {
        if let Some(error) = event.get("error").filter(|error| !error.is_null()) {
            let message = error["message"].as_str().map_or_else(|| error.to_string(), str::to_owned);
            bail!("the stream failed: {}", excerpt(&message));
        }
        if let Some(choice) = event["choices"].get(0) {
            // Some servers end with an event that has only the reason.
            let is_bare_end = choice["text"].as_str().is_none_or(str::is_empty) && !choice["finish_reason"].is_null();
            if !is_bare_end || self.events.is_empty() {
                self.events.push(at);
            }
        }
        let usage = &event["usage"];
        self.output_tokens = usage["completion_tokens"].as_u64().unwrap_or(self.output_tokens);
        self.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"].as_u64().or(self.cached_tokens);
        Ok(())
    }
}

pub struct Sender {
    http: AsyncClient,
    pub model: String,
    extra_body: Map<String, Value>,
    timeout: Duration,
}

impl Sender {
    pub async fn new(target: &Target, flags: &Flags) -> anyhow::Result<Self> {
        let http = AsyncClient::new(target)?;
        let model = match &flags.model {
            Some(model) => model.clone(),
            None => {
                let models = http.get("v1/models").await.context("cannot list the models")?;
                let models: Value = serde_json::from_slice(&models).unwrap_or_default();
                let model = models["data"][0]["id"].as_str();
                model
                    .with_context(|| format!("{} lists no model; check --url, or give --model", http.origin()))?
                    .to_owned()
            }
        };
        Ok(Self { http, model, extra_body: flags.extra_body.clone(), timeout: flags.timeout })
    }

    pub fn origin(&self) -> String {
        self.http.origin()
    }

    pub async fn send(&self, request: &Request, start: Instant) -> Timeline {
        let prompt = request.prompt();
        let mut body = json!({
            "model": self.model, "prompt": prompt, "max_tokens": request.output_tokens, "temperature": 0,
            "ignore_eos": true, "stream": true, "stream_options": {"include_usage": true},
        });
        self.extra_body.iter().for_each(|(field, value)| body[field] = value.clone());
        let now = || start.elapsed().as_secs_f64();
        let (prompt_tokens, wanted_tokens) = (prompt.len() as u64, request.output_tokens as u64);
        let mut timeline = Timeline { sent: now(), prompt_tokens, wanted_tokens, ..Timeline::default() };
        let stream = self.http.stream("v1/completions", &body, |event| timeline.add(&event, now()));
        let error = match tokio::time::timeout(self.timeout, stream).await {
            Err(_) => Some(anyhow!("it did not end within --timeout")),
            Ok(Ok(())) if timeline.events.is_empty() => Some(anyhow!("the stream had no output")),
            Ok(result) => result.err(),
        };
        if timeline.output_tokens == 0 {
            timeline.output_tokens = timeline.events.len() as u64;
        }
        Timeline { ended: now(), error: error.map(|error| error.to_string()), ..timeline }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_without_output_are_not_timed_and_the_servers_count_of_tokens_wins() {
        let mut timeline = Timeline { sent: 1.0, ..Timeline::default() };
        for (at, event) in [
            (3.0, json!({"choices": [{"text": "a"}]})),
            (5.0, json!({"choices": [{"text": "bcde"}], "usage": null})),
            (8.0, json!({"choices": [{"text": "", "finish_reason": "length"}]})),
            (9.0, json!({"choices": [], "usage": {"completion_tokens": 5}})),
        ] {
            timeline.add(&event, at).unwrap();
        }
        assert_eq!((timeline.ttft(), timeline.tpot()), (Some(2.0), Some(0.5)));
        assert_eq!(timeline.gaps().collect::<Vec<_>>(), [2.0]);
    }
}
