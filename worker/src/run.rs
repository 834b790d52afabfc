//! A worker process, from its flags to its end.

use std::io::Write;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use anyhow::{Context, ensure};
use baton_daemon::{SecretFlags, Shutdown};
use baton_engine::{Engine, EngineConfig, Follower, RankSpawnArgs};
use baton_models::Config;
use baton_server::Grammars;
use baton_transfer::ClusterSecret;
use serde_json::{Map, Value, json};
use tokio::net::TcpListener;

use crate::live::LiveModel;
use crate::role::RoleState;
use crate::service::WorkerService;
use crate::verify::Verifier;
use crate::{RoleSettings, WorkerFlags, process};

/// One HTTP thread serves this many cores' worth of tokens with room to spare.
const CORES_FOR_AN_HTTP_THREAD: usize = 8;

/// Serves until SIGINT, or until it has drained after SIGTERM. It makes its own runtime. Once it can serve, it prints `listening on URL`.
///
/// Any rank but the first serves nothing, and ends with its leader. It runs this same program with the same arguments.
pub fn run(flags: WorkerFlags, role: RoleSettings) -> ExitCode {
    baton_server::serve_grammars_if_asked();
    process::exit_on_panic();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(cores.div_ceil(CORES_FOR_AN_HTTP_THREAD))
        .max_blocking_threads(baton_budget::job::MAX_THREADS)
        .thread_name(process::HTTP_THREAD)
        .enable_all()
        .build()
        .expect("a runtime can be started");
    let result = runtime.block_on(run_rank(flags, role));
    runtime.shutdown_background();
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            process::write_last_log(&format!("error: {error:#}\n"));
            ExitCode::FAILURE
        }
    }
}

async fn run_rank(flags: WorkerFlags, role: RoleSettings) -> anyhow::Result<()> {
    let (ranks, spawn_args) =
        (flags.ranks.config()?, RankSpawnArgs::receive().context("cannot hear which rank this is")?);
    let rank = spawn_args.as_ref().map_or(ranks.first_rank(), |spawn_args| spawn_args.rank);
    let name = if rank == 0 { role.role.to_string() } else { format!("{} rank {rank}", role.role) };
    flags.log.install(&name);
    flags.foreign.check()?;
    flags.handoff.check_role(role.role)?;
    if flags.exit_with_stdin && spawn_args.is_none() {
        process::exit_with_stdin();
    }
    let secret = spawn_args.as_ref().map_or_else(|| flags.secret.load(), |spawn_args| Ok(spawn_args.secret.clone()))?;
    ensure!(
        ranks.nodes == 1 || !secret.is_empty(),
        "--nnodes {} needs a cluster secret: give every host the same --cluster-secret-file",
        ranks.nodes
    );
    if rank == 0 {
        return serve(flags, role, secret).await;
    }
    // It connects before anything else can fail, so that the leader hears why.
    let mut follower = Follower::connect(&ranks, &secret, spawn_args.as_ref())?;
    let started = async {
        let folder = match &spawn_args {
            Some(spawn_args) => spawn_args.folder().to_owned(),
            None => flags.locate_model(role.role).await?,
        };
        let model = Arc::new(flags.model.open(&folder)?);
        let mut config = flags.engine_config(&role, model.architecture(), folder, secret)?;
        flags.speculation.add_draft_model(&mut config, &model, rank).await?;
        anyhow::Ok(follower.start(&model, config)?)
    };
    let failure = started.await.err().map(|error| format!("{error:#}"));
    follower.wait(failure)
}

async fn serve(flags: WorkerFlags, role: RoleSettings, secret: ClusterSecret) -> anyhow::Result<()> {
    let began = Instant::now();
    flags.foreign.warn();
    SecretFlags::check_host(&secret, flags.host)?;
    let mut options = flags.frontend.options(flags.host)?;
    flags.events.check(&options.keys)?;
    let secret = SecretFlags::for_keys(&options.keys, secret);
    options.link_token = secret.link_token();
    let address = std::net::SocketAddr::new(flags.host, flags.port);
    let listener = TcpListener::bind(address).await;
    let listener = listener.with_context(|| format!("cannot listen on {address}; choose another --port or --host"))?;
    let url = format!("{}://{}", options.scheme(), listener.local_addr()?);

    baton_server::install_metrics();
    let folder = flags.locate_model(role.role).await?;
    let publisher = flags.events.publisher().await?;
    let model = Arc::new(flags.model.open(&folder)?);
    let mut config = flags.engine_config(&role, model.architecture(), folder, secret)?;
    flags.speculation.add_draft_model(&mut config, &model, 0).await?;
    let card = Arc::new(flags.model.card(&model, config.context_length)?);
    let engine = Arc::new(Engine::start(&model, &config, publisher.on_change())?);
    let Config { layers, hidden, intermediate, vocab, .. } = *model.config();
    let architecture = format!("{layers} layers, {hidden} by {intermediate}, {vocab} tokens");
    let path = config.folder.to_string_lossy().into_owned();
    let live = Arc::new(LiveModel::new(Arc::clone(&engine), path, config.weight_version.clone()));
    for (name, load) in flags.lora.loads() {
        Arc::clone(&live).change(load).await.with_context(|| format!("cannot load the adapter {name:?}"))?;
    }
    let peers = flags.handoff.allowed_peers();
    let verifier = Verifier::new(flags.cache.tiers().storage);
    let role_state = RoleState::new(role.role).into();
    let grammars = Arc::new(Grammars::new(Arc::clone(&card), baton_engine::own_program));
    let budget = options.budget.clone();
    let throughput = Mutex::default();
    let worker = Arc::new(WorkerService {
        engine,
        publisher,
        verifier,
        card,
        grammars,
        budget,
        live,
        architecture,
        role_state,
        url,
        peers,
        throughput,
        min_handoff_tokens: config.min_handoff_tokens,
    });
    let status = worker.own_status().await;
    options.launch = launch_info(&flags, &config, &worker.engine, status.page_tokens());
    let pages = status.pages.total;
    let (name, device, seconds) = (&worker.card.name, &worker.engine.ranks()[0].device, began.elapsed().as_secs_f32());
    tracing::info!("loaded {name:?} in {seconds:.1} s on {device}, with {pages} KV pages");

    // Until here a signal ends the process by itself, which is all that a worker with no requests needs.
    let shutdown = Shutdown::catch(flags.frontend.drain_timeout)?;
    let drained = async {
        shutdown.begun().await;
        worker.drain().await;
        worker.publisher.end_feeds();
    };
    // A closed stdout is not an error.
    let _ = writeln!(std::io::stdout(), "listening on {}", worker.url);
    tokio::select! {
        () = baton_server::serve(listener, worker.clone(), options, drained) => {}
        () = shutdown.deadline_passed() => {}
    }
    worker.engine.say_goodbye().await;
    Ok(())
}

/// The launch settings for `/server_info`, under SGLang's names. They hold no key and no store's address.
fn launch_info(flags: &WorkerFlags, config: &EngineConfig, engine: &Engine, page_tokens: usize) -> Map<String, Value> {
    let facts = [
        ("model_path", json!(flags.model.model_path)),
        ("quantization", json!(flags.model.quantization.name)),
        ("kv_cache_dtype", json!(flags.model.kv_cache_dtype.name())),
        ("tp_size", json!(config.ranks.tp)),
        ("pp_size", json!(config.ranks.pp)),
        ("ep_size", json!(config.ranks.ep)),
        ("max_running_requests", json!(engine.max_running())),
        ("max_queued_requests", json!(config.max_queued)),
        ("kv_events", flags.events.advertised(page_tokens)),
    ];
    facts.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}
