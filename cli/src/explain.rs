//! `baton explain`.

use std::fmt::Write;

use baton_server::{Account, Explanation, KvPart, Stage};

use crate::client::{Client, Target};
use crate::status::{columns, one_line};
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
    let client = Client::new(&args.target)?;
    let json = client.query("explain", &[("id", args.request_id.trim())])?;
    let Explanation { prompts } = serde_json::from_value(json.clone()).map_err(|_| client.stranger())?;
    let texts: Vec<String> = prompts.iter().map(text).collect();
    terminal::print(&if args.json { format!("{json:#}\n") } else { texts.join("\n") })
}

fn text(account: &Account) -> String {
    let Account { id, route, age_seconds, outcome, prompt_tokens, .. } = account;
    let mut text = format!("Request {} to {}, {age_seconds:.0} s ago\n", one_line(id), one_line(route));
    let _ = write!(text, "{prompt_tokens} tokens in");
    account.completion_tokens.iter().for_each(|tokens| _ = write!(text, ", {tokens} out"));
    account.first_token_seconds.iter().for_each(|&time| _ = write!(text, ", the first after {}", millis(time)));
    if account.samples > 1 {
        let _ = write!(text, " (the first of {} samples)", account.samples);
    }
    let _ = write!(text, "; {}\n\n", one_line(outcome));
    text += &columns(["AT", "TOOK", "WHERE", "WHAT"], account.timeline.iter().map(stage), 0..2);
    if !account.kv.is_empty() {
        text += &format!("\n{}", columns(["FROM", "TOKENS", "KV", "WHY"], account.kv.iter().map(part), 0..2));
    }
    if account.transferred_tokens > 0 {
        let _ = writeln!(text, "\nDecode pulled the KV of {} tokens from prefill.", account.transferred_tokens);
    }
    if let Some(why) = &account.handoff_fallback {
        let _ = writeln!(text, "\nThe hand-off failed, so decode computed the prompt: {}", one_line(why));
    }
    text
}

fn millis(seconds: f64) -> String {
    format!("{:.1} ms", seconds * 1000.0)
}

fn stage(stage: &Stage) -> [String; 4] {
    let worker = stage.worker.as_deref().unwrap_or_default().trim_start_matches("http://");
    let place = one_line(format!("{} {worker}", stage.place).trim_end());
    [millis(stage.start_seconds), millis(stage.seconds), place, one_line(&stage.what)]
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
