//! The results, as a table or as JSON.

use baton_kernels::Ceilings;
use serde_json::{Value, json};

use super::cases::{Case, Cost, Workload};

const EMULATED: &str = "This GPU is an emulator, so these rates mean nothing.";

pub struct Report {
    pub device: String,
    pub is_emulated: bool,
    pub workload: Workload,
    pub ceilings: Ceilings,
    pub rows: Vec<Row>,
}

pub struct Row {
    pub case: Case,
    pub cost: Cost,
    pub seconds: f64,
}

impl Row {
    /// FLOPs and bytes in a second.
    fn rates(&self) -> (f64, f64) {
        (self.cost.flops as f64 / self.seconds, self.cost.bytes as f64 / self.seconds)
    }
}

impl Report {
    pub fn table(&self) -> String {
        let Ceilings { flops_per_second, bytes_per_second } = self.ceilings;
        let mut text = format!(
            "Device: {}\nShape:  {}\nLimits: {:.1} GFLOP/s and {:.1} GB/s, as measured just now\n\n\
             KERNEL             SEQUENCES  TOKENS  CONTEXT  MICROSECONDS   GFLOP/s  OF LIMIT     GB/s  OF LIMIT\n",
            self.device,
            self.workload.name,
            flops_per_second / 1e9,
            bytes_per_second / 1e9,
        );
        for row in &self.rows {
            let (Case { sequences, tokens, context, .. }, (flops, bytes)) = (row.case, row.rates());
            let arithmetic = match row.cost.flops {
                0 => format!("{:>8}  {:>8}", "-", "-"),
                _ => format!("{:>8.1}  {:>7.0}%", flops / 1e9, 100.0 * flops / flops_per_second),
            };
            text += &format!(
                "{:<17}  {sequences:>9}  {tokens:>6}  {context:>7}  {:>12.1}  {arithmetic}  {:>7.1}  {:>7.0}%\n",
                row.case.name(),
                row.seconds * 1e6,
                bytes / 1e9,
                100.0 * bytes / bytes_per_second,
            );
        }
        if self.is_emulated { format!("{text}\n{EMULATED}\n") } else { text }
    }

    pub fn json(&self) -> Value {
        let Ceilings { flops_per_second, bytes_per_second } = self.ceilings;
        let Workload { name, hidden, intermediate, heads, kv_heads, head_dim, vocab, layers, .. } = self.workload;
        let kernel = |row: &Row| {
            let (Case { sequences, tokens, context, .. }, (flops, bytes)) = (row.case, row.rates());
            json!({
                "name": row.case.name(), "sequences": sequences, "tokens": tokens, "context": context,
                "seconds": row.seconds, "flops": row.cost.flops, "bytes": row.cost.bytes,
                "share_of_arithmetic": flops / flops_per_second, "share_of_memory": bytes / bytes_per_second,
            })
        };
        json!({
            "device": self.device,
            "warning": self.is_emulated.then_some(EMULATED),
            "shape": {
                "name": name, "hidden": hidden, "intermediate": intermediate, "heads": heads, "kv_heads": kv_heads,
                "head_dim": head_dim, "vocab": vocab, "layers": layers,
            },
            "limits": {"flops_per_second": flops_per_second, "bytes_per_second": bytes_per_second},
            "kernels": self.rows.iter().map(kernel).collect::<Vec<_>>(),
        })
    }
}
