//! Checks a batch before a back end plans it. Kernels trust their plan: a stray address, or a page with two writers, would
//! spoil every request on the device.

use baton_hicache::{PageId, PerGroup, Retention};
use baton_request::{MAX_ASKED_TOKENS, TokenId};

use crate::{Batch, Chunk, Input, NextToken, SamplingParams};

/// What a batch must fit.
#[derive(Clone, Debug)]
pub struct Limits {
    /// Tokens in a batch.
    pub max_rows: usize,
    /// Tokens in a sequence.
    pub max_context: usize,
    /// Logits in a row.
    pub vocab: usize,
    /// One for each cache group.
    pub pools: PerGroup<PoolSize>,
    /// How many of the previous step's sampled tokens this rank knows.
    pub last_sampled: usize,
}

/// The size of one cache group's arena.
#[derive(Clone, Copy, Debug)]
pub struct PoolSize {
    /// Pages in the arena, the scratch page included.
    pub pages: usize,
    /// Tokens in a page.
    pub page_tokens: usize,
    /// Which pages of a table a chunk reads and writes.
    pub retention: Retention,
}

fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise()) }
}

impl Batch {
    /// Checks that the batch stays within `limits`, and that each page which it writes has one user. An error says what
    /// is wrong. Deferred sampling parameters are checked by [`wait_for_params`](Self::wait_for_params).
    pub fn validate(&self, limits: &Limits) -> Result<(), String> {
        require(self.rows() <= limits.max_rows, || format!("{} rows are more than {}", self.rows(), limits.max_rows))?;
        self.chunks.iter().try_for_each(|chunk| chunk.validate(limits))?;
        let has_groups = self.trailer_writes.iter().all(|write| write.pages.len() == limits.pools.len());
        require(has_groups, || "a trailer write lacks a cache group".to_owned())?;
        limits.pools.iter().enumerate().try_for_each(|(group, &pool)| {
            self.validate_tables(group, pool)?;
            self.validate_trailer_writes(group, pool)
        })
    }

    /// Blocks until the deferred sampling parameters have arrived, and checks them against a vocabulary of this size.
    pub fn wait_for_params(&self, vocab: usize) -> Result<(), String> {
        self.deferred_params().try_for_each(|deferred| check_params(deferred.wait(), vocab))
    }

    fn validate_tables(&self, group: usize, pool: PoolSize) -> Result<(), String> {
        let (mut written, mut read) = (PageSet::new(pool), Vec::with_capacity(self.chunks.len()));
        for chunk in &self.chunks {
            let (table, end) = (&chunk.pages[group], chunk.start as usize + chunk.rows());
            require(table.len() * pool.page_tokens >= end, || {
                format!("{} pages cannot hold {end} tokens", table.len())
            })?;
            table.iter().max().into_iter().try_for_each(|&page| check_page(page, pool))?;
            let is_state = pool.retention == Retention::Snapshot;
            let end = if is_state { chunk.start as usize + chunk.kept_rows() } else { end };
            let (before, own) =
                table[..end.div_ceil(pool.page_tokens)].split_at(chunk.start as usize / pool.page_tokens);
            let before = if is_state { chunk.earlier_state(table, pool.page_tokens)? } else { before };
            (own.iter().filter(|page| page.is_real() || !is_state))
                .try_for_each(|&page| require(written.insert(page), || format!("page {} is written twice", page.0)))?;
            read.push(before);
        }
        let shared = read.into_iter().flatten().find(|&&page| page.is_real() && written.contains(page));
        shared.map_or(Ok(()), |page| Err(format!("page {} is read by one chunk and written by another", page.0)))
    }

    fn validate_trailer_writes(&self, group: usize, pool: PoolSize) -> Result<(), String> {
        let mut finished = PageSet::new(pool);
        self.trailer_writes.iter().try_for_each(|write| {
            let page = write.pages[group];
            require(write.rows as usize <= pool.page_tokens, || format!("a trailer write has {} rows", write.rows))?;
            check_page(page, pool)?;
            require(!page.is_real() || finished.insert(page), || format!("page {} has two trailer writes", page.0))
        })
    }
}

impl Chunk {
    /// Checks that a `table` of recurrent states has those that the chunk starts from and ends with. Gives the one that it
    /// starts from, unless it updates that in place.
    fn earlier_state<'a>(&self, table: &'a [PageId], page_tokens: usize) -> Result<&'a [PageId], String> {
        let start = self.start as usize;
        for position in [start, start + self.kept_rows()].into_iter().filter_map(|end| end.checked_sub(1)) {
            require(table[position / page_tokens].is_real(), || {
                format!("the state at position {position} has no page")
            })?;
        }
        Ok(&table[start.saturating_sub(1) / page_tokens..start / page_tokens])
    }

    fn validate(&self, limits: &Limits) -> Result<(), String> {
        match self.input {
            Input::Speculative { draft_len, .. } if draft_len as usize > self.rows() => {
                Err(format!("a chunk of {} tokens has a draft of {draft_len}", self.rows()))
            }
            Input::Known(ref tokens) | Input::Speculative { ref tokens, .. } => {
                tokens.iter().try_for_each(|&token| check_token(token, limits.vocab))
            }
            Input::SampledBy { index } => {
                require((index as usize) < limits.last_sampled, || format!("the last step has no token {index}"))
            }
        }?;
        let (start, end) = (self.start as usize, self.start as usize + self.rows());
        require(start < end && end <= limits.max_context, || format!("a chunk has the positions {start}..{end}"))?;
        require(self.pages.len() == limits.pools.len(), || "a chunk lacks a cache group".to_owned())?;
        require(self.logits_requests.is_sorted_by(|a, b| a.row < b.row), || {
            "logits requests are out of order".to_owned()
        })?;
        self.logits_requests.iter().try_for_each(|request| {
            require((request.row as usize) < self.rows(), || {
                format!("a chunk has no row {} for a logits request", request.row)
            })?;
            let asked = request.token_ids.as_deref().unwrap_or_default();
            require(asked.len() <= MAX_ASKED_TOKENS, || format!("a logits request asks for {} tokens", asked.len()))?;
            asked.iter().try_for_each(|&token| check_token(token, limits.vocab))?;
            match &request.next_token {
                NextToken::Given(token) => check_token(*token, limits.vocab),
                NextToken::Sampled(params) => check_params(params, limits.vocab),
                NextToken::Deferred(_) => Ok(()),
            }
        })
    }
}

fn check_params(params: &SamplingParams, vocab: usize) -> Result<(), String> {
    let fits = params.adjustments.iter().all(|adjustment| (adjustment.token as usize) < vocab)
        && params.allowed.as_ref().is_none_or(|words| words.len() == vocab.div_ceil(32));
    require(fits, || format!("sampling parameters are outside a vocabulary of {vocab}"))
}

fn check_token(token: TokenId, vocab: usize) -> Result<(), String> {
    require((token as usize) < vocab, || format!("token {token} is outside a vocabulary of {vocab}"))
}

fn check_page(page: PageId, pool: PoolSize) -> Result<(), String> {
    require(page.index() < pool.pages, || format!("page {} is outside a pool of {}", page.0, pool.pages))
}

/// A bit for each page of a pool.
struct PageSet(Vec<u64>);

impl PageSet {
    fn new(pool: PoolSize) -> Self {
        Self(vec![0; pool.pages.div_ceil(64)])
    }

    fn contains(&self, page: PageId) -> bool {
        self.0[page.index() / 64] >> (page.index() % 64) & 1 == 1
    }

    /// Says whether the page is new.
    fn insert(&mut self, page: PageId) -> bool {
        let is_new = !self.contains(page);
        self.0[page.index() / 64] |= 1 << (page.index() % 64);
        is_new
    }
}

#[cfg(test)]
mod tests {
    use baton_hicache::Tag;

    use super::*;
    use crate::{DeferredParams, LogitAdjustment, LogitsRequest, LogitsRequests, TrailerWrite};

    fn limits() -> Limits {
        let pools = [PoolSize { pages: 100, page_tokens: 4, retention: Retention::Full }].into_iter().collect();
        Limits { max_rows: 16, max_context: 16, vocab: 10, pools, last_sampled: 0 }
    }

    fn chunk(start: u32, rows: usize, pages: &[u32]) -> Chunk {
        let pages = PerGroup::from_iter([pages.iter().copied().map(PageId).collect()]).into();
        Chunk {
            start,
            input: Input::Known(vec![1; rows]),
            pages,
            logits_requests: LogitsRequests::new(),
            adapter: None,
        }
    }

    fn write(page: u32, rows: u32) -> TrailerWrite {
        TrailerWrite { pages: [PageId(page)].into_iter().collect(), rows, tag: Tag([0; 16]) }
    }

    #[test]
    fn a_page_that_is_written_has_one_user() {
        let verdict = |chunks: &[Chunk], trailer_writes: &[TrailerWrite]| {
            Batch { chunks: chunks.to_vec(), trailer_writes: trailer_writes.to_vec(), weights: Default::default() }
                .validate(&limits())
                .err()
                .unwrap_or_default()
        };
        let first = chunk(4, 5, &[1, 2, 70]);
        let sharing = [first.clone(), chunk(8, 1, &[1, 0, 4, 2])];
        assert_eq!(verdict(&sharing, &[write(2, 4), write(0, 4), write(0, 4)]), "");
        assert_eq!(verdict(&[first.clone(), chunk(7, 1, &[1, 70])], &[]), "page 70 is written twice");
        assert_eq!(verdict(&[chunk(0, 8, &[3, 3])], &[]), "page 3 is written twice");
        let reader = chunk(4, 1, &[2, 5]);
        assert_eq!(verdict(&[reader, first], &[]), "page 2 is read by one chunk and written by another");
        assert_eq!(verdict(&[], &[write(2, 4), write(2, 3)]), "page 2 has two trailer writes");
        assert_eq!(verdict(&[], &[write(2, 5)]), "a trailer write has 5 rows");
        assert_eq!(verdict(&[], &[write(100, 4)]), "page 100 is outside a pool of 100");
    }

    #[test]
    fn a_chunk_needs_the_states_that_it_starts_from_and_ends_with_and_no_other() {
        let mut limits = limits();
        limits.pools[0].retention = Retention::Snapshot;
        let verdict = |chunks: &[Chunk]| {
            Batch { chunks: chunks.to_vec(), trailer_writes: Vec::new(), weights: Default::default() }
                .validate(&limits)
                .err()
                .unwrap_or_default()
        };
        assert_eq!(verdict(&[chunk(0, 9, &[0, 0, 1]), chunk(4, 5, &[2, 0, 3]), chunk(4, 1, &[2, 4])]), "");
        // Neither reads the entry before its live state.
        assert_eq!(verdict(&[chunk(5, 4, &[0, 1, 2]), chunk(6, 1, &[2, 3])]), "");
        assert_eq!(verdict(&[chunk(0, 5, &[1, 0])]), "the state at position 4 has no page");
        assert_eq!(verdict(&[chunk(4, 1, &[0, 1])]), "the state at position 3 has no page");
        assert_eq!(verdict(&[chunk(6, 3, &[1, 0, 2])]), "the state at position 5 has no page");
        assert_eq!(verdict(&[chunk(1, 1, &[1]), chunk(1, 4, &[1, 2])]), "page 1 is written twice");
        let drafting = |draft_len| Chunk {
            input: Input::Speculative { tokens: vec![1; 6], draft_len },
            ..chunk(3, 6, &[1, 0, 0])
        };
        assert_eq!(verdict(&[drafting(5)]), "");
        assert_eq!(verdict(&[drafting(4)]), "the state at position 4 has no page");
        assert_eq!(verdict(&[drafting(7)]), "a chunk of 6 tokens has a draft of 7");
        let reader = chunk(4, 1, &[1, 3]);
        assert_eq!(verdict(&[chunk(0, 5, &[1, 2]), reader]), "page 1 is read by one chunk and written by another");
    }

    #[test]
    fn asked_tokens_are_bounded_and_in_the_vocabulary() {
        let verdict = |ids: Vec<TokenId>| {
            let token_ids = Some(ids.into());
            let request = LogitsRequest { row: 0, next_token: NextToken::Given(0), logprobs: Some(0), token_ids };
            let chunks = vec![Chunk { logits_requests: [request].into(), ..chunk(0, 1, &[1]) }];
            Batch { chunks, ..Batch::default() }.validate(&limits()).err().unwrap_or_default()
        };
        assert_eq!(verdict(vec![9; MAX_ASKED_TOKENS]), "");
        assert_eq!(verdict(vec![9; MAX_ASKED_TOKENS + 1]), "a logits request asks for 1025 tokens");
        assert_eq!(verdict(vec![0, 10]), "token 10 is outside a vocabulary of 10");
    }

    #[test]
    fn deferred_params_are_checked_when_they_have_arrived() {
        let deferred = DeferredParams::default();
        let request = LogitsRequest {
            row: 0,
            next_token: NextToken::Deferred(deferred.clone()),
            logprobs: None,
            token_ids: None,
        };
        let batch = Batch {
            chunks: vec![Chunk { logits_requests: [request].into(), ..chunk(0, 1, &[1]) }],
            trailer_writes: Vec::new(),
            weights: Default::default(),
        };
        assert_eq!(batch.validate(&limits()), Ok(()));
        deferred.set(SamplingParams {
            adjustments: vec![LogitAdjustment { token: 10, penalty: 1.0, add: 1.0 }],
            ..SamplingParams::GREEDY
        });
        assert_eq!(batch.wait_for_params(11), Ok(()));
        assert_eq!(batch.wait_for_params(10), Err("sampling parameters are outside a vocabulary of 10".into()));
    }
}
