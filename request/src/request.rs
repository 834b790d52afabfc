//! A request and the limits on its fields.

use serde::{Deserialize, Serialize};

use crate::{Failure, Grammar, Lineage, Namespace, TokenId};

/// The most alternatives that a request may ask for at one position.
pub const MAX_TOP_LOGPROBS: u32 = 128;
/// The most tokens that a request may ask the logprobs of by id.
pub const MAX_ASKED_TOKENS: usize = 1024;

/// One sample of one prompt.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Request {
    /// The request's id, for logs. It need not be unique.
    pub id: String,
    /// The prompt, which has at least one token.
    pub prompt: Vec<TokenId>,
    /// The client whose budget pays for the work outside the model.
    #[serde(default)]
    pub client: ClientId,
    /// The part of the prefix cache that it may use.
    pub namespace: Namespace,
    /// Its tenant's limit on each cache tier, as a fraction.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cache_share: Option<f32>,
    /// Orders it among its tenant's requests.
    #[serde(default)]
    pub priority: i32,
    /// The sampling parameters.
    pub sampling: Sampling,
    /// When the answer ends. Stop strings are not here: the frontend matches them, and then drops the stream.
    pub stop: Stop,
    /// The grammar for structured output. With one, `stop` includes the model's end-of-sequence tokens.
    pub grammar: Option<Grammar>,
    /// `Some(k)` gives each output token its logprob and the `k` likeliest alternatives.
    pub logprobs: Option<u32>,
    /// Asks for the logprobs of prompt tokens.
    pub prompt_scoring: Option<PromptScoring>,
    /// Tokens whose logprobs are given too, wherever an output token's or a prompt token's is.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub asked_tokens: Vec<TokenId>,
    /// Asks for [`Event::Experts`](crate::Event::Experts).
    #[serde(default)]
    pub wants_experts: bool,
    /// A worker that may hold some of the prompt's KV. It can only save time: the answer is the same without it.
    pub hint: Option<PeerHint>,
    /// Tokens that the answer is likely to repeat, to draft from. They too can only save time.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub prediction: Vec<TokenId>,
    /// Asks for [`Event::Speculated`](crate::Event::Speculated).
    #[serde(default)]
    pub counts_drafts: bool,
    /// How a worker admits it. The JSON names never change, so routers and workers can be upgraded apart.
    #[serde(rename = "ticket")]
    pub admission: AdmissionClass,
    /// From a router: the fingerprint of the tokenizer that made the prompt. A worker with another must refuse.
    pub tokenizer: Option<String>,
    /// From a router: the last change to the cluster that the worker said it had. One that has lost it since must refuse.
    #[serde(default)]
    pub revision: u64,
    /// Once an answer or a sibling sample has begun, a worker that does not have this lineage must refuse.
    pub lineage: Option<Lineage>,
    /// The output so far, if the answer is resumed on another worker. [`follow`](Self::follow) sets it.
    pub resume: Option<Resume>,
}

/// The part of an answer that has been sent to its client.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resume {
    /// The output tokens. They are kept apart from the prompt, because penalties and token limits treat the two
    /// differently.
    pub output: Vec<TokenId>,
    /// The first worker's [`Started::token_limit`](crate::Started).
    pub token_limit: u32,
}

/// Names a tenant, or else a connection, for as long as it has requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ClientId(pub u64);

/// How a worker admits a request. Once a client's request has been accepted, a full queue never refuses the rest of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AdmissionClass {
    /// The first sample of an HTTP request's first prompt. It is refused if the queue is full.
    First {
        /// How many siblings will follow. They count against the queue until this prompt is processed.
        others: u32,
    },
    /// A later sample or prompt of the same HTTP request. Even a full or draining worker takes it.
    Sibling,
    /// A request that is resumed after its worker died. It skips the queue.
    #[serde(rename = "Stranded")]
    Failover,
    /// A request that is moving off a worker that could still finish it. It is admitted only if it can run at once.
    #[serde(rename = "Spare")]
    Migration,
}

impl Default for AdmissionClass {
    fn default() -> Self {
        Self::First { others: 0 }
    }
}

/// Says that a peer holds the pages with these event ids.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerHint {
    /// The peer's control address. Whoever accepts a hint from a client checks that it may be dialled.
    pub peer: std::net::SocketAddr,
    /// The event ids, in SGLang's or Dynamo's form, as unsigned integers in any order.
    pub ids: Vec<u64>,
}

/// Which prompt tokens are given logprobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PromptScoring {
    /// The first position to score: at least 1, because nothing predicts the first token.
    pub from: u32,
    /// The number of top logprobs at each position.
    pub top: u32,
}

/// A request's sampling parameters. Logprobs are always the model's own, from before any of these apply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    /// 0 is greedy.
    pub temperature: f32,
    /// 0 keeps every token.
    pub top_k: u32,
    /// In (0, 1].
    pub top_p: f32,
    /// In [0, 1].
    pub min_p: f32,
    /// Subtracted once for each time that a token is in the output.
    pub frequency_penalty: f32,
    /// Subtracted if a token is in the output.
    pub presence_penalty: f32,
    /// Divides a positive logit and multiplies a negative one, if the token is in the prompt or the output.
    pub repetition_penalty: f32,
    /// Added to the logits.
    pub logit_bias: Vec<(TokenId, f32)>,
    /// The seed. With `sample` and the position, it fixes the random number for every token.
    pub seed: u64,
    /// Which of a prompt's `n` samples this is.
    pub sample: u32,
}

/// Greedy, with no penalties.
impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            repetition_penalty: 1.0,
            logit_bias: Vec::new(),
            seed: 0,
            sample: 0,
        }
    }
}

/// When an answer ends.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stop {
    /// `None` allows as many as the context and the worker's pool can hold. 0 only scores the prompt.
    pub max_tokens: Option<u32>,
    /// No token of `ids` is chosen before the output is this long.
    pub min_tokens: u32,
    /// The model's end-of-sequence tokens, unless they are ignored, and the request's own.
    pub ids: Vec<TokenId>,
}

impl Request {
    /// Checks every field against its range and the model's limits. The frontend calls this to refuse early, and an engine
    /// calls it again, because nothing that arrives over a socket may break a step that others share.
    pub fn validate(&self, vocab_size: u32, context_length: u32) -> Result<(), Failure> {
        self.validate_length(context_length as usize)?;
        self.sampling.validate()?;
        known_tokens("prompt", self.prompt.iter().chain(self.output()).copied(), vocab_size)?;
        if self.resume.is_some() && (self.finish().is_some() || self.prompt_scoring.is_some()) {
            return Err(Failure::invalid("", "an answer that is resumed must be unfinished, and past its prompt"));
        }
        let predicted = self.prediction.len();
        let limit = format!("at most {context_length} tokens");
        require("prediction", predicted, predicted <= context_length as usize, &limit)?;
        known_tokens("prediction", self.prediction.iter().copied(), vocab_size)?;
        known_tokens("stop_token_ids", self.stop.ids.iter().copied(), vocab_size)?;
        known_tokens("logit_bias", self.sampling.logit_bias.iter().map(|&(id, _)| id), vocab_size)?;
        let (asked, limit) = (self.asked_tokens.len(), format!("at most {MAX_ASKED_TOKENS} tokens"));
        require("token_ids_logprob", asked, asked <= MAX_ASKED_TOKENS, &limit)?;
        known_tokens("token_ids_logprob", self.asked_tokens.iter().copied(), vocab_size)?;
        let top = self.logprobs.max(self.prompt_scoring.map(|scoring| scoring.top)).unwrap_or(0);
        let most = MAX_TOP_LOGPROBS.min(vocab_size);
        require("top_logprobs", top, top <= most, &format!("at most {most}"))?;
        match self.prompt_scoring {
            Some(PromptScoring { from, .. }) => require("logprob_start_len", from, from >= 1, "at least 1"),
            None => Ok(()),
        }
    }

    fn validate_length(&self, context_length: usize) -> Result<(), Failure> {
        let (prompt, output) = (self.prompt.len(), self.stop.max_tokens.unwrap_or(1) as usize);
        if prompt == 0 {
            return Err(Failure::invalid("prompt", "the prompt has no tokens"));
        }
        if prompt + output > context_length {
            let rest = format_args!(
                ", but the prompt has {prompt} and the answer may have {output}; shorten the prompt or lower max_tokens"
            );
            let field = if prompt < context_length { "max_tokens" } else { "prompt" };
            return Err(Failure::too_long(field, context_length, rest));
        }
        let Stop { min_tokens, max_tokens, .. } = self.stop;
        require("min_tokens", min_tokens, max_tokens.is_none_or(|most| min_tokens <= most), "at most max_tokens")
    }
}

impl Sampling {
    /// The seed that makes sample 0 equal to what `sample` is under this seed.
    ///
    /// A back end's generator is SplitMix64. It starts from its first output for the seed, and skips 2^32 outputs for each
    /// sample. Its mixing can be undone, which leads from that later state back to a seed.
    pub fn seed_of_sample(&self, sample: u32) -> u64 {
        const STEP: u64 = 0x9e37_79b9_7f4a_7c15;
        let x = self.seed.wrapping_add(STEP);
        let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        let x = (x ^ x >> 31).wrapping_add((u64::from(sample) << 32).wrapping_mul(STEP));
        // These factors are the inverses of those above.
        let x = (x ^ x >> 31 ^ x >> 62).wrapping_mul(0x3196_42b2_d24d_8ec3);
        let x = (x ^ x >> 27 ^ x >> 54).wrapping_mul(0x96de_1b17_3f11_9089);
        (x ^ x >> 30 ^ x >> 60).wrapping_sub(STEP)
    }

    fn validate(&self) -> Result<(), Failure> {
        let Self { temperature, top_p, min_p, repetition_penalty: repetition, .. } = *self;
        require("temperature", temperature, temperature >= 0.0 && temperature.is_finite(), "0 or more")?;
        require("top_p", top_p, top_p > 0.0 && top_p <= 1.0, "above 0 and at most 1")?;
        require("min_p", min_p, (0.0..=1.0).contains(&min_p), "from 0 to 1")?;
        require("repetition_penalty", repetition, repetition > 0.0 && repetition <= 2.0, "above 0 and at most 2")?;
        for (field, penalty) in
            [("frequency_penalty", self.frequency_penalty), ("presence_penalty", self.presence_penalty)]
        {
            require(field, penalty, (-2.0..=2.0).contains(&penalty), "from -2 to 2")?;
        }
        self.logit_bias.iter().try_for_each(|&(_, bias)| {
            require("logit_bias", bias, (-100.0..=100.0).contains(&bias), "from -100 to 100")
        })
    }
}

fn require(field: &str, value: impl std::fmt::Display, holds: bool, range: &str) -> Result<(), Failure> {
    if holds { Ok(()) } else { Err(Failure::invalid(field, format!("{field} must be {range}, but it is {value}"))) }
}

fn known_tokens(field: &str, mut ids: impl Iterator<Item = TokenId>, vocab_size: u32) -> Result<(), Failure> {
    match ids.find(|&id| id >= vocab_size) {
        Some(id) => Err(Failure::invalid(
            field,
            format!("{field} has token id {id}, but the vocabulary has {vocab_size} tokens"),
        )),
        None => Ok(()),
    }
}
