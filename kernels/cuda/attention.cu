// Paged causal attention on tensor cores. Defined by the host: HEAD_DIM, HEADS, KV_HEADS, PAGE_TOKENS, TILE_BYTES,
// SPLIT_KEYS, BLOCK_KEYS and WIDE_M_TILES.
//
// A query's result is one sequence of operations, whatever shares its tile and whichever kernel runs it:
// - Keys come in blocks of BLOCK_KEYS and splits of SPLIT_KEYS, both at absolute positions.
// - Within a split, an online softmax goes through the blocks from the left, starting afresh.
// - Splits are merged from the left by `Merge`: by the block that computed them, or later by `merge_splits`.
// A block or a split of which a query sees nothing changes none of its bits, so a tile may cover more than it needs.

constexpr int GROUP = HEADS / KV_HEADS;
constexpr int QKV_WIDTH = (HEADS + 2 * KV_HEADS) * HEAD_DIM;
constexpr int ROW_BYTES = 2 * HEAD_DIM;
// Rows in shared memory are an odd number of 16-byte units apart, so that ldmatrix meets no bank twice.
constexpr int PITCH = ROW_BYTES + 16;
constexpr int LANES_PER_ROW = HEAD_DIM % 64 == 0 ? 8 : HEAD_DIM % 32 == 0 ? 4 : 2;
constexpr int ROWS_AT_ONCE = 32 / LANES_PER_ROW;
// The maximum of no scores. It is finite, so that subtracting it from itself gives zero.
constexpr float NO_SCORE = -1e30f;

// Some queries of one chunk, against some keys, for each KV head. Query q is head q % GROUP of the chunk's token
// q / GROUP, so the heads that share K and V share one pass over them.
struct alignas(16) Tile {
    u32 first_row;  // of the chunk in the step: its qo_indptr
    u32 start;      // the position of the chunk's first token
    u32 first_query, end_query;
    u32 first_key, end_key;  // every key between them is stored
    u32 pages;               // where the plan holds the chunk's page table; the word before it is its slots per token
    u32 slot;                // of this split for the chunk's first token, or NONE if the tile has all its keys
};

// A token whose splits lie in slots first_slot, first_slot + 1 and so on.
struct alignas(16) SplitToken {
    u32 row, first_slot, splits, unused;
};

// The weights that merge two softmax states (maximum, sum), left and right.
struct Merge {
    float top, left, right;

    INLINE Merge(float left_top, float right_top)
        : top(fmaxf(left_top, right_top)), left(fast_exp2(left_top - top)), right(fast_exp2(right_top - top)) {}

    INLINE float operator()(float a, float b) const { return fmaf(b, right, a * left); }
};

INLINE float reciprocal(float x) {
    float y;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// Adding zero turns -0 into 0, the one difference that a merge with nothing can make.
INLINE u32 normalized(float low, float high, float inverse_sum) {
    return pack(fmaf(low, inverse_sum, 0.0f), fmaf(high, inverse_sum, 0.0f));
}

// threadIdx.x, read afresh at each use. Otherwise the compiler keeps every address that follows from it in a register
// for the whole kernel, and the accumulators spill.
INLINE u32 thread() {
    u32 index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    return index;
}

INLINE void copy_row(u32 to, const char* from, bool real) {
    const u32 first = thread() % LANES_PER_ROW * 16;
    UNROLL for (int at = 0; at < ROW_BYTES; at += 16 * LANES_PER_ROW) {
        copy_async(to + first + at, from + first + at, real);
    }
}

// The pages of the keys that one warp copies from a block, one key a lane. Keys outside the tile have no page: they may
// hold NaN, which a mask would not stop, so they are replaced with zeros.
template <int WARPS>
struct BlockPages {
    static constexpr int KEYS = BLOCK_KEYS / WARPS;
    u32 page[(KEYS + 31) / 32];

    INLINE BlockPages(const Plan* plan, const Tile& tile, u32 block) {
        UNROLL for (int i = 0; 32 * i < KEYS; i++) {
            const u32 key = block + thread() / 32 * KEYS + 32 * i + thread() % 32;
            const bool is_seen = key >= tile.first_key && key < tile.end_key;
            page[i] = is_seen ? *plan->at<u32>(tile.pages + key / PAGE_TOKENS) : NONE;
        }
    }

    // `rows` is where page 0 has the K, or the V, of this layer and head.
    INLINE void copy(u32 to, const char* rows, u32 page_bytes, u32 block) const {
        UNROLL for (int first = 0; first < KEYS; first += ROWS_AT_ONCE) {
            const u32 of_warp = first + thread() % 32 / LANES_PER_ROW, key = thread() / 32 * KEYS + of_warp;
            const u32 id = __shfl_sync(ALL_LANES, page[first / 32], of_warp % 32);
            const char* from = rows + u64(id == NONE ? 0 : id) * page_bytes + (block + key) % PAGE_TOKENS * ROW_BYTES;
            if (KEYS >= ROWS_AT_ONCE || of_warp < KEYS) copy_row(to + key * PITCH, from, id != NONE);
        }
    }
};

// Starts `copy` into the buffer that was used last, and returns when the copy before it has landed.
template <int WARPS, typename Copy>
INLINE void swap_buffers(Copy copy) {
    if constexpr (WARPS == 1) {
        // A lone warp's barriers are free, so it spends two to keep both buffers' loads in flight.
        __syncwarp();
        copy();
        commit_copies();
        await_copies<1>();
        __syncwarp();
    } else {
        await_copies<0>();
        __syncthreads();
        copy();
        commit_copies();
    }
}

// One warp's 16 * M_TILES queries. A thread has two rows of each tile: row r is query 8 * r + lane / 4.
template <int M_TILES>
struct Softmax {
    static constexpr int ROWS = 2 * M_TILES;
    // float4s that a thread carries from split to split.
    static constexpr int CARRIED = M_TILES * (HEAD_DIM / 8 + 1);
    using Scores = float[M_TILES][BLOCK_KEYS / 8][4];
    using Weights = u32[M_TILES][BLOCK_KEYS / 16][4];  // in bf16, as left operands

    float out[M_TILES][HEAD_DIM / 8][4];
    float top[ROWS];
    float sum[ROWS];  // of this thread's columns, until `end_split`

    INLINE void reset() {
        UNROLL for (int r = 0; r < ROWS; r++) {
            top[r] = NO_SCORE;
            sum[r] = 0.0f;
            UNROLL for (int i = 0; i < HEAD_DIM / 4; i++) out[r / 2][i / 2][r % 2 * 2 + i % 2] = 0.0f;
        }
    }

    static INLINE void score(Scores& s, u32 queries, u32 keys) {
        const u32 lane = thread() % 32;
        queries += lane % 16 * PITCH + lane / 16 * 16;
        keys += (lane / 16 * 8 + lane % 8) * PITCH + lane / 8 % 2 * 16;
        UNROLL for (int d = 0; d < HEAD_DIM / 16; d++) {
            u32 q[M_TILES][4];
            UNROLL for (int m = 0; m < M_TILES; m++) load_matrices(q[m], queries + 16 * m * PITCH + 32 * d);
            UNROLL for (int n = 0; n < BLOCK_KEYS / 16; n++) {
                u32 k[4];
                load_matrices(k, keys + 16 * n * PITCH + 32 * d);
                UNROLL for (int m = 0; m < M_TILES; m++) {
                    mma(s[m][2 * n], q[m], k[0], k[1]);
                    mma(s[m][2 * n + 1], q[m], k[2], k[3]);
                }
            }
        }
    }

    // `lead` is the position of the chunk's first token less that of the block's first key.
    static INLINE void mask(Scores& s, u32 first_query, u32 lead, u32 window) {
        const u32 lane = thread() % 32;
        UNROLL for (int r = 0; r < ROWS; r++) {
            const u32 distance = lead + (first_query + 8 * r + lane / 4) / GROUP - 2 * (lane % 4);
            UNROLL for (int i = 0; i < BLOCK_KEYS / 4; i++) {
                // The distance to a later key wraps around, past any window.
                if (distance - (i / 2 * 8 + i % 2) >= window) s[r / 2][i / 2][r % 2 * 2 + i % 2] = negative_infinity();
            }
        }
    }

    // Turns scores into weights, relative to the new maximum. `scale` includes log2(e).
    INLINE void weigh(Weights& p, const Scores& s, float scale) {
        UNROLL for (int r = 0; r < ROWS; r++) {
            const int m = r / 2, c = r % 2 * 2;
            float best = negative_infinity();
            UNROLL for (int n = 0; n < BLOCK_KEYS / 8; n++) best = fmaxf(best, fmaxf(s[m][n][c], s[m][n][c + 1]));
            best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, 1));
            best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, 2));
            best = fmaxf(top[r], best * scale);
            const float decay = fast_exp2(top[r] - best);
            top[r] = best;
            sum[r] *= decay;
            UNROLL for (int i = 0; i < HEAD_DIM / 4; i++) out[m][i / 2][c + i % 2] *= decay;
            UNROLL for (int n = 0; n < BLOCK_KEYS / 8; n++) {
                const float low = fast_exp2(fmaf(s[m][n][c], scale, -best));
                const float high = fast_exp2(fmaf(s[m][n][c + 1], scale, -best));
                sum[r] += low + high;
                p[m][n / 2][n % 2 * 2 + r % 2] = pack(low, high);
            }
        }
    }

    INLINE void add_values(const Weights& p, u32 values) {
        const u32 lane = thread() % 32;
        values += lane % 16 * PITCH + lane / 16 * 16;
        UNROLL for (int n = 0; n < BLOCK_KEYS / 16; n++) {
            UNROLL for (int d = 0; d < HEAD_DIM / 16; d++) {
                u32 v[4];
                load_matrices_transposed(v, values + 16 * n * PITCH + 32 * d);
                UNROLL for (int m = 0; m < M_TILES; m++) {
                    mma(out[m][2 * d], p[m][n], v[0], v[1]);
                    mma(out[m][2 * d + 1], p[m][n], v[2], v[3]);
                }
            }
        }
    }

    INLINE void end_split() {
        UNROLL for (int r = 0; r < ROWS; r++) {
            sum[r] += __shfl_xor_sync(ALL_LANES, sum[r], 1);
            sum[r] += __shfl_xor_sync(ALL_LANES, sum[r], 2);
        }
    }

    // The splits so far wait in global memory, in practice in L2, as registers have no room for a second `out`. Each
    // thread reads only what it wrote, 32 float4s apart.
    INLINE void carry_out(float4* carry) const {
        UNROLL for (int m = 0; m < M_TILES; m++) {
            float4* to = carry + 32 * m * (HEAD_DIM / 8 + 1);
            to[0] = make_float4(top[2 * m], sum[2 * m], top[2 * m + 1], sum[2 * m + 1]);
            UNROLL for (int d = 0; d < HEAD_DIM / 8; d++) {
                to[32 * (d + 1)] = make_float4(out[m][d][0], out[m][d][1], out[m][d][2], out[m][d][3]);
            }
        }
    }

    INLINE void carry_in(const float4* carry) {
        UNROLL for (int m = 0; m < M_TILES; m++) {
            const float4* from = carry + 32 * m * (HEAD_DIM / 8 + 1);
            const float4 state = from[0];
            const Merge upper(state.x, top[2 * m]), lower(state.z, top[2 * m + 1]);
            top[2 * m] = upper.top;
            sum[2 * m] = upper(state.y, sum[2 * m]);
            top[2 * m + 1] = lower.top;
            sum[2 * m + 1] = lower(state.w, sum[2 * m + 1]);
            UNROLL for (int d = 0; d < HEAD_DIM / 8; d++) {
                const float4 x = from[32 * (d + 1)];
                float(&o)[4] = out[m][d];
                o[0] = upper(x.x, o[0]);
                o[1] = upper(x.y, o[1]);
                o[2] = lower(x.z, o[2]);
                o[3] = lower(x.w, o[3]);
            }
        }
    }
};

struct Arguments {
    const Plan* plan;
    const bf16* qkv;
    const char* layer;  // its first tile in page 0
    bf16* attended;
    float* partial_values;   // [slot][head][HEAD_DIM]
    float2* partial_states;  // [slot][head]
    float4* carry;
    u32* ticket;
    u32 section, page_bytes, window;
    float scale;
};

template <int M_TILES>
INLINE void write_results(const Arguments& a, const Tile& tile, const Softmax<M_TILES>& softmax, u32 kv_head,
                          u32 first_query, u32 slots_per_token) {
    const u32 lane = thread() % 32;
    UNROLL for (int r = 0; r < 2 * M_TILES; r++) {
        const u32 query = first_query + 8 * r + lane / 4, token = query / GROUP, head = kv_head * GROUP + query % GROUP;
        if (query >= tile.end_query) continue;
        const auto& out = softmax.out[r / 2];
        const int c = r % 2 * 2;
        if (tile.slot == NONE) {
            u32* to = reinterpret_cast<u32*>(a.attended + (u64(tile.first_row + token) * HEADS + head) * HEAD_DIM);
            const float inverse = reciprocal(softmax.sum[r]);
            UNROLL for (int d = 0; d < HEAD_DIM / 8; d++) {
                to[4 * d + lane % 4] = normalized(out[d][c], out[d][c + 1], inverse);
            }
        } else {
            const u64 at = u64(tile.slot + token * slots_per_token) * HEADS + head;
            float2* to = reinterpret_cast<float2*>(a.partial_values + at * HEAD_DIM);
            UNROLL for (int d = 0; d < HEAD_DIM / 8; d++) to[4 * d + lane % 4] = make_float2(out[d][c], out[d][c + 1]);
            if (lane % 4 == 0) a.partial_states[at] = make_float2(softmax.top[r], softmax.sum[r]);
        }
    }
}

template <int WARPS, int M_TILES>
INLINE void attend_tile(const Arguments& a, const Tile& tile, const u32& kv_head) {
    using State = Softmax<M_TILES>;
    const u32 keys = dynamic_shared(), values = keys + BLOCK_KEYS * PITCH;
    const auto queries = [&] { return values + (BLOCK_KEYS + thread() / 32 * 16 * M_TILES) * PITCH; };
    const auto first_query = [&] { return tile.first_query + thread() / 32 * 16 * M_TILES; };
    const auto k_rows = [&] { return a.layer + kv_head * TILE_BYTES; };

    u32 block = tile.first_key / BLOCK_KEYS * BLOCK_KEYS;
    BlockPages<WARPS> pages(a.plan, tile, block);
    UNROLL for (int first = 0; first < 16 * M_TILES; first += ROWS_AT_ONCE) {
        const u32 row = first + thread() % 32 / LANES_PER_ROW, query = min(first_query() + row, tile.end_query - 1);
        const bf16* from = a.qkv + u64(tile.first_row + query / GROUP) * QKV_WIDTH;
        from += (kv_head * GROUP + query % GROUP) * HEAD_DIM;
        copy_row(queries() + row * PITCH, reinterpret_cast<const char*>(from), true);
    }
    pages.copy(keys, k_rows(), a.page_bytes, block);
    commit_copies();

    State softmax;
    while (true) {
        softmax.reset();
        do {
            swap_buffers<WARPS>([&] { pages.copy(values, k_rows() + PAGE_TOKENS * ROW_BYTES, a.page_bytes, block); });
            pages = BlockPages<WARPS>(a.plan, tile, block + BLOCK_KEYS);
            typename State::Scores scores = {};
            State::score(scores, queries(), keys);
            const u32 earliest = tile.start + first_query() / GROUP;
            const u32 latest = tile.start + (first_query() + 16 * M_TILES - 1) / GROUP;
            if (block + BLOCK_KEYS - 1 > earliest || latest - block >= a.window) {
                State::mask(scores, first_query(), tile.start - block, a.window);
            }
            typename State::Weights weights;
            softmax.weigh(weights, scores, a.scale);
            swap_buffers<WARPS>([&] {
                if (block + BLOCK_KEYS < tile.end_key) pages.copy(keys, k_rows(), a.page_bytes, block + BLOCK_KEYS);
            });
            softmax.add_values(weights, values);
            block += BLOCK_KEYS;
        } while (block < tile.end_key && block % SPLIT_KEYS != 0);

        float4* carry = a.carry + (blockIdx.x * WARPS + thread() / 32) * 32 * State::CARRIED + thread() % 32;
        softmax.end_split();
        if ((block - 1) / SPLIT_KEYS > tile.first_key / SPLIT_KEYS) softmax.carry_in(carry);
        if (block >= tile.end_key) break;
        softmax.carry_out(carry);
    }
    write_results(a, tile, softmax, kv_head, first_query(), tile.slot == NONE ? 0 : *a.plan->at<u32>(tile.pages - 1));
}

// The grid is fixed, so that a graph can hold it: blocks draw tiles, which the plan lists longest first, until none is
// left. There is one draw for each tile, so the counter wraps back to zero for the next launch.
template <int WARPS, int M_TILES>
INLINE void attend(const Arguments& a) {
    // Reading the tile from shared memory at each use spares registers for the accumulators.
    __shared__ Tile tile;
    __shared__ u32 kv_head;
    const auto take = [&](u32 job) {
        const Section tiles = a.plan->sections[a.section];
        kv_head = job < tiles.count * KV_HEADS ? job % KV_HEADS : NONE;
        if (kv_head != NONE) tile = a.plan->at<Tile>(tiles.at)[job / KV_HEADS];
    };
    if (thread() == 0) take(blockIdx.x);
    while (true) {
        __syncthreads();
        if (kv_head == NONE) return;
        attend_tile<WARPS, M_TILES>(a, tile, kv_head);
        __syncthreads();
        if (thread() == 0) take(gridDim.x + atomicInc(a.ticket, a.plan->sections[a.section].count * KV_HEADS - 1));
    }
}

// Decode is bound by memory: many lone warps, each with its own stream of loads.
KERNEL __launch_bounds__(32) attend_narrow(const Arguments a) { attend<1, 1>(a); }

// Prefill is bound by arithmetic: four warps share each K and V, and each fragment of them feeds WIDE_M_TILES mmas.
KERNEL __launch_bounds__(128, 2) attend_wide(const Arguments a) { attend<4, WIDE_M_TILES>(a); }

// A thread merges four values of one head of one token.
KERNEL __launch_bounds__(128) merge_splits(const Arguments a) {
    constexpr u32 QUADS = HEADS * HEAD_DIM / 4;
    constexpr int AHEAD = 8;
    const Section tokens = a.plan->sections[a.section];
    for (u32 job = blockIdx.x * 128 + threadIdx.x; job < tokens.count * QUADS; job += gridDim.x * 128) {
        const SplitToken token = a.plan->at<SplitToken>(tokens.at)[job / QUADS];
        const u32 quad = job % QUADS;
        float top = NO_SCORE, sum = 0.0f;
        float4 out = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
        for (u32 first = 0; first < token.splits; first += AHEAD) {
            float2 state[AHEAD];
            float4 x[AHEAD];
            UNROLL for (int i = 0; i < AHEAD; i++) {
                const u64 slot = token.first_slot + min(first + i, token.splits - 1);
                state[i] = a.partial_states[slot * HEADS + quad / (HEAD_DIM / 4)];
                x[i] = reinterpret_cast<const float4*>(a.partial_values)[slot * QUADS + quad];
            }
            UNROLL for (int i = 0; i < AHEAD; i++) {
                if (first + i >= token.splits) continue;
                const Merge merge(top, state[i].x);
                top = merge.top;
                sum = merge(sum, state[i].y);
                out = {merge(out.x, x[i].x), merge(out.y, x[i].y), merge(out.z, x[i].z), merge(out.w, x[i].w)};
            }
        }
        const float inverse = reciprocal(sum);
        reinterpret_cast<uint2*>(a.attended)[u64(token.row) * QUADS + quad] =
            make_uint2(normalized(out.x, out.y, inverse), normalized(out.z, out.w, inverse));
    }
}
