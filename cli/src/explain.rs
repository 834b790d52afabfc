//! `baton explain`.

use std::fmt::Write;

use baton_server::{Explanation, HandoffDecision, HandoffEstimate, HandoffReason, KvPart, PromptExplanation, Stage};

use crate::client::{BlockingClient, Target};
use crate::table::{columns, one_line};
use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    /// The reply's `id` or its x-request-id header
    #[arg(allow_hyphen_values = true)]
    request_id: String,
    #[command(flatten)]
    target: Target,
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let client = BlockingClient::new(&args.target)?;
    let json = client.query("explain", &[("id", args.request_id.trim())])?;
    let Explanation { prompts } = client.parse(&json)?;
    let texts: Vec<String> = prompts.iter().map(text).collect();
    terminal::print(&if args.json { format!("{json:#}\n") } else { texts.join("\n") })
}

fn text(explanation: &PromptExplanation) -> String {
    let PromptExplanation { id, route, age_seconds, outcome, timeline, kv, .. } = explanation;
    let (id, route, age) = (one_line(id), one_line(route), time(*age_seconds));
    let mut text = format!("Request {id} to {route}, {age} ago: {}\n{}\n\n", ending(outcome), summary(explanation));
    let mut workers = WorkerNames::default();
    let stages =
        timeline.iter().map(|it| [time(it.start_seconds), time(it.seconds), workers.name(it), one_line(&it.what)]);
    text += &columns(["AT", "TOOK", "WHERE", "WHAT"], stages, 0..2);
    if !workers.0.is_empty() {
        let rows = workers.0.into_iter().map(|(stage, name)| [name, one_line(stage.worker.as_deref().unwrap_or(""))]);
        text += &format!("\n{}", columns(["WORKER", "URL"], rows, 0..0));
    }
    if !kv.is_empty() {
        text += &format!("\n{}", columns(["FROM", "TOKENS", "KV", "WHY"], kv.iter().map(part), 0..2));
    }
    if let Some(decision) = &explanation.handoff_decision {
        let was_tried = explanation.transferred_tokens > 0 || explanation.handoff_fallback.is_some();
        text += &format!("\n{}", handoff(decision, was_tried));
    }
    if explanation.transferred_tokens > 0 {
        let _ = writeln!(text, "\nDecode pulled the KV of {} tokens from prefill.", explanation.transferred_tokens);
    }
    if let Some(why) = &explanation.handoff_fallback {
        let _ = writeln!(text, "\nThe hand-off failed, so decode computed the prompt: {}", one_line(why));
    }
    text
}

/// The router's choice, and the estimates that it rested on.
fn handoff(
    &HandoffDecision { reason, uncached_tokens, streams, estimate }: &HandoffDecision,
    was_tried: bool,
) -> String {
    let choice = if reason.hands_off() { "chose a hand-off" } else { "left the prompt to decode" };
    let why = match reason {
        HandoffReason::Forced => "--handoff always or --disaggregation-min-tokens is set",
        HandoffReason::Unmeasured => "it had yet to measure one",
        HandoffReason::Streams if streams == 0 => "decode has been busy, and the prompt would hold up its next answers",
        HandoffReason::Streams => "the prompt would hold up other answers on decode",
        HandoffReason::PrefillIsSooner | HandoffReason::DecodeIsSooner => "the first token would come sooner",
        HandoffReason::Cached => "a hand-off would have moved less than a page",
    };
    let mut text = format!("The router {choice}, because {why}.\n");
    if let Some(HandoffEstimate { local_seconds, handoff_seconds, stall_seconds }) = estimate {
        let [local, handoff, stall] = [local_seconds, handoff_seconds, stall_seconds].map(time);
        let _ = write!(
            text,
            "For {uncached_tokens} uncached tokens it expected {handoff} with a hand-off, and {local} without"
        );
        let answers = if streams == 1 { "answer" } else { "answers" };
        text += &if streams == 0 { ".\n".into() } else { format!(", holding up {streams} {answers} for {stall}.\n") };
    }
    if was_tried && !reason.hands_off() {
        text += "Decode asked for a hand-off all the same: it had other requests, and lacked too much of the prompt.\n";
    }
    text
}

fn ending(outcome: &str) -> String {
    one_line(match outcome {
        "running" => "in progress",
        "stop" => "finished",
        "length" => "finished at its token limit",
        "abort" => "ended by /abort_request",
        "disconnected" => "its client left",
        other => other,
    })
}

fn summary(explanation: &PromptExplanation) -> String {
    let mut text = format!("{} tokens in", explanation.prompt_tokens);
    if !explanation.kv.is_empty() {
        let cached: usize = explanation.kv.iter().filter(|part| part.why.is_none()).map(|part| part.tokens).sum();
        let _ = write!(text, ", {cached} of them cached");
    }
    explanation.completion_tokens.iter().for_each(|tokens| _ = write!(text, "; {tokens} out"));
    explanation.first_token_seconds.iter().for_each(|&seconds| _ = write!(text, "; first token at {}", time(seconds)));
    if explanation.samples > 1 {
        let _ = write!(text, " (sample 1 of {})", explanation.samples);
    }
    let _ = write!(text, "\nSeed {}", explanation.seed);
    explanation.system_fingerprint.iter().for_each(|name| _ = write!(text, "; system fingerprint {}", one_line(name)));
    text
}

fn time(seconds: f64) -> String {
    match seconds {
        ..1.0 => format!("{:.1} ms", seconds * 1000.0),
        ..120.0 => format!("{seconds:.2} s"),
        _ => format!("{:.1} min", seconds / 60.0),
    }
}

/// The first stage on each worker, and the short name that keeps its URL out of the timeline.
#[derive(Default)]
struct WorkerNames<'a>(Vec<(&'a Stage, String)>);

impl<'a> WorkerNames<'a> {
    fn name(&mut self, stage: &'a Stage) -> String {
        let alike: Vec<_> = self.0.iter().filter(|(first, _)| first.place == stage.place).collect();
        let name = match alike.iter().find(|(first, _)| first.worker == stage.worker) {
            Some((_, name)) => return name.clone(),
            None if alike.is_empty() => one_line(&stage.place),
            None => format!("{} {}", one_line(&stage.place), alike.len() + 1),
        };
        self.0.extend(stage.worker.is_some().then(|| (stage, name.clone())));
        name
    }
}

fn part(part: &KvPart) -> [String; 4] {
    let source = match &*part.source {
        "device" => "L1",
        "host" => "L2",
        "storage" => "L3",
        other => other,
    };
    [part.start.to_string(), part.tokens.to_string(), one_line(source), one_line(part.why.as_deref().unwrap_or(""))]
}
