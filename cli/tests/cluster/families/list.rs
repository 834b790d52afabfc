//! The families that the tests serve. A family's line here gives it every test in `families` and `gpu_families`.

/// Calls the macro `$each` with each family's module name and fixture.
macro_rules! for_each_family {
    ($each:ident) => {
        $each!(deepseek_v3, "tiny-deepseek_v3");
        $each!(deepseek_v32, "tiny-deepseek_v32");
        $each!(gemma3, "tiny-gemma3");
        $each!(gemma4, "tiny-gemma4");
        $each!(gemma4_moe, "tiny-gemma4_moe");
        $each!(glm4_moe, "tiny-glm4_moe");
        $each!(glm5_next, "tiny-glm5_next");
        $each!(glm_moe_dsa, "tiny-glm_moe_dsa");
        $each!(gpt_oss, "tiny-gpt_oss");
        $each!(granite, "tiny-granite");
        $each!(granitemoe, "tiny-granitemoe");
        $each!(kimi_linear, "tiny-kimi_linear");
        $each!(llama3, "tiny-llama3");
        $each!(mistral, "tiny-mistral-swa");
        $each!(mixtral, "tiny-mixtral");
        $each!(olmo2, "tiny-olmo2");
        $each!(qwen2, "tiny-qwen2");
        $each!(qwen3, "tiny-qwen3");
        $each!(qwen3_5, "tiny-qwen3_5");
        $each!(qwen3_5_moe, "tiny-qwen3_5_moe");
        $each!(qwen3_moe, "tiny-qwen3_moe");
        $each!(qwen3_next, "tiny-qwen3_next");
        $each!(smollm3, "tiny-smollm3");
    };
}

pub(crate) use for_each_family;

/// The same for the checkpoints in quantized formats.
macro_rules! for_each_format {
    ($each:ident) => {
        $each!(awq, "quantized/awq");
        $each!(ct_fp8_channel, "quantized/ct-fp8-channel");
        $each!(ct_mxfp4, "quantized/ct-mxfp4");
        $each!(ct_nvfp4, "quantized/ct-nvfp4");
        $each!(ct_w4a16, "quantized/ct-w4a16");
        $each!(ct_w4a16_zeros, "quantized/ct-w4a16-zeros");
        $each!(ct_w8a16, "quantized/ct-w8a16");
        $each!(ct_w8a8, "quantized/ct-w8a8");
        $each!(fp8_block, "quantized/fp8-block");
        $each!(fp8_stacked, "quantized/fp8-stacked");
        $each!(fp8_tensor, "quantized/fp8-tensor");
        $each!(gptq_4, "quantized/gptq-4");
        $each!(gptq_8_v2, "quantized/gptq-8-v2");
        $each!(gptq_act_order, "quantized/gptq-act-order");
        $each!(modelopt_nvfp4, "quantized/modelopt-nvfp4");
        $each!(mxfp4, "quantized/mxfp4");
    };
}

pub(crate) use for_each_format;
