//! Sends the requests of one run at its pace.

use std::collections::{HashSet, VecDeque};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use indicatif::{ProgressBar, ProgressStyle};
use tokio::time::{Instant, sleep_until};

use super::load::Request;
use super::pace::Pace;
use super::request::{Sender, Timeline};
use super::summary::{Limits, Summary, is_enough};

pub struct Driver<'a> {
    pub sender: &'a Sender,
    pub limits: Limits,
    /// Whether to send no more once too many requests have missed the limits.
    pub gives_up: bool,
}

impl Driver<'_> {
    pub async fn run(&self, title: &str, requests: Vec<Request>, pace: Pace, seed: u64) -> Summary {
        let (planned, bar) = (requests.len(), progress_bar(title, requests.len()));
        let (due_times, start) = (pace.due_times(&requests, seed), Instant::now());
        let mut pending: VecDeque<_> = due_times.into_iter().map(|due| start + due).zip(requests).collect();
        let (mut in_flight, mut busy_conversations) = (FuturesUnordered::new(), HashSet::new());
        let (mut timelines, mut failed, mut missed) = (Vec::new(), 0, 0);
        loop {
            let now = Instant::now();
            while in_flight.len() < pace.most_in_flight() {
                let is_free =
                    |request: &Request| request.conversation.is_none_or(|it| !busy_conversations.contains(&it));
                let next = pending.iter().take_while(|(due, _)| *due <= now).position(|(_, request)| is_free(request));
                let Some((due, request)) = next.and_then(|at| pending.remove(at)) else { break };
                busy_conversations.extend(request.conversation);
                let late = if matches!(pace, Pace::Concurrency(_)) { 0.0 } else { (now - due).as_secs_f64() };
                in_flight.push(async move {
                    (Timeline { late, ..self.sender.send(&request, start).await }, request.conversation)
                });
            }
            bar.set_message(format!("{} in flight, {failed} failed", in_flight.len()));
            let next_due = pending.get(pending.partition_point(|(due, _)| *due <= now)).map(|(due, _)| *due);
            tokio::select! {
                Some((timeline, conversation)) = in_flight.next() => {
                    conversation.inspect(|it| _ = busy_conversations.remove(it));
                    failed += usize::from(timeline.error.is_some());
                    missed += usize::from(!self.limits.are_met_by(&timeline));
                    if self.gives_up && !is_enough(planned - missed, planned) {
                        pending.clear();
                    }
                    timelines.push(timeline);
                    bar.inc(1);
                }
                () = sleep_until(next_due.unwrap_or(now)), if next_due.is_some() => {}
                else => break,
            }
        }
        bar.finish_and_clear();
        Summary::new(pace, planned, timelines, self.limits)
    }
}

/// A progress bar on stderr, if that is a terminal and there is something to wait for.
fn progress_bar(title: &str, requests: usize) -> ProgressBar {
    if requests == 0 {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len}, {msg} [{elapsed}]");
    ProgressBar::new(requests as u64).with_style(style.expect("the template is valid")).with_prefix(title.to_owned())
}
