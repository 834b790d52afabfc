//! What the tests of hints and tenants share: SGLang's page ids, computed here and not by the product, and ways to
//! look into a worker's cache.

use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

use crate::harness::{Api, eventually, fixture, prompt, read_json, sampled, with};

pub const PAGE: usize = 16;
/// A worker whose L1 one call of [`push_out_of_l1`] overwrites.
pub const SMALL_L1: &str = "--max-total-tokens 1024 --hicache-ratio 4";

fn sha256(parts: &[&[u8]]) -> Vec<u8> {
    digest(&SHA256, &parts.concat()).as_ref().to_vec()
}

fn id(digest: &[u8]) -> u64 {
    u64::from_be_bytes(digest[..8].try_into().unwrap())
}

fn chain(mut previous: Vec<u8>, tokens: &[u32]) -> Vec<u64> {
    let link = |page: &[u32]| {
        previous = sha256(&[&previous, &page.iter().flat_map(|token| token.to_le_bytes()).collect::<Vec<_>>()]);
        id(&previous)
    };
    tokens.chunks_exact(PAGE).map(link).collect()
}

/// A `cache_salt` and an `extra_key`. Empty is none.
#[derive(Clone, Copy, Debug)]
pub struct TestNamespace<'a>(pub &'a str, pub &'a str);

impl TestNamespace<'_> {
    pub const NONE: Self = Self("", "");

    /// A request for a short answer to `tokens`.
    pub fn body(self, tokens: &[u32]) -> Value {
        with(sampled(tokens, 4), json!({"cache_salt": self.0, "extra_key": self.1}))
    }

    pub fn default_ids(self, tokens: &[u32]) -> Vec<u64> {
        let seed = if self.0.is_empty() { Vec::new() } else { sha256(&[b"sglang-cache-salt-v1\0", self.0.as_bytes()]) };
        chain(seed, tokens)
    }

    pub fn dynamo_ids(self, tokens: &[u32]) -> Vec<u64> {
        let (space, ids) = (self.digest("sglang-kv-event-namespace-v1"), self.default_ids(tokens));
        if space.is_empty() {
            ids
        } else {
            ids.iter().map(|page| id(&sha256(&[&space, &page.to_be_bytes()]))).collect()
        }
    }

    pub fn storage_ids(self, tokens: &[u32]) -> Vec<u64> {
        chain(self.digest("sglang-cache-namespace-v1"), tokens)
    }

    /// The namespace's digest, which is empty for the default namespace.
    fn digest(self, tag: &str) -> Vec<u8> {
        let frame = |text: &str| match text.len() as u64 {
            0 => vec![0],
            length => [&[1][..], &length.to_le_bytes(), text.as_bytes()].concat(),
        };
        if let Self("", "") = self { Vec::new() } else { sha256(&[tag.as_bytes(), &frame(self.1), &frame(self.0)]) }
    }
}

/// The other forms of id are checked by the pages that they restore. Storage ids must restore none, and wrong ids would
/// pass that test too.
#[test]
fn the_storage_ids_made_here_are_sglangs() {
    let reference = read_json(&fixture("sglang-hashes.json"));
    let vector =
        reference["vectors"].as_array().unwrap().iter().find(|it| it["name"] == "extra_key_equal_to_a_salt_p16");
    let vector = vector.unwrap();
    let tokens: Vec<u32> = serde_json::from_value(vector["tokens"].clone()).unwrap();
    let last = TestNamespace("", vector["extra_key"].as_str().unwrap()).storage_ids(&tokens)[2];
    assert!(vector["storage_hashes_hex"][2].as_str().unwrap().starts_with(&format!("{last:016x}")));
}

/// A lone worker's control address.
pub async fn control(worker: &Api) -> String {
    worker.workers().await[0]["control"].as_str().unwrap().to_owned()
}

/// `body`, with the hint that the worker at `control` holds the pages `ids`.
pub fn hinted(body: &Value, control: &str, ids: &[u64]) -> Value {
    let payload = json!({"source_control_endpoint": format!("tcp://{control}"), "block_hashes": ids});
    let action = json!({"action_id": "1", "action_type": "kv.fetch", "action_version": "1.0", "payload": payload});
    with(body.clone(), json!({"kv_hints": {"protocol_version": "0.1", "message_id": "1", "actions": [action]}}))
}

/// The tokens of a `/generate` reply that came from L1, L2, L3 and a peer.
pub fn served(reply: &Value) -> [u64; 4] {
    ["device", "host", "storage", "peer"]
        .map(|tier| reply["meta_info"]["cached_tokens_details"][tier].as_u64().unwrap())
}

/// The tokens of `body`'s prompt that a lone worker has in L1, L2 and L3.
pub async fn held(worker: &Api, body: &Value) -> [u64; 3] {
    let probe = worker.ask("/probe", body).await;
    ["device", "host", "storage"].map(|tier| probe["workers"][0]["cached_tokens"][tier].as_u64().unwrap())
}

pub async fn until_held(worker: &Api, body: &Value, tokens: [u64; 3]) {
    eventually(&format!("the tiers hold {tokens:?}"), async || held(worker, body).await == tokens).await;
}

/// Runs a request that needs every page of [`SMALL_L1`].
pub async fn push_out_of_l1(worker: &Api) {
    worker.generate(&sampled(&prompt(9999, 1020), 4)).await;
}
