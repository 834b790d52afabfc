//! The flags that say how a worker uses a GPU. A CPU worker accepts them, and they change nothing there.

use baton_engine::GpuConfig;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "GPU")]
pub(crate) struct GpuFlags {
    /// Give the same bits in any batch, with Baton's own matrix products in place of cuBLAS. The CPU always does
    #[arg(long)]
    enable_deterministic_inference: bool,
    /// The share of the GPU's memory for the weights and the KV pool [default: 0.85, divided among the workers that
    /// `baton up` puts on one GPU]
    #[arg(long, value_name = "FRACTION", value_parser = parse_fraction)]
    mem_fraction_static: Option<f64>,
    /// The first GPU to use. Ranks, and the workers of `baton up`, take the GPUs from this one on, in turn
    #[arg(long, value_name = "GPU", default_value_t = 0)]
    base_gpu_id: u16,
    /// Launch every step kernel by kernel
    #[arg(long, alias = "enforce-eager")]
    disable_cuda_graph: bool,
    /// Launch decode steps kernel by kernel
    #[arg(long)]
    disable_decode_cuda_graph: bool,
    /// Launch prefill steps kernel by kernel
    #[arg(long, alias = "disable-piecewise-cuda-graph")]
    disable_prefill_cuda_graph: bool,
    /// The number of this worker's first rank among the ranks that share the machine's GPUs, and how many they are
    #[arg(long, hide = true, value_name = "NUMBER/COUNT", default_value = "0/1", value_parser = parse_seat)]
    seat: (usize, usize),
}

impl GpuFlags {
    pub fn config(&self) -> GpuConfig {
        GpuConfig {
            first: self.base_gpu_id.into(),
            seat: self.seat,
            memory_fraction: self.mem_fraction_static,
            deterministic: self.enable_deterministic_inference,
            decode_graphs: !(self.disable_cuda_graph || self.disable_decode_cuda_graph),
            prefill_graphs: !(self.disable_cuda_graph || self.disable_prefill_cuda_graph),
        }
    }
}

pub(crate) fn parse_fraction(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|&fraction| fraction > 0.0 && fraction <= 1.0).ok_or("it must be above 0 and at most 1")
}

fn parse_seat(text: &str) -> Result<(usize, usize), &'static str> {
    let seat = text.split_once('/').and_then(|(number, count)| Some((number.parse().ok()?, count.parse().ok()?)));
    seat.filter(|(number, count)| number < count).ok_or("it must be like 0/2")
}
