//! Says where each part of a prompt's KV came from, and why the rest was computed.

use baton_request::Started;

use super::{KvPart, Story};
use crate::tenants::Caller;

/// `earlier` are the stories that arrived before. Only an operator learns anything of another namespace's.
pub(super) fn of<'a>(story: &Story, earlier: impl Iterator<Item = &'a Story> + Clone, asker: &Caller) -> Vec<KvPart> {
    let Some((_, started @ Started { cached, page_tokens, .. })) = &story.started else { return Vec::new() };
    let mut parts = Parts { all: Vec::new(), end: 0, most: story.prompt_tokens };
    let tiers = [("device", cached.device), ("host", cached.host), ("peer", cached.peer), ("storage", cached.storage)];
    tiers.into_iter().for_each(|(tier, tokens)| parts.reach(parts.end + tokens as usize, tier, None));

    let mut computed = |end, why: String| parts.reach(end, "computed", Some(why));
    let whole_pages = |tokens: usize| tokens - tokens % (*page_tokens as usize).max(1);
    let cacheable = whole_pages(story.prompt_tokens - 1);
    let reusable = story.scored_from.map_or(cacheable, |from| whole_pages(from as usize - 1));
    let nearest = |is_alike: bool| {
        let others = earlier.clone().filter(|other| (other.namespace == story.namespace) == is_alike);
        others.map(|other| (shared_tokens(story, other), other)).max_by_key(|&(shared, _)| shared)
    };
    let own = nearest(true).filter(|&(shared, _)| shared > 0);
    if let Some((shared, other)) = own {
        computed(whole_pages(shared).min(reusable), why_lost(story, started, other));
    }
    if let Some((shared, other)) = nearest(false).filter(|_| *asker == Caller::Operator) {
        let why = format!("request {} had them, but under another tenant, cache_salt or extra_key", other.id);
        computed(whole_pages(shared).min(reusable), why);
    }
    let parting = own.filter(|&(shared, other)| shared < other.tokens.len().min(story.prompt_tokens));
    let parting = parting.map(|(shared, other)| format!("; it parts from request {} at token {shared}", other.id));
    computed(reusable, format!("no recent request began with these tokens{}", parting.unwrap_or_default()));
    computed(cacheable, "their logprobs were asked for, and a cache keeps none".into());
    computed(story.prompt_tokens, format!("only whole pages of {page_tokens} before the last token are cached"));
    parts.all
}

struct Parts {
    all: Vec<KvPart>,
    end: usize,
    most: usize,
}

impl Parts {
    /// Gives `source` whatever has none yet before `end`.
    fn reach(&mut self, end: usize, source: &str, why: Option<String>) {
        let (start, end) = (self.end, end.min(self.most));
        if end > start {
            self.all.push(KvPart { start, tokens: end - start, source: source.into(), why });
            self.end = end;
        }
    }
}

/// The last token of an answer never gets its KV, and a prompt that was refused gets none.
fn shared_tokens(story: &Story, other: &Story) -> usize {
    let had_kv = if other.ended.is_some() && other.started.is_none() { 0 } else { other.tokens.len() - 1 };
    story.prompt().iter().zip(&other.tokens[..had_kv]).take_while(|(ours, theirs)| ours == theirs).count()
}

fn why_lost(story: &Story, started: &Started, other: &Story) -> String {
    let (id, age) = (&other.id, (story.arrival.at - other.arrival.at).as_secs_f64());
    let fate = match &other.started {
        _ if started.restore_fell_short => "a tier or peer that held them failed or was too slow",
        Some((at, _)) if *at <= story.submitted => "they have been evicted or flushed, or only another worker has them",
        _ => "they were still being computed",
    };
    format!("request {id} had them {age:.1} s before, but {fate}")
}
