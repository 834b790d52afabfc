// Paged attention for Hopper in the style of FlashAttention-3, on wgmma and TMA. It gives the same bits as
// attention.cu, and is compiled after hopper.cuh and softmax.cuh. Heads have 64 or 128 values, and pages a multiple of
// 16 tokens. The host also defines the STAGES of K, and of V.
//
// One warp loads K and V, 16 keys to a box. Each warpgroup has 64 queries, and scores the next block of keys while it
// adds up the values of the last.

constexpr u32 BOX_KEYS = 16, BOX_BYTES = BOX_KEYS * ROW_BYTES, BLOCK_BYTES = BLOCK_KEYS * ROW_BYTES;
constexpr u32 LINES = HEAD_DIM / LINE_VALUES;

// Two TMA views of one arena. The last dimension of each is the KV tile.
struct Maps {
    // [value in line][key in group of 8][line][group], which leaves all the groups of a block equally far apart.
    TensorMap keys;
    // [value in line][key in box][line][first row]. Both the second and the fourth step by a row, so a box can be made
    // to run off the end of the second after any number of keys. Rows that were never stored may hold NaN, which a
    // weight of zero would not stop, and this way they arrive as zeros.
    TensorMap values;
};

struct Stages {
    Ring keys = {dynamic_shared(), STAGES}, values = {dynamic_shared() + 16 * STAGES, STAGES};

    INLINE u32 key_block() const { return dynamic_shared() + ATOM_BYTES + keys.stage * BLOCK_BYTES; }
    INLINE u32 value_block() const { return dynamic_shared() + ATOM_BYTES + (STAGES + values.stage) * BLOCK_BYTES; }
    static INLINE float4* carry() {
        return reinterpret_cast<float4*>(dynamic_bytes + ATOM_BYTES + 2 * STAGES * BLOCK_BYTES);
    }
};

// A block's jobs, each a tile and a KV head. The plan lists tiles longest first, and they are dealt to the blocks
// forwards and backwards in turn, which evens out the work and keeps the blocks near each other in K and V.
struct Jobs {
    const Tile* tiles;
    u32 count, round = 0;

    INLINE Jobs(const Arguments& a) {
        const Section section = a.plan->sections[a.section];
        tiles = a.plan->at<Tile>(section.at);
        count = section.count * KV_HEADS;
    }

    INLINE u32 job() const { return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x); }
    INLINE bool is_over() const { return job() >= count; }
    INLINE const Tile& tile() const { return tiles[job() / KV_HEADS]; }
    INLINE u32 kv_head() const { return job() % KV_HEADS; }
};

// A lane loads one box of each block.
INLINE void load(const Maps& maps, const Arguments& a, u32 first_tile, bool is_read_once) {
    const u32 lane = threadIdx.x % 32, page_tiles = a.page_bytes / TILE_BYTES;
    const u64 policy = cache_policy(is_read_once);
    Stages stages;
    for (Jobs jobs(a); !jobs.is_over(); jobs.round++) {
        const u32 first_key = jobs.tile().first_key, end_key = jobs.tile().end_key;
        const u32* pages = a.plan->at<u32>(jobs.tile().pages);
        const u32 first_block = first_key / BLOCK_KEYS * BLOCK_KEYS;
        for (u32 block = first_block; block < end_key; block += BLOCK_KEYS) {
            const u32 key = block + BOX_KEYS * lane, row = key % PAGE_TOKENS;
            const bool has_box = lane < BLOCK_KEYS / BOX_KEYS;
            const bool is_seen = has_box && key + BOX_KEYS > first_key && key < end_key;
            // NONE lies outside the tensor.
            const u32 tile = is_seen ? pages[key / PAGE_TOKENS] * page_tiles + first_tile + jobs.kv_head() : NONE;
            const u32 unstored = is_seen ? max(key + BOX_KEYS, end_key) - end_key : 0;
            if (jobs.round == 0 && block == first_block) await_earlier_kernels();
            const auto fill = [&](Ring& ring, u32 to, const TensorMap& map, const u32(&at)[5]) {
                ring.await_empty();
                if (lane == 0) ring.full().expect(BLOCK_BYTES);
                __syncwarp();
                if (has_box) load_box(to + lane * BOX_BYTES, map, at, ring.full(), policy);
                ring.advance();
            };
            fill(stages.keys, stages.key_block(), maps.keys, {0, 0, 0, row / 8, tile});
            const u32 first_row = PAGE_TOKENS + row - unstored;
            fill(stages.values, stages.value_block(), maps.values, {0, unstored, 0, first_row, tile});
        }
    }
}

// One warp's queries, as left operands. Those past the tile's end are zeros.
struct Queries {
    u32 values[HEAD_DIM / 16][4];

    INLINE void load(const Arguments& a, const Jobs& jobs, u32 warp) {
        const Tile& tile = jobs.tile();
        const u32 lane = thread() % 32;
        UNROLL for (int r = 0; r < 2; r++) {
            const u32 query = tile.first_query + 16 * warp + 8 * r + lane / 4;
            const u32* from = reinterpret_cast<const u32*>(query_row(a, tile, jobs.kv_head(), query)) + lane % 4;
            const bool is_real = query < tile.end_query;
            UNROLL for (int i = 0; i < HEAD_DIM / 8; i++) values[i / 2][i % 2 * 2 + r] = is_real ? from[4 * i] : 0;
        }
    }
};

// Two warpgroups take turns to start their products, so that one's softmax runs beside the other's products.
template <int WARPGROUPS>
struct Turns {
    u32 own;

    INLINE Turns(u32 warpgroup) : own(warpgroup) {
        if (own == 1) pass();
    }
    INLINE void take() const {
        if (WARPGROUPS == 2) asm volatile("bar.sync %0, 256;" ::"r"(1 + own) : "memory");
    }
    INLINE void pass() const {
        if (WARPGROUPS == 2) asm volatile("bar.arrive %0, 256;" ::"r"(2 - own) : "memory");
    }
};

// Frees the ring's stage. Call it once the product that read the stage into `results` has ended.
template <int TILES>
INLINE void release(Ring& ring, float (&results)[TILES][4]) {
    pin(results);
    if (thread() % 32 == 0) ring.empty().arrive();
    ring.advance();
}

template <int WARPGROUPS>
INLINE void compute(const Arguments& a, u32 warp) {
    Jobs jobs(a);
    if (jobs.is_over()) return;
    Stages stages;
    const Turns<WARPGROUPS> turns(warp / 4);
    Queries queries;
    Scores<1> scores = {};
    Weights<1> weights;
    Attended<1> attended = {};

    const auto start_scores = [&] {
        stages.keys.await_full();
        turns.take();
        const Operand keys = Operand::at(stages.key_block(), LINES * ATOM_BYTES);
        begin_products();
        UNROLL for (int d = 0; d < HEAD_DIM / 16; d++) {
            wgmma<0>(scores[0], queries.values[d], keys.plus(d / 4 * ATOM_BYTES + d % 4 * 32), d > 0);
        }
        commit_products();
    };
    const auto start_values = [&](bool starts_split) {
        stages.values.await_full();
        const Operand values = Operand::at(stages.value_block(), ATOM_BYTES, BOX_KEYS * LINE_BYTES);
        pin(attended.out[0]);
        begin_products();
        UNROLL for (int n = 0; n < BLOCK_KEYS / 16; n++) {
            wgmma<1>(attended.out[0], weights[0][n], values.plus(n * BOX_BYTES), n > 0 || !starts_split);
        }
        commit_products();
    };
    const auto carry = [&] { return stages.carry() + warp * 32 * attended.CARRIED + thread() % 32; };

    await_earlier_kernels();
    queries.load(a, jobs, warp);
    while (!jobs.is_over()) {
        const Tile& tile = jobs.tile();
        const u32 kv_head = jobs.kv_head(), start = tile.start, end_key = tile.end_key;
        const u32 first_query = tile.first_query + 16 * warp;
        u32 block = tile.first_key / BLOCK_KEYS * BLOCK_KEYS;
        Softmax<1> softmax;
        bool starts_split = true, has_carry = false;

        start_scores();
        turns.pass();
        await_products<0>();
        release(stages.keys, scores[0]);
        mask(scores, start, first_query, block, a.window);
        softmax.weigh(scores, a.scale);
        round_weights(weights, scores);
        for (block += BLOCK_KEYS; block < end_key; block += BLOCK_KEYS) {
            start_scores();
            start_values(starts_split);
            turns.pass();
            await_products<1>();
            release(stages.keys, scores[0]);
            starts_split = block % SPLIT_KEYS == 0;
            Softmax<1> ended = softmax;
            if (starts_split) softmax = {};
            mask(scores, start, first_query, block, a.window);
            softmax.weigh(scores, a.scale);
            await_products<0>();
            release(stages.values, attended.out[0]);
            round_weights(weights, scores);
            if (starts_split) {
                ended.end_split();
                if (has_carry) attended.carry_in(ended, carry());
                attended.carry_out(ended, carry());
                has_carry = true;
            } else {
                attended.rescale(softmax);
            }
        }
        jobs.round++;
        if (!jobs.is_over()) queries.load(a, jobs, warp);
        start_values(starts_split);
        await_products<0>();
        release(stages.values, attended.out[0]);
        softmax.end_split();
        if (has_carry) attended.carry_in(softmax, carry());
        attended.write(softmax, a, tile, kv_head, first_query);
    }
}

template <int WARPGROUPS>
INLINE void attend(const Maps& maps, const Arguments& a, u32 first_tile) {
    const u32 warp = warp_index();
    let_next_kernel_start();
    if (threadIdx.x == 0) {
        prefetch(maps.keys);
        prefetch(maps.values);
        Stages().keys.init(1, 4 * WARPGROUPS);
        Stages().values.init(1, 4 * WARPGROUPS);
    }
    __syncthreads();
    if (warp < 4 * WARPGROUPS) {
        if (WARPGROUPS == 2) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        compute<WARPGROUPS>(a, warp);
    } else {
        if (WARPGROUPS == 2) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (warp == 4 * WARPGROUPS) load(maps, a, first_tile, WARPGROUPS == 1);
        // The next kernel waits only for this one, so this one must wait for those before it even if it has no job.
        if (blockIdx.x == 0) await_earlier_kernels();
    }
}

// `first_tile` is the index of the layer's first KV tile in a page.
KERNEL __launch_bounds__(160, 1) attend_narrow(const __grid_constant__ Maps maps, const Arguments a, u32 first_tile) {
    attend<1>(maps, a, first_tile);
}

KERNEL __launch_bounds__(384, 1) attend_wide(const __grid_constant__ Maps maps, const Arguments a, u32 first_tile) {
    attend<2>(maps, a, first_tile);
}
