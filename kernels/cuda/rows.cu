// The operations that treat each row by itself. Widths are multiples of 8, and blockIdx.x is the row.

constexpr int THREADS = 256;

// `results` still holds the picks of the step before: a token and a logprob each.
KERNEL __launch_bounds__(THREADS) embed(const Plan* __restrict__ plan, const uint2* __restrict__ results,
                                        const bf16* __restrict__ table, Eight* __restrict__ residual, u32 width) {
    u32 token = plan->row(blockIdx.x).token;
    if (token & SAMPLED) token = results[token & ~SAMPLED].x;
    for (u32 at = threadIdx.x; at < width / 8; at += THREADS) {
        residual[u64(blockIdx.x) * (width / 8) + at] = load_eight(table + u64(token) * width + 8 * at);
    }
}

// residual += delta, unless that is null; normed = RMS norm of residual, times weight.
KERNEL __launch_bounds__(THREADS) add_and_norm(Eight* __restrict__ residual, const Eight* __restrict__ delta,
                                               const Eight* __restrict__ weight, bf16* __restrict__ normed, u32 width,
                                               float epsilon) {
    const u64 row = u64(blockIdx.x) * (width / 8);
    float squares = 0.0f;
    for (u32 at = threadIdx.x; at < width / 8; at += THREADS) {
        Eight x = residual[row + at];
        if (delta) {
            const Eight change = delta[row + at];
            UNROLL for (int i = 0; i < 8; i++) x.v[i] += change.v[i];
            residual[row + at] = x;
        }
        UNROLL for (int i = 0; i < 8; i++) squares = fmaf(x.v[i], x.v[i], squares);
    }
    squares = block_reduce<THREADS>(squares, [](float a, float b) { return a + b; });
    const float scale = rsqrtf(squares / width + epsilon);
    for (u32 at = threadIdx.x; at < width / 8; at += THREADS) {
        Eight x = residual[row + at];
        const Eight w = weight[at];
        UNROLL for (int i = 0; i < 8; i++) x.v[i] = x.v[i] * scale * w.v[i];
        store_eight(normed + 8 * (row + at), x);
    }
}

// A row of `gate_up` is `width` gates, then `width` ups. blockIdx.y spreads a row over blocks.
KERNEL __launch_bounds__(THREADS) activate(const bf16* __restrict__ gate_up, bf16* __restrict__ activated, u32 width) {
    const u32 at = 8 * (blockIdx.y * THREADS + threadIdx.x);
    if (at >= width) return;
    const u64 row = u64(blockIdx.x) * width;
    Eight x = load_eight(gate_up + 2 * row + at);
    const Eight up = load_eight(gate_up + 2 * row + width + at);
    UNROLL for (int i = 0; i < 8; i++) x.v[i] = __fdividef(x.v[i], 1.0f + fast_exp2(-LOG2_E * x.v[i])) * up.v[i];
    store_eight(activated + row + at, x);
}

// Gathers the rows of picks `first` and on. A pick is `pick_words` long and starts with its row.
KERNEL __launch_bounds__(THREADS) gather_picked(const Plan* __restrict__ plan, u32 section, u32 pick_words, u32 first,
                                                const uint4* __restrict__ normed, uint4* __restrict__ picked,
                                                u32 width) {
    const Section picks = plan->sections[section];
    if (first + blockIdx.x >= picks.count) return;
    const u32 row = *plan->at<u32>(picks.at + (first + blockIdx.x) * pick_words);
    for (u32 at = threadIdx.x; at < width / 8; at += THREADS) {
        picked[u64(blockIdx.x) * (width / 8) + at] = normed[u64(row) * (width / 8) + at];
    }
}
