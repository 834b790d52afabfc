//! The operator's command.
//!
//! - Results go to stdout and everything else to stderr. A failure is one message and a non-zero exit.
//! - Text from a model or a server reaches the terminal only through [`terminal`].
//! - No worker outlives the `baton up` that started it.

mod bench;
mod chat;
mod client;
mod doctor;
mod explain;
mod listen;
mod operate;
mod probe;
mod route;
mod status;
mod table;
mod terminal;
mod top;
mod units;
mod up;
mod verify;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use clap_complete::Shell;

/// Serves language models, with prompts computed on one worker and answers on another.
#[derive(Parser)]
#[command(name = "baton", version, args_override_self = true)]
#[command(after_help = "Example:\n  baton up      # then, in another terminal:\n  baton chat")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start a local cluster: a router, and workers as processes of their own
    #[command(after_help = "Examples:\n  baton up\n  \
        baton up --model-path HuggingFaceTB/SmolLM2-360M-Instruct --decode 2 --prefill-args '--threads 4'")]
    Up(up::Args),
    /// Run a router for workers that were started separately
    #[command(after_help = "Example:\n  baton route --prefill http://127.0.0.1:30001 --decode http://127.0.0.1:30002")]
    Route(route::Args),
    /// Show each worker's health, queue and pages
    #[command(after_help = "Example:\n  baton status --json")]
    Status(status::Args),
    /// Watch workers, queues, tiers, hit rates, transfers and latency
    #[command(after_help = "Examples:\n  baton top\n  baton top --once --interval 10")]
    Top(top::Args),
    /// Show how much of a prompt each worker and tier holds. It changes nothing
    #[command(after_help = "Examples:\n  baton probe --file contract.txt --cache-salt team-7\n  \
        baton probe --chat 'Name three rivers.'\n  baton probe --ids 1,504,2365 --json")]
    Probe(probe::Args),
    /// Show where a recent request's time went, where its KV came from, and why the rest missed the cache
    #[command(after_help = "Examples:\n  baton explain chatcmpl-6f1c09a2d4b7e3581a90c2e7b5d4f806\n  \
        curl http://127.0.0.1:30000/generate -H 'x-request-id: try-1' -d '{\"text\": \"Hello\"}' && baton explain try-1")]
    Explain(explain::Args),
    /// Talk to the model
    #[command(after_help = "Examples:\n  baton chat\n  baton chat 'Name three rivers.'\n  \
        baton chat --system 'Summarize this.' < notes.txt")]
    Chat(chat::Args),
    /// Empty the KV cache of every worker, or of the one at --url
    #[command(after_help = "Example:\n  baton flush --url http://127.0.0.1:30000")]
    Flush(client::Target),
    /// Have workers take no new work, and wait until what they have is finished or moved
    #[command(after_help = "Examples:\n  baton drain --worker http://127.0.0.1:41233\n  \
        baton drain --worker http://127.0.0.1:41233 --undo")]
    Drain(operate::DrainArgs),
    /// Turn a prefill worker into a decode worker, or back. It keeps its weights and its cache
    #[command(after_help = "Example:\n  baton switch-role decode --worker http://127.0.0.1:41233")]
    SwitchRole(operate::SwitchArgs),
    /// Check the cached pages of L1, L2 and L3, and audit the page counts. It fails if anything was damaged
    #[command(after_help = "Examples:\n  baton verify\n  baton verify --skip-storage --json")]
    Verify(verify::Args),
    /// Show what this machine has and what to fix, and what a model needs
    #[command(after_help = "Examples:\n  baton doctor\n  baton doctor --model-path Qwen/Qwen3-32B")]
    Doctor(doctor::Args),
    /// Print a script that completes commands and flags in a shell
    #[command(
        after_help = "Examples:\n  baton completions bash > ~/.local/share/bash-completion/completions/baton\n  \
        baton completions zsh > ~/.zfunc/_baton\n  baton completions fish > ~/.config/fish/completions/baton.fish"
    )]
    Completions { shell: Shell },
    /// Measure speed
    #[command(subcommand, after_help = "Examples:\n  baton bench serve --concurrency 8\n  baton bench kernels")]
    Bench(bench::Command),
    /// Run a worker that computes prompts and hands their KV over
    #[command(after_help = "Example:\n  baton prefill --port 30001")]
    Prefill(baton_prefill::Args),
    /// Run a worker that generates answers
    #[command(after_help = "Example:\n  baton decode --port 30002")]
    Decode(baton_decode::Args),
}

fn main() -> ExitCode {
    let matches = baton_daemon::matches_with_config(Cli::command());
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let result = match cli.command {
        Command::Up(args) => up::run(args, matches.subcommand_matches("up").expect("the command is `up`")),
        Command::Route(args) => route::run(args),
        Command::Status(args) => status::run(&args),
        Command::Top(args) => top::run(&args),
        Command::Probe(args) => probe::run(&args),
        Command::Explain(args) => explain::run(&args),
        Command::Chat(args) => chat::run(&args),
        Command::Flush(target) => flush(&target),
        Command::Drain(args) => operate::drain(&args),
        Command::SwitchRole(args) => operate::switch_role(&args),
        Command::Verify(args) => verify::run(&args),
        Command::Bench(command) => bench::run(command),
        Command::Doctor(args) => doctor::run(&args),
        Command::Completions { shell } => completions(shell),
        Command::Prefill(args) => return baton_prefill::run(args),
        Command::Decode(args) => return baton_decode::run(args),
    };
    match result {
        Err(error) if !error.is::<terminal::StdoutClosed>() => {
            terminal::report(&error);
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

fn flush(target: &client::Target) -> anyhow::Result<()> {
    client::BlockingClient::new(target)?.post("flush_cache")?;
    terminal::print("Cache flushed.\n")
}

fn completions(shell: Shell) -> anyhow::Result<()> {
    // Not straight to stdout, where a closed pipe would be a panic.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "baton", &mut script);
    terminal::print(&String::from_utf8(script)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_flags_collide() {
        Cli::command().debug_assert();
    }

    /// The `baton` commands in a line of shell.
    fn invocations(line: &str) -> Vec<Vec<String>> {
        let words = shlex::split(line).unwrap_or_else(|| panic!("a quote is not closed in: {line}"));
        let commands = words.split(|word| matches!(word.as_str(), "&&" | "|" | "<" | ">"));
        commands.filter(|words| words.first().is_some_and(|word| word == "baton")).map(<[_]>::to_vec).collect()
    }

    #[test]
    fn every_command_has_an_example_of_itself_and_every_example_parses() {
        let mut commands = vec![(vec!["baton".to_owned()], Cli::command())];
        while let Some((path, command)) = commands.pop() {
            let help = command.get_after_help().map(ToString::to_string).unwrap_or_default();
            let examples: Vec<_> = help.lines().flat_map(invocations).collect();
            assert!(examples.iter().any(|words| words.starts_with(&path)), "{path:?} has no example");
            for words in examples {
                if let Err(error) = Cli::try_parse_from(&words) {
                    panic!("{words:?}: {error}");
                }
            }
            for inner in command.get_subcommands().filter(|inner| !inner.is_hide_set()) {
                commands.push(([&path[..], &[inner.get_name().to_owned()]].concat(), inner.clone()));
            }
        }
    }
}
