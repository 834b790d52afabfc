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
mod terminal;
mod up;
mod verify;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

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
    /// Show what this machine has, and what to fix
    Doctor,
    /// Measure speed
    #[command(subcommand)]
    Bench(bench::Command),
    /// Run a worker that computes prompts and hands their KV over
    #[command(after_help = "Example:\n  baton prefill --port 30001")]
    Prefill(baton_prefill::Args),
    /// Run a worker that generates answers
    #[command(after_help = "Example:\n  baton decode --port 30002")]
    Decode(baton_decode::Args),
}

fn main() -> ExitCode {
    let matches = Cli::command().get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    let result = match cli.command {
        Command::Up(args) => up::run(args, matches.subcommand_matches("up").expect("the command is `up`")),
        Command::Route(args) => route::run(args),
        Command::Status(args) => status::run(&args),
        Command::Probe(args) => probe::run(&args),
        Command::Explain(args) => explain::run(&args),
        Command::Chat(args) => chat::run(&args),
        Command::Flush(target) => flush(&target),
        Command::Drain(args) => operate::drain(&args),
        Command::SwitchRole(args) => operate::switch_role(&args),
        Command::Verify(args) => verify::run(&args),
        Command::Bench(command) => bench::run(command),
        Command::Doctor => doctor::run(),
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
    client::Client::new(target)?.post("flush_cache")?;
    terminal::print("Cache flushed.\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_flags_collide() {
        Cli::command().debug_assert();
    }
}
