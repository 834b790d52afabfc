//! `baton bench`: measurements, as a table or as JSON.

mod kernels;
mod serve;
mod transfer;

/// Part of the name that the emulator in `cuda-sim` gives itself.
const EMULATOR: &str = "stand-in GPU";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Load any OpenAI-compatible server, and measure latency, throughput, hit rate and goodput
    #[command(after_help = "Examples:\n  baton bench serve --concurrency 8\n  \
        baton bench serve --load shared-prefix --rate 2 --plot latency.svg\n  \
        baton bench serve --load multi-turn --goodput --max-ttft 1 --max-tpot 0.05\n  \
        baton bench serve --trace conversation_trace.jsonl --block-tokens 16 --requests 200 --json")]
    Serve(Box<serve::Args>),
    /// Time each kernel, against this machine's measured arithmetic and memory limits
    #[command(after_help = "Examples:\n  baton bench kernels\n  baton bench kernels --device cuda --json")]
    Kernels(kernels::Args),
    /// Move scattered KV pages between two processes on this machine, checking every tile
    #[command(
        after_help = "Examples:\n  baton bench transfer\n  baton bench transfer --transport quic --layers 1 --json\n  \
                      baton bench transfer --device cuda"
    )]
    Transfer(transfer::Args),
}

pub fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Serve(args) => serve::run(&args),
        Command::Kernels(args) => kernels::run(&args),
        Command::Transfer(args) => transfer::run(&args),
    }
}
