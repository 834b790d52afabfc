//! `baton bench`: measurements, as a table or as JSON.

mod kernels;
mod transfer;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Time each kernel, against this machine's measured arithmetic and memory limits
    #[command(after_help = "Examples:\n  baton bench kernels\n  baton bench kernels --device cuda --json")]
    Kernels(kernels::Args),
    /// Move scattered KV pages between two processes on this machine, checking every tile
    #[command(
        after_help = "Examples:\n  baton bench transfer\n  baton bench transfer --transport quic --layers 1 --json"
    )]
    Transfer(transfer::Args),
}

pub fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Kernels(args) => kernels::run(&args),
        Command::Transfer(args) => transfer::run(&args),
    }
}
