// What the attention kernels share: their plan, and all arithmetic but the two products. Defined by the host: HEAD_DIM,
// HEADS, KV_HEADS, PAGE_TOKENS, TILE_BYTES, SPLIT_KEYS and BLOCK_KEYS.
//
// A query's result is one sequence of operations, whatever shares its tile and whichever kernel runs it:
// - Keys come in blocks of BLOCK_KEYS and splits of SPLIT_KEYS (split-KV, or flash-decoding), both at absolute
//   positions.
// - Within a split, an online softmax goes through the blocks from the left, starting afresh.
// - Splits are merged from the left by `Merge`: by the block that computed them, or later by `merge_splits`.
// A block or a split of which a query sees nothing changes none of its bits, so a tile may cover more than it needs.

constexpr int GROUP = HEADS / KV_HEADS;
// Registers hold the sums of at most 256 values. A larger head is attended to in parts, which each find the same scores.
constexpr int VALUE_DIM = HEAD_DIM > 256 ? 256 : HEAD_DIM, VALUE_PARTS = HEAD_DIM / VALUE_DIM;
constexpr int ROW_BYTES = 2 * HEAD_DIM;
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

struct Arguments {
    const Plan* plan;
    const bf16* qkv;
    const char* layer;  // its first tile in page 0
    bf16* attended;
    float* partial_values;   // [slot][head][HEAD_DIM]
    float2* partial_states;  // [slot][head]
    float4* carry;
    u32* job_counter;
    const float* sinks;  // one for each head, or null
    u32 qkv_width, section, page_bytes, window;
    float scale;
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

// The inverse of a finished softmax's sum, to which the head's sink is added last.
INLINE float inverse_sum(const Arguments& a, u32 head, float top, float sum) {
    return reciprocal(a.sinks ? sum + fast_exp2(fmaf(a.sinks[head], LOG2_E, -top)) : sum);
}

// Adding zero turns -0 into 0, the one difference that a merge with nothing can make.
INLINE u32 normalized(float low, float high, float inverse) {
    return pack(fmaf(low, inverse, 0.0f), fmaf(high, inverse, 0.0f));
}

// threadIdx.x, read afresh at each use. Otherwise the compiler keeps every address that follows from it in a register
// for the whole kernel, and the accumulators spill.
INLINE u32 thread() {
    u32 index;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    return index;
}

INLINE const bf16* query_row(const Arguments& a, const Tile& tile, u32 kv_head, u32 query) {
    return a.qkv + u64(tile.first_row + query / GROUP) * a.qkv_width + (kv_head * GROUP + query % GROUP) * HEAD_DIM;
}

// A warp has 16 * M_TILES queries, and a thread two of each 16: its row r is query 8 * r + lane / 4.
template <int M_TILES>
using Scores = float[M_TILES][BLOCK_KEYS / 8][4];

// The softmax weights in bf16, as left operands.
template <int M_TILES>
using Weights = u32[M_TILES][BLOCK_KEYS / 16][4];

// Hides from each of the warp's queries the keys of `block` that it does not see.
template <int M_TILES>
INLINE void mask(Scores<M_TILES>& s, u32 start, u32 first_query, u32 block, u32 window) {
    const u32 earliest = start + first_query / GROUP, latest = start + (first_query + 16 * M_TILES - 1) / GROUP;
    if (block + BLOCK_KEYS - 1 <= earliest && latest - block < window) return;
    const u32 lane = thread() % 32;
    UNROLL for (int r = 0; r < 2 * M_TILES; r++) {
        const u32 distance = start - block + (first_query + 8 * r + lane / 4) / GROUP - 2 * (lane % 4);
        UNROLL for (int i = 0; i < BLOCK_KEYS / 4; i++) {
            // The distance to a later key wraps around, past any window.
            if (distance - (i / 2 * 8 + i % 2) >= window) s[r / 2][i / 2][r % 2 * 2 + i % 2] = negative_infinity();
        }
    }
}

template <int M_TILES>
INLINE void round_weights(Weights<M_TILES>& p, const Scores<M_TILES>& s) {
    UNROLL for (int r = 0; r < 2 * M_TILES; r++) {
        UNROLL for (int n = 0; n < BLOCK_KEYS / 8; n++) {
            p[r / 2][n / 2][n % 2 * 2 + r % 2] = pack(s[r / 2][n][r % 2 * 2], s[r / 2][n][r % 2 * 2 + 1]);
        }
    }
}

// Each row's maximum and sum over one split.
template <int M_TILES>
struct Softmax {
    static constexpr int ROWS = 2 * M_TILES;

    float top[ROWS];
    float sum[ROWS];    // of this thread's columns, until `end_split`
    float decay[ROWS];  // what the last block's maximum leaves of all before it

    INLINE Softmax() {
        UNROLL for (int r = 0; r < ROWS; r++) top[r] = NO_SCORE, sum[r] = 0.0f;
    }

    // Turns scores into weights, relative to the new maximum. `scale` includes log2(e).
    INLINE void weigh(Scores<M_TILES>& s, float scale) {
        UNROLL for (int r = 0; r < ROWS; r++) {
            const int m = r / 2, c = r % 2 * 2;
            float best = fmaxf(s[m][0][c], s[m][0][c + 1]);
            UNROLL for (int n = 1; n < BLOCK_KEYS / 8; n++) best = fmaxf(best, fmaxf(s[m][n][c], s[m][n][c + 1]));
            best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, 1));
            best = fmaxf(best, __shfl_xor_sync(ALL_LANES, best, 2));
            best = fmaxf(top[r], best * scale);
            decay[r] = fast_exp2(top[r] - best);
            top[r] = best;
            sum[r] *= decay[r];
            UNROLL for (int n = 0; n < BLOCK_KEYS / 8; n++) {
                UNROLL for (int i = c; i < c + 2; i++) s[m][n][i] = fast_exp2(fmaf(s[m][n][i], scale, -best));
                sum[r] += s[m][n][c] + s[m][n][c + 1];
            }
        }
    }

    INLINE void end_split() {
        UNROLL for (int r = 0; r < ROWS; r++) {
            sum[r] += __shfl_xor_sync(ALL_LANES, sum[r], 1);
            sum[r] += __shfl_xor_sync(ALL_LANES, sum[r], 2);
        }
    }
};

// Each row's weighted sum of values.
template <int M_TILES>
struct Attended {
    // float4s that a thread carries from split to split.
    static constexpr int CARRIED = M_TILES * (VALUE_DIM / 8 + 1);

    float out[M_TILES][VALUE_DIM / 8][4];

    INLINE void rescale(const Softmax<M_TILES>& softmax) {
        UNROLL for (int r = 0; r < 2 * M_TILES; r++) {
            UNROLL for (int i = 0; i < VALUE_DIM / 4; i++) out[r / 2][i / 2][r % 2 * 2 + i % 2] *= softmax.decay[r];
        }
    }

    // The splits so far wait in memory, as registers have no room for a second `out`. Each thread reads only what it
    // wrote, 32 float4s apart.
    INLINE void carry_out(const Softmax<M_TILES>& softmax, float4* carry) const {
        const auto &top = softmax.top, &sum = softmax.sum;
        UNROLL for (int m = 0; m < M_TILES; m++) {
            float4* to = carry + 32 * m * (VALUE_DIM / 8 + 1);
            to[0] = make_float4(top[2 * m], sum[2 * m], top[2 * m + 1], sum[2 * m + 1]);
            UNROLL for (int d = 0; d < VALUE_DIM / 8; d++) {
                to[32 * (d + 1)] = make_float4(out[m][d][0], out[m][d][1], out[m][d][2], out[m][d][3]);
            }
        }
    }

    INLINE void carry_in(Softmax<M_TILES>& softmax, const float4* carry) {
        auto &top = softmax.top, &sum = softmax.sum;
        UNROLL for (int m = 0; m < M_TILES; m++) {
            const float4* from = carry + 32 * m * (VALUE_DIM / 8 + 1);
            const float4 state = from[0];
            const Merge upper(state.x, top[2 * m]), lower(state.z, top[2 * m + 1]);
            top[2 * m] = upper.top;
            sum[2 * m] = upper(state.y, sum[2 * m]);
            top[2 * m + 1] = lower.top;
            sum[2 * m + 1] = lower(state.w, sum[2 * m + 1]);
            UNROLL for (int d = 0; d < VALUE_DIM / 8; d++) {
                const float4 x = from[32 * (d + 1)];
                float(&o)[4] = out[m][d];
                o[0] = upper(x.x, o[0]);
                o[1] = upper(x.y, o[1]);
                o[2] = lower(x.z, o[2]);
                o[3] = lower(x.w, o[3]);
            }
        }
    }

    INLINE void write(const Softmax<M_TILES>& softmax, const Arguments& a, const Tile& tile, u32 kv_head,
                      u32 first_query, u32 first_value = 0) const {
        const u32 lane = thread() % 32, slots_per_token = tile.slot == NONE ? 0 : *a.plan->at<u32>(tile.pages - 1);
        UNROLL for (int r = 0; r < 2 * M_TILES; r++) {
            const u32 query = first_query + 8 * r + lane / 4;
            if (query >= tile.end_query) continue;
            const u32 token = query / GROUP, head = kv_head * GROUP + query % GROUP;
            const auto& o = out[r / 2];
            const int c = r % 2 * 2;
            if (tile.slot == NONE) {
                const u64 at = u64(tile.first_row + token) * HEADS + head;
                u32* to = reinterpret_cast<u32*>(a.attended + at * HEAD_DIM + first_value);
                const float inverse = inverse_sum(a, head, softmax.top[r], softmax.sum[r]);
                UNROLL for (int d = 0; d < VALUE_DIM / 8; d++) {
                    to[4 * d + lane % 4] = normalized(o[d][c], o[d][c + 1], inverse);
                }
            } else {
                const u64 at = u64(tile.slot + token * slots_per_token) * HEADS + head;
                float2* to = reinterpret_cast<float2*>(a.partial_values + at * HEAD_DIM + first_value);
                UNROLL for (int d = 0; d < VALUE_DIM / 8; d++) to[4 * d + lane % 4] = make_float2(o[d][c], o[d][c + 1]);
                if (lane % 4 == 0 && first_value == 0) {
                    a.partial_states[at] = make_float2(softmax.top[r], softmax.sum[r]);
                }
            }
        }
    }
};
