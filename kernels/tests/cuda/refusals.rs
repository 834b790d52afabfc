//! What the back end cannot do, it says.

use std::sync::Arc;
use std::sync::mpsc;

use baton_batch::{Batch, Chunk, Input, LogitsRequest, NextToken};
use baton_hicache::PageId;
use baton_kernels::cuda::{self, Cuda, CudaOptions};
use baton_kernels::{Backend, BackendError};

use crate::model::shape;
use crate::rig::{self, EAGER, Rig};

#[test]
fn a_gpu_that_is_not_there_is_an_error_that_says_what_to_do_with_or_without_a_driver() {
    let opened = Cuda::new(shape([8, 8, 1, 1, 32, 8]), CudaOptions { ordinal: 4096, ..EAGER });
    for error in [cuda::probe(4096).err(), opened.err()] {
        let Some(BackendError::Unsupported(text)) = error else { panic!("{error:?}") };
        assert!(text.contains("install NVIDIA's driver") || text.contains("CUDA_VISIBLE_DEVICES"), "{text}");
    }
}

#[test]
fn a_model_that_the_kernels_cannot_run_is_refused_with_the_size_at_fault() {
    for (sizes, fault) in [
        ([8, 8, 1, 1, 72, 8], "head size that is a multiple of 16, up to 256, not 72"),
        ([8, 8, 1, 1, 512, 8], "not 512"),
        ([8, 8, 4, 3, 32, 8], "not 3 and 4"),
        ([12, 8, 1, 1, 32, 8], "hidden size"),
        ([8, 0, 1, 1, 32, 8], "intermediate size"),
    ] {
        let error = Cuda::new(shape(sizes), EAGER).err().unwrap().to_string();
        assert!(error.contains(fault), "{error}");
    }
}

#[test]
fn a_pool_that_does_not_fit_is_refused_and_a_smaller_one_can_follow() {
    needs_gpu!();
    let shape = shape([8, 8, 1, 1, 32, 8]);
    let (mut cuda, groups) = (Cuda::new(shape.clone(), EAGER).unwrap(), rig::groups(&shape, 2, 16));
    let ((free, total), mut too_large) = (cuda.memory().unwrap(), groups.clone());
    assert!(0 < free && free < total);
    too_large[1].pages = total / groups[1].layout.page_bytes() + 1;
    let error = cuda.allocate_kv(&too_large).err().unwrap();
    assert!(matches!(&error, BackendError::OutOfMemory(text) if text.contains("MiB for the KV pool")), "{error}");
    assert_eq!(cuda.allocate_kv(&groups).unwrap().len(), 2);
}

#[test]
fn the_two_modes_have_different_numerics() {
    needs_gpu!();
    let open = |deterministic| Cuda::new(shape([8, 8, 1, 1, 32, 8]), CudaOptions { deterministic, ..EAGER }).unwrap();
    assert_ne!(open(true).numerics(), open(false).numerics());
}

#[test]
fn a_batch_that_reaches_outside_the_buffers_fails_its_step_and_leaves_the_gpu_working() {
    needs_gpu!();
    let mut rig = Rig::plain(&shape([8, 8, 1, 1, 32, 10]), EAGER);
    let good = rig.rows(0, 0, 2);
    let pick = |row, token| vec![LogitsRequest { row, next_token: NextToken::Given(token), logprobs: None }];
    for (chunk, cause) in [
        (Chunk { input: Input::Known(vec![10]), ..good.clone() }, "token 10"),
        (Chunk { input: Input::Known(vec![0; 1025]), ..good.clone() }, "1025 rows"),
        (Chunk { input: Input::SampledBy { index: 0 }, ..good.clone() }, "no pick 0"),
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
        (Chunk { logits_requests: pick(2, 0).into(), ..good.clone() }, "no row 2"),
        (Chunk { logits_requests: pick(0, 11).into(), ..good.clone() }, "token 11"),
    ] {
        let (finish, result) = mpsc::channel();
        let (batch, done) =
            (Batch { chunks: vec![chunk], trailer_writes: Vec::new() }, move |x| finish.send(x).unwrap());
        rig.cuda.step(&batch, &|pass| pass.rope_and_store(1), Box::new(|_| ()), Box::new(done));
        let error = result.recv().unwrap().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(rig.run(vec![good], &|pass| pass.rope_and_store(1)), []);
}
