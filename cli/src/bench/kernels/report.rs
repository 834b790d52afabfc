//! The results, as a table or as JSON.

use baton_kernels::Ceilings;
use serde_json::{Value, json};

use super::cases::{Cost, Workload};

const EMULATED: &str = "This GPU is an emulator, so these rates mean nothing.";

pub struct Report {
    pub device: String,
    pub is_emulated: bool,
    pub workload: Workload,
    pub ceilings: Ceilings,
    pub rows: Vec<Row>,
}

pub struct Row {
    pub name: &'static str,
    /// Sequences, new tokens in each, and tokens in each.
    pub sizes: [usize; 3],
    pub cost: Cost,
    pub operands: Operands,
    pub seconds: f64,
}

/// What a kernel's products take on a CPU, which decides their limit there.
#[derive(Clone, Copy)]
pub enum Operands {
    Bf16,
    F32,
    Int8,
}

impl Row {
    fn flops_limit(&self, ceilings: Ceilings) -> f64 {
        let own = match self.operands {
            Operands::Bf16 => None,
            Operands::F32 => ceilings.f32_flops_per_second,
            Operands::Int8 => ceilings.integer_ops_per_second,
        };
        own.unwrap_or(ceilings.flops_per_second)
    }

    /// FLOPs and bytes in a second.
    fn rates(&self) -> (f64, f64) {
        (self.cost.flops as f64 / self.seconds, self.cost.bytes as f64 / self.seconds)
    }
}

impl Report {
    pub fn table(&self) -> String {
        let Ceilings { flops_per_second, f32_flops_per_second, integer_ops_per_second, bytes_per_second } =
            self.ceilings;
        let mut text = format!(
            "Device: {}\nShape:  {}\nLimits: {:.1} GFLOP/s{} and {:.1} GB/s, as measured just now\n\n\
             KERNEL             SEQUENCES  TOKENS  CONTEXT  MICROSECONDS   GFLOP/s  OF LIMIT     GB/s  OF LIMIT\n",
            self.device,
            self.workload.name,
            flops_per_second / 1e9,
            f32_flops_per_second.zip(integer_ops_per_second).map_or(String::new(), |(floats, integers)| {
                format!(" ({:.1} in f32 for recurrent layers, {:.1} for integer weights)", floats / 1e9, integers / 1e9)
            }),
            bytes_per_second / 1e9,
        );
        for row in &self.rows {
            let ([sequences, tokens, context], (flops, bytes)) = (row.sizes, row.rates());
            let arithmetic = match row.cost.flops {
                0 => format!("{:>8}  {:>8}", "-", "-"),
                _ => format!("{:>8.1}  {:>7.0}%", flops / 1e9, 100.0 * flops / row.flops_limit(self.ceilings)),
            };
            text += &format!(
                "{:<17}  {sequences:>9}  {tokens:>6}  {context:>7}  {:>12.1}  {arithmetic}  {:>7.1}  {:>7.0}%\n",
                row.name,
                row.seconds * 1e6,
                bytes / 1e9,
                100.0 * bytes / bytes_per_second,
            );
        }
        if self.is_emulated { format!("{text}\n{EMULATED}\n") } else { text }
    }

    pub fn json(&self) -> Value {
        let Ceilings { flops_per_second, f32_flops_per_second, integer_ops_per_second, bytes_per_second } =
            self.ceilings;
        let Workload { name, hidden, intermediate, heads, kv_heads, head_dim, vocab, layers, .. } = self.workload;
        let kernel = |row: &Row| {
            let ([sequences, tokens, context], (flops, bytes)) = (row.sizes, row.rates());
            json!({
                "name": row.name, "sequences": sequences, "tokens": tokens, "context": context,
                "seconds": row.seconds, "flops": row.cost.flops, "bytes": row.cost.bytes,
                "share_of_arithmetic": flops / row.flops_limit(self.ceilings), "share_of_memory": bytes / bytes_per_second,
            })
        };
        json!({
            "device": self.device,
            "warning": self.is_emulated.then_some(EMULATED),
            "shape": {
                "name": name, "hidden": hidden, "intermediate": intermediate, "heads": heads, "kv_heads": kv_heads,
                "head_dim": head_dim, "vocab": vocab, "layers": layers,
            },
            "limits": {
                "flops_per_second": flops_per_second, "f32_flops_per_second": f32_flops_per_second,
                "integer_ops_per_second": integer_ops_per_second, "bytes_per_second": bytes_per_second,
            },
            "kernels": self.rows.iter().map(kernel).collect::<Vec<_>>(),
        })
    }
}
