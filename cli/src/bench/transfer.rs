//! `baton bench transfer`: this process pulls pages from a child, as a decode worker does from a prefill worker.

use std::io::{BufRead, BufReader};
use std::net::Ipv4Addr;
use std::process::{Command, Stdio};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use baton_hicache::trailer::{self, Label};
use baton_hicache::{HostArena, KvMemory, Layout, PageId, PerGroup, Span, Tag};
use baton_transfer::protocol::{ExportId, Holder, RoomId, TransportKind};
use baton_transfer::rdma::RdmaOptions;
use baton_transfer::{ClusterSecret, PageRead, Read, Transport, TransportChoice, TransportConfig};
use baton_worker::SecretFlags;
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;

use crate::terminal;

/// The pages are those of SmolLM2-135M.
const LAYERS: u32 = 30;
const KV_HEADS: u32 = 3;
const HEAD_DIM: usize = 64;
const PAGE_TOKENS: usize = 16;
/// As a worker splits them.
const PAGES_IN_A_READ: usize = 256;
const EXPORT: ExportId = ExportId { boot: 0, room: RoomId(0) };
const HOLDER_SEED: u64 = 1;
const READER_SEED: u64 = 2;

#[derive(clap::Args)]
pub struct Args {
    /// How the pages travel
    #[arg(long, default_value = "tcp", value_parser = TransportKind::ALL.map(TransportKind::name))]
    transport: String,
    /// The RDMA devices to use [default: the fastest active ones]
    #[arg(long, value_name = "NAME[,NAME...]", value_delimiter = ',')]
    disaggregation_ib_device: Vec<String>,
    /// Layers that a read takes of each page: 30 is whole pages of 366 KiB, and 1 is runs of 12 KiB
    #[arg(long, value_name = "COUNT", default_value_t = LAYERS, value_parser = clap::value_parser!(u32).range(1..=30))]
    layers: u32,
    /// MiB to move in each round
    #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u32).range(1..=16384))]
    mib: u32,
    /// Timed rounds, after one to warm up. The median is reported
    #[arg(long, value_name = "COUNT", default_value_t = 9, value_parser = clap::value_parser!(u32).range(1..=10000))]
    rounds: u32,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Be the process that holds the pages, until standard input closes
    #[arg(long, hide = true)]
    hold: bool,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    if args.hold {
        return hold(args);
    }
    let secret = ClusterSecret::generate();
    let reader = Side::start(args, ClusterSecret::new(&secret), READER_SEED)?;
    let mut command = Command::new(std::env::current_exe()?);
    command.args(std::env::args_os().skip(1)).arg("--hold").env(SecretFlags::VARIABLE, secret);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context("cannot start the holder")?;
    let line = BufReader::new(child.stdout.take().expect("it is piped")).lines().next();
    let rates = line.context("the process that holds the pages has failed").and_then(|line| {
        let holders: Arc<[Holder]> = Arc::new([serde_json::from_str(&line?)?]);
        (0..=args.rounds).map(|round| reader.pull(&holders, args.layers, round)).collect::<anyhow::Result<Vec<_>>>()
    });
    // This closes its input first.
    child.wait()?;
    report(args, &mut rates?[1..], reader.pages.len())
}

fn report(args: &Args, rates: &mut [f64], pages: usize) -> anyhow::Result<()> {
    rates.sort_by(f64::total_cmp);
    let (slowest, median, fastest) = (rates[0], rates[rates.len() / 2], rates[rates.len() - 1]);
    let (run_bytes, bytes) = (args.layers as usize * layout().layer_bytes(), pages * layout().page_bytes());
    if args.json {
        let report = serde_json::json!({
            "transport": args.transport, "gigabytes_per_second": median, "slowest": slowest, "fastest": fastest,
            "run_bytes": run_bytes, "bytes": bytes, "rounds": args.rounds,
        });
        return terminal::print(&format!("{report:#}\n"));
    }
    terminal::print(&format!(
        "TRANSPORT  RUN KiB  ROUND MiB  MEDIAN GB/s  SLOWEST  FASTEST\n\
         {:<9}  {:>7}  {:>9}  {median:>11.3}  {slowest:>7.3}  {fastest:>7.3}\n",
        args.transport,
        (run_bytes + 512) >> 10,
        (bytes + (1 << 19)) >> 20,
    ))
}

fn hold(args: &Args) -> anyhow::Result<()> {
    let side = Side::start(args, SecretFlags { cluster_secret_file: None }.load()?, HOLDER_SEED)?;
    side.pages.iter().try_for_each(|&page| side.fill(page))?;
    side.transport.grant(EXPORT, PerGroup::from_iter([side.pages.clone()]));
    let holder = Holder { endpoints: side.transport.endpoints(), layouts: PerGroup::from_iter([layout()]) };
    terminal::print(&format!("{}\n", serde_json::to_string(&holder)?))?;
    std::io::copy(&mut std::io::stdin(), &mut std::io::sink())?;
    Ok(())
}

struct Side {
    arena: Arc<HostArena>,
    pages: Vec<PageId>,
    transport: Box<dyn Transport>,
}

impl Side {
    fn start(args: &Args, secret: ClusterSecret, seed: u64) -> anyhow::Result<Self> {
        let count = ((args.mib as usize) << 20) / layout().page_bytes();
        let arena = Arc::new(HostArena::new(layout(), 2 * count).context("cannot reserve the pages; lower --mib")?);
        let config = TransportConfig {
            bind: (Ipv4Addr::LOCALHOST, 0).into(),
            secret,
            memory: PerGroup::from_iter([Arc::clone(&arena) as Arc<dyn KvMemory>]),
            timeout: Duration::from_secs(30),
        };
        let rdma = RdmaOptions { devices: args.disaggregation_ib_device.clone(), ..RdmaOptions::default() };
        let transport = TransportChoice { only: TransportKind::named(&args.transport), rdma }.start(&config)?;
        Ok(Self { arena, pages: scattered(count, seed), transport })
    }

    fn fill(&self, page: PageId) -> std::io::Result<()> {
        let layout = self.arena.layout();
        let mut stamp = |parts: &mut [&mut [u8]]| {
            for (index, tile) in parts[0].chunks_exact_mut(layout.tile_bytes()).enumerate() {
                let (layer, head) = layout.tile_at(index * layout.tile_bytes());
                tile.fill((page.index() + index) as u8);
                trailer::stamp(tile, layout.body_bytes(), Label { tag: tag(page), layer, head });
            }
            Ok(())
        };
        // SAFETY: the page has not been granted yet.
        unsafe { self.arena.write(&[Span { offset: layout.page_offset(page), len: layout.page_bytes() }], &mut stamp) }
    }

    /// Pulls every page once, and gives the rate in GB/s.
    fn pull(&self, holders: &Arc<[Holder]>, block: u32, round: u32) -> anyhow::Result<f64> {
        // Each round puts another page in each place, so what an earlier round left there would fail its check.
        let places = self.pages.iter().cycle().skip(round as usize);
        let sources = scattered(self.pages.len(), HOLDER_SEED).into_iter();
        let pages: Vec<_> = sources.zip(places).map(|(src, &dst)| PageRead { src, dst, tag: tag(src) }).collect();
        let (room, (sender, results), began) = (RoomId(round.into()), mpsc::channel(), Instant::now());
        for first in (0..LAYERS).step_by(block as usize) {
            for pages in pages.chunks(PAGES_IN_A_READ) {
                let (layers, pages) = (first..LAYERS.min(first + block), PerGroup::from_iter([pages.to_vec()]));
                let (read, sender) =
                    (Read { room, export: EXPORT, holders: holders.clone(), layers, pages }, sender.clone());
                self.transport.read(read, Box::new(move |result| drop(sender.send(result))));
            }
        }
        drop(sender);
        let bytes = results.iter().sum::<Result<usize, _>>();
        let seconds = began.elapsed().as_secs_f64();
        self.transport.fence(room);
        let bytes = bytes?;
        ensure!(bytes == pages.len() * layout().page_bytes(), "only {bytes} bytes arrived");
        Ok(bytes as f64 / seconds / 1e9)
    }
}

fn layout() -> Layout {
    Layout { page_tokens: PAGE_TOKENS, head_dim: HEAD_DIM, layers: (0..LAYERS).collect(), heads: 0..KV_HEADS }
}

/// Every other page, in random order, so that no two runs can be merged.
fn scattered(count: usize, seed: u64) -> Vec<PageId> {
    let mut pages: Vec<_> = (0..count as u32).map(|index| PageId(2 * index + 1)).collect();
    pages.shuffle(&mut SmallRng::seed_from_u64(seed));
    pages
}

fn tag(page: PageId) -> Tag {
    Tag(u128::from(page.0).to_le_bytes())
}
