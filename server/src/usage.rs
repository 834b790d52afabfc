//! What each tenant uses through this process: its limits and its metrics.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use axum::http::StatusCode;

use crate::error::ApiError;
use crate::limits::Unit;
use crate::tenants::Caller;
use crate::{Charge, OverLimit, TenantLimits, Tenants};

#[derive(Default)]
pub(crate) struct Account {
    name: Arc<str>,
    pub limits: TenantLimits,
    pub requests: AtomicU64,
    pub limited_requests: AtomicU64,
    pub prompt_tokens: AtomicU64,
    pub cached_tokens: AtomicU64,
    pub output_tokens: AtomicU64,
    pub choices_in_progress: AtomicU64,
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
    pub fn charge(&self, requests: i64, tokens: i64, is_conditional: bool) -> Option<Charge> {
        let TenantLimits { requests_per_minute, tokens_per_minute, .. } = self.limits;
        let counts = requests != 0 && requests_per_minute.is_some() || tokens != 0 && tokens_per_minute.is_some();
        counts.then(|| Charge::new(&self.name, &self.limits, requests, tokens, is_conditional))
    }

    pub fn refusal(&self, OverLimit { unit, wait }: OverLimit) -> ApiError {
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
pub(crate) struct Accounts(pub BTreeMap<Arc<str>, Arc<Account>>);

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
