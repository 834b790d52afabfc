// Causal paged attention in the style of FlashAttention-2, with mma.sync, for any GPU, head size and page size. It is
// compiled after kv_codes.cuh and softmax.cuh. The host also defines WIDE_M_TILES.

// Rows in shared memory are an odd number of 16-byte units apart, so that ldmatrix meets no bank twice.
constexpr int PITCH = ROW_BYTES + 16;

// How a warp copies rows of BYTES.
template <int BYTES>
struct RowCopy {
    static constexpr int LANES = BYTES % 128 == 0 ? 8 : BYTES % 64 == 0 ? 4 : 2, ROWS_AT_ONCE = 32 / LANES;

    static INLINE u32 row() { return thread() % 32 / LANES; }

    static INLINE void start(u32 to, const char* from, bool real) {
        const u32 first = thread() % LANES * 16;
        UNROLL for (int at = 0; at < BYTES; at += 16 * LANES) {
            if (at + 16 * LANES <= BYTES || first == 0) copy_async(to + first + at, from + first + at, real);
        }
    }
};

// Shared memory starts with a block of K and a block of V, which are copied in turn. Codes are copied with their scales, and
// then expanded into one more block, which K and V share. attention/kernels.rs holds the same sizes.
constexpr int STORED_ROW_BYTES = HEAD_DIM * STORED_BYTES, SCALES = (HEAD_DIM + SCALE_BLOCK - 1) / SCALE_BLOCK;
constexpr int STORED_PITCH = (STORED_ROW_BYTES / 16 | 1) * 16;
constexpr int COPIED_BYTES = BLOCK_KEYS * (STORED_PITCH + (HAS_CODES ? 2 * SCALES : 0));
constexpr int QUERIES_AT = 2 * COPIED_BYTES + (HAS_CODES ? BLOCK_KEYS * PITCH : 0);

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

    // `rows` is where page 0 has the K, or the V, of this layer and head. It copies VALUES of each row.
    template <int VALUES>
    INLINE void copy(u32 to, const char* rows, u32 page_bytes, u32 block) const {
        using Rows = RowCopy<VALUES * STORED_BYTES>;
        UNROLL for (int first = 0; first < KEYS; first += Rows::ROWS_AT_ONCE) {
            const u32 of_warp = first + Rows::row(), key = thread() / 32 * KEYS + of_warp;
            const u32 id = __shfl_sync(ALL_LANES, page[first / 32], of_warp % 32);
            const char* from = rows + u64(id == NONE ? 0 : id) * page_bytes + (block + key) % PAGE_TOKENS * STORED_ROW_BYTES;
            if (KEYS >= Rows::ROWS_AT_ONCE || of_warp < KEYS) Rows::start(to + key * STORED_PITCH, from, id != NONE);
        }
    }
};

// Copies a block's scales, to follow the codes that go `to` shared memory. A thread takes 16 bytes of those of 16 keys, which
// are in one page. `first_tile` is that of this layer and head in page 0.
INLINE void copy_scales(u32 to, const Arguments& a, const Tile& tile, const char* first_tile, u32 block) {
    static_assert(!HAS_CODES || (PAGE_TOKENS % 16 == 0 && BLOCK_KEYS / 16 * 2 * SCALES <= 32));
    if (!HAS_CODES || thread() >= BLOCK_KEYS / 16 * 2 * SCALES) return;
    const u32 key = block + thread() / (2 * SCALES) * 16;
    const bool is_seen = key + 16 > tile.first_key && key < tile.end_key;
    const u64 page = is_seen ? *a.plan->at<u32>(tile.pages + key / PAGE_TOKENS) : 0;
    const u32 in_tile = 2 * PAGE_TOKENS * HEAD_DIM + key % PAGE_TOKENS * 2 * SCALES + thread() % (2 * SCALES) * 16;
    copy_async(to + BLOCK_KEYS * STORED_PITCH + 16 * thread(), first_tile + page * a.page_bytes + in_tile, is_seen);
}

// Where the block that has landed `at` bytes into shared memory is, as rows of bf16. If it is codes, this expands VALUES of
// each row, whose scales start at `first_scale` among a token's.
template <int WARPS, int VALUES>
INLINE u32 landed(u32 at, u32 first_scale) {
    if (!HAS_CODES) return dynamic_shared() + at;
    // A lone warp needs more work at once, and has the registers for it.
    constexpr int AT_ONCE = WARPS == 1 ? 2 : 1;
    _Pragma("unroll AT_ONCE") for (u32 job = thread(); job < BLOCK_KEYS * ((VALUES + 31) / 32); job += 32 * WARPS) {
        const u32 key = job % BLOCK_KEYS, block = job / BLOCK_KEYS;
        const uint4* codes = reinterpret_cast<const uint4*>(dynamic_bytes + at + key * STORED_PITCH) + 2 * block;
        const unsigned char scale = dynamic_bytes[at + BLOCK_KEYS * STORED_PITCH + key * 2 * SCALES + first_scale + block];
        uint4* to = reinterpret_cast<uint4*>(dynamic_bytes + 2 * COPIED_BYTES + key * PITCH) + 4 * block;
        expand_codes(to, codes[0], scale);
        if (VALUES % 32 == 0 || block < VALUES / 32) expand_codes(to + 2, codes[1], scale);
    }
    WARPS == 1 ? __syncwarp() : __syncthreads();
    return dynamic_shared() + 2 * COPIED_BYTES;
}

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

template <int M_TILES>
INLINE void score(Scores<M_TILES>& s, u32 queries, u32 keys) {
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

template <int M_TILES>
INLINE void add_values(Attended<M_TILES>& attended, const Weights<M_TILES>& p, u32 values) {
    const u32 lane = thread() % 32;
    values += lane % 16 * PITCH + lane / 16 * 16;
    UNROLL for (int n = 0; n < BLOCK_KEYS / 16; n++) {
        UNROLL for (int d = 0; d < VALUE_DIM / 16; d++) {
            u32 v[4];
            load_matrices_transposed(v, values + 16 * n * PITCH + 32 * d);
            UNROLL for (int m = 0; m < M_TILES; m++) {
                mma(attended.out[m][2 * d], p[m][n], v[0], v[1]);
                mma(attended.out[m][2 * d + 1], p[m][n], v[2], v[3]);
            }
        }
    }
}

// A tile has a job for each part of the values of each KV head.
constexpr int PARTS = KV_HEADS * VALUE_PARTS;

template <int WARPS, int M_TILES>
INLINE void attend_tile(const Arguments& a, const Tile& tile, const u32& part) {
    const auto kv_head = [&] { return part / VALUE_PARTS; };
    const auto first_value = [&] { return part % VALUE_PARTS * VALUE_DIM; };
    const auto queries = [&] { return dynamic_shared() + QUERIES_AT + thread() / 32 * 16 * M_TILES * PITCH; };
    const auto first_query = [&] { return tile.first_query + thread() / 32 * 16 * M_TILES; };

    u32 block = tile.first_key / BLOCK_KEYS * BLOCK_KEYS;
    BlockPages<WARPS> pages(a.plan, tile, block);
    const auto k_rows = [&] { return a.layer + kv_head() * TILE_BYTES; };
    const auto v_rows = [&] { return k_rows() + PAGE_TOKENS * STORED_ROW_BYTES + first_value() * STORED_BYTES; };
    const auto copy_keys = [&](u32 block) {
        pages.template copy<HEAD_DIM>(dynamic_shared(), k_rows(), a.page_bytes, block);
        copy_scales(dynamic_shared(), a, tile, k_rows(), block);
    };
    const auto copy_values = [&] {
        pages.template copy<VALUE_DIM>(dynamic_shared() + COPIED_BYTES, v_rows(), a.page_bytes, block);
        copy_scales(dynamic_shared() + COPIED_BYTES, a, tile, k_rows(), block);
    };
    using Queries = RowCopy<ROW_BYTES>;
    UNROLL for (int first = 0; first < 16 * M_TILES; first += Queries::ROWS_AT_ONCE) {
        const u32 row = first + Queries::row(), query = min(first_query() + row, tile.end_query - 1);
        Queries::start(queries() + row * PITCH, reinterpret_cast<const char*>(query_row(a, tile, kv_head(), query)), true);
    }
    copy_keys(block);
    commit_copies();

    while (true) {
        Softmax<M_TILES> softmax;
        Attended<M_TILES> attended = {};
        do {
            swap_buffers<WARPS>(copy_values);
            pages = BlockPages<WARPS>(a.plan, tile, block + BLOCK_KEYS);
            const u32 keys = landed<WARPS, HEAD_DIM>(0, 0);
            Scores<M_TILES> scores = {};
            score(scores, queries(), keys);
            mask(scores, tile.start, first_query(), block, a.window);
            softmax.weigh(scores, a.scale);
            attended.rescale(softmax);
            Weights<M_TILES> weights;
            round_weights(weights, scores);
            swap_buffers<WARPS>([&] {
                if (block + BLOCK_KEYS < tile.end_key) copy_keys(block + BLOCK_KEYS);
            });
            add_values(attended, weights, landed<WARPS, VALUE_DIM>(COPIED_BYTES, SCALES + first_value() / SCALE_BLOCK));
            block += BLOCK_KEYS;
        } while (block < tile.end_key && block % SPLIT_KEYS != 0);

        float4* carry = a.carry + (blockIdx.x * WARPS + thread() / 32) * 32 * attended.CARRIED + thread() % 32;
        softmax.end_split();
        if ((block - 1) / SPLIT_KEYS > tile.first_key / SPLIT_KEYS) attended.carry_in(softmax, carry);
        if (block >= tile.end_key) return attended.write(softmax, a, tile, kv_head(), first_query(), first_value());
        attended.carry_out(softmax, carry);
    }
}

// The grid is fixed, so that a CUDA graph can hold it. The kernel is persistent: blocks claim tiles, which the plan
// lists longest first, until none is left. There is one claim for each tile, so the counter wraps back to zero for the
// next launch.
template <int WARPS, int M_TILES>
INLINE void attend(const Arguments& a) {
    // Reading the tile from shared memory at each use spares registers for the accumulators.
    __shared__ Tile tile;
    __shared__ u32 part;
    const auto take = [&](u32 job) {
        const Section tiles = a.plan->sections[a.section];
        part = job < tiles.count * PARTS ? job % PARTS : NONE;
        if (part != NONE) tile = a.plan->at<Tile>(tiles.at)[job / PARTS];
    };
    let_next_kernel_start();
    if (thread() == 0) take(blockIdx.x);
    await_earlier_kernels();
    while (true) {
        __syncthreads();
        if (part == NONE) return;
        attend_tile<WARPS, M_TILES>(a, tile, part);
        __syncthreads();
        if (thread() == 0) take(gridDim.x + atomicInc(a.job_counter, a.plan->sections[a.section].count * PARTS - 1));
    }
}

// Decode is bound by memory: many lone warps, each with its own stream of loads.
KERNEL __launch_bounds__(32) attend_narrow(const Arguments a) { attend<1, 1>(a); }

// Prefill is bound by arithmetic: four warps share each K and V, and each fragment of them feeds WIDE_M_TILES mmas.
KERNEL __launch_bounds__(128, 2) attend_wide(const Arguments a) { attend<4, WIDE_M_TILES>(a); }

// The reduction of split-KV attention (flash-decoding). A thread merges four values of one head of one token.
KERNEL __launch_bounds__(128) merge_splits(const Arguments a) {
    constexpr u32 QUADS = HEADS * HEAD_DIM / 4;
    constexpr int AHEAD = 8;
    let_next_kernel_start();
    const Section tokens = a.plan->sections[a.section];
    // A block with no job makes room for the next kernel, but one must stay to wait.
    if (blockIdx.x > 0 && blockIdx.x * 128 >= tokens.count * QUADS) return;
    await_earlier_kernels();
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
        const float inverse = inverse_sum(a, quad / (HEAD_DIM / 4), top, sum);
        reinterpret_cast<uint2*>(a.attended)[u64(token.row) * QUADS + quad] =
            make_uint2(normalized(out.x, out.y, inverse), normalized(out.z, out.w, inverse));
    }
}
