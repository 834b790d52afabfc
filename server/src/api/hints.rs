//! SGLang's `kv_hints`, with which a client says that a peer holds some of a prompt's pages.
//!
//! An envelope of the wrong shape refuses the request. Anything inside a sound one that we cannot use is skipped,
//! because a hint can only save time.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU16;
use std::sync::Arc;

use baton_request::{Failure, PeerHint};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::native::per_prompt;
use crate::choice::Prompt;
use crate::fields::{Fields, at_most};
use crate::{AllowedPeers, peers};

const FIELD: &str = "kv_hints";
const MAX_ACTIONS: usize = 64;
/// With its prompt, a hint must fit in one body on the link.
const MAX_IDS: usize = 1 << 17;
/// One envelope can stand for a whole batch, and each prompt then gets a copy.
const MAX_TOTAL_IDS: usize = 1 << 20;

/// A `kv.fetch` action that is usable if its host may be dialled.
struct Fetch {
    /// The peer's host, in lower case.
    host: String,
    port: u16,
    ids: Vec<u64>,
}

/// By prompt: its actions, in order.
pub(super) struct Hints(Vec<Arc<[Fetch]>>);

impl Hints {
    pub fn read(fields: &mut Fields, prompts: usize) -> Result<Self, Failure> {
        let shared = !fields.peek(FIELD).is_some_and(|json| json.starts_with('['));
        let mut all: Vec<Arc<[Fetch]>> = Vec::new();
        for envelope in per_prompt::<&RawValue>(fields, FIELD, prompts)? {
            all.push(match all.first() {
                Some(first) if shared => Arc::clone(first),
                _ => envelope.map(read_envelope).transpose().map_err(malformed)?.unwrap_or_default().into(),
            });
        }
        let sizes = || all.iter().map(|fetches| fetches.iter().map(|fetch| fetch.ids.len()).max().unwrap_or(0));
        at_most(FIELD, sizes().max().unwrap_or(0), MAX_IDS, "block_hashes in one action")?;
        at_most(FIELD, sizes().sum(), MAX_TOTAL_IDS, "block_hashes over all the prompts")?;
        Ok(Self(all))
    }

    /// Gives each prompt its first action whose host `allowed` lets through. A router has no such list: it looks up no
    /// name, and checks the address against its members later.
    pub async fn attach(self, prompts: &mut [Prompt], allowed: Option<&AllowedPeers>) {
        let mut known: HashMap<&str, Option<IpAddr>> = HashMap::new();
        for (prompt, fetches) in prompts.iter_mut().zip(&self.0) {
            for Fetch { host, port, ids } in fetches.iter() {
                let ip = match (known.get(host.as_str()), allowed) {
                    (Some(&ip), _) => ip,
                    (None, Some(allowed)) => allowed.resolve(host).await.ok(),
                    (None, None) => peers::literal(host),
                };
                known.insert(host, ip);
                if let Some(ip) = ip {
                    prompt.request.hint = Some(PeerHint { peer: SocketAddr::new(ip, *port), ids: ids.clone() });
                    break;
                }
            }
        }
    }
}

fn malformed(failure: Failure) -> Failure {
    Failure::invalid(FIELD, format!("{FIELD} is malformed: {failure}"))
}

fn read_envelope(raw: &RawValue) -> Result<Vec<Fetch>, Failure> {
    let mut envelope = Fields::of_value("an envelope", raw)?;
    // Another version may have another shape.
    if required(&mut envelope, "protocol_version")? != "0.1" {
        return Ok(Vec::new());
    }
    required(&mut envelope, "message_id")?;
    let actions: Vec<&RawValue> = envelope.get("actions")?.unwrap_or_default();
    at_most("actions", actions.len(), MAX_ACTIONS, "items")?;
    actions.into_iter().filter_map(|action| read_action(action).transpose()).collect()
}

fn read_action(raw: &RawValue) -> Result<Option<Fetch>, Failure> {
    let mut action = Fields::of_value("an action", raw)?;
    required(&mut action, "action_id")?;
    let (kind, version) = (required(&mut action, "action_type")?, required(&mut action, "action_version")?);
    Ok(if kind == "kv.fetch" && version == "1.0" { action.object("payload").ok().and_then(read_fetch) } else { None })
}

fn read_fetch(mut payload: Fields) -> Option<Fetch> {
    fn valid<'a, T: Deserialize<'a>>(payload: &mut Fields<'a>, name: &str) -> Option<T> {
        payload.get(name).ok().flatten()
    }
    if payload.flag("no_retain").ok()? || payload.get::<String>("mode").ok()?.is_some_and(|mode| mode != "copy") {
        return None;
    }
    let endpoint: String = valid(&mut payload, "source_control_endpoint")?;
    let (host, port) = endpoint.strip_prefix("tcp://")?.rsplit_once(':')?;
    let port = port.parse::<NonZeroU16>().ok()?.get();
    let ids: Vec<u64> = valid(&mut payload, "block_hashes")?;
    (!ids.is_empty() && host.len() <= peers::MAX_NAME_BYTES).then(|| Fetch {
        host: host.to_ascii_lowercase(),
        port,
        ids,
    })
}

fn required(fields: &mut Fields, name: &str) -> Result<String, Failure> {
    fields.get(name)?.ok_or_else(|| Failure::invalid(name, format!("{name} is required")))
}

#[cfg(test)]
mod tests {
    use baton_request::Request;

    use super::*;
    use crate::choice::TextOptions;

    /// The peer that a prompt is given, of those that its actions name. Nothing here dials.
    async fn chosen(hosts: &[&str], allowed: Option<&AllowedPeers>) -> Option<String> {
        let fetches = hosts.iter().map(|&host| Fetch { host: host.into(), port: 9, ids: vec![1] }).collect();
        let text = TextOptions::default();
        let mut prompts = [Prompt { request: Request::default(), samples: 1, text, experts_from: 0 }];
        Hints(vec![fetches]).attach(&mut prompts, allowed).await;
        prompts[0].request.hint.as_ref().map(|hint| hint.peer.to_string())
    }

    #[tokio::test]
    async fn a_worker_takes_the_first_action_whose_host_is_allowed() {
        let allowed = AllowedPeers::new(vec!["192.0.2.0/25".parse().unwrap()]);
        let hosts = ["peer.test", "192.0.2.200", "192.0.2.7", "127.0.0.1"];
        assert_eq!(chosen(&hosts, Some(&allowed)).await.unwrap(), "192.0.2.7:9");
        assert_eq!(chosen(&hosts[..2], Some(&allowed)).await, None);
    }

    #[tokio::test]
    async fn a_router_takes_the_first_address_and_no_name() {
        assert_eq!(chosen(&["peer.test", "[2001:db8::1]"], None).await.unwrap(), "[2001:db8::1]:9");
        assert_eq!(chosen(&["peer.test"], None).await, None);
    }
}
