// Applies RoPE, and writes K and V into the paged KV cache. It follows rope.cuh. Defined by the host: HEAD_DIM, HEADS,
// KV_HEADS, PAGE_TOKENS, TILE_BYTES and BLOCK_THREADS.
//
// The heads are those of one rank. A tile is K[PAGE_TOKENS][HEAD_DIM], V likewise, and the trailer.

constexpr int THREADS = BLOCK_THREADS;
constexpr int PAIRS = HEAD_DIM / 2;

// A job is two units of eight values in one head: eight pairs to rotate, or else neighbours.
constexpr int UNITS = PAIRS / 8, JOBS = (HEADS + 2 * KV_HEADS) * UNITS;
// limits.rs keeps the heads that have norms within this.
constexpr int MOST_NORMED_JOBS = 8192;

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
    char* slot = layer + u64(row.page[group]) * page_bytes + row.position % PAGE_TOKENS * HEAD_DIM * 2;
    await_earlier_kernels();
    for (u32 job = threadIdx.x; job < normed_heads * UNITS; job += THREADS) {
        const u32 head = job / UNITS, unit = job % UNITS;
        squares[job] = add_squares(add_squares(0.0f, load(head, unit)), load(head, UNITS + unit));
    }
    __syncthreads();

    for (u32 job = threadIdx.x; job < heads * UNITS; job += THREADS) {
        const u32 head = job / UNITS, unit = job % UNITS;
        bf16* to = qkv + head * HEAD_DIM;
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
        if (head >= HEADS) {
            // The cache holds only finite values, so that a weight of zero hides one from an earlier query.
            UNROLL for (int i = 0; i < 8; i++) {
                x.v[i] = fminf(fmaxf(x.v[i], -LARGEST_BF16), LARGEST_BF16);
                y.v[i] = fminf(fmaxf(y.v[i], -LARGEST_BF16), LARGEST_BF16);
            }
            const u32 kv = head - HEADS;
            to = reinterpret_cast<bf16*>(slot + kv % KV_HEADS * TILE_BYTES) + kv / KV_HEADS * PAGE_TOKENS * HEAD_DIM;
        }
        store_eight(to + 8 * low, x);
        store_eight(to + 8 * high, y);
    }
}
