//! The worker's side of one answer: which process follows it, and what that process is sent.
//!
//! Masks depend only on the tokens, but the work and memory that they take depend on all that the process has seen. A
//! process is *mixed* once it has seen more than this answer: a draft, or an earlier answer. It is trusted only while it is
//! *light*, or far from every limit. Otherwise the answer is replayed in a new process, which sees nothing else. So only
//! such a process can fail an answer.

use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use baton_budget::{Lane, Share};
use baton_request::{Accepted, Advance, Failure, Guide, GuidedToken, TokenId};
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use super::cache::{self, Compiled, GrammarCache, Slot};
use super::process::{GrammarProcess, Masks, Step};
use super::refusal::refusal;
use super::{MAX_COMPILE_TIME, MAX_MASK_TIME, MAX_MEMORY_BYTES};

/// No job of a light process has taken longer.
const MAX_LIGHT_TIME: Duration = Duration::from_millis(100);
const MAX_LIGHT_BYTES: usize = MAX_MEMORY_BYTES / 4;

/// A compiled grammar, and the client that it is used for.
pub(super) struct GrammarLease {
    pub cache: Arc<Mutex<GrammarCache>>,
    pub key: blake3::Hash,
    pub slot: Arc<Slot>,
    pub share: Share,
    /// The field of the request, for errors.
    pub field: String,
}

impl GrammarLease {
    fn compiled(&self) -> &Compiled {
        cache::compiled(&self.slot).expect("a refused grammar has no guide")
    }

    async fn fork(&self) -> Result<AnswerProcess, Failure> {
        let process = self.compiled().process.fork(self.share.clone(), Lane::Token).await?;
        Ok(AnswerProcess { process, position: 0, is_mixed: false, is_light: true })
    }

    async fn reuse_or_fork(&self) -> Result<AnswerProcess, Failure> {
        let idle = self.cache.lock().unwrap().take_idle(self.key);
        let Some(mut process) = idle else { return self.fork().await };
        process.assign(self.share.clone());
        Ok(AnswerProcess { process, position: 0, is_mixed: true, is_light: true })
    }
}

struct AnswerProcess {
    process: GrammarProcess,
    /// How many tokens of the answer it has moved past.
    position: usize,
    is_mixed: bool,
    is_light: bool,
}

impl AnswerProcess {
    /// Moves to the end of `output`, and looks ahead as `step` says.
    async fn step(
        &mut self,
        output: &[TokenId],
        step: Step,
        limit: Duration,
    ) -> Result<Result<Masks, String>, Failure> {
        let step = Step { position: self.position, tokens: output[self.position..].into(), ..step };
        let masks = self.process.step(&step, limit).await?;
        self.position = output.len();
        self.is_light &= masks.as_ref().is_ok_and(|masks| masks.is_light)
            && self.process.longest_job() <= MAX_LIGHT_TIME
            && self.process.memory_bytes() <= MAX_LIGHT_BYTES;
        Ok(masks)
    }
}

/// An answer's tokens, and the process that follows them.
struct Follower {
    grammar: GrammarLease,
    /// It is taken at the first step, so a queued request has none.
    process: Option<AnswerProcess>,
    output: Vec<TokenId>,
    /// The tokens that the answer had when it came to this worker. They need no masks.
    resumed_len: usize,
    has_been_replayed: bool,
}

impl Follower {
    /// Returns `None` if it has neither moved nor looked ahead.
    async fn advance(&mut self, Advance { tokens, proposed, draft_len }: Advance) -> Result<Option<Masks>, Failure> {
        self.output.extend(tokens);
        let mut process = match self.process.take() {
            Some(process) => process,
            None => self.grammar.reuse_or_fork().await?,
        };
        process.is_mixed |= draft_len > 0 && process.is_light && !self.has_been_replayed;
        let mut masks = None;
        if process.is_mixed {
            match process.step(&self.output, Step { proposed, draft_len, ..Step::default() }, MAX_LIGHT_TIME).await {
                Ok(Ok(made)) if process.is_light => masks = Some(made),
                _ => {
                    drop(process);
                    metrics::counter!("baton_grammar_replays_total").increment(1);
                    (process, self.has_been_replayed) = (self.grammar.fork().await?, true);
                }
            }
        }
        while process.position < self.output.len() {
            let (end, limit) = match process.position < self.resumed_len {
                true => (self.resumed_len, MAX_COMPILE_TIME),
                false => (process.position + 1, MAX_MASK_TIME),
            };
            let made = process.step(&self.output[..end], Step::default(), limit).await?;
            masks = Some(made.map_err(|why| refusal(&self.grammar.field, &why))?);
        }
        self.process = Some(process);
        Ok(masks)
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        if let Some(AnswerProcess { process, .. }) = self.process.take().filter(|process| process.is_light) {
            self.grammar.cache.lock().unwrap().keep_idle(self.grammar.key, process);
        }
    }
}

pub(super) struct ProcessGuide {
    follower: Follower,
    allowed: Arc<[u32]>,
    draft: Vec<GuidedToken>,
    runtime: Handle,
    cancelled: oneshot::Sender<()>,
}

impl ProcessGuide {
    /// A guide that has moved past `output`.
    pub async fn new(
        grammar: GrammarLease,
        output: Vec<TokenId>,
        cancelled: oneshot::Sender<()>,
    ) -> Result<Self, Failure> {
        let (allowed, resumed_len) = (Arc::clone(&grammar.compiled().first_mask), output.len());
        let follower = Follower { grammar, process: None, output, resumed_len, has_been_replayed: false };
        let mut guide = Self { follower, allowed, draft: Vec::new(), runtime: Handle::current(), cancelled };
        if resumed_len > 0 {
            guide.follow(Advance::default()).await?;
        }
        Ok(guide)
    }

    async fn follow(&mut self, advance: Advance) -> Result<(), Failure> {
        let masks = tokio::select! {
            biased;
            () = self.cancelled.closed() => return Err(Failure::Unavailable("the client has left".into())),
            masks = self.follower.advance(advance) => masks?,
        };
        self.draft.clear();
        if let Some(Masks { allowed, draft, .. }) = masks {
            (self.allowed, self.draft) = (allowed, draft);
        }
        Ok(())
    }
}

impl Guide for ProcessGuide {
    fn allowed(&self) -> &Arc<[u32]> {
        &self.allowed
    }

    fn draft(&self) -> &[GuidedToken] {
        &self.draft
    }

    fn advance(mut self: Box<Self>, advance: Advance, done: Accepted) {
        // The runtime's thread is woken for the token's event anyway, and only waits for the process.
        self.runtime.clone().spawn(async move {
            let followed = self.follow(advance).await;
            done(followed.map(|()| self as Box<dyn Guide>));
        });
    }
}

impl fmt::Debug for ProcessGuide {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a guide for {}", self.follower.grammar.field)
    }
}
