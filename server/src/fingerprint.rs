//! The `system_fingerprint` of a reply.

use baton_request::{Lineage, ModelCard};

/// A digest of everything but the request that decides an answer's bits: the worker's lineage, and the model card with
/// which the frontend reads the request.
pub fn system_fingerprint(card: &ModelCard, Lineage(lineage): Lineage) -> String {
    // Spelled out, so that a new field does not compile until someone decides whether it belongs here. The lineage covers
    // the tokenizer and the vocabulary, and a context's length only cuts an answer short.
    let ModelCard {
        chat_template,
        tool_use_template,
        tool_call_parser,
        reasoning_parser,
        special_tokens,
        eos_ids,
        sampling,
        name: _,
        tokenizer: _,
        vocab_size: _,
        context_length: _,
    } = card;
    let chat = (chat_template, tool_use_template, tool_call_parser, reasoning_parser);
    let facts = serde_json::to_vec(&(lineage, chat, special_tokens, eos_ids, sampling));
    of_bytes(&facts.expect("it is plain data"))
}

/// The fingerprint of an answer that began under `before`, and went on under `lineage` after so many `tokens`.
pub(crate) fn after_switch(before: &str, tokens: usize, Lineage(lineage): Lineage) -> String {
    of_bytes(format!("{before} {tokens} {lineage}").as_bytes())
}

fn of_bytes(facts: &[u8]) -> String {
    format!("fp_{}", &blake3::hash(facts).to_hex()[..16])
}
