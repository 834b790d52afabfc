//! A broken drafter changes no answer, so its logprobs are compared with PyTorch's here. They run on a GPU if there is one.

use baton_fixtures::fixture;
use baton_kernels::cpu::{Cpu, CpuOptions};
use baton_kernels::cuda::{self, Cuda, CudaOptions};
use baton_models::Model;
use baton_scheduler::CONFIDENCE_CLASSES;
use serde_json::Value;

use super::*;

const CAPACITY: Capacity = Capacity { max_rows: 128, max_chunks: 2, max_context: 256, page_tokens: PAGE_TOKENS };
const DEPTH: usize = 3;

fn open(program: Program, model: &Model, capacity: Capacity) -> Result<Box<dyn Backend>, BackendError> {
    Ok(if cuda::absence().is_none() {
        let options = CudaOptions { ordinal: 0, deterministic: true, decode_graphs: true, prefill_graphs: true };
        Box::new(Cuda::new(program, model.checkpoint(), capacity, options)?)
    } else {
        Box::new(Cpu::new(program, model.checkpoint(), capacity, CpuOptions { threads: 1, spin: false, isa: None })?)
    })
}

fn load(model: &Model, program: Program, hidden: Option<HiddenStates>) -> Drafter {
    let (plan, served) = (DrafterPlan { program, hidden, context_length: 256 }, (CAPACITY, model.config().vocab));
    let drafter = Drafter::load(plan, served, DEPTH, |program, capacity| open(program, model, capacity)).unwrap();
    Drafter { top_logprobs: 128, ..drafter }
}

fn job(slot: usize, start: usize, tokens: &[TokenId], most: usize) -> DraftJob {
    let (tokens, acceptance) = (tokens.to_vec(), [1.0; CONFIDENCE_CLASSES]);
    DraftJob { slot, start, tokens, hidden_row: 0, most, acceptance, least_chance: 0.0 }
}

fn open_with_reference(name: &str) -> (Model, Value) {
    let folder = fixture(name);
    let reference = serde_json::from_slice(&std::fs::read(folder.join("reference.json")).unwrap()).unwrap();
    (Model::open(&folder).unwrap(), reference)
}

fn field<T: serde::de::DeserializeOwned>(value: &Value) -> T {
    T::deserialize(value).unwrap()
}

fn check_mtp(name: &str) {
    let (model, reference) = open_with_reference(&format!("mtp/{name}"));
    let (whole, mtp) = (model.architecture().whole().clone().with_all_hidden_states(), model.mtp().unwrap().unwrap());
    let hidden = HiddenStates { served: whole.hidden_states().unwrap(), input: mtp.input };
    // A standalone drafter runs the served model's steps.
    let (mut served, mut drafter) = (load(&model, whole, None), load(&model, mtp.program, Some(hidden)));
    let (text, prefixes): (Vec<TokenId>, Vec<usize>) = (field(&reference["text"]), field(&reference["prefixes"]));
    let (mut start, mut errors) = (0, Vec::new());
    for (case, end) in prefixes.iter().map(|prefix| prefix - 1).enumerate() {
        // Another sequence's rows come first.
        let step = [job(0, 0, &text[..2], 0), job(1, start, &text[start..end], 0)];
        served.run(&step, &*drafter.backend, 0).unwrap();
        let jobs =
            [job(1, 0, &text[1..3], 1), DraftJob { hidden_row: 2, ..job(0, start, &text[start + 1..=end], DEPTH) }];
        let draft = drafter.run(&jobs, &*served.backend, 2 + end - start).unwrap().remove(1);
        for (depth, token) in draft.iter().enumerate() {
            let ids: Vec<TokenId> = field(&reference["ids"][case][depth]);
            let found = ids.iter().map(|&id| token.top.iter().find(|it| it.id == id).map_or(-20.0, |it| it.logprob));
            errors
                .extend(found.zip(field::<Vec<f32>>(&reference["logprobs"][case][depth])).map(|(a, b)| (a - b).abs()));
            // After a near tie, the two drafts are different texts.
            if token.id != ids[0] {
                break;
            }
        }
        start = end;
    }
    let mean = errors.iter().sum::<f32>() / errors.len() as f32;
    println!("{name}: a mean error of {mean} in {} logprobs", errors.len());
    assert!(errors.len() >= 8 * prefixes.len() * (DEPTH - 1) && mean <= field(&reference["tolerance"]));
}

macro_rules! mtp_agrees_with_pytorch {
    ($($family:ident)*) => {
        mod mtp_agrees_with_pytorch {
            $(#[test]
            fn $family() {
                super::check_mtp(stringify!($family));
            })*
        }
    };
}

mtp_agrees_with_pytorch!(deepseek_v3 deepseek_v32 glm4_moe glm_moe_dsa glm5_next qwen3_next qwen3_5 qwen3_5_moe);

#[test]
fn a_standalone_model_agrees_with_transformers_and_keeps_nothing_of_its_drafts() {
    for name in ["tiny-llama3", "tiny-gemma3", "tiny-qwen3_5"] {
        let (model, reference) = open_with_reference(name);
        let [mut drafter, served] = [(); 2].map(|()| load(&model, model.architecture().whole().clone(), None));
        let mut run = |job: DraftJob| drafter.run(&[job], &*served.backend, 0).unwrap().remove(0);
        let (text, expected): (Vec<TokenId>, Vec<f32>) =
            (field(&reference["cases"][2]["input_ids"]), field(&reference["cases"][2]["next_logprobs"]));
        let pieces = [0, 1, 15, 16, 33, 47, text.len()];
        let drafts = pieces.windows(2).map(|piece| run(job(1, piece[0], &text[piece[0]..piece[1]], DEPTH)));
        let draft = Vec::from_iter(drafts).pop().unwrap();
        let errors = draft[0].top.iter().map(|top| (top.logprob - expected[top.id as usize]).abs());
        assert!(errors.sum::<f32>() / 128.0 < 0.05, "{name}");

        let drafted = text.iter().copied().chain(draft[..DEPTH - 1].iter().map(|token| token.id));
        assert_eq!(run(job(0, 0, &Vec::from_iter(drafted), 1)), draft[DEPTH - 1..], "{name}");
    }
}
