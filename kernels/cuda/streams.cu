// Reads and writes the four residual streams of hyper-connections. blockIdx.x is the row, and `width` counts the groups
// of four values in one stream.

constexpr int THREADS = 256, STREAMS = 4, WEIGHTS = (2 + STREAMS) * STREAMS;

struct alignas(16) Four {
    float v[4];
};

// Combines the four lanes that are STEP apart.
template <int STEP, typename Combine>
INLINE float of_four(float x, Combine combine) {
    x = combine(x, __shfl_xor_sync(ALL_LANES, x, STEP));
    return combine(x, __shfl_xor_sync(ALL_LANES, x, 2 * STEP));
}

// Unless `weights` is null, the first warp turns the row's logits there into weights, one in each lane. Lanes 0 to 15
// have the matrix, and 16 to 23 the weights for reading and for writing.
KERNEL __launch_bounds__(THREADS) read_streams(const Four* streams, float* weights, const float* biases,
                                               const float* scales, float norm_epsilon, float epsilon, u32 iterations,
                                               Four* output, u32 width) {
    let_next_kernel_start();
    __shared__ float reads[STREAMS];
    const auto add = [](float a, float b) { return a + b; };
    streams += u64(blockIdx.x) * STREAMS * width;
    await_earlier_kernels();
    if (weights) {
        float squares = 0.0f;
        for (u32 at = threadIdx.x; at < STREAMS * width; at += THREADS) {
            const Four x = streams[at];
            UNROLL for (int i = 0; i < 4; i++) squares = fmaf(x.v[i], x.v[i], squares);
        }
        const float scale = fast_rsqrt(block_reduce<THREADS>(squares, add) / (4 * STREAMS * width) + norm_epsilon);
        if (threadIdx.x < 32) {
            const bool is_used = threadIdx.x < WEIGHTS;
            const u32 at = (threadIdx.x + 2 * STREAMS) % WEIGHTS;
            float* own = weights + u64(blockIdx.x) * WEIGHTS + at;
            const float logit = is_used ? fmaf(*own * scale, scales[min(at / STREAMS, 2u)], biases[at]) : 0.0f;
            float x = fast_exp2((logit - of_four<1>(logit, [](float a, float b) { return fmaxf(a, b); })) * LOG2_E);
            x = __fdividef(x, of_four<1>(x, add)) + epsilon;
            for (u32 iteration = 0; iteration < iterations; iteration++) {
                if (iteration > 0) x = __fdividef(x, of_four<1>(x, add) + epsilon);
                x = __fdividef(x, of_four<STREAMS>(x, add) + epsilon);
            }
            if (at < 2 * STREAMS) x = at < STREAMS ? logistic(logit) + epsilon : 2.0f * logistic(logit);
            if (is_used) *own = x;
            if (is_used && at < STREAMS) reads[at] = x;
        }
    } else if (threadIdx.x < STREAMS) {
        reads[threadIdx.x] = 1.0f / STREAMS;
    }
    __syncthreads();
    for (u32 at = threadIdx.x; at < width; at += THREADS) {
        Four sum = {};
        UNROLL for (int stream = 0; stream < STREAMS; stream++) {
            const Four x = streams[stream * width + at];
            UNROLL for (int i = 0; i < 4; i++) sum.v[i] = fmaf(x.v[i], reads[stream], sum.v[i]);
        }
        output[u64(blockIdx.x) * width + at] = sum;
    }
}

// If `weights` is null, each stream becomes a copy of the input.
KERNEL __launch_bounds__(THREADS) write_streams(const Four* input, const float* weights, Four* streams, u32 width) {
    let_next_kernel_start();
    streams += u64(blockIdx.x) * STREAMS * width;
    await_earlier_kernels();
    for (u32 at = threadIdx.x; at < width; at += THREADS) {
        const Four x = input[u64(blockIdx.x) * width + at];
        if (!weights) {
            UNROLL for (int to = 0; to < STREAMS; to++) streams[to * width + at] = x;
            continue;
        }
        const float* own = weights + u64(blockIdx.x) * WEIGHTS;
        Four old[STREAMS];
        UNROLL for (int from = 0; from < STREAMS; from++) old[from] = streams[from * width + at];
        UNROLL for (int to = 0; to < STREAMS; to++) {
            Four sum;
            UNROLL for (int i = 0; i < 4; i++) sum.v[i] = x.v[i] * own[STREAMS + to];
            UNROLL for (int from = 0; from < STREAMS; from++) {
                const float weight = own[(2 + from) * STREAMS + to];
                UNROLL for (int i = 0; i < 4; i++) sum.v[i] = fmaf(old[from].v[i], weight, sum.v[i]);
            }
            streams[to * width + at] = sum;
        }
    }
}
