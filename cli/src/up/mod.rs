//! `baton up`: this process is the router, and the parent of the workers.

mod files;
mod gate;
mod plan;
mod worker;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::bail;
use baton_daemon::Shutdown;
use baton_models::Model;
use baton_router::{Router, RouterConfig, Url};
use baton_server::{Role, Service};
use baton_transfer::ClusterSecret;
use baton_worker::WorkerFlags;
use clap::{ArgMatches, value_parser};
use futures_util::future::{join_all, try_join_all};

use crate::route::RouterFlags;
use crate::{listen, terminal};
use files::FileCopies;
use gate::StartupGate;
use plan::WorkerPlan;
use worker::WorkerProcess;

/// How long the router may take to reach workers that say they are listening.
const CONTACT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
#[command(mut_arg("port", |arg| arg.help("The router's port; 0 takes a free one")))]
#[command(mut_arg("host", |arg| arg.help("The router's address. Workers stay on loopback")))]
#[command(mut_arg("disaggregation_bootstrap_port", |arg| {
    arg.help("The first worker's UDP port for hand-offs; the others take the ports after it [default: free ones]")
}))]
#[command(arg = baton_daemon::config_flag())]
pub struct Args {
    /// The model, in place of --model-path
    #[arg(id = "model_argument", value_name = "MODEL", conflicts_with = "model_path")]
    model: Option<String>,
    /// Prefill workers. With 0, decode workers compute their own prompts
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(..=256))]
    prefill: u16,
    /// Decode workers
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=256))]
    decode: u16,
    /// Flags for prefill workers alone, quoted as one argument. They override the others
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true)]
    prefill_args: Option<String>,
    /// The same for decode workers
    #[arg(long, value_name = "FLAGS", allow_hyphen_values = true)]
    decode_args: Option<String>,
    #[command(flatten)]
    router: RouterFlags,
    #[command(flatten)]
    worker: WorkerFlags,
}

/// How the router and the workers know each other.
struct Secret {
    link_token: String,
    /// The secret that was generated. It is `None` if the user gave one, which workers then read as this process did.
    generated: Option<String>,
}

impl Secret {
    fn of(args: &Args) -> anyhow::Result<Secret> {
        let given = args.worker.secret.load()?;
        if !given.is_empty() {
            return Ok(Secret { link_token: given.link_token(), generated: None });
        }
        let generated = ClusterSecret::generate();
        Ok(Secret { link_token: ClusterSecret::new(&generated).link_token(), generated: Some(generated) })
    }
}

pub fn run(mut args: Args, matches: &ArgMatches) -> anyhow::Result<()> {
    let (mut plans, mut copies) = (plan::workers(&args, matches)?, FileCopies::default());
    for WorkerPlan { files, flags, .. } in &mut plans {
        for (name, path) in files {
            flags.push(plan::flag(name, copies.of(name, path)?));
        }
    }
    for (name, path) in args.worker.files() {
        *path = copies.of(name, path)?;
    }
    serve(&args, matches, plans).map_err(|error| copies.in_given_paths(error))
}

fn serve(args: &Args, matches: &ArgMatches, plans: Vec<WorkerPlan>) -> anyhow::Result<()> {
    let secret = Secret::of(args)?;
    if secret.generated.is_some() && plans.iter().any(|plan| plan.spans_hosts) {
        bail!("a worker with --nnodes needs a cluster secret: give every host the same --cluster-secret-file");
    }
    let options = args.worker.frontend.options(args.worker.host)?;
    let config = args.router.config(secret.link_token.clone(), options.keys.clone());
    args.worker.log.install("router");
    listen::block_on(async {
        let shutdown = Shutdown::catch(args.worker.frontend.drain_timeout)?;
        let (listener, url) = listen::bind(options.scheme(), args.worker.host, args.worker.port).await?;
        let gate = Arc::new(StartupGate::default());
        let mut workers = Vec::new();
        let cluster = async {
            workers = prepare(plans, &secret).await?;
            let router = Router::new(start(&mut workers, config).await?)?;
            let supervise = async { Ok(join_all(workers.iter_mut().map(WorkerProcess::supervise)).await) };
            tokio::try_join!(open(&gate, router, &url), supervise).map(drop)
        };
        let result = tokio::select! {
            biased;
            () = stdin_closed(), if matches.get_flag("exit_with_stdin") => Ok(()),
            () = listen::serve(listener, gate.clone(), options, &shutdown) => Ok(()),
            result = cluster => result,
        };
        gate.expect_end();
        join_all(workers.iter_mut().map(WorkerProcess::stop)).await;
        result
    })
}

async fn stdin_closed() {
    let _ = tokio::io::copy(&mut tokio::io::stdin(), &mut tokio::io::sink()).await;
}

/// Downloads and checks each model once. Workers get its folder, so a restarted one has the same weights.
async fn prepare(plans: Vec<WorkerPlan>, secret: &Secret) -> anyhow::Result<Vec<WorkerProcess>> {
    let mut folders = BTreeMap::new();
    let mut workers = Vec::new();
    for plan in plans {
        if !folders.contains_key(&plan.model_path) {
            let folder = plan.parsed()?.locate_model(plan.role).await?;
            Model::open(&folder)?;
            // A link may be turned to another model while the cluster runs.
            let folder = baton_checkpoint::resolve_links(&folder)?;
            folders.insert(plan.model_path.clone(), folder);
        }
        plan.parsed()?.speculation.locate_draft_model().await?;
        let folder = &folders[&plan.model_path];
        workers.push(WorkerProcess::new(plan, folder, secret.generated.clone()));
    }
    Ok(workers)
}

async fn start(workers: &mut [WorkerProcess], mut config: RouterConfig) -> anyhow::Result<RouterConfig> {
    let urls: Vec<Url> = try_join_all(workers.iter_mut().map(WorkerProcess::start)).await?;
    for (worker, url) in workers.iter().zip(urls) {
        match worker.role {
            Role::Prefill => config.prefill.push(url),
            Role::Decode => config.decode.push(url),
        }
    }
    Ok(config)
}

/// Lets requests through once the router has reached every worker, and tells the user.
async fn open(gate: &StartupGate, router: Router, url: &str) -> anyhow::Result<()> {
    if tokio::time::timeout(CONTACT_TIMEOUT, router.all_healthy()).await.is_err() {
        let workers = router.status().await.workers.into_iter();
        let problems: Vec<_> =
            workers.filter_map(|it| Some(format!("{} {}: {}", it.role, it.url, it.error?))).collect();
        bail!("the workers started, but the router cannot use them all\n{}", problems.join("\n"));
    }
    gate.open(router);
    // A closed stdout is not an error for a server.
    let _ = terminal::print(&format!(
        "listening on {url}\n\n\
         Try it with `baton chat --url {url}`, or:\n\n  \
         curl {url}/v1/chat/completions -H 'Content-Type: application/json' \\\n    \
         -d '{{\"messages\": [{{\"role\": \"user\", \"content\": \"Name three rivers.\"}}], \"max_tokens\": 64}}'\n\n"
    ));
    Ok(())
}
