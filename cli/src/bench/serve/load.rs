//! The requests of each kind of load.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use anyhow::ensure;
use clap::ValueEnum;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::{positive, trace};

const DEFAULT_REQUESTS: usize = 64;
const DEFAULT_PREFIX_TOKENS: usize = 512;
const DEFAULT_GROUPS: usize = 8;
const DEFAULT_TURNS: u16 = 4;
const MAX_PROMPT_TOKENS: usize = 1 << 24;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Kind {
    /// Prompts that share nothing
    Random,
    /// Each prompt starts with one of a few prefixes
    SharedPrefix,
    /// Conversations: each prompt repeats its history, and waits for the turn before it
    MultiTurn,
}

#[derive(clap::Args)]
#[group(id = "load_flags")]
pub struct Flags {
    /// What the prompts share
    #[arg(long, value_enum, default_value = "random")]
    load: Kind,
    /// Replay a Mooncake trace: lines of JSON with timestamp, input_length, output_length and hash_ids
    #[arg(long, value_name = "FILE", conflicts_with_all = ["load", "input_tokens", "output_tokens", "prefix_tokens", "groups", "warm_up"])]
    trace: Option<PathBuf>,
    /// How many to send [default: 64, or the whole trace]
    #[arg(long, value_name = "N", value_parser = positive())]
    requests: Option<usize>,
    /// New tokens in each prompt
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = positive())]
    input_tokens: usize,
    /// Tokens in each answer
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = positive())]
    output_tokens: usize,
    /// Tokens in a shared prefix, or in a conversation before its first turn [default: 512]
    #[arg(long, value_name = "N")]
    prefix_tokens: Option<u32>,
    /// How many prefixes or conversations there are [default: 8]
    #[arg(long, value_name = "N", value_parser = positive())]
    groups: Option<usize>,
    /// Turns in a conversation, which then begins again from its prefix [default: 4]
    #[arg(long, value_name = "N", conflicts_with = "trace", value_parser = clap::value_parser!(u16).range(1..=1000))]
    turns: Option<u16>,
    /// First send each prefix once, or one random request, unmeasured. Not for a trace
    #[arg(long)]
    warm_up: bool,
    /// Tokens for each of a trace's 512-token blocks. Answers shrink alike [default: 512]
    #[arg(long, value_name = "N", requires = "trace", value_parser = positive())]
    pub block_tokens: Option<usize>,
    /// The ids that prompts are made of, which must be in the model's vocabulary
    #[arg(long, value_name = "LOW-HIGH", default_value = "1000-29999", value_parser = parse_ids)]
    token_ids: RangeInclusive<u32>,
}

fn parse_ids(text: &str) -> Result<RangeInclusive<u32>, &'static str> {
    let ids = text.split_once('-').and_then(|(low, high)| Some(low.parse().ok()?..=high.parse().ok()?));
    ids.filter(|ids| ids.start() < ids.end()).ok_or("expected two rising ids, such as 1000-29999")
}

/// A run of tokens, kept as its seed so that a long trace takes little memory. A shorter one is a prefix of a longer.
#[derive(Clone, Copy)]
struct Piece {
    seed: u64,
    len: usize,
}

pub struct Request {
    pieces: Vec<Piece>,
    token_ids: RangeInclusive<u32>,
    pub output_tokens: usize,
    /// Requests of one conversation never overlap.
    pub conversation: Option<usize>,
    /// For a trace: the time since its first request.
    pub seconds: f64,
}

impl Request {
    pub fn prompt(&self) -> Vec<u32> {
        let tokens = |piece: &Piece| {
            let mut rng = SmallRng::seed_from_u64(piece.seed);
            (0..piece.len).map(move |_| rng.random_range(self.token_ids.clone()))
        };
        self.pieces.iter().flat_map(tokens).collect()
    }
}

pub struct Workload<'a> {
    flags: &'a Flags,
    trace: Option<Vec<trace::Entry>>,
    pub seed: u64,
}

impl<'a> Workload<'a> {
    pub fn new(flags: &'a Flags, seed: u64) -> anyhow::Result<Self> {
        ensure!(
            flags.load != Kind::Random || (flags.prefix_tokens.is_none() && flags.groups.is_none()),
            "--prefix-tokens and --groups need --load shared-prefix or --load multi-turn"
        );
        ensure!(flags.load == Kind::MultiTurn || flags.turns.is_none(), "--turns needs --load multi-turn");
        let trace = flags.trace.as_ref().map(|path| trace::read(path, flags.requests)).transpose()?;
        let load = Self { flags, trace, seed };
        let longest = match &load.trace {
            Some(entries) => entries.iter().map(|entry| load.scaled(entry.input_length)).max().unwrap_or(0),
            None => load.prefix_tokens() + load.turns() * (flags.input_tokens + flags.output_tokens),
        };
        ensure!(longest <= MAX_PROMPT_TOKENS, "a request would have {longest} tokens; the most is {MAX_PROMPT_TOKENS}");
        Ok(load)
    }

    pub fn is_trace(&self) -> bool {
        self.trace.is_some()
    }

    /// The number of conversations, if the load has them. Each has at most one request in flight.
    pub fn conversations(&self) -> Option<usize> {
        (self.flags.load == Kind::MultiTurn).then(|| self.groups())
    }

    pub fn name(&self) -> String {
        let kind = self.flags.load.to_possible_value().expect("no kind is hidden");
        if self.is_trace() { "trace" } else { kind.get_name() }.to_owned()
    }

    pub fn warm_up(&self) -> Vec<Request> {
        let prompts = match self.prefix_tokens() {
            _ if !self.flags.warm_up => Vec::new(),
            0 => vec![Piece { seed: mix(self.seed, u64::MAX), len: self.flags.input_tokens }],
            _ => self.prefixes(0),
        };
        // A server may leave a prompt's last token out of its cache, so one more follows.
        let longer = |piece: Piece| Piece { len: piece.len + 1, ..piece };
        prompts.into_iter().map(|piece| self.request(vec![longer(piece)], 1)).collect()
    }

    /// The requests of one trial. Trials share no tokens, except for prefixes that were warmed up.
    pub fn requests(&self, trial: u64, at_least: usize) -> Vec<Request> {
        let salt = mix(self.seed, 2 * trial);
        if let Some(entries) = &self.trace {
            return entries.iter().map(|entry| self.replay(entry, salt)).collect();
        }
        let (Flags { load, input_tokens, output_tokens, .. }, mut tokens) = (self.flags, SmallRng::seed_from_u64(salt));
        let mut fresh = |len| Piece { seed: tokens.random(), len };
        let mut histories: Vec<_> = self.prefixes(trial).into_iter().map(|prefix| vec![prefix]).collect();
        let request = |group: usize| {
            let history = &mut histories[group];
            history.push(fresh(*input_tokens));
            let request = self.request(history.clone(), *output_tokens);
            // OpenAI's API does not give an answer's ids, so other tokens stand in for it.
            history.push(fresh(*output_tokens));
            if history.len() > 2 * self.turns() {
                history.truncate(1);
            }
            Request { conversation: (*load == Kind::MultiTurn).then_some(group), ..request }
        };
        // Groups are chosen at random, because taking them in turn is the worst case of an LRU cache.
        let mut order = SmallRng::seed_from_u64(self.seed);
        (0..self.count().max(at_least)).map(|_| order.random_range(0..self.groups())).map(request).collect()
    }

    fn prefixes(&self, trial: u64) -> Vec<Piece> {
        let salt = mix(self.seed, if self.flags.warm_up { 1 } else { 2 * trial + 1 });
        (0..self.groups() as u64).map(|group| Piece { seed: mix(salt, group), len: self.prefix_tokens() }).collect()
    }

    fn replay(&self, entry: &trace::Entry, salt: u64) -> Request {
        let mut left = self.scaled(entry.input_length);
        let block = |&id: &u64| {
            let len = left.min(self.block_tokens());
            left -= len;
            Piece { seed: mix(salt, id), len }
        };
        let request = self.request(entry.hash_ids.iter().map(block).collect(), self.scaled(entry.output_length));
        Request { seconds: entry.timestamp / 1e3, ..request }
    }

    fn block_tokens(&self) -> usize {
        self.flags.block_tokens.unwrap_or(trace::BLOCK_TOKENS)
    }

    fn scaled(&self, trace_tokens: u32) -> usize {
        (trace_tokens as usize * self.block_tokens()).div_ceil(trace::BLOCK_TOKENS).max(1)
    }

    fn request(&self, pieces: Vec<Piece>, output_tokens: usize) -> Request {
        Request { pieces, token_ids: self.flags.token_ids.clone(), output_tokens, conversation: None, seconds: 0.0 }
    }

    fn count(&self) -> usize {
        self.flags.requests.unwrap_or(DEFAULT_REQUESTS)
    }

    fn groups(&self) -> usize {
        self.flags.groups.unwrap_or(DEFAULT_GROUPS)
    }

    fn turns(&self) -> usize {
        if self.flags.load == Kind::MultiTurn { self.flags.turns.unwrap_or(DEFAULT_TURNS).into() } else { 1 }
    }

    fn prefix_tokens(&self) -> usize {
        let default = if self.flags.load == Kind::Random { 0 } else { DEFAULT_PREFIX_TOKENS };
        self.flags.prefix_tokens.map_or(default, |tokens| tokens as usize)
    }
}

/// A seed for the `index`th thing under `seed`.
fn mix(seed: u64, index: u64) -> u64 {
    SmallRng::seed_from_u64(SmallRng::seed_from_u64(seed).random::<u64>() ^ index).random()
}
