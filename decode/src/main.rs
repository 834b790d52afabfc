//! `baton-decode`.

use clap::Parser;

fn main() -> std::process::ExitCode {
    baton_decode::run(baton_decode::Args::parse())
}
