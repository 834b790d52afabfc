// A mixture of experts: routing, grouping rows by expert, a grouped GEMM, and the weighted sum.
// It follows gemm.cuh and slots.cuh. Defined by the host: MAX_EXPERTS.
//
// A slot is one row's use of one expert, numbered row * top_k + choice. A row of routes has the chosen experts in
// ascending order, then their weights, then the shared expert's weight.

constexpr int THREADS = 256;

// One layer's tiles in the cache group of routes. A token has `ids` places: its experts in ascending order, and then zeros.
struct RouteTiles {
    const Plan* plan;
    char* first_tile;
    u32 group, page_bytes, page_tokens, ids;

    INLINE unsigned short* of_row(u32 index) const {
        const Row& row = plan->row(index);
        char* tile = first_tile + u64(row.page[group]) * page_bytes;
        return reinterpret_cast<unsigned short*>(tile) + row.position % page_tokens * ids;
    }
};

// As in moe.rs. Pointers to what a layer lacks are null.
struct Router {
    const float* logits;
    const float* logit_bias;
    const float* choice_bias;
    const float* expert_scales;
    float* routes;
    u32 logits_pitch, routes_pitch;
    u32 experts, top_k, groups, kept_groups;
    u32 is_sigmoid, renormalize, has_shared_gate;
    float scale;
    RouteTiles store;
};

// NaN becomes the lowest value, and zero loses its sign.
INLINE float ordinary(float x) { return fminf(fmaxf(x, -3.4e38f), 3.4e38f) + 0.0f; }

// Whether `merit` at `index` is ahead of `other` at `other_index`. Ties go to the lowest index.
INLINE bool is_ahead(float merit, u32 index, float other, u32 other_index) {
    return merit > other || (merit == other && index < other_index);
}

// One warp routes one row.
KERNEL __launch_bounds__(32) route(const Router router) {
    let_next_kernel_start();
    await_earlier_kernels();
    __shared__ float values[MAX_EXPERTS], merits[MAX_EXPERTS];
    const u32 lane = threadIdx.x, experts = router.experts, top_k = router.top_k;
    const float* logits = router.logits + u64(blockIdx.x) * router.logits_pitch;
    float highest = negative_infinity();
    for (u32 expert = lane; expert < experts; expert += 32) {
        const float logit = ordinary(logits[expert] + (router.logit_bias ? router.logit_bias[expert] : 0.0f));
        values[expert] = router.is_sigmoid ? logistic(logit) : logit;
        merits[expert] = ordinary(values[expert] + (router.choice_bias ? router.choice_bias[expert] : 0.0f));
        highest = fmaxf(highest, logit);
    }
    UNROLL for (int step = 16; step > 0; step /= 2) highest = fmaxf(highest, __shfl_xor_sync(ALL_LANES, highest, step));
    __syncwarp();

    // A lane for each group. An expert that cannot be chosen, or has been, gets a merit of negative infinity.
    if (router.kept_groups < router.groups) {
        const u32 size = experts / router.groups, count = lane < router.groups ? size : 0;
        float first = negative_infinity(), second = first;
        for (u32 at = 0; at < count; at++) {
            const float merit = merits[lane * size + at];
            second = fmaxf(second, fminf(first, merit));
            first = fmaxf(first, merit);
        }
        const float own = ordinary(first + second);
        u32 ahead = 0;
        for (u32 other = 0; other < router.groups; other++) {
            ahead += is_ahead(__shfl_sync(ALL_LANES, own, other), other, own, lane);
        }
        for (u32 at = 0; at < count && ahead >= router.kept_groups; at++) merits[lane * size + at] = negative_infinity();
        __syncwarp();
    }

    // A lane for each choice.
    u32 chosen = NONE;
    for (u32 choice = 0; choice < top_k; choice++) {
        float best = negative_infinity();
        u32 index = NONE;
        for (u32 expert = lane; expert < experts; expert += 32) {
            if (is_ahead(merits[expert], expert, best, index)) best = merits[expert], index = expert;
        }
        UNROLL for (int step = 16; step > 0; step /= 2) {
            const float other = __shfl_xor_sync(ALL_LANES, best, step);
            const u32 other_index = __shfl_xor_sync(ALL_LANES, index, step);
            if (is_ahead(other, other_index, best, index)) best = other, index = other_index;
        }
        if (lane == choice) chosen = index;
        if (lane == index % 32) merits[index] = negative_infinity();
    }
    u32 place = 0;
    for (u32 other = 0; other < top_k; other++) place += __shfl_sync(ALL_LANES, chosen, other) < chosen;

    const auto score = [&](u32 expert) {
        return router.is_sigmoid ? values[expert] : fast_exp2((values[expert] - highest) * LOG2_E);
    };
    const float own = lane < top_k ? score(chosen) : 0.0f;
    float total = router.renormalize ? own : 0.0f;
    for (u32 expert = lane; !router.renormalize && expert < experts; expert += 32) total += score(expert);
    UNROLL for (int step = 16; step > 0; step /= 2) total += __shfl_xor_sync(ALL_LANES, total, step);
    total = router.is_sigmoid && !router.renormalize ? 1.0f : total + 1e-20f;

    float* routes = router.routes + u64(blockIdx.x) * router.routes_pitch;
    if (lane < top_k) {
        const float factor = router.expert_scales ? router.expert_scales[chosen] : 1.0f;
        routes[place] = float(chosen);
        routes[top_k + place] = __fdividef(own, total) * router.scale * factor;
    }
    if (lane == 0) routes[2 * top_k] = router.has_shared_gate ? logistic(logits[experts]) : 1.0f;
    if (lane < router.store.ids) router.store.of_row(blockIdx.x)[lane < top_k ? place : lane] = lane < top_k ? chosen : 0;
}

// One block sorts the slots of this rank's experts by expert, and cuts them into `tile_count` tiles. A slot's place among
// those of its expert varies from run to run, and no result depends on it.
KERNEL __launch_bounds__(THREADS) sort_slots(const float* routes, u32 routes_pitch, u32 rows, u32 top_k,
                                             u32 first_expert, u32 experts, u32 tile_rows, u32 tile_count, u32* sorted,
                                             Tile* tiles) {
    let_next_kernel_start();
    await_earlier_kernels();
    __shared__ u32 counts[MAX_EXPERTS], next[MAX_EXPERTS];
    const auto expert_of = [&](u32 slot) { return u32(routes[slot / top_k * routes_pitch + slot % top_k]) - first_expert; };
    for (u32 expert = threadIdx.x; expert < experts; expert += THREADS) counts[expert] = 0;
    for (u32 tile = threadIdx.x; tile < tile_count; tile += THREADS) tiles[tile] = Tile{0, 0, 0};
    __syncthreads();
    for (u32 slot = threadIdx.x; slot < rows * top_k; slot += THREADS) {
        if (const u32 expert = expert_of(slot); expert < experts) atomicAdd(&counts[expert], 1);
    }
    __syncthreads();
    for (u32 expert = threadIdx.x; expert < experts; expert += THREADS) {
        u32 first = 0, tile = 0;
        for (u32 earlier = 0; earlier < expert; earlier++) {
            first += counts[earlier];
            // `tile_rows` is a power of two.
            tile += (counts[earlier] + tile_rows - 1) & -tile_rows;
        }
        next[expert] = first;
        tile /= tile_rows;
        for (u32 done = 0; done < counts[expert]; done += tile_rows) {
            tiles[tile++] = Tile{expert, first + done, min(tile_rows, counts[expert] - done)};
        }
    }
    __syncthreads();
    for (u32 slot = threadIdx.x; slot < rows * top_k; slot += THREADS) {
        if (const u32 expert = expert_of(slot); expert < experts) sorted[atomicAdd(&next[expert], 1)] = slot;
    }
}

// As in moe.rs. With `is_gated`, a matrix is `outputs` gates and then as many ups, a slot's input is its row's, and the
// output is bf16. Otherwise each slot has an input of its own, and the output is f32. An expert whose matrix is
// null is left to quantized.cu.
struct Grouped {
    const Tile* tiles;
    const u32* sorted;
    const bf16* const* matrices;
    const float* biases;
    const bf16* input;
    char* output;
    u32 inputs, outputs, output_pitch, top_k, is_gated;
    Gating gating;
};

// blockIdx.y is the tile, and blockIdx.x spreads its outputs over blocks.
template <int M, int N, int DEPTH, int WARPS_M, int WARPS_N, int STAGES>
INLINE void multiply_experts(const Grouped& job) {
    using Block = GemmBlock<M, N, DEPTH, WARPS_M, WARPS_N, STAGES>;
    let_next_kernel_start();
    await_earlier_kernels();
    const Tile tile = job.tiles[blockIdx.y];
    if (tile.count == 0) return;
    const u32* slots = job.sorted + tile.first;
    const bf16* matrix = job.matrices[tile.expert];
    if (!matrix) return;
    const u32 first_output = blockIdx.x * (job.is_gated ? N / 2 : N);

    // Eight gates alternate with their eight ups, so that one thread has both sums of an output.
    const auto output_of = [&](u32 column) { return first_output + (job.is_gated ? column / 16 * 8 + column % 8 : column); };
    typename Block::Sums sums = {};
    Block::accumulate(
        sums, job.inputs,
        [&](u32 row) {
            const u32 slot = slots[min(row, tile.count - 1)];
            return Line{job.input + u64(job.is_gated ? slot / job.top_k : slot) * job.inputs, row < tile.count};
        },
        [&](u32 column) {
            const u32 output = output_of(column), half = job.is_gated ? column / 8 % 2 : 0;
            return Line{matrix + u64(half * job.outputs + min(output, job.outputs - 1)) * job.inputs, output < job.outputs};
        });

    UNROLL for (int half_tile = 0; half_tile < 2 * Block::TILES_M; half_tile++) {
        const u32 row = Block::row(half_tile);
        if (row >= tile.count) continue;
        const u64 start = u64(slots[row]) * job.output_pitch;
        UNROLL for (int n = 0; n < 2 * Block::TILES_N; n++) {
            const u32 output = output_of(Block::column(n));
            if (output >= job.outputs) continue;
            float2 sum = Block::pair(sums, half_tile, n);
            if (!job.is_gated) {
                reinterpret_cast<float2*>(job.output)[(start + output) / 2] = sum;
            } else if (n % 2 == 0) {
                float2 up = Block::pair(sums, half_tile, n | 1);
                if (job.biases) {
                    const float* bias = job.biases + 2 * tile.expert * job.outputs + output;
                    sum = make_float2(sum.x + bias[0], sum.y + bias[1]);
                    up = make_float2(up.x + bias[job.outputs], up.y + bias[job.outputs + 1]);
                }
                reinterpret_cast<u32*>(job.output)[(start + output) / 2] =
                    pack(gated(sum.x, up.x, job.gating), gated(sum.y, up.y, job.gating));
            }
        }
    }
}

// moe.rs holds the same sizes.
#define GROUPED(name, M, N, DEPTH, WARPS_M, WARPS_N, STAGES)                     \
    KERNEL __launch_bounds__(32 * WARPS_M * WARPS_N, 2) name(const Grouped job) { \
        multiply_experts<M, N, DEPTH, WARPS_M, WARPS_N, STAGES>(job);             \
    }

GROUPED(matmul_experts_16, 16, 32, 128, 1, 2, 6)
GROUPED(matmul_experts_64, 64, 128, 64, 2, 2, 4)

// Zeroes what other ranks will fill. It counts 16 bytes.
KERNEL __launch_bounds__(THREADS) clear(uint4* to, u32 width) {
    let_next_kernel_start();
    await_earlier_kernels();
    for (u32 at = threadIdx.x; at < width; at += THREADS) to[u64(blockIdx.x) * width + at] = make_uint4(0, 0, 0, 0);
}

// As in moe.rs. Widths and columns count eight values. `biases` and `shared` may be null.
struct Mixture {
    const float* routes;
    const Eight *results, *biases, *shared;
    void* output;
    u32 routes_pitch, top_k, width, first, count;
    // Only these experts have results.
    u32 first_expert, experts;
    u32 is_bf16;
};

// Makes the `count` columns of a row's mixture from `first` on.
KERNEL __launch_bounds__(THREADS) mix(const Mixture m) {
    let_next_kernel_start();
    await_earlier_kernels();
    const u64 row = blockIdx.x;
    const u32 at = blockIdx.y * THREADS + threadIdx.x;
    if (at >= m.count) return;
    const float* routes = m.routes + row * m.routes_pitch;
    Eight sum = {};
    for (u32 choice = 0; choice < m.top_k; choice++) {
        const u32 expert = u32(routes[choice]);
        if (expert - m.first_expert >= m.experts) continue;
        Eight result = m.results[(row * m.top_k + choice) * m.width + m.first + at];
        if (m.biases) result = plus(result, m.biases[expert * m.width + m.first + at]);
        UNROLL for (int i = 0; i < 8; i++) sum.v[i] = fmaf(result.v[i], routes[m.top_k + choice], sum.v[i]);
    }
    if (m.shared) {
        const Eight result = m.shared[row * m.width + m.first + at];
        UNROLL for (int i = 0; i < 8; i++) sum.v[i] = fmaf(result.v[i], routes[2 * m.top_k], sum.v[i]);
    }
    if (m.is_bf16) {
        store_eight(static_cast<bf16*>(m.output) + 8 * (row * m.count + at), sum);
    } else {
        static_cast<Eight*>(m.output)[row * m.count + at] = sum;
    }
}
