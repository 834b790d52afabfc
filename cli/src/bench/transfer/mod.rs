//! `baton bench transfer`: this process pulls pages from a child, as a decode worker does from a prefill worker.

mod memcpy;
mod report;
mod side;

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use baton_daemon::SecretFlags;
use baton_hicache::Layout;
use baton_kernels::LAYER_BLOCKS;
use baton_transfer::ClusterSecret;
use baton_transfer::protocol::{Holder, TransportKind};

use self::report::{GpuLimits, Row};
use self::side::{Role, Side};
use crate::terminal;

const PAGE_TOKENS: usize = 16;
const HOST_ROUNDS: usize = 9;
/// On a GPU, one transport's round can take a thousand times another's.
const MOST_GPU_ROUNDS: usize = 101;
const GPU_ROUNDS_TIME: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// Where the pages are. They are SmolLM2-135M's on the CPU, and Llama 3 8B's on the first GPU
    #[arg(long, value_enum, default_value_t = Device::Cpu)]
    device: Device,
    /// How the pages travel [default: tcp; on a GPU, shm and then tcp]
    #[arg(long, value_parser = TransportKind::ALL.map(TransportKind::name))]
    transport: Option<String>,
    /// The RDMA devices to use [default: the fastest active ones]
    #[arg(long, value_name = "NAME[,NAME...]", value_delimiter = ',')]
    disaggregation_ib_device: Vec<String>,
    /// Layers that a read takes of each page: on the CPU, 30 is whole pages of 366 KiB, and 1 is runs of 12 KiB
    /// [default: all; on a GPU, all 32 and then 4]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    layers: Option<u32>,
    /// MiB to move in each round [default: 256; on a GPU, 2048]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=16384))]
    mib: Option<u32>,
    /// Timed rounds, after one to warm up. The median is reported [default: 9; on a GPU, up to 101 in half a second]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..=10000))]
    rounds: Option<u32>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Be the process that holds the pages, until standard input closes
    #[arg(long, hide = true)]
    hold: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Device {
    Cpu,
    Cuda,
}

impl Args {
    fn layout(&self) -> Layout {
        let (layers, heads, head_dim) = if self.device == Device::Cpu { (30, 3, 64) } else { (32, 8, 128) };
        Layout { page_tokens: PAGE_TOKENS, head_dim, layers: (0..layers).collect(), heads: 0..heads }
    }

    fn pages(&self) -> usize {
        let mib = self.mib.unwrap_or(if self.device == Device::Cpu { 256 } else { 2048 });
        (((mib as usize) << 20) / self.layout().page_bytes()).max(1)
    }

    fn transports(&self) -> Vec<TransportKind> {
        match (self.transport.as_deref().and_then(TransportKind::named), self.device) {
            (Some(kind), _) => vec![kind],
            (None, Device::Cpu) => vec![TransportKind::Tcp],
            (None, Device::Cuda) => vec![TransportKind::Shm, TransportKind::Tcp],
        }
    }

    /// The layers in a read, for each measurement.
    fn blocks(&self) -> anyhow::Result<Vec<u32>> {
        let all = self.layout().layers.len() as u32;
        ensure!(self.layers.is_none_or(|layers| layers <= all), "--layers is more than the {all} that a page has");
        Ok(match (self.layers, self.device) {
            (Some(layers), _) => vec![layers],
            (None, Device::Cpu) => vec![all],
            (None, Device::Cuda) => vec![all, all / LAYER_BLOCKS],
        })
    }

    /// The seconds of each timed round, the shortest first.
    fn time(&self, mut round: impl FnMut() -> anyhow::Result<f64>) -> anyhow::Result<Vec<f64>> {
        round()?;
        let (mut seconds, began) = (vec![round()?], Instant::now());
        let wants_more = |done| match (self.rounds, self.device) {
            (Some(rounds), _) => done < rounds as usize,
            (None, Device::Cpu) => done < HOST_ROUNDS,
            (None, Device::Cuda) => done < MOST_GPU_ROUNDS && began.elapsed() < GPU_ROUNDS_TIME,
        };
        while wants_more(seconds.len()) {
            seconds.push(round()?);
        }
        seconds.sort_by(f64::total_cmp);
        Ok(seconds)
    }
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    if args.hold {
        return hold(args);
    }
    let (blocks, secret) = (args.blocks()?, ClusterSecret::generate());
    let mut reader = Side::start(args, ClusterSecret::new(&secret), Role::Reader)?;
    let mut command = Command::new(std::env::current_exe()?);
    command.args(std::env::args_os().skip(1)).arg("--hold").env(SecretFlags::VARIABLE, secret);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().context("cannot start the holder")?;
    let line = BufReader::new(child.stdout.take().expect("it is piped")).lines().next();
    let report = line
        .context("the process that holds the pages has failed")
        .and_then(|line| measure(args, &mut reader, serde_json::from_str(&line?)?, &blocks));
    drop(reader);
    // This closes its input first.
    child.wait()?;
    terminal::print(&report?)
}

fn measure(args: &Args, reader: &mut Side, holder: Holder, blocks: &[u32]) -> anyhow::Result<String> {
    let (holders, layout): (Arc<[Holder]>, _) = (Arc::new([holder]), args.layout());
    let (bytes, mut rows) = (args.pages() * layout.page_bytes(), Vec::new());
    let copy = reader.gpu.as_ref().map(|gpu| gpu.measure_copy().map(|rate| (gpu.device.clone(), rate))).transpose()?;
    for (index, transport) in args.transports().into_iter().enumerate() {
        for &block in blocks {
            let seconds = args.time(|| reader.pull(index, &holders, block))?;
            rows.push(Row { transport, run_bytes: block as usize * layout.layer_bytes(), bytes, seconds });
        }
    }
    let Some((device, copy_bytes_per_second)) = copy else {
        let memcpy = (rows[0].transport == TransportKind::Shm).then(|| memcpy::rates(args, bytes)).transpose()?;
        return Ok(report::of_host(&rows[0], memcpy, args.json));
    };
    let seconds = args.time(|| reader.check())?;
    let limits =
        GpuLimits { device, copy_bytes_per_second, check_bytes_per_second: bytes as f64 / seconds[seconds.len() / 2] };
    Ok(report::of_gpu(&rows, &limits, args.json))
}

fn hold(args: &Args) -> anyhow::Result<()> {
    let side = Side::start(args, SecretFlags { cluster_secret_file: None }.load()?, Role::Holder)?;
    terminal::print(&format!("{}\n", serde_json::to_string(&side.offer()?)?))?;
    std::io::copy(&mut std::io::stdin(), &mut std::io::sink())?;
    Ok(())
}
