// Applies RoPE, and writes K and V into the paged KV cache. It follows rope.cuh and kv_codes.cuh. Defined by the host:
// HEAD_DIM, HEADS, KV_HEADS, PAGE_TOKENS, TILE_BYTES and BLOCK_THREADS.
//
// The heads are those of one rank. A tile is K[PAGE_TOKENS][HEAD_DIM], V likewise, and the trailer. If they are codes, each
// token's scales of K and of V follow V.

constexpr int THREADS = BLOCK_THREADS;
constexpr int PAIRS = HEAD_DIM / 2;

// A job is two units of eight values in one head: eight pairs to rotate, or else neighbours.
constexpr int UNITS = PAIRS / 8, JOBS = (HEADS + 2 * KV_HEADS) * UNITS;
// limits.rs keeps the heads that have norms within this.
constexpr int MOST_NORMED_JOBS = 8192;
constexpr int SCALES = (HEAD_DIM + SCALE_BLOCK - 1) / SCALE_BLOCK;

// The places of a job's units in their head, and their final values.
struct Units {
    u32 at[2];
    Eight values[2];
};

// A block rotates one row's Q in place, and puts its rotated K and its V in its page. First it adds `bias`, and norms
// each head of Q and K, unless those pointers are null, and each head of V, unless its epsilon is zero. A row has `heads`
// heads: those of Q, K and V, or of Q alone.
KERNEL __launch_bounds__(THREADS, 1) rope_and_store(const Plan* plan, u32 group, const float* frequencies,
                                                    u32 rotated_pairs, float rope_scale, bf16* qkv, u32 heads,
                                                    const Eight* bias, const Eight* query_norm, float query_epsilon,
                                                    const Eight* key_norm, float key_epsilon, float value_epsilon,
                                                    char* layer, u32 page_bytes) {
    let_next_kernel_start();
    __shared__ Eight cosines[UNITS], sines[UNITS];
    __shared__ float squares[JOBS < MOST_NORMED_JOBS ? JOBS : MOST_NORMED_JOBS];
    qkv += u64(blockIdx.x) * heads * HEAD_DIM;
    const auto load = [&](u32 head, u32 unit) {
        Eight x = load_eight(qkv + head * HEAD_DIM + 8 * unit);
        if (bias) x = plus(x, bias[head * 2 * UNITS + unit]);
        return x;
    };
    const auto norm_scale = [&](u32 head, float epsilon) {
        float sum = 0.0f;
        UNROLL for (int i = 0; i < UNITS; i++) sum += squares[head * UNITS + i];
        return fast_rsqrt(sum / HEAD_DIM + epsilon);
    };
    const u32 normed_heads = value_epsilon > 0.0f ? heads : query_norm ? min(heads, u32(HEADS + KV_HEADS)) : 0;
    const Row& row = plan->row(blockIdx.x);
    if (threadIdx.x < rotated_pairs) {
        const float2 turned = rotation(row.position, frequencies[threadIdx.x], rope_scale);
        cosines[threadIdx.x / 8].v[threadIdx.x % 8] = turned.x;
        sines[threadIdx.x / 8].v[threadIdx.x % 8] = turned.y;
    }
    // For each block of each head of K, and then of V.
    __shared__ u32 exponents[HAS_CODES ? 2 * KV_HEADS * SCALES : 1];
    for (u32 at = threadIdx.x; HAS_CODES && at < 2 * KV_HEADS * SCALES; at += THREADS) exponents[at] = 0;
    char* first_tile = layer + u64(row.page[group]) * page_bytes;
    const u32 token = row.position % PAGE_TOKENS;
    await_earlier_kernels();
    for (u32 job = threadIdx.x; job < normed_heads * UNITS; job += THREADS) {
        const u32 head = job / UNITS, unit = job % UNITS;
        squares[job] = add_squares(add_squares(0.0f, load(head, unit)), load(head, UNITS + unit));
    }
    __syncthreads();

    const auto compute = [&](u32 job) {
        const u32 head = job / UNITS, unit = job % UNITS;
        const bool is_rotated = unit < rotated_pairs / 8;
        const u32 low = is_rotated ? unit : 2 * unit, high = low + (is_rotated ? rotated_pairs / 8 : 1);
        Eight x = load(head, low), y = load(head, high);
        if (head < HEADS + KV_HEADS) {
            if (query_norm) {
                const float scale = norm_scale(head, head < HEADS ? query_epsilon : key_epsilon);
                const Eight* weight = head < HEADS ? query_norm : key_norm;
                x = weighted(x, scale, weight[low]);
                y = weighted(y, scale, weight[high]);
            }
            if (is_rotated) {
                const Eight cosine = cosines[unit], sine = sines[unit];
                UNROLL for (int i = 0; i < 8; i++) {
                    const float first = x.v[i], second = y.v[i];
                    x.v[i] = fmaf(first, cosine.v[i], -second * sine.v[i]);
                    y.v[i] = fmaf(second, cosine.v[i], first * sine.v[i]);
                }
            }
        } else if (value_epsilon > 0.0f) {
            const float scale = norm_scale(head, value_epsilon);
            UNROLL for (int i = 0; i < 8; i++) x.v[i] *= scale, y.v[i] *= scale;
        }
        return Units{{low, high}, {x, y}};
    };
    const auto exponent = [&](u32 head, u32 unit) { return &exponents[(head - HEADS) * SCALES + 8 * unit / SCALE_BLOCK]; };
    if constexpr (HAS_CODES) {
        // A block's units belong to several jobs, so K and V are computed once for their scales and again for their codes.
        for (u32 job = HEADS * UNITS + threadIdx.x; job < heads * UNITS; job += THREADS) {
            const Units units = compute(job);
            UNROLL for (int i = 0; i < 2; i++) atomicMax(exponent(job / UNITS, units.at[i]), highest_exponent(units.values[i]));
        }
        __syncthreads();
    }
    const auto store = [&](u32 head, u32 unit, const Eight& x) {
        if (head < HEADS) return store_eight(qkv + head * HEAD_DIM + 8 * unit, x);
        const u32 half = (head - HEADS) / KV_HEADS;
        char* tile = first_tile + (head - HEADS) % KV_HEADS * TILE_BYTES;
        char* to = tile + ((half * PAGE_TOKENS + token) * HEAD_DIM + 8 * unit) * STORED_BYTES;
        if constexpr (HAS_CODES) {
            const u32 scale = scale_of(*exponent(head, unit));
            *reinterpret_cast<uint2*>(to) = encode(x, scale);
            char* scales = tile + 2 * PAGE_TOKENS * HEAD_DIM + (2 * token + half) * SCALES;
            if (8 * unit % SCALE_BLOCK == 0) scales[8 * unit / SCALE_BLOCK] = char(scale);
        } else {
            store_finite(reinterpret_cast<bf16*>(to), x);
        }
    };
    for (u32 job = threadIdx.x; job < heads * UNITS; job += THREADS) {
        const Units units = compute(job);
        UNROLL for (int i = 0; i < 2; i++) store(job / UNITS, units.at[i], units.values[i]);
    }
}
