//! `baton probe`.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use baton_server::{CachedPrefixes, ClusterProbe, WorkerProbe};
use serde_json::{Value, json};

use crate::chat::read_text;
use crate::client::{BlockingClient, Target};
use crate::table::{columns, one_line};
use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    /// The prompt. Without it or --file, stdin is read
    prompt: Vec<String>,
    /// Read the prompt from a file; - is stdin
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    file: Option<PathBuf>,
    /// The prompt is one user message, as `baton chat` would send it
    #[arg(long, group = "form")]
    chat: bool,
    /// With --chat: instructions that open the conversation
    #[arg(long, value_name = "TEXT", requires = "chat")]
    system: Option<String>,
    /// The prompt is JSON: a list of chat messages, or a whole chat request
    #[arg(long, group = "form")]
    messages: bool,
    /// The prompt is token ids, apart by commas or spaces
    #[arg(long, group = "form")]
    ids: bool,
    /// The cache_salt that requests carry
    #[arg(long, value_name = "SALT", allow_hyphen_values = true)]
    cache_salt: Option<String>,
    /// The extra_key that requests carry
    #[arg(long, value_name = "KEY", allow_hyphen_values = true)]
    extra_key: Option<String>,
    #[command(flatten)]
    target: Target,
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    if args.system.is_some() && !args.chat {
        terminal::note_ignored("--system", "--chat");
    }
    let client = BlockingClient::new(&args.target)?;
    let json = client.post_json("probe", &request(args, &read_prompt(args)?)?)?;
    let probe: ClusterProbe = client.parse(&json)?;
    terminal::print(&if args.json { format!("{json:#}\n") } else { table(&probe) })
}

fn read_prompt(args: &Args) -> anyhow::Result<String> {
    match args.file.as_deref().filter(|&path| path != Path::new("-")) {
        Some(path) => {
            read_text(File::open(path).with_context(|| format!("cannot open {path:?}"))?, &format!("{path:?}"))
        }
        None if args.prompt.is_empty() => read_text(io::stdin(), "stdin"),
        None => Ok(args.prompt.join(" ")),
    }
}

fn request(args: &Args, prompt: &str) -> anyhow::Result<Value> {
    ensure!(!prompt.is_empty(), "there is no prompt: give one as an argument, with --file or on stdin");
    let mut body = if args.ids {
        json!({"input_ids": token_ids(prompt)?})
    } else if args.messages {
        match serde_json::from_str(prompt).context("--messages needs JSON")? {
            request @ Value::Object(_) => request,
            messages => json!({"messages": messages}),
        }
    } else if args.chat {
        let system = args.system.iter().map(|text| json!({"role": "system", "content": text}));
        json!({"messages": system.chain([json!({"role": "user", "content": prompt})]).collect::<Value>()})
    } else {
        json!({"text": prompt})
    };
    for (field, value) in [("cache_salt", &args.cache_salt), ("extra_key", &args.extra_key)] {
        if let Some(value) = value {
            body[field] = json!(value);
        }
    }
    Ok(body)
}

/// The brackets of a JSON list may surround them.
fn token_ids(text: &str) -> anyhow::Result<Vec<u32>> {
    let bare = text.trim().strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
    let words = bare.split(|c: char| c == ',' || c.is_whitespace()).filter(|word| !word.is_empty());
    words.map(|word| word.parse().map_err(|_| anyhow!("\"{word:.40}\" is not a token id"))).collect()
}

fn table(probe: &ClusterProbe) -> String {
    let row = |worker: &WorkerProbe| {
        let [device, host, storage] = match worker.cached_tokens {
            Some(CachedPrefixes { device, host, storage }) => [device, host, storage].map(|tokens| tokens.to_string()),
            None => ["-"; 3].map(str::to_owned),
        };
        [worker.role.to_string(), one_line(&worker.url), device, host, storage]
    };
    let mut text = format!("Of the prompt's {} tokens, each tier holds the first:\n\n", probe.prompt_tokens);
    text += &columns(["ROLE", "URL", "L1", "L2", "L3"], probe.workers.iter().map(row), 2..5);
    for worker in &probe.workers {
        if let Some(error) = &worker.error {
            text += &format!("\n{} {}: {}\n", worker.role, one_line(&worker.url), one_line(error));
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn token_ids_are_read_as_people_write_them() {
        for text in ["1 20 300", "1,20,300", " [1, 20, 300] ", "1\n20\n300,"] {
            assert_eq!(token_ids(text).unwrap(), [1, 20, 300], "{text}");
        }
        for text in ["1 -2", "1.5", "[[1], [2]]", "one"] {
            assert!(token_ids(text).unwrap_err().to_string().ends_with("is not a token id"), "{text}");
        }
    }

    #[test]
    fn the_table_lines_up_and_says_why_a_worker_did_not_answer() {
        let probe = json!({"prompt_tokens": 2050, "workers": [
            {"url": "http://a:1", "role": "prefill", "cached_tokens": null, "error": "connection\nrefused"},
            {"url": "http://b:22", "role": "decode", "cached_tokens": {"device": 0, "host": 512, "storage": 2048}},
        ]});
        let expected = "\
Of the prompt's 2050 tokens, each tier holds the first:

ROLE     URL          L1   L2    L3
prefill  http://a:1    -    -     -
decode   http://b:22   0  512  2048

prefill http://a:1: connection refused
";
        assert_eq!(table(&serde_json::from_value(probe).unwrap()), expected);
    }
}
