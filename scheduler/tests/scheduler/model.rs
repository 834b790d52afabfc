//! A model whose KV for a token is a hash of all the KV before it, so that one wrong row changes the answer.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use baton_batch::SamplingParams;
use baton_request::{Accepted, Advance, Event, Finish, Guide, GuidedToken, Lineage, Request, Scored, TokenId};

pub const VOCAB: u32 = 12;
pub const LAYERS: u32 = 3;

pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

pub fn next_kv(earlier: &[u64], token: TokenId, Lineage(weights): Lineage) -> u64 {
    hash((earlier, token)) ^ weights
}

pub fn score(kv: u64, id: TokenId) -> Scored {
    Scored { id, logprob: Some(-((hash((kv, id)) % 1000) as f32)), top: Vec::new(), asked: Vec::new() }
}

/// The token depends on the sum of what is taken off the logits, and on the mask.
fn sample(kv: u64, seed: u64, penalty: u32, mask: Option<&Arc<[u32]>>) -> Scored {
    score(kv, (hash((kv, seed, penalty, mask)) % u64::from(VOCAB)) as TokenId)
}

pub fn sample_with(kv: u64, params: &SamplingParams) -> Scored {
    sample(kv, params.seed, -params.adjustments.iter().map(|it| it.add).sum::<f32>() as u32, params.allowed.as_ref())
}

/// Follows any grammar. Its mask is a hash of the output so far.
#[derive(Debug, Default)]
pub struct Hashing {
    mask: Arc<[u32]>,
    len: usize,
    /// An answer, of which it forces some tokens, rightly or not.
    expected: Vec<TokenId>,
    draft: Vec<GuidedToken>,
}

fn mask_after(mask: &Arc<[u32]>, token: TokenId) -> Arc<[u32]> {
    [hash((mask, token)) as u32].into()
}

impl Hashing {
    pub fn after(output: &[TokenId]) -> Self {
        let mut guide = Self { mask: [0].into(), ..Self::default() };
        output.iter().for_each(|&token| guide.push(token));
        guide
    }

    pub fn forcing(self, request: &Request) -> Self {
        Self { expected: answer(request), ..self }
    }

    fn push(&mut self, token: TokenId) {
        (self.mask, self.len) = (mask_after(&self.mask, token), self.len + 1);
    }
}

impl Guide for Hashing {
    fn allowed(&self) -> &Arc<[u32]> {
        &self.mask
    }

    fn draft(&self) -> &[GuidedToken] {
        &self.draft
    }

    fn advance(mut self: Box<Self>, Advance { tokens, proposed, draft_len }: Advance, done: Accepted) {
        tokens.iter().for_each(|&token| self.push(token));
        let (mut mask, mut proposed) = (Arc::clone(&self.mask), &proposed[..]);
        self.draft.clear();
        for at in 0..draft_len {
            let luck = hash(&mask) % 8;
            proposed = if luck == 0 { &[] } else { proposed };
            let forced =
                self.expected.get(self.len + at).filter(|_| luck < 5).map(|id| (id + u32::from(luck == 1)) % VOCAB);
            let Some(id) = proposed.get(at).copied().or(forced) else { break };
            mask = mask_after(&mask, id);
            self.draft.push(GuidedToken { id, is_forced: at >= proposed.len(), allowed: Arc::clone(&mask) });
        }
        done(Ok(self));
    }
}

/// The right answer to `request`.
pub fn answer(request: &Request) -> Vec<TokenId> {
    oracle(request, &[]).1.iter().map(|token| token.id).collect()
}

fn kv_of(tokens: impl Iterator<Item = TokenId>, lineage: Lineage) -> Vec<u64> {
    let mut kv = Vec::new();
    tokens.for_each(|token| kv.push(next_kv(&kv, token, lineage)));
    kv
}

/// The prompt's scores and the answer, with no cache and no scheduler. `versions` has each lineage with its first token.
fn oracle(request: &Request, versions: &[(usize, Lineage)]) -> (Vec<Scored>, Vec<Scored>) {
    let mut lineage = versions.first().map_or(Lineage(0), |&(_, lineage)| lineage);
    let mut kv = kv_of(request.prompt.iter().copied(), lineage);
    let from = request.prompt_scoring.map_or(usize::MAX, |scoring| scoring.from as usize);
    let scores = (from..request.prompt.len()).map(|at| score(kv[at - 1], request.prompt[at])).collect();
    let (mut answer, mut guide) = (Vec::<Scored>::new(), Hashing::after(&[]));
    for index in 0..request.stop.max_tokens.unwrap() {
        for &(_, next) in versions.iter().skip(1).filter(|&&(first, _)| first == index as usize) {
            lineage = next;
            kv = kv_of(request.prompt.iter().copied().chain(answer.iter().map(|token| token.id)), lineage);
        }
        let (penalty, mask) =
            (index * request.sampling.frequency_penalty as u32, request.grammar.as_ref().map(|_| &guide.mask));
        let token = sample(*kv.last().unwrap(), request.sampling.seed, penalty, mask);
        guide.push(token.id);
        kv.push(next_kv(&kv, token.id, lineage));
        answer.push(token);
        if request.stop.ids.contains(&answer[index as usize].id) {
            break;
        }
    }
    (scores, answer)
}

/// Checks that `events` are all of the oracle's answer or, if it was `aborted`, a prefix of it.
pub fn assert_answer(events: &[Event], request: &Request, aborted: bool) {
    let (mut versions, mut rest) = (Vec::new(), Vec::new());
    for event in events {
        match event {
            Event::Started(started) => versions.push((0, started.lineage)),
            Event::Switched(version) => versions.push((rest.len() - 1, version.lineage)),
            _ => {}
        }
        rest.extend((!matches!(event, Event::Switched(_))).then_some(event));
    }
    let (scores, answer) = oracle(request, &versions);
    let stop = answer.last().filter(|last| request.stop.ids.contains(&last.id)).map(|last| Finish::Stop(last.id));
    assert!(aborted || matches!(events.last(), Some(Event::Finished(_))), "it did not finish: {events:?}");
    for (at, event) in rest.into_iter().enumerate() {
        match event {
            Event::Started(started) if at == 0 => assert_eq!(started.prompt_scores, scores, "a wrong answer"),
            Event::Token(token) => assert_eq!(Some(token), answer.get(at - 1), "a wrong answer"),
            Event::Finished(Finish::Abort) => assert!(aborted, "nobody aborted it"),
            Event::Finished(finish) => assert_eq!((at, *finish), (answer.len() + 1, stop.unwrap_or(Finish::Length))),
            _ => panic!("{event:?} is out of place"),
        }
    }
}
