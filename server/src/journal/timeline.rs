//! Lays a request's time out. Workers report only lengths of time, so no two clocks are compared.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use baton_request::Phase;

use super::{Stage, Story};

/// A request that keeps moving is not followed further than this.
const MOST_MOVES: usize = 32;

/// The workers that a router has given a request to. Clones share them, and a worker's own is empty.
#[derive(Clone, Default)]
pub struct Trail(Arc<Mutex<Vec<(Instant, Move)>>>);

/// A decode worker has taken a request.
#[derive(Clone)]
pub struct Move {
    /// Its URL.
    pub decode: String,
    /// That of the prefill worker that it was told to use.
    pub prefill: Option<String>,
    /// Why the request left the worker before, if there was one.
    pub cause: Option<String>,
}

impl Trail {
    /// Notes a move that has just happened.
    pub fn add(&self, step: Move) {
        let mut moves = self.0.lock().expect("nothing panics under this lock");
        moves.truncate(MOST_MOVES - 1);
        moves.push((Instant::now(), step));
    }
}

/// Where a stage begins. It lasts until the next does.
struct Mark(Instant, &'static str, Option<String>, String);

pub(super) fn of(story: &Story) -> Vec<Stage> {
    let moves = story.trail.0.lock().expect("nothing panics under this lock");
    let first_token = story.started.as_ref().map(|&(at, _)| at);
    let (before, after) = moves.split_at(moves.partition_point(|&(at, _)| first_token.is_none_or(|first| at <= first)));
    let on_decode = |at, step: &Move, what: &str| {
        let what = step.cause.as_ref().map_or(what.to_owned(), |cause| format!("{what}, after {cause}"));
        Mark(at, "decode", Some(step.decode.clone()), what)
    };
    let edge = if story.arrival.is_routed { "router" } else { "decode" };
    let mut marks = vec![Mark(story.arrival.at, edge, None, "read and tokenize the request".into())];
    let submit = if story.arrival.is_routed { "choose workers and send it" } else { "submit it" };
    marks.push(Mark(story.submitted, edge, None, submit.into()));
    // The worker that gave the first token has its own account of the time.
    let unaccounted = &before[..before.len().saturating_sub(usize::from(first_token.is_some()))];
    marks.extend(unaccounted.iter().map(|(at, step)| on_decode(*at, step, "wait for the first token")));
    if let Some((first_token, started)) = &story.started {
        let step = before.last().map(|(_, step)| step);
        let decode = step.map(|step| step.decode.clone());
        let mut left: Duration = started.phases.iter().map(|&(_, time)| time).sum();
        let began = |left| first_token.checked_sub(left).unwrap_or(story.submitted);
        marks.extend(step.filter(|step| step.cause.is_some()).map(|step| on_decode(began(left), step, "start again")));
        for &(phase, time) in &started.phases {
            let (place, what) = describe(phase);
            let worker = if place == "prefill" { step.and_then(|step| step.prefill.clone()) } else { decode.clone() };
            marks.push(Mark(began(left), place, worker, what.into()));
            left -= time;
        }
        marks.push(Mark(*first_token, "decode", decode, "generate".into()));
    }
    marks.extend(after.iter().map(|(at, step)| on_decode(*at, step, "go on generating")));
    stages(marks, story.arrival.at, story.ended.as_ref().map_or_else(Instant::now, |&(at, _)| at))
}

fn describe(phase: Phase) -> (&'static str, &'static str) {
    match phase {
        Phase::Lookup => ("decode", "ask L3 what it holds"),
        Phase::Queue => ("decode", "wait in the queue"),
        Phase::Restore => ("decode", "restore the cached prefix"),
        Phase::PrefillQueue => ("prefill", "wait in the queue, and restore what is cached"),
        Phase::Prefill => ("prefill", "compute the prompt, while pages stream to decode"),
        Phase::Transfer => ("decode", "pull the last pages"),
        Phase::FailedHandoff => ("prefill", "a hand-off that was given up"),
        Phase::Compute => ("decode", "compute what is left, and the first token"),
    }
}

fn stages(marks: Vec<Mark>, arrived: Instant, ended: Instant) -> Vec<Stage> {
    let mut start = 0.0;
    let ends = marks.iter().skip(1).map(|mark| mark.0).chain([ended]).collect::<Vec<_>>();
    let stage = |(Mark(_, place, worker, what), end): (Mark, Instant)| {
        let end = (end - arrived).as_secs_f64().max(start);
        let start_seconds = std::mem::replace(&mut start, end);
        Stage { start_seconds, seconds: end - start_seconds, place: place.into(), worker, what }
    };
    marks.into_iter().zip(ends).map(stage).collect()
}
