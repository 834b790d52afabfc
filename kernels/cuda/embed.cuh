// The embedding, for a table of any format.

// A block makes row blockIdx.x. `results` still holds the results of the step before: a token and a logprob each. The
// table has `tokens` rows, from that of `first_token` on, and any other token gets zeros. `load` takes a row of the table
// and a place in it, which counts eight values.
template <typename Load>
INLINE void embed_row(const Plan* plan, const uint2* results, u32 first_token, u32 tokens, float scale, Eight* residual,
                      u32 width, Load load) {
    let_next_kernel_start();
    await_earlier_kernels();
    u32 token = plan->row(blockIdx.x).token;
    if (token & SAMPLED) token = results[token & ~SAMPLED].x;
    token -= first_token;
    for (u32 at = threadIdx.x; at < width / 8; at += blockDim.x) {
        Eight x = {};
        if (token < tokens) {
            x = load(token, at);
            UNROLL for (int i = 0; i < 8; i++) x.v[i] *= scale;
        }
        residual[u64(blockIdx.x) * (width / 8) + at] = x;
    }
}
