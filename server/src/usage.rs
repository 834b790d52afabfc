//! What each tenant uses through this process: the meter that charges it against the tenant's limits, and its metrics.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use axum::http::StatusCode;
use baton_request::Failure;
use tokio::runtime::Handle;

use crate::error::ApiError;
use crate::frontend::Frontend;
use crate::limits::Unit;
use crate::tenants::Caller;
use crate::{Charge, OverLimit, TenantLimits, Tenants};

/// Output is charged whenever a request has made this many tokens, and at its end.
const OUTPUT_BATCH: u64 = 256;
/// A tenant gets no more of `--max-concurrent-requests` once it holds this many times what is left for the others.
const MAX_HELD_TO_FREE: u64 = 7;

#[derive(Default)]
struct Account {
    name: Arc<str>,
    limits: TenantLimits,
    requests: AtomicU64,
    limited_requests: AtomicU64,
    prompt_tokens: AtomicU64,
    cached_tokens: AtomicU64,
    output_tokens: AtomicU64,
    choices_in_progress: AtomicU64,
}

impl Account {
    fn metrics(&self) -> [(&'static str, &AtomicU64); 6] {
        [
            ("requests_total", &self.requests),
            ("limited_requests_total", &self.limited_requests),
            ("prompt_tokens_total", &self.prompt_tokens),
            ("cached_tokens_total", &self.cached_tokens),
            ("output_tokens_total", &self.output_tokens),
            ("choices_in_progress", &self.choices_in_progress),
        ]
    }

    /// The charge for so much, if the tenant has a limit on any of it.
    fn charge(&self, requests: i64, tokens: i64, is_conditional: bool) -> Option<Charge> {
        let TenantLimits { requests_per_minute, tokens_per_minute, .. } = self.limits;
        let counts = requests != 0 && requests_per_minute.is_some() || tokens != 0 && tokens_per_minute.is_some();
        counts.then(|| Charge::new(&self.name, &self.limits, requests, tokens, is_conditional))
    }

    fn refusal(&self, OverLimit { unit, wait }: OverLimit) -> ApiError {
        let (limit, unit) = match unit {
            Unit::Requests => (self.limits.requests_per_minute, "requests"),
            Unit::Tokens => (self.limits.tokens_per_minute, "tokens"),
        };
        let (limit, seconds) = (limit.unwrap_or_default(), wait.as_secs_f64().ceil() as u64);
        let message = format!("your limit of {limit} {unit} a minute has been reached; try again in {seconds} s");
        ApiError::new(StatusCode::TOO_MANY_REQUESTS, message).with_code("rate_limit_exceeded").retry_after(seconds)
    }
}

/// Every tenant's account.
pub(crate) struct Accounts(BTreeMap<Arc<str>, Arc<Account>>);

impl Accounts {
    pub fn new(tenants: Option<&Tenants>) -> Self {
        let open = |(name, &limits): (&Arc<str>, _)| {
            (Arc::clone(name), Arc::new(Account { name: Arc::clone(name), limits, ..Account::default() }))
        };
        Self(tenants.into_iter().flat_map(Tenants::limits).map(open).collect())
    }

    /// The metrics of the tenants that `caller` may see, as Prometheus text. No name needs an escape.
    pub fn render(&self, caller: &Caller) -> String {
        let is_seen = |account: &&Arc<Account>| caller.owns(&Caller::Tenant(Arc::clone(&account.name)));
        let mut families = BTreeMap::<_, String>::new();
        for account in self.0.values().filter(is_seen) {
            for (metric, value) in account.metrics() {
                let (family, name) = (families.entry(metric).or_default(), &account.name);
                let _ = writeln!(family, "baton_tenant_{metric}{{tenant=\"{name}\"}} {}", value.load(Relaxed));
            }
        }
        let kind = |metric: &str| if metric.ends_with("_total") { "counter" } else { "gauge" };
        families
            .iter()
            .map(|(metric, lines)| format!("# TYPE baton_tenant_{metric} {}\n{lines}", kind(metric)))
            .collect()
    }
}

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
