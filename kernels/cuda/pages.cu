// Writes K and V into pages. Defined by the host: HEAD_DIM, HEADS, KV_HEADS, PAGE_TOKENS and TILE_BYTES.
//
// The heads are those of one rank. A tile is K[PAGE_TOKENS][HEAD_DIM], V likewise, and the trailer.

constexpr int THREADS = 256;
constexpr int PAIRS = HEAD_DIM / 2;
constexpr float LARGEST_BF16 = 3.38953139e38f;

// A job is eight pairs of one head.
constexpr int UNITS = PAIRS / 8;

// A block rotates one row's Q in place, and puts its rotated K and its V in its page. First it adds `bias`, and norms
// each head of Q and K, unless those pointers are null.
KERNEL __launch_bounds__(THREADS) rope_and_store(const Plan* __restrict__ plan, u32 group,
                                                 const float* __restrict__ frequencies, bf16* __restrict__ qkv,
                                                 const Eight* __restrict__ bias, const Eight* __restrict__ query_norm,
                                                 const Eight* __restrict__ key_norm, float epsilon,
                                                 char* __restrict__ layer, u32 page_bytes) {
    __shared__ Eight cosines[UNITS], sines[UNITS];
    __shared__ float squares[(HEADS + KV_HEADS) * UNITS];
    qkv += u64(blockIdx.x) * (HEADS + 2 * KV_HEADS) * HEAD_DIM;
    const auto load = [&](u32 head, u32 unit) {
        Eight x = load_eight(qkv + head * HEAD_DIM + 8 * unit);
        if (bias) {
            const Eight change = bias[head * 2 * UNITS + unit];
            UNROLL for (int i = 0; i < 8; i++) x.v[i] += change.v[i];
        }
        return x;
    };
    for (u32 job = threadIdx.x; query_norm && job < (HEADS + KV_HEADS) * UNITS; job += THREADS) {
        const u32 head = job / UNITS, unit = job % UNITS;
        squares[job] = add_squares(add_squares(0.0f, load(head, unit)), load(head, UNITS + unit));
    }
    const Row& row = plan->row(blockIdx.x);
    if (threadIdx.x < PAIRS) {
        // The angle is an f32 product, as models are trained with. Whole turns come off in f64, which keeps it exact.
        const double turns = double(float(row.position) * frequencies[threadIdx.x]) * 0.15915494309189535;
        const u32 unit = threadIdx.x / 8, i = threadIdx.x % 8;
        sincospif(2.0f * float(turns - rint(turns)), &sines[unit].v[i], &cosines[unit].v[i]);
    }
    char* slot = layer + u64(row.page[group]) * page_bytes + row.position % PAGE_TOKENS * HEAD_DIM * 2;
    __syncthreads();

    for (u32 job = threadIdx.x; job < (HEADS + 2 * KV_HEADS) * UNITS; job += THREADS) {
        const u32 head = job / UNITS, unit = job % UNITS;
        bf16* to = qkv + head * HEAD_DIM;
        Eight x = load(head, unit), y = load(head, UNITS + unit);
        if (head < HEADS + KV_HEADS) {
            if (query_norm) {
                float sum = 0.0f;
                UNROLL for (int i = 0; i < UNITS; i++) sum += squares[head * UNITS + i];
                const float scale = rsqrtf(sum / HEAD_DIM + epsilon);
                const Eight* weight = head < HEADS ? query_norm : key_norm;
                x = weighted(x, scale, weight[unit]);
                y = weighted(y, scale, weight[UNITS + unit]);
            }
            const Eight cosine = cosines[unit], sine = sines[unit];
            UNROLL for (int i = 0; i < 8; i++) {
                const float first = x.v[i], second = y.v[i];
                x.v[i] = fmaf(first, cosine.v[i], -second * sine.v[i]);
                y.v[i] = fmaf(second, cosine.v[i], first * sine.v[i]);
            }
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
        store_eight(to + 8 * unit, x);
        store_eight(to + PAIRS + 8 * unit, y);
    }
}
