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
