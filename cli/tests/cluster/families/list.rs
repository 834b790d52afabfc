//! The families that the tests serve. A family's line here gives it every test in `families` and `gpu_ranks`.

/// What `--device cuda` does with a family.
pub enum Cuda {
    Serves,
    /// It refuses to start, with an error that has this text.
    #[allow(dead_code, reason = "every family may be served on CUDA")]
    Refuses(&'static str),
}

/// Calls the macro `$each` with each family's module name, fixture and [`Cuda`].
macro_rules! for_each_family {
    ($each:ident) => {
        $each!(deepseek_v3, "tiny-deepseek_v3", Cuda::Serves);
        $each!(deepseek_v32, "tiny-deepseek_v32", Cuda::Serves);
        $each!(gemma3, "tiny-gemma3", Cuda::Serves);
        $each!(gemma4, "tiny-gemma4", Cuda::Serves);
        $each!(gemma4_moe, "tiny-gemma4_moe", Cuda::Serves);
        $each!(glm4_moe, "tiny-glm4_moe", Cuda::Serves);
        $each!(glm5_next, "tiny-glm5_next", Cuda::Serves);
        $each!(glm_moe_dsa, "tiny-glm_moe_dsa", Cuda::Serves);
        $each!(gpt_oss, "tiny-gpt_oss", Cuda::Serves);
        $each!(granite, "tiny-granite", Cuda::Serves);
        $each!(granitemoe, "tiny-granitemoe", Cuda::Serves);
        $each!(kimi_linear, "tiny-kimi_linear", Cuda::Serves);
        $each!(llama3, "tiny-llama3", Cuda::Serves);
        $each!(mistral, "tiny-mistral-swa", Cuda::Serves);
        $each!(mixtral, "tiny-mixtral", Cuda::Serves);
        $each!(olmo2, "tiny-olmo2", Cuda::Serves);
        $each!(qwen2, "tiny-qwen2", Cuda::Serves);
        $each!(qwen3, "tiny-qwen3", Cuda::Serves);
        $each!(qwen3_5, "tiny-qwen3_5", Cuda::Serves);
        $each!(qwen3_5_moe, "tiny-qwen3_5_moe", Cuda::Serves);
        $each!(qwen3_moe, "tiny-qwen3_moe", Cuda::Serves);
        $each!(qwen3_next, "tiny-qwen3_next", Cuda::Serves);
        $each!(smollm3, "tiny-smollm3", Cuda::Serves);
    };
}

pub(crate) use for_each_family;

/// The same for the checkpoints in quantized formats.
macro_rules! for_each_format {
    ($each:ident) => {
        $each!(awq, "quantized/awq", Cuda::Serves);
        $each!(ct_fp8_channel, "quantized/ct-fp8-channel", Cuda::Serves);
        $each!(ct_mxfp4, "quantized/ct-mxfp4", Cuda::Serves);
        $each!(ct_nvfp4, "quantized/ct-nvfp4", Cuda::Serves);
        $each!(ct_w4a16, "quantized/ct-w4a16", Cuda::Serves);
        $each!(ct_w4a16_zeros, "quantized/ct-w4a16-zeros", Cuda::Serves);
        $each!(ct_w8a16, "quantized/ct-w8a16", Cuda::Serves);
        $each!(ct_w8a8, "quantized/ct-w8a8", Cuda::Serves);
        $each!(fp8_block, "quantized/fp8-block", Cuda::Serves);
        $each!(fp8_stacked, "quantized/fp8-stacked", Cuda::Serves);
        $each!(fp8_tensor, "quantized/fp8-tensor", Cuda::Serves);
        $each!(gptq_4, "quantized/gptq-4", Cuda::Serves);
        $each!(gptq_8_v2, "quantized/gptq-8-v2", Cuda::Serves);
        $each!(gptq_act_order, "quantized/gptq-act-order", Cuda::Serves);
        $each!(modelopt_nvfp4, "quantized/modelopt-nvfp4", Cuda::Serves);
        $each!(mxfp4, "quantized/mxfp4", Cuda::Serves);
    };
}

pub(crate) use for_each_format;
