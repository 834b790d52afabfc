//! Charges one request against its tenant's limits, and counts it in that tenant's usage.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use baton_request::Failure;
use tokio::runtime::Handle;

use crate::error::ApiError;
use crate::frontend::Frontend;
use crate::tenants::Caller;
use crate::usage::{Account, Accounts};

/// Output is charged whenever a request has made this many tokens, and at its end.
const OUTPUT_BATCH: u64 = 256;
/// A tenant gets no more of `--max-concurrent-requests` once it holds this many times what is left for the others.
const MAX_HELD_TO_FREE: u64 = 7;

/// One request of a tenant. Its prompts are paid for in advance, and are refunded if the server fails them.
pub(crate) struct Meter {
    frontend: Arc<Frontend>,
    runtime: Handle,
    account: Arc<Account>,
    choices: u64,
    /// Tokens that have been used and not charged. It is negative while prompts wait.
    balance: i64,
    /// The tokens of its prompts that no worker has finished.
    awaited: u64,
}

impl Meter {
    /// Lets a request in, if its tenant's limits allow. A client that belongs to no tenant has no meter.
    pub async fn open(
        frontend: &Arc<Frontend>,
        caller: &Caller,
        prompt_tokens: u64,
        choices: u64,
    ) -> Result<Option<Self>, ApiError> {
        let Caller::Tenant(name) = caller else { return Ok(None) };
        let Accounts(accounts) = &frontend.accounts;
        let account = Arc::clone(&accounts[name]);
        if let Some(limit) = account.limits.tokens_per_minute.filter(|&limit| prompt_tokens > limit) {
            let message = format!("the request has {prompt_tokens} prompt tokens, but your limit is {limit} a minute");
            return Err(Failure::invalid("", message).into());
        }
        // It is judged by its last choice.
        let held = account.choices_in_progress.fetch_add(choices, Relaxed) + choices - 1;
        let free = (frontend.free_permits() as u64).saturating_sub(choices - 1);
        let mut meter = Self {
            frontend: Arc::clone(frontend),
            runtime: Handle::current(),
            account,
            choices,
            balance: 0,
            awaited: 0,
        };
        let refusal = if accounts.len() > 1 && held > MAX_HELD_TO_FREE * free {
            Some(Failure::Overloaded("the rest of --max-concurrent-requests is kept for other tenants".into()).into())
        } else if let Some(charge) = meter.account.charge(1, prompt_tokens as i64, true) {
            frontend.charge(&charge).await.err().map(|over| meter.account.refusal(over))
        } else {
            None
        };
        if let Some(refusal) = refusal {
            meter.account.limited_requests.fetch_add(1, Relaxed);
            return Err(refusal);
        }
        meter.account.requests.fetch_add(1, Relaxed);
        (meter.balance, meter.awaited) = (-(prompt_tokens as i64), prompt_tokens);
        Ok(Some(meter))
    }

    pub fn cache_share(&self) -> Option<f32> {
        self.account.limits.cache_share
    }

    pub fn count_prompt(&mut self, tokens: u64, cached: u64) {
        self.account.prompt_tokens.fetch_add(tokens, Relaxed);
        self.account.cached_tokens.fetch_add(cached, Relaxed);
        self.balance += tokens as i64;
        self.awaited -= tokens;
    }

    /// Counts the prompts that the client did not wait for, since workers may have computed nearly all of them.
    pub fn count_abandoned(&mut self) {
        self.count_prompt(self.awaited, 0);
    }

    pub fn count_token(&mut self) {
        self.account.output_tokens.fetch_add(1, Relaxed);
        self.balance += 1;
        if self.balance >= OUTPUT_BATCH as i64 {
            self.settle();
        }
    }

    fn settle(&mut self) {
        if let Some(charge) = self.account.charge(0, std::mem::take(&mut self.balance), false) {
            let frontend = Arc::clone(&self.frontend);
            self.runtime.spawn(async move { frontend.charge(&charge).await });
        }
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.account.choices_in_progress.fetch_sub(self.choices, Relaxed);
        self.settle();
    }
}
