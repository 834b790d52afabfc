//! Says where each part of a prompt's KV came from, and why the rest was computed.

use baton_request::{Started, TokenId};

use super::{KvPart, RequestRecord};
use crate::tenants::Caller;

/// The parts of `record`'s prompt. `earlier` are the records that arrived before it. Only an operator learns anything
/// about another namespace.
pub(super) fn of<'a>(
    record: &RequestRecord,
    earlier: impl Iterator<Item = &'a RequestRecord> + Clone,
    asker: &Caller,
) -> Vec<KvPart> {
    let Some((_, started @ Started { cached, page_tokens, .. })) = &record.started else { return Vec::new() };
    let mut parts = Parts { all: Vec::new(), end: 0, most: record.prompt_tokens };
    let tiers = [("device", cached.device), ("host", cached.host), ("peer", cached.peer), ("storage", cached.storage)];
    tiers.into_iter().for_each(|(tier, tokens)| parts.extend_to(parts.end + tokens as usize, tier, None));

    let mut computed = |end, why: String| parts.extend_to(end, "computed", Some(why));
    let whole_pages = |tokens: usize| tokens - tokens % (*page_tokens as usize).max(1);
    let has_part_of_a_page = whole_pages(cached.total() as usize) < cached.total() as usize;
    let usable = |tokens: usize| if has_part_of_a_page { tokens } else { whole_pages(tokens) };
    let cacheable = usable(record.prompt_tokens - 1);
    let reusable = record.scored_from.map_or(cacheable, |from| usable((from as usize).saturating_sub(1)));
    let reusable = reusable.min(cacheable);
    let nearest = |is_alike: bool| {
        let others = earlier.clone().filter(|other| (other.namespace == record.namespace) == is_alike);
        let others = others.filter(|other| other.started.is_some() || other.ended.is_none());
        let shares = others.map(|other| (shared_tokens(record.prompt(), &other.tokens), other));
        shares.filter(|&(shared, _)| shared > 0).max_by_key(|&(shared, _)| shared)
    };
    // The last token of an answer never gets its KV.
    let had = |shared: usize, other: &RequestRecord| {
        whole_pages(shared.min(other.prompt_tokens.max(other.tokens.len() - 1))).min(reusable)
    };
    computed(
        cached.total() as usize + started.tokens_without_snapshot as usize,
        "their KV was cached, but no snapshot of the recurrent state was kept there".into(),
    );
    if started.restore_fell_short {
        computed(reusable, "a tier or peer that held some of them failed or was too slow".into());
    }
    let own = nearest(true);
    if let Some((shared, other)) = own {
        computed(had(shared, other), why_lost(record, other));
    }
    if let Some((shared, other)) = (*asker == Caller::Operator).then(|| nearest(false)).flatten() {
        let why = format!("request {} had them, but under another tenant, cache_salt or extra_key", other.id);
        computed(had(shared, other), why);
    }
    let why_new = match own {
        Some((shared, other)) if shared >= other.tokens.len() => format!("they are new since request {}", other.id),
        // Most prompts share a few tokens, such as those of a chat template.
        Some((shared, other)) if whole_pages(shared) > 0 => {
            format!("the prompt parts from request {} at token {shared}", other.id)
        }
        _ => "no recent request began with them, under this cache_salt and extra_key".into(),
    };
    computed(reusable, why_new);
    computed(cacheable, "their logprobs were asked for, and a cache keeps none".into());
    let why_last = match has_part_of_a_page {
        true => "the last token is always computed".into(),
        false => format!("only whole pages of {page_tokens}, before the last token, are reused"),
    };
    computed(record.prompt_tokens, why_last);
    parts.all
}

struct Parts {
    all: Vec<KvPart>,
    end: usize,
    most: usize,
}

impl Parts {
    /// Assigns `source` to the tokens before `end` that have no source yet.
    fn extend_to(&mut self, end: usize, source: &str, why: Option<String>) {
        let (start, end) = (self.end, end.min(self.most));
        if end > start {
            self.all.push(KvPart { start, tokens: end - start, source: source.into(), why });
            self.end = end;
        }
    }
}

/// The length of the common prefix. Whole blocks are compared first, which is many times faster. That matters because a
/// batch is compared with the whole journal, under its lock.
fn shared_tokens(ours: &[TokenId], theirs: &[TokenId]) -> usize {
    const BLOCK: usize = 256;
    let blocks = ours.chunks_exact(BLOCK).zip(theirs.chunks_exact(BLOCK));
    let start = BLOCK * blocks.take_while(|(ours, theirs)| ours == theirs).count();
    start + ours[start..].iter().zip(&theirs[start..]).take_while(|(ours, theirs)| ours == theirs).count()
}

fn why_lost(record: &RequestRecord, other: &RequestRecord) -> String {
    let (id, age) = (&other.id, (record.arrival.at - other.arrival.at).as_secs_f64());
    let fate = match &other.started {
        Some((at, _)) if *at <= record.submitted => {
            "they have been evicted or flushed, or only another worker has them"
        }
        _ => "they were still being computed",
    };
    format!("request {id} had them {age:.1} s before, but {fate}")
}
