//! `baton chat`.

use std::io::{self, IsTerminal, Read};

use anyhow::{Context, bail, ensure};
use serde_json::{Value, json};

use crate::client::{BlockingClient, Target};
use crate::terminal::{self, StdoutClosed};

/// The limit on piped input. It is more than any context holds.
const MAX_INPUT_BYTES: usize = 16 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// Answer this and exit. Without it, a pipe is one message and a terminal is a conversation
    message: Vec<String>,
    #[command(flatten)]
    target: Target,
    /// Instructions that open the conversation
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// 0 always takes the likeliest token [default: the model's]
    #[arg(long, value_parser = parse_temperature, allow_negative_numbers = true)]
    temperature: Option<f64>,
    /// The most tokens in one answer
    #[arg(long, value_name = "N")]
    max_tokens: Option<u32>,
    /// The same seed gives the same answers
    #[arg(long)]
    seed: Option<u64>,
}

/// JSON has no NaN or infinity: they would be sent as `null`, and silently ignored.
fn parse_temperature(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|value| (0.0..f64::INFINITY).contains(value)).ok_or("expected a number, 0 or more")
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let client = BlockingClient::new(&args.target)?;
    let model = client.get("v1/models")?["data"][0]["id"].as_str().map(str::to_owned);
    let model = model.context("the server has no model yet; see `baton status`")?;
    let mut chat = Chat { args, client, model, turns: Vec::new() };
    if !args.message.is_empty() {
        chat.ask(&args.message.join(" "))
    } else if io::stdin().is_terminal() {
        chat.converse()
    } else {
        chat.ask(&read_message(io::stdin())?)
    }
}

fn read_message(input: impl Read) -> anyhow::Result<String> {
    let message = read_text(input, "stdin")?;
    ensure!(!message.is_empty(), "there is no message: give one as an argument or on stdin");
    Ok(message)
}

/// The text in `input`, without what an editor adds. `name` is for errors.
pub fn read_text(input: impl Read, name: &str) -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    input.take(MAX_INPUT_BYTES as u64 + 1).read_to_end(&mut bytes).with_context(|| format!("cannot read {name}"))?;
    ensure!(bytes.len() <= MAX_INPUT_BYTES, "{name} holds more than {} MiB", MAX_INPUT_BYTES >> 20);
    let text = baton_text::decode(&bytes).with_context(|| format!("{name} is not UTF-8 text"))?;
    Ok(text.trim_end().replace("\r\n", "\n"))
}

struct Chat<'a> {
    args: &'a Args,
    client: BlockingClient,
    model: String,
    /// The user's and the model's messages, in pairs.
    turns: Vec<Value>,
}

impl Chat<'_> {
    fn converse(&mut self) -> anyhow::Result<()> {
        terminal::note(&format!("Talking to {}. /clear starts over; /exit or Ctrl-D ends.\n", self.model));
        loop {
            terminal::note("\n> ");
            let Some(line) = io::stdin().lines().next() else {
                terminal::note("\n");
                return Ok(());
            };
            match line.context("cannot read stdin")?.trim() {
                "" => {}
                "/exit" => return Ok(()),
                "/clear" => self.turns.clear(),
                message => match self.ask(message) {
                    Err(error) if !error.is::<StdoutClosed>() => terminal::report(&error),
                    result => result?,
                },
            }
        }
    }

    /// Prints the answer as it comes, and any reasoning on stderr. A turn that fails is left out of the conversation.
    fn ask(&mut self, message: &str) -> anyhow::Result<()> {
        let question = json!({"role": "user", "content": message});
        let (mut answer, mut hit_limit, mut is_mid_thought) = (String::new(), false, false);
        let result = self.client.stream("v1/chat/completions", &self.request(&question), |event| {
            if let Some(error) = event.get("error") {
                bail!("the answer failed: {}", error["message"].as_str().unwrap_or("no reason was given"));
            }
            let choice = &event["choices"][0];
            let text = choice["delta"]["content"].as_str().unwrap_or_default();
            if let Some(thought) = choice["delta"]["reasoning_content"].as_str().filter(|it| !it.is_empty()) {
                terminal::note(thought);
                is_mid_thought = !thought.ends_with('\n');
            }
            // On a terminal, the answer starts on a line of its own.
            if !text.is_empty() && std::mem::take(&mut is_mid_thought) {
                terminal::note("\n");
            }
            answer += text;
            hit_limit |= choice["finish_reason"] == "length";
            terminal::print(text)
        });
        if is_mid_thought {
            terminal::note("\n");
        }
        if !answer.is_empty() {
            terminal::print("\n")?;
        }
        result?;
        if hit_limit {
            terminal::note("[stopped at the token limit]\n");
        }
        self.turns.extend([question, json!({"role": "assistant", "content": answer})]);
        Ok(())
    }

    fn request(&self, question: &Value) -> Value {
        let system = self.args.system.as_ref().map(|text| json!({"role": "system", "content": text}));
        let messages: Vec<_> = system.iter().chain(&self.turns).chain([question]).collect();
        json!({
            "model": self.model,
            "messages": messages,
            "stream": true,
            "temperature": self.args.temperature,
            "max_tokens": self.args.max_tokens,
            "seed": self.args.seed,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_piped_file_from_windows_reads_like_a_clean_one() {
        assert_eq!(read_message("\u{feff}one\r\n\r\ntwo\r\n".as_bytes()).unwrap(), "one\n\ntwo");
        let utf16: Vec<u8> = "\u{feff}one\r\n\r\ntwo\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(read_message(utf16.as_slice()).unwrap(), "one\n\ntwo");
    }

    #[test]
    fn empty_endless_or_binary_input_is_refused() {
        let refusal = |result: anyhow::Result<String>| result.unwrap_err().to_string();
        assert!(refusal(read_message(&b" \n"[..])).contains("no message"));
        assert!(refusal(read_message(io::repeat(b'a'))).contains("16 MiB"));
        assert!(refusal(read_message(&b"\xff"[..])).contains("UTF-8"));
    }
}
