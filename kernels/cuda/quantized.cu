// The kernels for one format of quantized weights: a batch-invariant GEMM that unpacks them in registers (weight-only,
// W4A16 and the like), an expansion to bf16, and the embedding. It follows packed.cuh, fragments.cuh, slots.cuh and
// embed.cuh. The host also defines the STAGES of each GEMM.
//
// The weights are mma's left operand, so eight tokens fill an instruction. A row's slabs are cut into SPLITS runs, by their
// number alone (a fixed split-K). Each run is one chain of mma steps, and the chains' sums are added from the first. So it
// changes no bit whether warps compute the chains side by side, or one warp in turn.

constexpr int SPLITS = 4;

// As in matmul/quantized.rs. It is a product with one matrix, with one for each head, or with one for each expert.
struct Job {
    const char* matrix;
    const char* const* matrices;  // for heads and experts; an expert of another format has null
    const Tile* tiles;            // for experts, as are the next two
    const u32* sorted;
    const float* biases;  // for each expert, those of its gates and then those of its ups
    const uint4* input;
    char* output;
    u32 rows, heads, inputs, outputs;
    u32 input_pitch, head_input_pitch, output_pitch, head_output_pitch;
    u32 slots_per_input, band;
    enum : u32 { BF16, F32, GATED } epilogue;
    Gating gating;
};

// A block's tokens and its matrix. Neighbouring blocks take the same weights through a band of tiles, so that those stay
// in L2.
template <int TOKENS>
INLINE Tile find_tile(const Job& job) {
    const u32 index = blockIdx.y * job.band + blockIdx.x % job.band, of_head = (job.rows + TOKENS - 1) / TOKENS;
    if (job.tiles) {
        await_earlier_kernels();
        return job.tiles[index];
    }
    const u32 head = index / of_head, first = index % of_head * TOKENS;
    return Tile{head, first, head < job.heads ? min(job.rows - first, u32(TOKENS)) : 0};
}

INLINE u32 slot_of(const Job& job, const Tile& tile, u32 token) {
    return job.sorted ? job.sorted[tile.first + token] : tile.first + token;
}

// Where a stage has 16 bytes of a token's slab. The units are permuted, so that no access meets a bank twice.
INLINE u32 unit_at(u32 token, u32 unit) { return 2 * SLAB * token + 16 * (unit ^ unit / 8 * 2 ^ token % 2); }

// Stores a token's sums for rows threadIdx.x % 8 and 8 more of a strip. A gated strip is eight gates and then their ups.
INLINE void store(const Job& job, const Tile& tile, u32 strip, u32 token, float upper, float lower) {
    const u64 row = u64(slot_of(job, tile, token)) * job.output_pitch + tile.expert * job.head_output_pitch;
    const u32 output = strip * (job.epilogue == Job::GATED ? STRIP / 2 : STRIP) + threadIdx.x % 8;
    const auto put = [&](u32 output, float value) {
        if (output >= job.outputs) return;
        if (job.epilogue == Job::F32) {
            reinterpret_cast<float*>(job.output)[row + output] = value;
        } else {
            reinterpret_cast<bf16*>(job.output)[row + output] = bf16(pack(value, 0.0f));
        }
    };
    if (job.epilogue == Job::GATED) {
        if (job.biases && output < job.outputs) {
            const float* bias = job.biases + 2 * tile.expert * job.outputs + output;
            upper += bias[0], lower += bias[job.outputs];
        }
        upper = gated(upper, lower, job.gating);
    } else {
        put(output + STRIP / 2, lower);
    }
    put(output, upper);
}

// A block has TEAMS teams: one for each split, or one for all. A team's WARPS share their inputs, and each has STRIPS strips.
template <int TOKENS, int TEAMS, int WARPS, int STRIPS, int STAGES>
INLINE void multiply(const Job& job) {
    static_assert(TEAMS == 1 || TEAMS == SPLITS);
    constexpr int TILES = TOKENS / 8, PASSES = TOKENS / (2 * WARPS);
    constexpr int INPUT_BYTES = 2 * SLAB * TOKENS, TEAM_BYTES = INPUT_BYTES + WARPS * STRIPS * RECORD_BYTES;
    let_next_kernel_start();
    const Tile tile = find_tile<TOKENS>(job);
    if (tile.count == 0) return;
    const char* matrix = job.matrices ? job.matrices[tile.expert] : job.matrix;
    if (!matrix) return;

    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32 % WARPS, team = threadIdx.x / 32 / WARPS;
    const u32 slabs = slab_count(job.inputs), split_slabs = (slabs + SPLITS - 1) / SPLITS;
    const u32 steps = TEAMS == 1 ? slabs : split_slabs, first_slab = min(team * split_slabs, slabs);
    const u32 own_steps = min(steps, slabs - first_slab);
    const u32 block_strip = blockIdx.x / job.band * WARPS * STRIPS, first_strip = block_strip + warp * STRIPS;
    const u32 last_strip = (job.outputs - 1) / (job.epilogue == Job::GATED ? STRIP / 2 : STRIP);
    const auto stage_of = [&](u32 step) { return (step % STAGES * TEAMS + team) * TEAM_BYTES; };
    const auto record_of = [&](u32 step, int s) { return stage_of(step) + INPUT_BYTES + (warp * STRIPS + s) * RECORD_BYTES; };

    const char* records[STRIPS];
    Factors factors[STRIPS][2];
    UNROLL for (int s = 0; s < STRIPS; s++) {
        const char* header = strip_at(matrix, min(first_strip + s, last_strip), job.inputs);
        UNROLL for (int half = 0; half < 2; half++) factors[s][half].read_header(header, 8 * half + lane / 4);
        records[s] = header + HEADER_BYTES + first_slab * RECORD_BYTES + 16 * lane;
    }
    const auto copy_weights = [&](u32 step) {
        if (step >= own_steps) return;
        UNROLL for (int s = 0; s < STRIPS; s++) {
            const u32 to = dynamic_shared() + record_of(step, s) + 16 * lane;
            const char* from = records[s] + step * RECORD_BYTES;
            UNROLL for (int at = 0; at < RECORD_BYTES; at += 512) {
                if (at + 16 * lane < RECORD_BYTES) copy_async(to + at, from + at, true);
            }
        }
    };
    // The weights are on their way while the kernel before this one ends.
    _Pragma("unroll 1") for (u32 step = 0; step < STAGES - 1; step++) copy_weights(step);
    await_earlier_kernels();

    // A token that the tile lacks is not copied. What the stage has in its place reaches only that token's sums.
    const u32 first_token = 2 * warp + lane / 16;
    u32 input_units[PASSES];
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
        const u32 slot = slot_of(job, tile, min(first_token + 2 * WARPS * pass, tile.count - 1));
        input_units[pass] = slot / job.slots_per_input * (job.input_pitch / 8) + tile.expert * (job.head_input_pitch / 8);
    }
    const auto copy_inputs = [&](u32 step) {
        const u32 unit = (first_slab + step) * (SLAB / 8) + lane % 16;
        const u32 to = dynamic_shared() + stage_of(step) + unit_at(first_token, lane % 16);
        const bool is_real = unit < job.inputs / 8;
        UNROLL for (int pass = 0; pass < PASSES; pass++) {
            const uint4* from = job.input + (input_units[pass] + (is_real ? unit : 0));
            if (step < own_steps && first_token + 2 * WARPS * pass < tile.count) {
                copy_async(to + unit_at(2 * WARPS * pass, 0), from, is_real);
            }
        }
        commit_copies();
    };
    _Pragma("unroll 1") for (u32 step = 0; step < STAGES - 1; step++) copy_inputs(step);

    const u32 own_inputs = unit_at(lane / 4, 4 * (lane % 4));
    // The sums of each strip for each eight tokens.
    constexpr int SUMS = STRIPS * TILES;
    float totals[SUMS][4] = {};
    for (u32 step = 0; step < steps;) {
        float sums[SUMS][4] = {};
        _Pragma("unroll 1") for (const u32 end = min(step + split_slabs, steps); step < end; step++) {
            await_copies<STAGES - 2>();
            __syncthreads();
            copy_weights(step + STAGES - 1);
            copy_inputs(step + STAGES - 1);
            if (step >= own_steps) continue;
            const auto block = [&](int s, int half) { return Block(dynamic_bytes + record_of(step, s), factors[s][half], half, lane); };
            const Block upper[2] = {block(0, 0), block(STRIPS - 1, 0)}, lower[2] = {block(0, 1), block(STRIPS - 1, 1)};
            UNROLL for (int i = 0; i < BLOCK / 8; i++) {
                const char* inputs = dynamic_bytes + stage_of(step) + (own_inputs ^ 16 * i);
                uint4 above[STRIPS], below[STRIPS];
                UNROLL for (int s = 0; s < STRIPS; s++) above[s] = upper[s].unit(i), below[s] = lower[s].unit(i);
                UNROLL for (int t = 0; t < TILES; t++) {
                    const uint4 right = *reinterpret_cast<const uint4*>(inputs + unit_at(8 * t, 0));
                    UNROLL for (int s = 0; s < STRIPS; s++) mma_units(sums[s * TILES + t], above[s], below[s], right);
                }
            }
        }
        UNROLL for (int i = 0; i < 4 * SUMS; i++) totals[i / 4][i % 4] += sums[i / 4][i % 4];
    }

    // The teams' sums meet where the stages were, in rows that are padded so that no store meets a bank twice.
    constexpr int PAIRS = WARPS * STRIPS * 8, PITCH = 2 * PAIRS + 4;
    static_assert(4 * TOKENS * PITCH <= STAGES * TEAM_BYTES);
    const auto sums_of = [](u32 team, u32 token) { return reinterpret_cast<float*>(dynamic_bytes) + (team * TOKENS + token) * PITCH; };
    __syncthreads();
    UNROLL for (int i = 0; i < 4 * SUMS; i++) {
        float* sums = sums_of(team, i / 4 % TILES * 8 + 2 * (lane % 4) + i % 2);
        sums[(warp * STRIPS + i / 4 / TILES) * STRIP + i / 2 % 2 * 8 + lane / 4] = totals[i / 4][i % 4];
    }
    __syncthreads();
    _Pragma("unroll 1") for (u32 at = threadIdx.x; at < tile.count * PAIRS; at += 32 * TEAMS * WARPS) {
        const u32 token = at / PAIRS, strip = at % PAIRS / 8;
        float upper = 0.0f, lower = 0.0f;
        UNROLL for (int team = 0; team < TEAMS; team++) {
            const float* sums = sums_of(team, token) + strip * STRIP + at % 8;
            upper += sums[0], lower += sums[8];
        }
        store(job, tile, block_strip + strip, token, upper, lower);
    }
}

// matmul/quantized.rs holds the same sizes.
#define MATMUL(name, TOKENS, TEAMS, WARPS, STRIPS, STAGES)                     \
    KERNEL __launch_bounds__(32 * TEAMS * WARPS, 2) name(const Job job) {      \
        static_assert(STRIPS <= 2);                                            \
        multiply<TOKENS, TEAMS, WARPS, STRIPS, STAGES>(job);                   \
    }

// Few tokens are bound by reading the weights: a block has only 32 outputs, and eight warps unpack them.
MATMUL(matmul_8, 8, SPLITS, 2, 1, STAGES_8)
MATMUL(matmul_16, 16, SPLITS, 2, 1, STAGES_16)
MATMUL(matmul_32, 32, SPLITS, 2, 1, STAGES_32)
MATMUL(matmul_64, 64, 1, 4, 2, STAGES_64)

// Writes the strips from `first_strip` on as rows of bf16. A warp takes a record. If they are gated, all the gates come
// before the ups.
KERNEL __launch_bounds__(128) expand(const char* matrix, u32 first_strip, u32 inputs, u32 is_gated, uint4* rows) {
    let_next_kernel_start();
    await_earlier_kernels();
    const u32 lane = threadIdx.x % 32, slab = 4 * blockIdx.y + threadIdx.x / 32;
    if (slab >= slab_count(inputs)) return;
    const char* header = strip_at(matrix, first_strip + blockIdx.x, inputs);
    _Pragma("unroll 1") for (u32 half = 0; half < 2; half++) {
        Factors factors;
        factors.read_header(header, 8 * half + lane / 4);
        const Block block(header + HEADER_BYTES + slab * RECORD_BYTES, factors, half, lane);
        const u64 row = 8 * (is_gated ? half * gridDim.x + blockIdx.x : 2 * blockIdx.x + half) + lane / 4;
        UNROLL for (int i = 0; i < BLOCK / 8; i++) {
            const u32 unit = slab * (SLAB / 8) + 4 * (lane % 4) + i;
            if (unit < inputs / 8) rows[row * (inputs / 8) + unit] = block.unit(i);
        }
    }
}

// As in rows.cu. A table is one tensor, so it is never packed floats.
KERNEL __launch_bounds__(512) embed(const Plan* plan, const uint2* results, const char* table, u32 first_token, u32 tokens,
                                    float scale, Eight* residual, u32 width) {
    if (CODES == FLOATS) return;
    embed_row(plan, results, first_token, tokens, scale, residual, width, [&](u32 token, u32 at) {
        const char* header = strip_at(table, token / STRIP, width);
        Factors factors;
        factors.read_header(header, token % STRIP);
        const Block block(header + HEADER_BYTES + at / 16 * RECORD_BYTES, factors, token / 8 % 2, token % 8 * 4 + at / 4 % 4);
        uint4 unit = block.unit(0);
        UNROLL for (int i = 1; i < BLOCK / 8; i++) {
            if (at % 4 == i) unit = block.unit(i);
        }
        return load_eight(reinterpret_cast<const bf16*>(&unit));
    });
}
