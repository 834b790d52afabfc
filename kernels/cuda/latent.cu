// Latent attention (MLA) in its absorbed form, dense or sparse, with mma.sync. It is compiled after keys.cuh. The host
// also defines SPLITS, and the STAGES of keys that shared memory holds: with two, one is filled while the other is used.
//
// A block takes 16 heads of one row. The row's keys are cut into at most SPLITS splits, by their number alone, and the
// splits' states merge from left to right. So it changes no bit whether one block or many compute them.

constexpr int RANK = NORMED, HEAD_TILES = (HEADS + 15) / 16;
// Keys that are in shared memory at once. Each warp scores eight, and then mixes every fourth 16 values of all.
constexpr int KEYS = 32, GROUPS = (RANK / 16 + 3) / 4;
// A split's state takes as many bytes as 30 keys. So only short rows have short splits, which they need to spread out.
constexpr int FEWEST_SPLIT_KEYS = 128, USUAL_SPLIT_KEYS = 512, SHORT_SPLITS = 16;
// Rows in shared memory are an odd number of units apart, so that ldmatrix meets no bank twice.
constexpr int PITCH = 16 * (UNITS + 1);
constexpr float NO_SCORE = -3.0e38f;

struct Arguments {
    Layer layer;
    const uint4* absorbed;
    const uint4* queries;
    const float* selection;  // null if a row attends to every token so far
    u32* output;
    float* partials;
    u32 query_units, selection_pitch;
    float scale;  // with log2(e)
    u32 unused;
};

// One thread's part of attention over some keys, for heads lane / 4 and lane / 4 + 8. Sums are relative to 2^top.
// It has COUNT of the warp's GROUPS groups of values, from `first_group` on.
template <int COUNT>
struct Partial {
    float top[2] = {NO_SCORE, NO_SCORE}, sum[2] = {}, mixed[2 * COUNT][4] = {};

    INLINE void merge(const Partial& next) {
        UNROLL for (int half = 0; half < 2; half++) {
            const float most = fmaxf(top[half], next.top[half]);
            const float old = fast_exp2(top[half] - most), share = fast_exp2(next.top[half] - most);
            top[half] = most;
            sum[half] = fmaf(next.sum[half], share, sum[half] * old);
            UNROLL for (int i = 0; i < 2 * COUNT; i++) {
                UNROLL for (int r = 2 * half; r < 2 * half + 2; r++) mixed[i][r] = fmaf(next.mixed[i][r], share, mixed[i][r] * old);
            }
        }
    }

    // Calls `move` with each value and its place in the workspace.
    template <typename Move>
    INLINE void each(const Arguments& a, u32 split, u32 first_group, Move move) {
        float* slot = a.partials + (u64(blockIdx.x) * SPLITS + split) * (4 + 8 * GROUPS) * THREADS + threadIdx.x;
        UNROLL for (int half = 0; half < 2; half++) {
            move(top[half], slot[half * THREADS]);
            move(sum[half], slot[(2 + half) * THREADS]);
        }
        UNROLL for (int i = 0; i < 8 * COUNT; i++) move(mixed[i / 4][i % 4], slot[(4 + 8 * first_group + i) * THREADS]);
    }

    INLINE void write(const Arguments& a, u32 first_group) const {
        UNROLL for (int half = 0; half < 2; half++) {
            const u32 head = blockIdx.x % HEAD_TILES * 16 + 8 * half + threadIdx.x % 32 / 4;
            u32* output = a.output + (u64(blockIdx.x / HEAD_TILES) * HEADS + head) * (RANK / 2) + threadIdx.x % 4;
            const float scale = 1.0f / sum[half];
            UNROLL for (int i = 0; i < 2 * COUNT; i++) {
                const u32 unit = 2 * ((first_group + i / 2) * 4 + threadIdx.x / 32) + i % 2;
                if (head < HEADS && unit < RANK / 8) output[4 * unit] = pack(mixed[i][2 * half] * scale, mixed[i][2 * half + 1] * scale);
            }
        }
    }
};

using State = Partial<GROUPS>;

// The keys that this block's row attends to. A row of padding has none.
struct Keys {
    const float* selected;
    u32 table, count, split_keys;

    INLINE explicit Keys(const Arguments& a) {
        const u32 row = blockIdx.x / HEAD_TILES;
        selected = a.selection ? a.selection + u64(row) * a.selection_pitch + 1 : nullptr;
        table = a.layer.table(row);
        count = table == NONE ? 0 : selected ? u32(selected[-1]) : a.layer.plan->row(row).position + 1;
        const auto share = [&](u32 splits) { return (count + splits * KEYS - 1) / (splits * KEYS) * KEYS; };
        split_keys = max(share(SPLITS), min(max(share(SHORT_SPLITS), u32(FEWEST_SPLIT_KEYS)), u32(USUAL_SPLIT_KEYS)));
    }

    INLINE u32 splits() const { return (count + split_keys - 1) / split_keys; }
};

INLINE float across_quad(float x, bool is_max) {
    UNROLL for (int step = 1; step < 4; step *= 2) {
        const float other = __shfl_xor_sync(ALL_LANES, x, step);
        x = is_max ? fmaxf(x, other) : x + other;
    }
    return x;
}

INLINE void copy_queries(const Arguments& a, u32 to) {
    const u32 head = blockIdx.x % HEAD_TILES * 16 + threadIdx.x / 8;
    const u64 query = u64(blockIdx.x / HEAD_TILES) * HEADS + min(head, u32(HEADS - 1));
    for (u32 unit = threadIdx.x % 8; unit < UNITS; unit += 8) {
        const uint4* from = unit < RANK / 8 ? a.absorbed + query * (RANK / 8) + unit
                                            : a.queries + (query + 1) * a.query_units - (UNITS - unit);
        copy_async(to + threadIdx.x / 8 * PITCH + 16 * unit, from, head < HEADS);
    }
}

// Four neighbouring threads expand one token's codes. Each has several loads in flight.
INLINE void expand_key(uint4* to, const uint4* token, const unsigned char* scales) {
    constexpr int AHEAD = 5;
    _Pragma("unroll 1") for (u32 first = threadIdx.x % 4; first < 2 * HALF_UNITS; first += 4 * AHEAD) {
        uint4 codes[AHEAD];
        u32 scale[AHEAD];
        UNROLL for (int i = 0; i < AHEAD; i++) {
            const u32 unit = min(first + 4 * i, u32(2 * HALF_UNITS - 1));
            codes[i] = token[unit_offset(unit)], scale[i] = scales[unit / 2];
        }
        UNROLL for (int i = 0; i < AHEAD; i++) {
            if (first + 4 * i < 2 * HALF_UNITS) expand_codes(to + 2 * (first + 4 * i), codes[i], scale[i]);
        }
    }
}

// Where a stage starts in dynamic shared memory, after the queries.
INLINE u32 stage_offset(u32 first_key) { return (16 + first_key / KEYS % STAGES * KEYS) * PITCH; }

// Starts to bring in the keys from `first` on. Those past `end` are zeros or repeat the last, since a weight of zero would
// not hide a NaN.
INLINE void load_keys(const Arguments& a, const Keys& keys, u32 first, u32 end) {
    const u32 own = first + threadIdx.x / 4, index = min(own, end - 1), to = stage_offset(first) + threadIdx.x / 4 * PITCH;
    const u32 position = keys.selected ? u32(keys.selected[index]) : index;
    const uint4* token = a.layer.token(keys.table, position);
    if constexpr (HAS_CODES) {
        expand_key(reinterpret_cast<uint4*>(dynamic_bytes + to), token, a.layer.scales(keys.table, position));
    } else {
        for (u32 unit = threadIdx.x % 4; unit < UNITS; unit += 4) {
            copy_async(dynamic_shared() + to + 16 * unit, token + unit_offset(unit), own < end);
        }
    }
}

INLINE State attend_split(const Arguments& a, const Keys& keys, u32 split) {
    __shared__ float2 scores[16][KEYS / 2 + 4];
    const u32 queries = dynamic_shared(), start = split * keys.split_keys;
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, end = min(keys.count, start + keys.split_keys);
    const auto load = [&](u32 first) {
        if (first < end) load_keys(a, keys, first, end);
        commit_copies();
    };
    State state;
    if (STAGES > 1) load(start);
    for (u32 first = start; first < end; first += KEYS) {
        load(first + (STAGES - 1) * KEYS);
        await_copies<STAGES - 1>();
        __syncthreads();

        const u32 tile = queries + stage_offset(first);
        float products[2][4] = {};
        UNROLL for (int d = 0; d < WIDTH / 32; d++) {
            u32 k[4], q[4];
            load_matrices(k, tile + (8 * warp + lane % 8) * PITCH + lane / 8 * 16 + 64 * d);
            UNROLL for (int i = 0; i < 2; i++) {
                load_matrices(q, queries + lane % 16 * PITCH + lane / 16 * 16 + 64 * d + 32 * i);
                mma(products[i], q, k[2 * i], k[2 * i + 1]);
            }
        }
        const auto score = [&](int r) {
            const bool is_seen = first + 8 * warp + 2 * (lane % 4) + r % 2 < end;
            return is_seen ? (products[0][r] + products[1][r]) * a.scale : negative_infinity();
        };
        scores[lane / 4][4 * warp + lane % 4] = make_float2(score(0), score(1));
        scores[lane / 4 + 8][4 * warp + lane % 4] = make_float2(score(2), score(3));
        __syncthreads();

        // Every warp works out all the weights, in the form that mma takes them.
        u32 weights[KEYS / 16][4];
        UNROLL for (int half = 0; half < 2; half++) {
            float2 own_scores[KEYS / 8];
            float top = state.top[half];
            UNROLL for (int i = 0; i < KEYS / 8; i++) {
                own_scores[i] = scores[lane / 4 + 8 * half][4 * i + lane % 4];
                top = fmaxf(top, fmaxf(own_scores[i].x, own_scores[i].y));
            }
            top = across_quad(top, true);
            const float old = fast_exp2(state.top[half] - top);
            state.top[half] = top;
            state.sum[half] *= old;
            UNROLL for (int i = 0; i < KEYS / 8; i++) {
                const u32 both = pack(fast_exp2(own_scores[i].x - top), fast_exp2(own_scores[i].y - top));
                weights[i / 2][i % 2 * 2 + half] = both;
                state.sum[half] += low_half(both) + high_half(both);
            }
            UNROLL for (int i = 0; i < 4 * GROUPS; i++) state.mixed[i / 2][2 * half + i % 2] *= old;
        }
        UNROLL for (int i = 0; i < GROUPS; i++) {
            if (4 * i + warp >= RANK / 16) continue;
            UNROLL for (int n = 0; n < KEYS / 16; n++) {
                u32 v[4];
                load_matrices_transposed(v, tile + (16 * n + lane % 16) * PITCH + lane / 16 * 16 + 32 * (4 * i + warp));
                mma(state.mixed[2 * i], weights[n], v[0], v[1]);
                mma(state.mixed[2 * i + 1], weights[n], v[2], v[3]);
            }
        }
        __syncthreads();
    }
    UNROLL for (int half = 0; half < 2; half++) state.sum[half] = across_quad(state.sum[half], false);
    return state;
}

// With one block in y, it goes through all the splits. Several share them out, and merge_splits follows.
KERNEL __launch_bounds__(THREADS) attend(const Arguments a) {
    let_next_kernel_start();
    await_earlier_kernels();
    const Keys keys(a);
    if (blockIdx.y >= keys.splits()) return;
    copy_queries(a, dynamic_shared());
    State total;
    for (u32 split = blockIdx.y; split < keys.splits(); split += gridDim.y) {
        State state = attend_split(a, keys, split);
        if (gridDim.y > 1) {
            state.each(a, split, 0, [](float& own, float& kept) { kept = own; });
        } else {
            total.merge(state);
        }
    }
    if (gridDim.y == 1) total.write(a, 0);
}

// blockIdx.y is the group of values.
KERNEL __launch_bounds__(THREADS) merge_splits(const Arguments a) {
    let_next_kernel_start();
    await_earlier_kernels();
    const Keys keys(a);
    if (keys.count == 0) return;
    Partial<1> total;
    _Pragma("unroll 4") for (u32 split = 0; split < keys.splits(); split++) {
        Partial<1> state;
        state.each(a, split, blockIdx.y, [](float& own, float& kept) { own = kept; });
        total.merge(state);
    }
    total.write(a, blockIdx.y);
}
