//! The tiny checkpoints on the CPU, with adapters that PEFT has also run.

use std::path::Path;
use std::sync::Arc;

use baton_batch::{AdapterId, Batch, Chunk, Input, LogitsRequest, NextToken};
use baton_fixtures::{Gguf, committed, fixture};
use baton_hicache::PageId;
use baton_kernels::cpu::{Cpu, CpuOptions};
use baton_kernels::{Backend, Capacity};
use baton_models::{Lora, Model};
use baton_request::Scored;
use serde_json::Value;

const CAPACITY: Capacity = Capacity { max_rows: 64, max_chunks: 1, max_context: 64, page_tokens: 64 };
/// The bounds that the cluster's tests put on the errors of a dense model without an adapter.
const MEAN: f32 = 0.04;
const WORST: f32 = 0.35;

fn json(path: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// Scores each of `tokens` after the first, and then the whole vocabulary.
fn score(cpu: &mut Cpu, model: &Model, tokens: &[u32], adapter: Option<AdapterId>) -> Vec<f32> {
    let request = |row: usize| LogitsRequest {
        row: row as u32,
        next_token: NextToken::Given(0),
        logprobs: Some(0),
        token_ids: Some(tokens.get(row + 1).map_or((0..model.config().vocab as u32).collect(), |&next| [next].into())),
    };
    let pages = Arc::new(model.architecture().whole().caches.iter().map(|_| vec![PageId(1)]).collect());
    let logits_requests = (0..tokens.len()).map(request).collect();
    let chunks = vec![Chunk { start: 0, input: Input::Known(tokens.to_vec()), pages, logits_requests, adapter }];
    let (finish, result) = std::sync::mpsc::channel();
    cpu.step(&Batch { chunks, ..Batch::default() }, Box::new(drop), Box::new(move |scored| _ = finish.send(scored)));
    result.recv().unwrap().unwrap().into_iter().flat_map(|Scored { asked, .. }| asked).collect()
}

/// The mean and the largest difference from the logprobs in the folder `reference`, over the cases that fit a page.
fn errors(model: &Model, adapter: Option<&Path>, reference: &Path) -> (f32, f32) {
    let (program, options) = (model.architecture().whole(), CpuOptions { threads: 2, spin: false, isa: None });
    let mut cpu = Cpu::new(program.clone(), model.checkpoint(), CAPACITY, options).unwrap();
    cpu.allocate_kv(&vec![2; program.caches.len()]).unwrap();
    let id = adapter.map(|folder| {
        let adapter = Lora::open(folder, model.architecture()).unwrap().for_program(program).unwrap();
        cpu.install_adapter(AdapterId(0), cpu.loader().adapter(&adapter).unwrap()).unwrap();
        AdapterId(0)
    });
    let mut errors = Vec::new();
    for case in json(&reference.join("reference.json"))["cases"].as_array().unwrap() {
        let tokens: Vec<u32> = serde_json::from_value(case["input_ids"].clone()).unwrap();
        if tokens.len() <= CAPACITY.page_tokens {
            let theirs = ["logprobs", "next_logprobs"].iter().flat_map(|key| case[key].as_array().unwrap());
            let (ours, theirs) = (score(&mut cpu, model, &tokens, id), Vec::from_iter(theirs));
            assert_eq!(ours.len(), theirs.len());
            errors.extend(ours.iter().zip(theirs).map(|(ours, theirs)| (ours - theirs.as_f64().unwrap() as f32).abs()));
        }
    }
    (errors.iter().sum::<f32>() / errors.len() as f32, errors.into_iter().fold(0.0, f32::max))
}

fn assert_agrees(model: &Model, name: &str) {
    let folder = fixture(&format!("lora/{name}"));
    let [(mean, worst), (mean_without, _)] = [Some(&*folder), None].map(|adapter| errors(model, adapter, &folder));
    println!("{name}: {mean:.4} on average and {worst:.4} at worst, and {mean_without:.4} without the adapter");
    assert!(mean <= MEAN && worst <= WORST && mean_without > 3.0 * MEAN, "{name}");
}

#[test]
fn adapters_give_the_logprobs_of_peft() {
    let folders = Vec::from_iter(committed("lora").read_dir().unwrap());
    assert!(folders.len() >= 4);
    for name in folders.into_iter().map(|folder| folder.unwrap().file_name().into_string().unwrap()) {
        assert_agrees(&Model::open(&fixture(&format!("tiny-{name}"))).unwrap(), &name);
    }
}

#[test]
fn adapters_give_the_logprobs_of_peft_on_a_gguf_file_whose_converter_moved_rows_and_columns() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["llama3", "qwen3_5"] {
        let file = Gguf::converted(&format!("tiny-{name}")).write(folder.path(), &format!("{name}.gguf"));
        assert_agrees(&Model::open(&file).unwrap(), name);
    }
}

#[test]
fn an_adapter_on_a_quantized_base_is_within_the_same_bounds_of_what_quantizing_costs_that_base() {
    let model = Model::open(&fixture("tiny-llama3")).unwrap().quantized(Some("int8")).unwrap();
    let (base_mean, base_worst) = errors(&model, None, &fixture("tiny-llama3"));
    let adapter = fixture("lora/llama3");
    let (mean, worst) = errors(&model, Some(&adapter), &adapter);
    println!("{mean:.4} on average and {worst:.4} at worst, and {base_mean:.4} and {base_worst:.4} for the base");
    assert!(mean <= base_mean + MEAN && worst <= base_worst + WORST);
}
