//! Builds a request's timeline. Workers report only durations, so no two clocks are compared.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use baton_request::{LowerTier, Phase};

use super::{HandoffDecision, RequestRecord, Stage};

/// The most hops that are kept for one request.
const MAX_HOPS: usize = 32;

/// The workers that a router has sent a request to. Clones share one list. On a worker it stays empty.
#[derive(Clone, Default)]
pub struct RouteHistory(Arc<Mutex<Vec<(Instant, Hop)>>>);

/// One decode worker's acceptance of a request.
#[derive(Clone)]
pub struct Hop {
    /// The decode worker's URL.
    pub decode: String,
    /// The URL of the prefill worker that it was told to use.
    pub prefill: Option<String>,
    /// Why it was or was not told to use one, if there was one to use.
    pub decision: Option<HandoffDecision>,
    /// Why the request left the worker before, if there was one.
    pub cause: Option<String>,
}

impl RouteHistory {
    /// Records a hop that has just happened.
    pub fn add(&self, hop: Hop) {
        let mut hops = self.0.lock().expect("nothing panics under this lock");
        hops.truncate(MAX_HOPS - 1);
        hops.push((Instant::now(), hop));
    }

    /// The decision for the hop that gave the first token, or for the latest hop if no token has come.
    pub(super) fn decision_before(&self, first_token: Option<Instant>) -> Option<HandoffDecision> {
        let hops = self.0.lock().expect("nothing panics under this lock");
        hops.iter().rfind(|&&(at, _)| first_token.is_none_or(|first| at <= first))?.1.decision
    }
}

/// Where a stage begins, and its name, place, worker and description. It lasts until the next begins.
struct StageStart(Instant, &'static str, &'static str, Option<String>, String);

pub(super) fn of(record: &RequestRecord) -> Vec<Stage> {
    let hops = record.route_history.0.lock().expect("nothing panics under this lock");
    let first_token = record.started.as_ref().map(|&(at, _)| at);
    let (before, after) = hops.split_at(hops.partition_point(|&(at, _)| first_token.is_none_or(|first| at <= first)));
    let on_decode = |at, name, hop: &Hop, what: &str| {
        let what = hop.cause.as_ref().map_or(what.to_owned(), |cause| format!("{what}, after {cause}"));
        StageStart(at, name, "decode", Some(hop.decode.clone()), what)
    };
    let frontend = if record.arrival.is_routed { "router" } else { "decode" };
    let mut starts =
        vec![StageStart(record.arrival.at, "tokenize", frontend, None, "read and tokenize the request".into())];
    let submit = if record.arrival.is_routed { "choose workers and send it" } else { "submit it" };
    starts.push(StageStart(record.submitted, "route", frontend, None, submit.into()));
    // The worker that gave the first token reports its own phases, so its hop needs no stage here.
    let unaccounted = &before[..before.len().saturating_sub(usize::from(first_token.is_some()))];
    starts.extend(unaccounted.iter().map(|(at, hop)| on_decode(*at, "wait", hop, "wait for the first token")));
    if let Some((first_token, started)) = &record.started {
        let hop = before.last().map(|(_, hop)| hop);
        let decode = hop.map(|hop| hop.decode.clone());
        let mut left: Duration = started.phases.iter().map(|&(_, time)| time).sum();
        let began = |left| first_token.checked_sub(left).unwrap_or(record.submitted);
        starts.extend(
            hop.filter(|hop| hop.cause.is_some()).map(|hop| on_decode(began(left), "retry", hop, "start again")),
        );
        for &(phase, time) in &started.phases {
            let (name, place, what) = describe(phase);
            let worker = if place == "prefill" { hop.and_then(|hop| hop.prefill.clone()) } else { decode.clone() };
            starts.push(StageStart(began(left), name, place, worker, what.into()));
            left -= time;
        }
        starts.push(StageStart(*first_token, "decode", "decode", decode, "generate".into()));
    }
    starts.extend(after.iter().map(|(at, hop)| on_decode(*at, "decode", hop, "go on generating")));
    stages(starts, record.arrival.at, record.ended.as_ref().map_or_else(Instant::now, |&(at, _)| at))
}

/// The waits for each tier, which lie within the stages of `timeline`.
pub(super) fn restores(record: &RequestRecord, timeline: &[Stage]) -> Vec<Stage> {
    let Some((first_token, started)) = &record.started else { return Vec::new() };
    let phases: Duration = started.phases.iter().map(|&(_, time)| time).sum();
    let origin = (*first_token - record.arrival.at).saturating_sub(phases);
    let worker = timeline.iter().find(|stage| stage.name == "decode").and_then(|stage| stage.worker.clone());
    let stage = |(tier, wait): &(LowerTier, Range<Duration>)| Stage {
        name: match tier {
            LowerTier::Host => "restore.l2".into(),
            LowerTier::Peer => "restore.peer".into(),
            LowerTier::Storage => "restore.l3".into(),
        },
        start_seconds: (origin + wait.start).as_secs_f64(),
        seconds: wait.end.saturating_sub(wait.start).as_secs_f64(),
        place: "decode".into(),
        worker: worker.clone(),
        what: String::new(),
    };
    started.restores.iter().map(stage).collect()
}

fn describe(phase: Phase) -> (&'static str, &'static str, &'static str) {
    match phase {
        Phase::Lookup => ("probe", "decode", "ask L3 what it holds"),
        Phase::Queue => ("queue", "decode", "wait in the queue"),
        Phase::Restore => ("restore", "decode", "restore the cached prefix"),
        Phase::PrefillQueue => ("prefill.queue", "prefill", "wait in the queue, and restore what is cached"),
        Phase::Prefill => ("prefill", "prefill", "compute the prompt, while pages stream to decode"),
        Phase::Transfer => ("transfer", "decode", "pull the last pages"),
        Phase::FailedHandoff => ("failed_handoff", "prefill", "a hand-off that was given up"),
        Phase::Compute => ("compute", "decode", "compute what is left, and the first token"),
    }
}

fn stages(starts: Vec<StageStart>, arrived: Instant, ended: Instant) -> Vec<Stage> {
    let mut start = 0.0;
    let ends = starts.iter().skip(1).map(|stage| stage.0).chain([ended]).collect::<Vec<_>>();
    let stage = |(StageStart(_, name, place, worker, what), end): (StageStart, Instant)| {
        let end = (end - arrived).as_secs_f64().max(start);
        let start_seconds = std::mem::replace(&mut start, end);
        Stage { name: name.into(), start_seconds, seconds: end - start_seconds, place: place.into(), worker, what }
    };
    starts.into_iter().zip(ends).map(stage).collect()
}
