//! Tenants' limits, and the ledger in which a worker counts what each has used of them.
//!
//! Each limit is a leaky bucket that holds a minute's worth. A request is let in if it fits, and its output is added as it
//! comes, so a bucket can overflow. The tenant then waits until it has drained.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::rendezvous::rendezvous_rank;

/// A tenant's limits. The default is none.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TenantLimits {
    /// Requests that generate.
    pub requests_per_minute: Option<u64>,
    /// Tokens of prompts and of answers.
    pub tokens_per_minute: Option<u64>,
    /// Its part of each cache tier that is full, as a fraction.
    pub cache_share: Option<f32>,
}

/// What a bucket counts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Unit {
    Requests,
    Tokens,
}

const UNITS: [Unit; 2] = [Unit::Requests, Unit::Tokens];

/// A change to one tenant's buckets. It carries the limits, so a worker needs no tenants file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Charge {
    /// A hash of the tenant's name.
    tenant: String,
    /// By [`Unit`]: the amount, which is negative for a refund, and the limit a minute.
    amounts: [(i64, Option<u64>); 2],
    /// Whether it is refused if it does not fit.
    is_conditional: bool,
}

impl Charge {
    pub(crate) fn new(name: &str, limits: &TenantLimits, requests: i64, tokens: i64, is_conditional: bool) -> Self {
        let amounts = [(requests, limits.requests_per_minute), (tokens, limits.tokens_per_minute)];
        Self { tenant: blake3::hash(name.as_bytes()).to_string(), amounts, is_conditional }
    }

    /// The charge that undoes this one.
    pub fn refund(&self) -> Self {
        let amounts = self.amounts.map(|(amount, limit)| (-amount, limit));
        Self { tenant: self.tenant.clone(), amounts, is_conditional: false }
    }

    /// The rank of the worker at `url` among those that may keep this tenant's buckets.
    pub fn rank(&self, url: &str) -> [u8; 32] {
        rendezvous_rank(&self.tenant, url)
    }
}

/// Why a [`Charge`] was refused.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct OverLimit {
    pub(crate) unit: Unit,
    /// How long it is until the charge would fit.
    pub(crate) wait: Duration,
}

/// Each tenant's buckets, and when they were last drained.
#[derive(Default)]
pub(crate) struct RateLedger(Mutex<HashMap<String, ([f64; 2], Instant)>>);

impl RateLedger {
    pub fn charge(&self, charge: &Charge, now: Instant) -> Result<(), OverLimit> {
        let mut tenants = self.0.lock().expect("nothing panics under this lock");
        let (levels, drained_at) = tenants.entry(charge.tenant.clone()).or_insert(([0.0; 2], now));
        let minutes = now.saturating_duration_since(*drained_at).as_secs_f64() / 60.0;
        let (mut after, mut refusal) = ([0.0; 2], None::<OverLimit>);
        for (index, (amount, limit)) in charge.amounts.into_iter().enumerate() {
            let Some(limit) = limit.map(|limit| limit.max(1) as f64) else { continue };
            after[index] = ((levels[index] - minutes * limit).max(0.0) + amount as f64).max(0.0);
            let wait = Duration::try_from_secs_f64((after[index] / limit - 1.0) * 60.0).unwrap_or_default();
            if charge.is_conditional && wait > refusal.map_or(Duration::ZERO, |longest| longest.wait) {
                refusal = Some(OverLimit { unit: UNITS[index], wait });
            }
        }
        if refusal.is_none() {
            (*levels, *drained_at) = (after, now.max(*drained_at));
        }
        refusal.map_or(Ok(()), Err)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMITS: TenantLimits =
        TenantLimits { requests_per_minute: Some(2), tokens_per_minute: Some(600), cache_share: None };

    #[test]
    fn a_refusal_costs_nothing_and_says_when_the_request_will_fit() {
        let (ledger, start) = (RateLedger::default(), Instant::now());
        let ask = |name, tokens, seconds| {
            let asked =
                ledger.charge(&Charge::new(name, &LIMITS, 1, tokens, true), start + Duration::from_secs(seconds));
            asked.err().map(|OverLimit { unit, wait }| (unit, wait.as_secs_f64().round()))
        };
        assert_eq!([ask("a", 500, 0), ask("a", 200, 0), ask("b", 600, 0)], [None, Some((Unit::Tokens, 10.0)), None]);
        assert_eq!([ask("a", 200, 10), ask("a", 0, 10), ask("a", 0, 31)], [None, Some((Unit::Requests, 20.0)), None]);
        // An idle hour saves up no more than a minute's worth.
        assert_eq!([ask("a", 600, 3600), ask("a", 10, 3600)], [None, Some((Unit::Tokens, 1.0))]);
    }

    #[test]
    fn output_past_the_limit_is_a_debt_and_a_refund_is_no_credit() {
        let (ledger, now) = (RateLedger::default(), Instant::now());
        let charge = |tokens, is_conditional| ledger.charge(&Charge::new("a", &LIMITS, 0, tokens, is_conditional), now);
        assert!(charge(-900, false).is_ok() && charge(1800, false).is_ok());
        assert_eq!(charge(0, true).unwrap_err().wait, Duration::from_secs(120));
    }
}
