//! Times a checkpoint's steps on two CPU threads, with and without LoRA adapters, and what loading them takes.
//!
//! `cargo run -p baton-kernels --example adapters FOLDER`

use std::error::Error;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_batch::{AdapterId, Batch, Chunk, Input, LogitsRequest, NextToken, SamplingParams, WeightsId};
use baton_fixtures::{PROJECTIONS, SeededLora};
use baton_hicache::PageId;
use baton_kernels::cpu::{Cpu, CpuOptions};
use baton_kernels::{Backend, Capacity};
use baton_models::{Lora, Model};

const STREAMS: usize = 16;
const ADAPTERS: usize = 8;
const RANK: usize = 16;
const CONTEXT: usize = 128;
const CAPACITY: Capacity = Capacity { max_rows: 256, max_chunks: STREAMS, max_context: 256, page_tokens: 16 };
const STREAM_PAGES: usize = CAPACITY.max_context / CAPACITY.page_tokens;
/// The cases take turns, so that a busy machine slows all of them alike.
const ROUNDS: usize = 15;
const STEPS: usize = 8;

fn main() -> Result<(), Box<dyn Error>> {
    let folder = PathBuf::from(std::env::args_os().nth(1).ok_or("give the folder of an unquantized checkpoint")?);
    let model = Model::open(&folder)?;
    let (program, options) = (model.architecture().whole(), CpuOptions { threads: 2, spin: true, isa: None });
    let mut cpu = Cpu::new(program.clone(), model.checkpoint(), CAPACITY, options)?;
    cpu.allocate_kv(&vec![1 + STREAMS * STREAM_PAGES; program.caches.len()])?;
    println!("{}", cpu.describe());

    let loader = cpu.loader();
    let weights = timed("loading weights", || loader.weights(model.checkpoint(), &mut |_| Ok(None)))?;
    timed("installing them", || cpu.install_weights(WeightsId(1), weights))?;
    let removed = timed("removing them", || cpu.remove_weights(WeightsId(1)));
    timed("dropping them", || drop(removed));
    let adapter = tempfile::tempdir()?;
    SeededLora::new(0, RANK, PROJECTIONS).write_for(program.tensors(), adapter.path());
    let lora =
        timed("reading an adapter", || Lora::open(adapter.path(), model.architecture()))?.for_program(program)?;
    timed("packing it", || loader.adapter(&lora))?;
    (0..ADAPTERS as u32).try_for_each(|id| cpu.install_adapter(AdapterId(id), loader.adapter(&lora)?))?;

    let batch = |streams: usize, start: usize, rows: usize, adapters: usize| {
        let chunk = |stream: usize| {
            let pages = Vec::from_iter((1..=STREAM_PAGES).map(|page| PageId((stream * STREAM_PAGES + page) as u32)));
            let next_token = NextToken::Sampled(SamplingParams::GREEDY);
            Chunk {
                start: start as u32,
                input: Input::Known((0..rows).map(|row| (stream + row) as u32).collect()),
                pages: Arc::new(program.caches.iter().map(|_| pages.clone()).collect()),
                logits_requests: [LogitsRequest { row: rows as u32 - 1, next_token, logprobs: None, token_ids: None }]
                    .into(),
                adapter: stream.checked_rem(adapters).map(|id| AdapterId(id as u32)),
            }
        };
        Batch { chunks: (0..streams).map(chunk).collect(), ..Batch::default() }
    };
    for start in (0..CONTEXT).step_by(16) {
        step(&mut cpu, &batch(STREAMS, start, 16, 0));
    }
    for (streams, start, rows, counts) in
        [(STREAMS, CONTEXT, 1, &[0, 1, ADAPTERS][..]), (1, CONTEXT, 1, &[0, 1]), (1, 0, CONTEXT, &[0, 1])]
    {
        let times = medians(&mut cpu, &Vec::from_iter(counts.iter().map(|&count| batch(streams, start, rows, count))));
        for (count, time) in counts.iter().zip(&times) {
            let share = 100.0 * times[0].div_duration_f32(*time);
            println!("{streams} streams of {rows} rows, {count} adapters: {time:.2?} a step, {share:.0}% of the rate");
        }
    }
    Ok(())
}

fn timed<T>(what: &str, work: impl FnOnce() -> T) -> T {
    let (began, result) = (Instant::now(), work());
    println!("{what}: {:.1?}", began.elapsed());
    result
}

fn step(cpu: &mut Cpu, batch: &Batch) -> Duration {
    let began = Instant::now();
    cpu.step(batch, Box::new(drop), Box::new(|scored| drop(scored.expect("the step runs"))));
    began.elapsed()
}

/// The median time of a step of each batch.
fn medians(cpu: &mut Cpu, batches: &[Batch]) -> Vec<Duration> {
    let mut times = vec![Vec::new(); batches.len()];
    for _ in 0..ROUNDS {
        for (batch, times) in batches.iter().zip(&mut times) {
            times.extend((0..STEPS).map(|_| step(cpu, batch)));
        }
    }
    times.iter_mut().map(|times| *times.select_nth_unstable(ROUNDS * STEPS / 2).1).collect()
}
