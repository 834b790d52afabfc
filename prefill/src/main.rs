//! `baton-prefill`.

use clap::Parser;

fn main() -> std::process::ExitCode {
    baton_prefill::run(baton_prefill::Args::parse())
}
