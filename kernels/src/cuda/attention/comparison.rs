//! Compares two sets of attention kernels at start, since NVIDIA does not promise that wgmma rounds as mma.sync does.

use std::mem::replace;

use baton_batch::{Batch, Chunk, Input};
use baton_hicache::{Layout, PageId, PerGroup};

use super::kernels::AttentionKernels;
use super::shape::{Operands, ShapeAttention, Workspace};
use super::tiles::SPLIT_KEYS;
use crate::BackendError;
use crate::cuda::driver::{Address, DeviceMemory, Result, Stream};
use crate::cuda::group::KvGroup;
use crate::cuda::pages::KvLayer;
use crate::cuda::plan::Plan;
use crate::cuda::weights::Matrix;

/// The compared sequence ends past a split, and in the middle of a page.
const CONTEXT: usize = SPLIT_KEYS + 25;

/// Switches `attention` to `kernels`, if they give the same bits as its present kernels for a prefill and a decode.
pub(super) fn adopt(
    attention: &mut ShapeAttention,
    kernels: AttentionKernels,
    stream: &Stream,
    workspace: &Workspace,
    like: &KvGroup,
) -> Result<()> {
    let (layout, pages) =
        (Layout { layers: vec![0], ..like.layout.clone() }, CONTEXT.div_ceil(like.layout.page_tokens));
    let arena = Matrix::random(stream, pages * layout.page_bytes() / 16, 8, 0)?;
    let group = KvGroup { layout, pages, visible_tokens: usize::MAX, ..*like };
    let chunk = |rows: usize| Chunk {
        start: (CONTEXT - rows) as u32,
        input: Input::Known(vec![0; rows]),
        pages: PerGroup::from_iter([(0..pages as u32).map(PageId).collect()]).into(),
        logits_requests: Default::default(),
        adapter: None,
    };
    let chunks = vec![chunk(kernels.wide.queries.div_ceil(attention.group_size)), chunk(1)];
    let batch = Batch { chunks, trailer_writes: Vec::new(), weights: Default::default() };
    let (rows, kv_width) = (batch.rows(), attention.kv_heads * attention.head_dim);
    let qkv = Matrix::random(stream, rows, (attention.group_size + 2) * kv_width, 1)?;
    let attended =
        DeviceMemory::new(&stream.context, 2 * rows * attention.group_size * kv_width, "a comparison of kernels")?;

    let result = |attention: &ShapeAttention| {
        let mut plan = Plan::default();
        plan.start(&batch, rows, std::slice::from_ref(&group));
        attention.plan(&mut plan, &batch, 0, &group);
        let uploaded = DeviceMemory::new(&stream.context, plan.bytes().len(), "a comparison of kernels")?;
        stream.upload(uploaded.address(), plan.bytes())?;
        let (plan, qkv) = (uploaded.address(), qkv.memory.address());
        let layer = KvLayer { index: 0, group: &group, arena: arena.memory.address(), offset: 0 };
        let operands = Operands {
            plan,
            qkv,
            qkv_width: (attention.group_size + 2) * kv_width,
            sinks: Address::NULL,
            attended: attended.address(),
            rows,
            scale: (attention.head_dim as f32).sqrt().recip(),
        };
        stream.result_of(&attended, || attention.launch(stream, workspace, operands, &layer, |_| true))
    };
    let expected = result(attention)?;
    let own = replace(&mut attention.kernels, kernels);
    let differs = || BackendError::Unsupported("it gives other bits than mma.sync".to_owned());
    let verdict = result(attention).and_then(|got| if got == expected { Ok(()) } else { Err(differs()) });
    verdict.inspect_err(|_| attention.kernels = own)
}
