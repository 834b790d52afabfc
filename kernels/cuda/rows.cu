// The operations that treat each row by itself: embedding, RMS norms, the gated activation, and gathers. Widths are
// multiples of 8, and blockIdx.x is the row. It follows embed.cuh.

constexpr int THREADS = 512;

KERNEL __launch_bounds__(THREADS) embed(const Plan* plan, const uint2* results, const bf16* table, u32 first_token,
                                        u32 tokens, float scale, Eight* residual, u32 width) {
    embed_row(plan, results, first_token, tokens, scale, residual, width,
              [&](u32 token, u32 at) { return load_eight(table + u64(token) * width + 8 * at); });
}

// What an RMS norm multiplies a row by, from each thread's sum of squares.
INLINE float norm_scale(float squares, u32 width, float epsilon) {
    return fast_rsqrt(block_reduce<THREADS>(squares, [](float a, float b) { return a + b; }) / width + epsilon);
}

// What is added to the residual, as ranks' shards of `shard` eights: first every row of one shard, then of the next.
struct Delta {
    const void* values;
    u32 shard, is_bf16;

    INLINE Eight load(u32 at) const {
        const u64 index = (u64(at / shard) * gridDim.x + blockIdx.x) * shard + at % shard;
        return is_bf16 ? load_eight(static_cast<const bf16*>(values) + 8 * index) : static_cast<const Eight*>(values)[index];
    }
};

// Fused residual add and RMS norm. It has six parts, each left out if its pointer is null: delta += bias; the RMS norm of
// delta, times delta_weight, stands for delta; residual += delta * factor, or = if `replaces`; that sum is multiplied by
// sum_scale's one value; output = residual; and output is that residual's RMS norm instead, times weight.
KERNEL __launch_bounds__(THREADS) add_and_norm(Eight* residual, const Delta delta, const Eight* bias,
                                               const Eight* delta_weight, float delta_epsilon, float factor,
                                               u32 replaces, const float* sum_scale, const Eight* weight, float epsilon,
                                               bf16* output, u32 width) {
    let_next_kernel_start();
    const float sum_factor = sum_scale ? *sum_scale : 1.0f;
    await_earlier_kernels();
    const u64 row = u64(blockIdx.x) * (width / 8);
    const auto load_delta = [&](u32 at) {
        Eight x = delta.load(at);
        if (bias) x = plus(x, bias[at]);
        return x;
    };
    float delta_scale = 0.0f, squares = 0.0f;
    if (delta_weight) {
        for (u32 at = threadIdx.x; at < width / 8; at += THREADS) squares = add_squares(squares, load_delta(at));
        delta_scale = norm_scale(squares, width, delta_epsilon);
        squares = 0.0f;
    }
    for (u32 at = threadIdx.x; at < width / 8; at += THREADS) {
        Eight x = {};
        if (!replaces) x = residual[row + at];
        if (delta.values) {
            Eight change = load_delta(at);
            if (delta_weight) change = weighted(change, delta_scale, delta_weight[at]);
            UNROLL for (int i = 0; i < 8; i++) x.v[i] = (x.v[i] + change.v[i] * factor) * sum_factor;
            residual[row + at] = x;
        }
        squares = add_squares(squares, x);
    }
    if (!output) return;
    const float scale = weight ? norm_scale(squares, width, epsilon) : 0.0f;
    for (u32 at = threadIdx.x; at < width / 8; at += THREADS) {
        const Eight x = residual[row + at];
        store_eight(output + 8 * (row + at), weight ? weighted(x, scale, weight[at]) : x);
    }
}

// Takes the RMS norm of `count` values of a row, times weight, unless that is null. Of the result, it stores the `kept`
// values from `first` on. A pitch is the distance between rows.
KERNEL __launch_bounds__(THREADS) norm_columns(const bf16* input, u32 pitch, u32 count, const Eight* weight,
                                               float epsilon, u32 first, u32 kept, bf16* output, u32 output_pitch) {
    let_next_kernel_start();
    await_earlier_kernels();
    input += u64(blockIdx.x) * pitch;
    output += u64(blockIdx.x) * output_pitch;
    float scale = 0.0f;
    if (weight) {
        float squares = 0.0f;
        for (u32 at = threadIdx.x; at < count / 8; at += THREADS) squares = add_squares(squares, load_eight(input + 8 * at));
        scale = norm_scale(squares, count, epsilon);
    }
    for (u32 at = threadIdx.x; at < kept / 8; at += THREADS) {
        const Eight x = load_eight(input + first + 8 * at);
        store_eight(output + 8 * at, weight ? weighted(x, scale, weight[first / 8 + at]) : x);
    }
}

// The activation of SwiGLU or GeGLU (SiLU-and-mul). A row of `gate_up` is `width` gates, then `width` ups. blockIdx.y
// spreads a row over blocks.
KERNEL __launch_bounds__(THREADS) activate(const bf16* gate_up, bf16* activated, u32 width, const Gating gating) {
    let_next_kernel_start();
    await_earlier_kernels();
    const u32 at = 8 * (blockIdx.y * THREADS + threadIdx.x);
    if (at >= width) return;
    const u64 row = u64(blockIdx.x) * width;
    Eight x = load_eight(gate_up + 2 * row + at);
    const Eight up = load_eight(gate_up + 2 * row + width + at);
    UNROLL for (int i = 0; i < 8; i++) x.v[i] = gated(x.v[i], up.v[i], gating);
    store_eight(activated + row + at, x);
}

// Multiplies a row of `values` by the sigmoids of its `gates`.
KERNEL __launch_bounds__(THREADS) sigmoid_gate(const bf16* gates, bf16* values, u32 width) {
    let_next_kernel_start();
    await_earlier_kernels();
    const u64 row = u64(blockIdx.x) * width;
    for (u32 at = 8 * threadIdx.x; at < width; at += 8 * THREADS) {
        Eight x = load_eight(values + row + at);
        const Eight gate = load_eight(gates + row + at);
        UNROLL for (int i = 0; i < 8; i++) x.v[i] = times_sigmoid(x.v[i], gate.v[i]);
        store_eight(values + row + at, x);
    }
}

// output = GELU(gates) * (the RMS norm of projected, times weight, + embedded), over `width` values. A pitch is the
// distance between rows.
KERNEL __launch_bounds__(THREADS) per_layer_input(const bf16* gates, const bf16* projected, u32 projected_pitch,
                                                  const Eight* weight, float epsilon, const Eight* embedded,
                                                  u32 embedded_pitch, bf16* output, u32 width) {
    let_next_kernel_start();
    await_earlier_kernels();
    const u64 row = blockIdx.x;
    projected += row * projected_pitch;
    embedded += row * (embedded_pitch / 8);
    float squares = 0.0f;
    for (u32 at = threadIdx.x; at < width / 8; at += THREADS) squares = add_squares(squares, load_eight(projected + 8 * at));
    const float scale = norm_scale(squares, width, epsilon);
    for (u32 at = threadIdx.x; at < width / 8; at += THREADS) {
        const Eight input = plus(weighted(load_eight(projected + 8 * at), scale, weight[at]), embedded[at]);
        Eight x = load_eight(gates + row * width + 8 * at);
        UNROLL for (int i = 0; i < 8; i++) x.v[i] = gated(x.v[i], input.v[i], true);
        store_eight(output + row * width + 8 * at, x);
    }
}

// Makes each logit cap * tanh(logit / cap). blockIdx.y spreads a row over blocks.
KERNEL __launch_bounds__(THREADS) soft_cap(Eight* logits, u32 width, float cap) {
    let_next_kernel_start();
    await_earlier_kernels();
    const u32 at = blockIdx.y * THREADS + threadIdx.x;
    if (at >= width / 8) return;
    logits += u64(blockIdx.x) * (width / 8) + at;
    Eight x = *logits;
    UNROLL for (int i = 0; i < 8; i++) x.v[i] = times_sigmoid(2.0f * cap, x.v[i] * (2.0f / cap)) - cap;
    *logits = x;
}

// Ends an all-gather: puts rank blockIdx.y's columns in their place in a row. `shards` has each rank's rows, packed, in
// a space that would hold them if they were `widest`. Widths and `edges` count 16 bytes.
KERNEL __launch_bounds__(THREADS) interleave(const uint4* shards, const u32* edges, u32 widest, uint4* whole) {
    let_next_kernel_start();
    await_earlier_kernels();
    const u32 first = edges[blockIdx.y], width = edges[blockIdx.y + 1] - first;
    shards += u64(blockIdx.y) * gridDim.x * widest + u64(blockIdx.x) * width;
    whole += u64(blockIdx.x) * edges[gridDim.y] + first;
    for (u32 at = threadIdx.x; at < width; at += THREADS) whole[at] = shards[at];
}

// Gathers the rows of the logits requests from number `first` on. A request is `request_words` long and starts with its
// row.
KERNEL __launch_bounds__(THREADS) gather_logits_rows(const Plan* plan, u32 section, u32 request_words, u32 first,
                                                const uint4* normed, uint4* gathered, u32 width) {
    let_next_kernel_start();
    await_earlier_kernels();
    const Section logits_requests = plan->sections[section];
    if (first + blockIdx.x >= logits_requests.count) return;
    const u32 row = *plan->at<u32>(logits_requests.at + (first + blockIdx.x) * request_words);
    for (u32 at = threadIdx.x; at < width / 8; at += THREADS) {
        gathered[u64(blockIdx.x) * (width / 8) + at] = normed[u64(row) * (width / 8) + at];
    }
}
