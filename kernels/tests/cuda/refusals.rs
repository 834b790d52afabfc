//! What the back end cannot do, it says.

use std::sync::Arc;

use baton_batch::{Chunk, Input, LogitsRequest, NextToken};
use baton_hicache::PageId;
use baton_kernels::cuda::{self, Cuda, CudaOptions};
use baton_kernels::{Backend, BackendError};
use baton_program::Dtype;

use crate::common::Model;
use crate::rig::{EAGER, on_gpu};

const SIZES: [usize; 6] = [8, 8, 1, 1, 32, 8];

fn open(sizes: [usize; 6], options: CudaOptions) -> Result<Cuda, BackendError> {
    let model = Model::plain(sizes);
    Cuda::new(model.program.clone(), &model, model.capacity, options)
}

#[test]
fn a_gpu_that_is_not_there_is_an_error_that_says_what_to_do_with_or_without_a_driver() {
    let opened = open(SIZES, CudaOptions { ordinal: 4096, ..EAGER });
    for error in [cuda::probe(4096).err(), opened.err()] {
        let Some(BackendError::Unsupported(text)) = error else { panic!("{error:?}") };
        assert!(text.contains("install NVIDIA's driver") || text.contains("CUDA_VISIBLE_DEVICES"), "{text}");
    }
}

#[test]
fn a_model_that_the_kernels_cannot_run_is_refused_with_the_size_at_fault() {
    for (sizes, fault) in [
        ([8, 8, 1, 1, 72, 8], "head size that is a multiple of 16, up to 256, or of 512, not 72"),
        ([8, 8, 1, 1, 384, 8], "not 384"),
        ([12, 8, 1, 1, 32, 8], "hidden and intermediate sizes that are multiples of 8, up to 1048576, not 12"),
        ([8, 20, 1, 1, 32, 8], "not 20"),
    ] {
        let error = open(sizes, EAGER).err().unwrap().to_string();
        assert!(error.contains(fault), "{error}");
    }
}

#[test]
fn a_latent_that_is_too_wide_for_the_gpus_shared_memory_is_refused_with_the_most_that_fits() {
    needs_gpu!();
    let open = |rank| {
        let model = Model::latent("deepseek_v3", [1, rank, 8, 64, 8], 1, Dtype::Bf16, serde_json::json!({}));
        Cuda::new(model.program.clone(), &model, model.capacity, EAGER).map(drop)
    };
    // Only GPUs that give a block 99 KiB refuse it.
    if let Err(error) = open(960) {
        let error = error.to_string();
        assert!(error.contains("99 KiB") && error.contains("can come to at most 992, not 1024"), "{error}");
        assert_eq!(open(928), Ok(()));
    }
}

#[test]
fn a_pool_that_does_not_fit_is_refused_and_a_smaller_one_can_follow() {
    needs_gpu!();
    let mut cuda = open(SIZES, EAGER).unwrap();
    let (free, total) = cuda.memory().unwrap();
    assert!(0 < free && free < total);
    let page_bytes = Model::plain(SIZES).program.cache_specs(16)[1].layout.page_bytes();
    let error = cuda.allocate_kv(&[9, total / page_bytes + 1]).err().unwrap();
    assert!(matches!(&error, BackendError::OutOfMemory(text) if text.contains("MiB for the KV pool")), "{error}");
    assert_eq!(cuda.allocate_kv(&[9, 9]).unwrap().len(), 2);
}

#[test]
fn the_two_modes_have_different_numerics() {
    needs_gpu!();
    let with = |deterministic| open(SIZES, CudaOptions { deterministic, ..EAGER }).unwrap();
    assert_ne!(with(true).numerics(), with(false).numerics());
}

#[test]
fn a_batch_that_reaches_outside_the_buffers_fails_its_step_and_leaves_the_gpu_working() {
    needs_gpu!();
    let mut rig = on_gpu(&Model::plain([8, 8, 1, 1, 32, 10]), EAGER);
    let good = rig.rows(0, 0, 2);
    let requests =
        |row, token| vec![LogitsRequest { row, next_token: NextToken::Given(token), logprobs: None, token_ids: None }];
    for (chunk, cause) in [
        (Chunk { input: Input::Known(vec![10]), ..good.clone() }, "token 10"),
        (Chunk { input: Input::Known(vec![0; 1025]), ..good.clone() }, "1025 rows"),
        (Chunk { input: Input::SampledBy { index: 0 }, ..good.clone() }, "no token 0"),
        (Chunk { start: 15, ..good.clone() }, "17 tokens"),
        (Chunk { start: 1023, ..good.clone() }, "1023..1025"),
        (
            Chunk { pages: Arc::new([vec![PageId(1)], vec![PageId(9999)]].into_iter().collect()), ..good.clone() },
            "page 9999",
        ),
        (
            Chunk {
                start: 15,
                pages: Arc::new([vec![PageId(1); 2], vec![PageId(1); 2]].into_iter().collect()),
                ..good.clone()
            },
            "written twice",
        ),
        (Chunk { logits_requests: requests(2, 0).into(), ..good.clone() }, "no row 2"),
        (Chunk { logits_requests: requests(0, 11).into(), ..good.clone() }, "token 11"),
    ] {
        let error = rig.refusal(vec![chunk]);
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(rig.run(vec![good]), []);
}
