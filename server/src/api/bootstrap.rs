//! The fields with which a request sent straight to a decode worker names its prefill worker.
//!
//! SGLang's router sends the same body to that worker too. Decode's claim carries the prompt, so no room has to be matched.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU16;

use baton_request::Failure;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::native::per_prompt;
use crate::AllowedPeers;
use crate::choice::Prompt;
use crate::fields::Fields;

/// SGLang's default: where a prefill worker listens for claims, and what a request that names no port means.
pub const DEFAULT_BOOTSTRAP_PORT: u16 = 8998;

/// A prefill worker's empty reply, if `body` is its copy of a request that a decode worker answers. SGLang's router
/// waits for this reply before it relays a token. It puts these logprobs in front of decode's, so there must be none.
pub(super) fn prefill_reply(body: &[u8]) -> Option<Value> {
    Fields::of_body(body).ok()?.peek("bootstrap_room")?;
    let meta_info = json!({"finish_reason": {"type": "length", "length": 0}, "input_token_logprobs": []});
    Some(json!({"text": "", "output_ids": [], "choices": [], "meta_info": meta_info}))
}

/// By prompt: the host and port that it names, if it does.
#[derive(Default)]
pub(super) struct Bootstrap(Vec<Option<(String, u16)>>);

impl Bootstrap {
    pub fn read(fields: &mut Fields, prompts: &[Prompt]) -> Result<Self, Failure> {
        let hosts = by_prompt::<String>(fields, "bootstrap_host", prompts)?;
        let ports = by_prompt::<NonZeroU16>(fields, "bootstrap_port", prompts)?;
        let ports = ports.into_iter().map(|port| port.map_or(DEFAULT_BOOTSTRAP_PORT, u16::from));
        Ok(Self(hosts.into_iter().zip(ports).map(|(host, port)| Some((host?, port))).collect()))
    }

    /// By prompt: where to dial. One host that is not allowed refuses the whole request.
    pub async fn resolve(&self, peers: &AllowedPeers) -> Result<Vec<Option<SocketAddr>>, Failure> {
        let mut known: Vec<(&str, IpAddr)> = Vec::new();
        for (host, _) in self.0.iter().flatten() {
            if !known.iter().any(|(other, _)| other == host) {
                known.push((host, peers.resolve(host).await?));
            }
        }
        let address = |(host, port): &(String, u16)| {
            known.iter().find(|(other, _)| other == host).map(|&(_, ip)| SocketAddr::new(ip, *port))
        };
        Ok(self.0.iter().map(|named| named.as_ref().and_then(address)).collect())
    }
}

/// A field's value for each prompt. A single prompt may have a list with an item for each sample. Its samples share
/// their pages, so the first item is used.
fn by_prompt<T>(fields: &mut Fields, name: &str, prompts: &[Prompt]) -> Result<Vec<Option<T>>, Failure>
where
    T: DeserializeOwned + Clone,
{
    let [only] = prompts else { return per_prompt(fields, name, prompts.len()) };
    Ok(vec![fields.list::<Option<T>>(name, only.samples as usize)?.into_iter().next().flatten()])
}
