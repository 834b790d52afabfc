//! A batch of events, as SGLang 1.0.1 encodes it. The order of fields is part of the format.

use std::sync::Arc;

use baton_hicache::Tier;
use baton_request::{Namespace, TokenId};
use serde::Serialize;

/// The most that SGLang's router takes in one event.
const MAX_HASHES: usize = 1 << 16;
const MAX_TOKENS: usize = 1 << 20;

#[derive(Serialize)]
#[serde(tag = "type")]
enum Event {
    BlockStored {
        block_hashes: Vec<i64>,
        parent_block_hash: Option<i64>,
        token_ids: Vec<TokenId>,
        block_size: usize,
        lora_id: (),
        medium: &'static str,
        #[serde(skip_serializing_if = "String::is_empty")]
        cache_salt: String,
        #[serde(skip_serializing_if = "String::is_empty")]
        lora_name: String,
    },
    BlockRemoved {
        block_hashes: Vec<i64>,
        medium: &'static str,
    },
    AllBlocksCleared,
}

/// What an event says of a page.
pub(crate) struct Block {
    pub id: i64,
    pub parent: Option<i64>,
    pub tokens: Box<[TokenId]>,
    pub namespace: Arc<Namespace>,
}

/// SGLang's `KVEventBatch`. An event that continues the one before it is merged into that one.
#[derive(Default)]
pub(crate) struct EventBatch(Vec<Event>);

impl EventBatch {
    pub fn store(&mut self, tier: Tier, block: &Block) {
        match self.0.last_mut() {
            Some(Event::BlockStored { block_hashes, token_ids, medium, .. })
                if *medium == medium_of(tier)
                    && block_hashes.last() == block.parent.as_ref()
                    && block_hashes.len() < MAX_HASHES
                    && token_ids.len() + block.tokens.len() <= MAX_TOKENS =>
            {
                block_hashes.push(block.id);
                token_ids.extend(&block.tokens);
            }
            _ => self.0.push(Event::BlockStored {
                block_hashes: vec![block.id],
                parent_block_hash: block.parent,
                token_ids: block.tokens.to_vec(),
                block_size: block.tokens.len(),
                lora_id: (),
                medium: medium_of(tier),
                cache_salt: block.namespace.cache_salt.clone(),
                lora_name: block.namespace.adapter.clone(),
            }),
        }
    }

    pub fn remove(&mut self, tier: Tier, block: &Block) {
        match self.0.last_mut() {
            Some(Event::BlockRemoved { block_hashes, medium })
                if *medium == medium_of(tier) && block_hashes.len() < MAX_HASHES =>
            {
                block_hashes.push(block.id);
            }
            _ => self.0.push(Event::BlockRemoved { block_hashes: vec![block.id], medium: medium_of(tier) }),
        }
    }

    pub fn clear_all(&mut self) {
        self.0.push(Event::AllBlocksCleared);
    }

    /// The batch as MessagePack, or `None` if it is empty.
    pub fn encode(&self, unix_seconds: f64) -> Option<Vec<u8>> {
        let data_parallel_rank = 0;
        let batch = (unix_seconds, &self.0, data_parallel_rank);
        (!self.0.is_empty()).then(|| rmp_serde::to_vec_named(&batch).expect("events are plain data"))
    }
}

fn medium_of(tier: Tier) -> &'static str {
    match tier {
        Tier::Device => "GPU",
        Tier::Host => "CPU_PINNED",
    }
}
