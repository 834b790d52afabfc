//! `--kv-events-config`, with SGLang's and vLLM's keys.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use baton_hicache::EventForm;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

const KEYS: &str = "publisher, endpoint, bind, replay_endpoint, buffer_steps, hwm, max_queue_size, topic and format";
/// The key that only vLLM has.
const VLLM_SWITCH: &str = "enable_kv_cache_events";
const MAX_QUEUE_SIZE: usize = 1_000_000;
const MAX_TOPIC_BYTES: usize = 255;

/// How a worker publishes over ZMQ. By default it does not. It is read from a JSON object.
#[derive(Clone, Debug)]
pub struct EventsConfig {
    pub(crate) enabled: bool,
    pub(crate) endpoint: Endpoint,
    is_endpoint_given: bool,
    /// Whether the publisher listens at `endpoint`. If not, it connects to a subscriber that listens there.
    pub(crate) bind: bool,
    pub(crate) replay_endpoint: Option<Endpoint>,
    /// Batches that can be replayed.
    pub(crate) buffer_steps: usize,
    /// The high-water mark: how many batches a subscriber may fall behind.
    pub(crate) hwm: usize,
    /// How many cache changes may wait to be turned into events.
    pub(crate) max_queue_size: usize,
    pub(crate) topic: String,
    pub(crate) format: EventForm,
}

impl Default for EventsConfig {
    fn default() -> Self {
        Self {
            enabled: false,
            endpoint: Endpoint::Tcp("127.0.0.1:5557".into()),
            is_endpoint_given: false,
            bind: true,
            replay_endpoint: None,
            buffer_steps: 10_000,
            hwm: 100_000,
            max_queue_size: 8192,
            topic: String::new(),
            format: EventForm::Default,
        }
    }
}

impl FromStr for EventsConfig {
    type Err = String;

    fn from_str(json: &str) -> Result<Self, String> {
        let mut fields: Map<String, Value> =
            serde_json::from_str(json).map_err(|error| format!("it must be a JSON object: {error}"))?;
        let mut config = Self::default();
        let switch = fields.shift_remove(VLLM_SWITCH).as_ref().map(read::<bool>).transpose();
        let switch = switch.map_err(|why| format!("{VLLM_SWITCH:?}: {why}"))?;
        for (key, value) in &fields {
            config.set(key, value).map_err(|why| format!("{key:?}: {why}"))?;
        }
        if let Some(is_on) = switch {
            // vLLM's publisher is ZMQ by default, and it connects to any endpoint that names a host.
            let is_set = |key| fields.get(key).is_some_and(|value| !value.is_null());
            config.enabled = is_on && (config.enabled || !is_set("publisher"));
            if !is_set("bind") && config.is_endpoint_given {
                config.bind = config.endpoint.is_wildcard_or_ipc();
            }
        }
        Ok(config)
    }
}

impl EventsConfig {
    /// Whether it publishes, at an endpoint that nobody chose.
    pub fn uses_default_endpoint(&self) -> bool {
        self.enabled && !self.is_endpoint_given
    }

    /// What SGLang's `/server_info` says of a publisher that subscribers can dial over TCP, or null.
    pub fn advertised(&self, page_tokens: usize) -> Value {
        let Some((host, port)) = self.endpoint.host_and_port().filter(|_| self.enabled && self.bind) else {
            return Value::Null;
        };
        json!({
            "publisher": "zmq",
            "endpoint_host": if host == "0.0.0.0" { "*" } else { host },
            "endpoint_port_base": port,
            "replay_endpoint_port_base": self.replay_endpoint.as_ref().and_then(|it| Some(it.host_and_port()?.1)),
            "topic": self.topic,
            "block_size": page_tokens,
            "dp_size": 1,
        })
    }

    fn set(&mut self, key: &str, value: &Value) -> Result<(), String> {
        match key {
            "publisher" => match read::<Option<String>>(value)?.as_deref() {
                None | Some("null") => self.enabled = false,
                Some("zmq") => self.enabled = true,
                Some(_) => return Err(r#"it must be "zmq" or "null""#.into()),
            },
            "endpoint" => (self.endpoint, self.is_endpoint_given) = (read::<String>(value)?.parse()?, true),
            "bind" => self.bind = read::<Option<bool>>(value)?.unwrap_or(true),
            "replay_endpoint" => {
                self.replay_endpoint = read::<Option<String>>(value)?.map(|text| text.parse()).transpose()?;
            }
            "buffer_steps" => self.buffer_steps = read(value)?,
            // In ZMQ, a high-water mark of 0 means no limit.
            "hwm" => self.hwm = Some(read(value)?).filter(|&hwm| hwm > 0).unwrap_or(usize::MAX),
            "max_queue_size" => match read(value)? {
                size @ 1..=MAX_QUEUE_SIZE => self.max_queue_size = size,
                _ => return Err(format!("it must be from 1 to {MAX_QUEUE_SIZE}")),
            },
            "topic" => match read::<String>(value)? {
                topic if topic.len() <= MAX_TOPIC_BYTES => self.topic = topic,
                _ => return Err(format!("it may have at most {MAX_TOPIC_BYTES} bytes")),
            },
            "format" => self.format = read(value)?,
            _ => return Err(format!("there is no such key; the keys are {KEYS}")),
        }
        Ok(())
    }
}

fn read<T: DeserializeOwned>(value: &Value) -> Result<T, String> {
    T::deserialize(value).map_err(|error| error.to_string())
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Endpoint {
    /// `HOST:PORT`.
    Tcp(String),
    Ipc(PathBuf),
}

impl Endpoint {
    fn is_wildcard_or_ipc(&self) -> bool {
        let Self::Tcp(address) = self else { return true };
        address.parse::<std::net::SocketAddr>().is_ok_and(|address| address.ip().is_unspecified())
    }

    /// `None` for an IPC path, or if the system chooses the port.
    fn host_and_port(&self) -> Option<(&str, u16)> {
        let Self::Tcp(address) = self else { return None };
        let (host, port) = address.rsplit_once(':')?;
        Some((host, port.parse().ok().filter(|&port| port != 0)?))
    }
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let tcp = || {
            let (host, port) = text.strip_prefix("tcp://")?.rsplit_once(':')?;
            let port: u16 = if port == "*" { 0 } else { port.parse().ok()? };
            Some(Self::Tcp(match host.trim_matches(['[', ']']) {
                "" => return None,
                "*" => format!("0.0.0.0:{port}"),
                host if host.contains(':') => format!("[{host}]:{port}"),
                host => format!("{host}:{port}"),
            }))
        };
        let ipc = || text.strip_prefix("ipc://").filter(|path| !path.is_empty()).map(|path| Self::Ipc(path.into()));
        tcp().or_else(ipc).ok_or_else(|| "it must have the form tcp://HOST:PORT or ipc://PATH".into())
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => write!(f, "tcp://{address}"),
            Self::Ipc(path) => write!(f, "ipc://{}", path.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn publishing_is_off_and_on_loopback_until_the_user_says_otherwise() {
        assert!(!"{}".parse::<EventsConfig>().unwrap().enabled);
        let config: EventsConfig = r#"{"publisher": "zmq", "bind": null, "replay_endpoint": null}"#.parse().unwrap();
        assert!(config.enabled && config.bind && config.replay_endpoint.is_none());
        assert_eq!(config.endpoint.to_string(), "tcp://127.0.0.1:5557");
        for (written, meant) in [("tcp://*:1", "0.0.0.0:1"), ("tcp://[::1]:*", "[::1]:0"), ("tcp://:::2", "[::]:2")] {
            assert_eq!(written.parse(), Ok(Endpoint::Tcp(meant.into())));
        }
    }

    #[test]
    fn a_config_with_vllms_switch_means_what_it_does_there() {
        for (rest, enabled, bind) in [
            (r#"true, "publisher": "zmq", "endpoint": "tcp://picker:5557", "topic": "kv@pod@model""#, true, false),
            (r#"true, "endpoint": "tcp://*:5557""#, true, true),
            (r#"true, "endpoint": "tcp://127.0.0.1:5557", "bind": true"#, true, true),
            (r#"true, "publisher": "null""#, false, true),
            (r#"false, "publisher": "zmq""#, false, true),
        ] {
            let config: EventsConfig = format!(r#"{{"enable_kv_cache_events": {rest}}}"#).parse().unwrap();
            assert_eq!((config.enabled, config.bind), (enabled, bind), "{rest}");
        }
    }

    #[test]
    fn a_bad_config_is_refused_by_its_key() {
        for (json, expected) in [
            ("[]", "must be a JSON object"),
            (r#"{"endpiont": "x"}"#, r#""endpiont": there is no such key"#),
            (r#"{"publisher": "kafka"}"#, r#""publisher": it must be "zmq""#),
            (r#"{"endpoint": "inproc://x"}"#, r#""endpoint": it must have the form"#),
            (r#"{"replay_endpoint": "tcp://host:70000"}"#, r#""replay_endpoint": it must have the form"#),
            (r#"{"hwm": -1}"#, r#""hwm": invalid value"#),
            (r#"{"max_queue_size": 0}"#, r#""max_queue_size": it must be from 1"#),
            (r#"{"format": "vllm"}"#, r#""format": unknown variant"#),
        ] {
            let error = json.parse::<EventsConfig>().unwrap_err();
            assert!(error.contains(expected), "{error}");
        }
    }
}
