// Stores latents, or an indexer's keys. It follows kv_codes.cuh. Defined by the host: WIDTH, NORMED and POOL as in KeyShape,
// HEADS (this rank's query heads) and PAGE_TOKENS.
//
// A tile has the first half of each token's values where another has K, and the second half where it has V. If they are
// codes, each token's scales follow. So tiles.cu zeroes its unused rows as it does any tile's.

constexpr int THREADS = 128;
// A unit is 16 bytes. A token has UNITS as bf16, and twice HALF_UNITS as it is stored.
constexpr int UNITS = WIDTH / 8, HALF_UNITS = WIDTH * STORED_BYTES / 32, SCALES = WIDTH / SCALE_BLOCK;

// One layer of a cache group. The plan's section has, for each row, the place of its page table, or NONE for padding.
struct Layer {
    const Plan* plan;
    char* first_tile;
    u32 section, page_bytes;

    INLINE u32 table(u32 row) const { return *plan->at<u32>(plan->sections[section].at + row); }

    INLINE char* tile(u32 table, u32 position) const {
        return first_tile + u64(*plan->at<u32>(table + position / PAGE_TOKENS)) * page_bytes;
    }

    INLINE uint4* token(u32 table, u32 position) const {
        return reinterpret_cast<uint4*>(tile(table, position)) + position % PAGE_TOKENS * HALF_UNITS;
    }

    INLINE unsigned char* scales(u32 table, u32 position) const {
        return reinterpret_cast<unsigned char*>(tile(table, position)) + PAGE_TOKENS * WIDTH + position % PAGE_TOKENS * SCALES;
    }
};

// How far one of a token's units is from its first.
INLINE u32 unit_offset(u32 unit) { return unit < HALF_UNITS ? unit : unit + (PAGE_TOKENS - 1) * HALF_UNITS; }

INLINE bf16* unit_of(uint4* token, u32 unit) { return reinterpret_cast<bf16*>(token + unit_offset(unit)); }

// A block norms one row's key, rotates it, and puts it in its page. With a bias, the norm is a layer norm.
KERNEL __launch_bounds__(THREADS) store_key(const Layer layer, const bf16* input, u32 pitch, const float* weight,
                                            const float* bias, float epsilon, const PartialRope rope) {
    let_next_kernel_start();
    await_earlier_kernels();
    __shared__ __align__(16) float key[WIDTH];
    const u32 table = layer.table(blockIdx.x), position = layer.plan->row(blockIdx.x).position;
    if (table == NONE) return;
    const auto add = [](float a, float b) { return a + b; };
    float sum = 0.0f, squares = 0.0f;
    for (u32 at = threadIdx.x; at < WIDTH; at += THREADS) {
        key[at] = low_half(input[u64(blockIdx.x) * pitch + at]);
        if (at < NORMED) sum += key[at];
    }
    const float mean = bias ? block_reduce<THREADS>(sum, add) / NORMED : 0.0f;
    for (u32 at = threadIdx.x; at < NORMED; at += THREADS) squares = fmaf(key[at] - mean, key[at] - mean, squares);
    const float scale = fast_rsqrt(block_reduce<THREADS>(squares, add) / NORMED + epsilon);
    for (u32 at = threadIdx.x; at < NORMED; at += THREADS) {
        key[at] = (key[at] - mean) * scale * weight[at] + (bias ? bias[at] : 0.0f);
    }
    __syncthreads();
    for (u32 pair = threadIdx.x; pair < rope.pairs; pair += THREADS) {
        const uint2 at = rope.places(pair);
        const float2 rotated = rope.rotate(key[at.x], key[at.y], position, pair);
        key[at.x] = rotated.x;
        key[at.y] = rotated.y;
    }
    __syncthreads();
    const Eight* values = reinterpret_cast<const Eight*>(key);
    uint4* token = layer.token(table, position);
    for (u32 unit = threadIdx.x; unit < UNITS; unit += THREADS) {
        if constexpr (HAS_CODES) {
            u32 exponent = 0;
            UNROLL for (int i = 0; i < 4; i++) exponent = max(exponent, highest_exponent(values[unit / 4 * 4 + i]));
            reinterpret_cast<uint2*>(unit_of(token, unit / 2))[unit % 2] = encode(values[unit], scale_of(exponent));
            if (unit % 4 == 0) layer.scales(table, position)[unit / 4] = scale_of(exponent);
        } else {
            store_finite(unit_of(token, unit), values[unit]);
        }
    }
}
