// The indexer of sparse attention (DSA): it pools keys, scores them, and selects the best. It is compiled after keys.cuh.

constexpr int KEY_UNITS = NORMED / 8;
constexpr int SELECT_THREADS = 256, SELECT_WARPS = SELECT_THREADS / 32;

// If a block's row ends a pool, it replaces the row's key with the pool's. A token's gates follow its key.
KERNEL __launch_bounds__(THREADS) pool_keys(const Layer layer, const Eight* bias) {
    let_next_kernel_start();
    await_earlier_kernels();
    const u32 table = layer.table(blockIdx.x), end = layer.plan->row(blockIdx.x).position + 1, unit = threadIdx.x;
    if (POOL == 1 || table == NONE || end % POOL != 0 || unit >= KEY_UNITS) return;
    const auto load = [&](u32 member, u32 at) { return load_eight(unit_of(layer.token(table, end - POOL + member), at)); };
    const auto gates = [&](u32 member) {
        Eight x = load(member, KEY_UNITS + unit);
        UNROLL for (int i = 0; i < 8; i++) x.v[i] += bias[member * KEY_UNITS + unit].v[i];
        return x;
    };
    Eight top = gates(0), mixed = {}, sum = {};
    for (u32 member = 1; member < POOL; member++) {
        const Eight gate = gates(member);
        UNROLL for (int i = 0; i < 8; i++) top.v[i] = fmaxf(top.v[i], gate.v[i]);
    }
    for (u32 member = 0; member < POOL; member++) {
        const Eight gate = gates(member), key = load(member, unit);
        UNROLL for (int i = 0; i < 8; i++) {
            const float weight = fast_exp2((gate.v[i] - top.v[i]) * LOG2_E);
            mixed.v[i] = fmaf(weight, key.v[i], mixed.v[i]);
            sum.v[i] += weight;
        }
    }
    UNROLL for (int i = 0; i < 8; i++) mixed.v[i] /= sum.v[i];
    store_finite(unit_of(layer.token(table, end - 1), unit), mixed);
}

// A launch takes a slab of rows from `first_row` on, and blockIdx.x is a row of the slab.
struct Arguments {
    Layer layer;
    const uint4* queries;
    const bf16* weights;
    u32* orders;  // the slab's scores, as integers in the same order
    float* selection;
    u32 first_row, weight_pitch, order_pitch, selection_pitch, top_k, unused;

    INLINE u32 row() const { return first_row + blockIdx.x; }
    INLINE u32 tokens() const { return layer.table(row()) == NONE ? 0 : layer.plan->row(row()).position + 1; }
    // A row that selects all its keys needs no scores.
    INLINE u32 scored() const { return tokens() / POOL > top_k ? tokens() / POOL : 0; }
};

// Both zeros are equal, and NaN is below every number.
INLINE u32 score_order(float score) {
    const u32 bits = __float_as_uint(score), magnitude = bits & 0x7fffffffu;
    return magnitude > 0x7f800000u ? 0 : bits > 0x80000000u ? ~bits : magnitude | 0x80000000u;
}

// A warp scores 16 keys at a time, against eight heads at a time.
KERNEL __launch_bounds__(THREADS) score_keys(const Arguments a) {
    let_next_kernel_start();
    await_earlier_kernels();
    const u32 group = threadIdx.x % 32 / 4, member = threadIdx.x % 4, keys = a.scored(), table = a.layer.table(a.row());
    const uint4* queries = a.queries + u64(a.row()) * HEADS * KEY_UNITS;
    const bf16* weights = a.weights + u64(a.row()) * a.weight_pitch;
    for (u32 first = 16 * (blockIdx.y * (THREADS / 32) + threadIdx.x / 32); first < keys; first += gridDim.y * THREADS / 2) {
        uint4 units[2][KEY_UNITS / 4];
        UNROLL for (int half = 0; half < 2; half++) {
            const uint4* token = a.layer.token(table, min(first + 8 * half + group + 1, keys) * POOL - 1);
            UNROLL for (int i = 0; i < KEY_UNITS / 4; i++) units[half][i] = token[unit_offset(4 * i + member)];
        }
        float sums[2] = {};
        for (u32 head = 0; head < HEADS; head += 8) {
            float products[4] = {};
            UNROLL for (int i = 0; i < KEY_UNITS / 4; i++) {
                mma_units(products, units[0][i], units[1][i], queries[(head + group) * KEY_UNITS + 4 * i + member]);
            }
            UNROLL for (int r = 0; r < 4; r++) {
                sums[r / 2] = fmaf(low_half(weights[head + 2 * member + r % 2]), fmaxf(products[r], 0.0f), sums[r / 2]);
            }
        }
        UNROLL for (int half = 0; half < 2; half++) {
            UNROLL for (int step = 1; step < 4; step *= 2) sums[half] += __shfl_xor_sync(ALL_LANES, sums[half], step);
            const u32 key = first + 8 * half + group;
            if (member == 0 && key < keys) a.orders[u64(blockIdx.x) * a.order_pitch + key] = score_order(sums[half]);
        }
    }
}

// The lowest of the `top_k` highest orders, found a byte at a time (radix select), and how many of those equal it.
INLINE uint2 threshold(const u32* orders, u32 keys, u32 top_k) {
    __shared__ u32 counts[256], of_warp[SELECT_WARPS];
    __shared__ uint2 found;
    static_assert(SELECT_THREADS == 256);
    const u32 lane = threadIdx.x % 32, digit = 255 - threadIdx.x;
    uint2 wanted = make_uint2(0, top_k);
    for (int shift = 24; shift >= 0; shift -= 8) {
        counts[digit] = 0;
        __syncthreads();
        for (u32 key = threadIdx.x; key < keys; key += SELECT_THREADS) {
            const u32 order = orders[key];
            if ((order ^ wanted.x) >> shift < 256) atomicAdd(&counts[order >> shift & 255], 1);
        }
        __syncthreads();
        const u32 own = counts[digit];
        u32 at_least = own;
        UNROLL for (int step = 1; step < 32; step *= 2) {
            const u32 higher = __shfl_up_sync(ALL_LANES, at_least, step);
            if (lane >= step) at_least += higher;
        }
        if (lane == 31) of_warp[threadIdx.x / 32] = at_least;
        __syncthreads();
        for (u32 warp = 0; warp < threadIdx.x / 32; warp++) at_least += of_warp[warp];
        if (at_least - own < wanted.y && wanted.y <= at_least) {
            found = make_uint2(wanted.x | digit << shift, wanted.y - (at_least - own));
        }
        __syncthreads();
        wanted = found;
    }
    return wanted;
}

// A block writes one row's selection. Each warp takes a run of the keys, so the positions come out in order.
KERNEL __launch_bounds__(SELECT_THREADS) select_tokens(const Arguments a) {
    let_next_kernel_start();
    await_earlier_kernels();
    __shared__ uint2 of_warp[SELECT_WARPS];
    const u32 keys = a.scored(), chosen = keys > 0 ? a.top_k * POOL : 0, unscored = a.tokens() - keys * POOL;
    float* selection = a.selection + u64(a.row()) * a.selection_pitch;
    if (threadIdx.x == 0) selection[0] = float(chosen + unscored);
    for (u32 at = threadIdx.x; at < unscored; at += SELECT_THREADS) selection[1 + chosen + at] = float(keys * POOL + at);
    if (keys == 0) return;

    const u32* orders = a.orders + u64(blockIdx.x) * a.order_pitch;
    const uint2 least = threshold(orders, keys, a.top_k);
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, run = (keys + SELECT_THREADS - 1) / SELECT_THREADS * 32;
    // `before` counts the earlier keys that are above the threshold, and those that equal it.
    const auto walk = [&](uint2 before, bool writes) {
        for (u32 first = warp * run; first < min(keys, (warp + 1) * run); first += 32) {
            const u32 key = first + lane, order = orders[min(key, keys - 1)], earlier = (1u << lane) - 1;
            const bool is_above = key < keys && order > least.x, is_tie = key < keys && order == least.x;
            const u32 above = __ballot_sync(ALL_LANES, is_above), ties = __ballot_sync(ALL_LANES, is_tie);
            const u32 earlier_ties = before.y + __popc(ties & earlier);
            const u32 place = before.x + __popc(above & earlier) + min(earlier_ties, least.y);
            if (writes && (is_above || (is_tie && earlier_ties < least.y))) {
                for (u32 member = 0; member < POOL; member++) selection[1 + place * POOL + member] = float(key * POOL + member);
            }
            before = make_uint2(before.x + __popc(above), before.y + __popc(ties));
        }
        return before;
    };
    const uint2 own = walk(make_uint2(0, 0), false);
    if (lane == 0) of_warp[warp] = own;
    __syncthreads();
    uint2 before = make_uint2(0, 0);
    for (u32 other = 0; other < warp; other++) before = make_uint2(before.x + of_warp[other].x, before.y + of_warp[other].y);
    walk(before, true);
}
