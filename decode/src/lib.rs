//! The decode role: pulls what its cache lacks of a prompt's KV from a prefill worker, and generates the answer.
//!
//! Given no prefill worker, or one that fails, it computes the prompt itself. Alone, it is a unified server.

use std::process::ExitCode;

use baton_worker::{Role, RoleSettings, WorkerFlags};

/// Run a decode worker, which generates answers. Alone, it is a complete server
#[derive(Clone, Debug, clap::Parser)]
#[command(name = "baton-decode", version, args_override_self = true, arg = baton_worker::config_flag())]
pub struct Args {
    #[command(flatten)]
    worker: WorkerFlags,
}

/// Serves until it is told to stop. It makes its own runtime.
pub fn run(args: Args) -> ExitCode {
    baton_worker::run(args.worker, RoleSettings { role: Role::Decode, control_port: 0 })
}
