//! The prefill role: computes the KV of prompts that decode workers claim, and serves it while they pull.
//!
//! It keeps what it computes in its own cache, and it answers a request that is sent straight to it as any worker does.

use std::process::ExitCode;

use baton_worker::{DEFAULT_BOOTSTRAP_PORT, Role, RoleSettings, WorkerFlags};

/// Run a prefill worker, which computes prompts for decode workers
#[derive(Clone, Debug, clap::Parser)]
#[command(name = "baton-prefill", version, args_override_self = true, arg = baton_worker::config_flag())]
pub struct Args {
    #[command(flatten)]
    worker: WorkerFlags,
}

/// Serves until it is told to stop. It makes its own runtime.
pub fn run(args: Args) -> ExitCode {
    baton_worker::run(args.worker, RoleSettings { role: Role::Prefill, control_port: DEFAULT_BOOTSTRAP_PORT })
}
