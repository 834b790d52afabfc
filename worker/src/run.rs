//! A worker process, from its flags to its end.

use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, ensure};
use baton_checkpoint::Checkpoint;
use baton_engine::Engine;
use baton_events::Publisher;
use baton_request::ModelCard;
use baton_server::{Options, Role};
use baton_transfer::ClusterSecret;
use tokio::net::TcpListener;

use crate::service::Worker;
use crate::verify::Verifier;
use crate::{WorkerFlags, process};

/// One HTTP thread serves this many cores' worth of tokens with room to spare.
const CORES_FOR_AN_HTTP_THREAD: usize = 8;

/// What sets a role apart.
#[derive(Clone, Copy, Debug)]
pub struct RoleSettings {
    /// Only a prefill worker computes prompts for peers.
    pub role: Role,
    /// The control port that it takes if it is free and no flag names another. 0 is any.
    pub control_port: u16,
}

/// Serves until SIGINT or SIGTERM. It makes its own runtime. Once it can serve, it prints `listening on URL`.
pub fn run(flags: WorkerFlags, role: RoleSettings) -> ExitCode {
    process::exit_on_panic();
    process::init_logging(&role.role.to_string(), &flags.log_level);
    if flags.exit_with_stdin {
        process::exit_with_stdin();
    }
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(cores.div_ceil(CORES_FOR_AN_HTTP_THREAD))
        .thread_name(process::HTTP_THREAD)
        .enable_all()
        .build()
        .expect("a runtime can be started");
    let result = runtime.block_on(serve(flags, role));
    runtime.shutdown_background();
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn serve(flags: WorkerFlags, role: RoleSettings) -> anyhow::Result<()> {
    let began = Instant::now();
    let secret = flags.secret.load()?;
    ensure!(
        flags.host.is_loopback() || !secret.is_empty(),
        "--host {} is open to other machines, so it needs a cluster secret: give every worker and router the same \
         --cluster-secret-file",
        flags.host
    );
    let tenants = flags.tenants.load()?;
    if tenants.is_some() && secret.is_empty() {
        tracing::warn!("with no cluster secret, any program on this machine can pose as a router and skip --tenants");
    }
    let address = std::net::SocketAddr::new(flags.host, flags.port);
    let listener = TcpListener::bind(address).await;
    let listener = listener.with_context(|| format!("cannot listen on {address}; choose another --port or --host"))?;
    let url = format!("http://{}", listener.local_addr()?);
    let options = Options { link_token: secret.link_token(), tenants };

    baton_server::install_metrics();
    let folder = baton_checkpoint::locate(&flags.model_path).await?;
    let publisher = flags.events.publisher().await?;
    let (engine, card) = load(&Checkpoint::open(&folder)?, &flags, &role, secret, &publisher)?;
    let peers = flags.handoff.allowed_peers();
    let verifier = Verifier::new(flags.cache.tiers().storage);
    let worker = Arc::new(Worker { engine, publisher, verifier, card: Arc::new(card), role: role.role, url, peers });
    let pages = worker.engine.stats().await?.pages.total;
    let (name, device, seconds) = (&worker.card.name, worker.engine.device(), began.elapsed().as_secs_f32());
    tracing::info!("loaded {name:?} in {seconds:.1} s on {device}, with {pages} KV pages");

    // Until here a signal ends the process by itself, which is all that a worker with no requests needs.
    let (signal, stopping) = (process::shutdown_signal(), Arc::clone(&worker));
    let shutdown = async move {
        signal.await;
        stopping.publisher.end_feeds();
    };
    // Nobody need be reading.
    let _ = writeln!(std::io::stdout(), "listening on {}", worker.url);
    baton_server::serve(listener, worker.clone(), options, shutdown).await?;
    worker.engine.say_goodbye().await;
    Ok(())
}

fn load(
    checkpoint: &Checkpoint,
    flags: &WorkerFlags,
    role: &RoleSettings,
    secret: ClusterSecret,
    publisher: &Publisher,
) -> anyhow::Result<(Engine, ModelCard)> {
    let card = checkpoint.card(flags.served_model_name.as_ref().unwrap_or(&flags.model_path))?;
    let limit = card.context_length as usize;
    let context_length = flags.context_length.unwrap_or(limit);
    ensure!(context_length <= limit, "--context-length {context_length} is more than the model's {limit} tokens");
    let engine = Engine::start(checkpoint, &flags.engine_config(role, context_length, secret), publisher.on_change())?;
    Ok((engine, ModelCard { context_length: context_length as u32, ..card }))
}
