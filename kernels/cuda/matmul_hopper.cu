// The batch-invariant GEMM for Hopper, on wgmma and TMA. It gives the same bits as matmul.cu, and is compiled after
// hopper.cuh. Defined by the host: a tile's WARPGROUPS (of 64 rows each) and its COLUMNS (rows of weights), the SLABS
// of 64 inputs in a stage, and the tiles of a cluster, CLUSTER_DOWN (1 or 2) by CLUSTER_ACROSS.
//
// One warp loads weights, another loads rows, and the warpgroups multiply. The blocks of a cluster each load a share of
// what their tiles have in common, for all of them.

constexpr u32 HALF = COLUMNS / 2, CLUSTER = CLUSTER_DOWN * CLUSTER_ACROSS;
// This many clusters down the rows take one column of weights in succession, so that both operands stay in L2.
constexpr u32 BAND = 16 / CLUSTER_DOWN;

enum Output : u32 { BF16, F32, SILU, GELU };

// Both maps are [input][row][matrix]. With SILU or GELU the weights are two matrices, the gates and the ups, and a tile
// has half its columns from each.
struct Gemm {
    TensorMap in, weights;
    void* out;
    u32 rows, outputs, inputs;
    Output output;
    // Rows in a tile, up to 64 for each warpgroup. wgmma reads on past them, and the extra results are not stored.
    u32 tile_rows;
    u32 stages;
};

// Where a block works, and where it keeps things. A slab is the tile's rows, then its weights.
struct Schedule {
    u32 down = blockIdx.x % CLUSTER / CLUSTER_ACROSS, across = blockIdx.x % CLUSTER_ACROSS;
    u32 tile_outputs, clusters_down, clusters_across, slab_bytes, steps;
    Ring ring;

    INLINE Schedule(const Gemm& p)
        : tile_outputs(p.output >= SILU ? HALF : COLUMNS),
          clusters_down((p.rows - 1) / (p.tile_rows * CLUSTER_DOWN) + 1),
          clusters_across((p.outputs - 1) / (tile_outputs * CLUSTER_ACROSS) + 1),
          slab_bytes((p.tile_rows + COLUMNS) * LINE_BYTES),
          steps((p.inputs - 1) / (SLABS * LINE_VALUES) + 1),
          ring{dynamic_shared(), p.stages} {}

    INLINE u32 slab(u32 index) const {
        return dynamic_shared() + ATOM_BYTES + (ring.stage * SLABS + index) * slab_bytes;
    }

    // Calls visit(first_row, first_output) for each of this block's tiles. TMA is slow to fill a box with zeros, so a
    // tile that would hang over an edge moves back, and stores some of its neighbour's values a second time.
    template <typename Visit>
    INLINE void for_tiles(const Gemm& p, Visit visit) const {
        const u32 last_row = max(p.rows, p.tile_rows) - p.tile_rows;
        const u32 last_output = max(p.outputs, tile_outputs) - tile_outputs;
        const u32 band_jobs = BAND * clusters_across;
        for (u32 job = blockIdx.x / CLUSTER; job < clusters_down * clusters_across; job += gridDim.x / CLUSTER) {
            const u32 top = job / band_jobs * BAND, height = min(BAND, clusters_down - top), at = job % band_jobs;
            visit(min(((top + at % height) * CLUSTER_DOWN + down) * p.tile_rows, last_row),
                  min((at / height * CLUSTER_ACROSS + across) * tile_outputs, last_output));
        }
    }

    // Streams one operand of a tile. Each slab gets `lines` of it, of which this block loads those from `own_line` on
    // for the SHARERS that have a bit in `blocks`.
    template <int SHARERS>
    INLINE void load(const TensorMap& map, u32 row, u32 matrix, u32 lines, u32 own_line, u32 blocks, u64 policy) {
        _Pragma("unroll 1") for (u32 step = 0; step < steps; step++, ring.advance()) {
            ring.await_empty();
            ring.full().expect(SLABS * lines * LINE_BYTES);
            UNROLL for (u32 i = 0; i < SLABS; i++) {
                const u32 to = slab(i) + own_line * LINE_BYTES, at[3] = {(step * SLABS + i) * LINE_VALUES, row, matrix};
                SHARERS == 1 ? load_box(to, map, at, ring.full(), policy)
                             : multicast_box(to, map, at, ring.full(), policy, blocks);
            }
        }
    }
};

// This warp does not wait for earlier kernels, so the ring fills with weights while they still run.
INLINE void load_weights(const Gemm& p, Schedule& s) {
    const u64 policy = cache_policy(s.clusters_down == 1);
    const u32 blocks = (1 | 1 << CLUSTER_ACROSS) << s.across, matrix = p.output >= SILU ? s.down : 0;
    s.for_tiles(p, [&](u32, u32 first_output) {
        const u32 row = first_output + (s.down - matrix) * HALF;
        s.load<CLUSTER_DOWN>(p.weights, row, matrix, COLUMNS, p.tile_rows + s.down * HALF, blocks, policy);
    });
}

INLINE void load_rows(const Gemm& p, Schedule& s) {
    const u64 policy = cache_policy(false);
    const u32 blocks = ((1 << CLUSTER_ACROSS) - 1) << s.down * CLUSTER_ACROSS;
    const u32 own = s.across * (p.tile_rows / CLUSTER_ACROSS);
    prefetch(p.in);
    await_earlier_kernels();
    s.for_tiles(p, [&](u32 first_row, u32) {
        s.load<CLUSTER_ACROSS>(p.in, first_row + own, 0, p.tile_rows, own, blocks, policy);
    });
}

// Stores TILES groups of eight outputs of one row. Neighbouring lanes swap pairs, so that a row is written 32 bytes at
// once.
template <int TILES, typename Pair>
INLINE void store_bf16(const Gemm& p, u32 row, bool is_real, u32 first_output, Pair pair_of) {
    const u32 lane = threadIdx.x % 32, is_odd = lane % 2, output = first_output + 8 * is_odd + 2 * (lane & 2);
    uint2* to = reinterpret_cast<uint2*>(static_cast<bf16*>(p.out) + u64(row) * p.outputs + output);
    UNROLL for (int n = 0; n < TILES; n += 2) {
        const u32 left = pair_of(n), right = n + 1 < TILES ? pair_of(n + 1) : 0;
        const u32 got = __shfl_xor_sync(ALL_LANES, is_odd ? left : right, 1);
        if (is_real && n + is_odd < TILES && output + 8 * n < p.outputs) {
            to[2 * n] = is_odd ? make_uint2(got, right) : make_uint2(left, got);
        }
    }
}

INLINE void store(const Gemm& p, const float (&sums)[COLUMNS / 8][4], u32 first_row, u32 end_row, u32 first_output) {
    const u32 lane = threadIdx.x % 32;
    UNROLL for (int r = 0; r < 2; r++) {
        if (first_row + 8 * r >= end_row) return;
        const u32 row = first_row + 8 * r + lane / 4;
        const bool is_real = row < end_row;
        // Adding zero turns -0 into 0, as matmul.cu does.
        const auto exact = [&](int n) { return make_float2(sums[n][2 * r] + 0.0f, sums[n][2 * r + 1] + 0.0f); };
        const auto rounded = [&](int n) { return pack(exact(n).x, exact(n).y); };
        if (p.output == F32) {
            float2* to = reinterpret_cast<float2*>(static_cast<float*>(p.out) + u64(row) * p.outputs + first_output);
            UNROLL for (int n = 0; n < COLUMNS / 8; n++) {
                if (is_real && first_output + 8 * n < p.outputs) to[4 * n + lane % 4] = exact(n);
            }
        } else if (p.output == BF16) {
            store_bf16<COLUMNS / 8>(p, row, is_real, first_output, rounded);
        } else {
            store_bf16<HALF / 8>(p, row, is_real, first_output, [&](int n) {
                const u32 gates = rounded(n), ups = rounded(HALF / 8 + n);
                return pack(gated(low_half(gates), low_half(ups), p.output == GELU),
                            gated(high_half(gates), high_half(ups), p.output == GELU));
            });
        }
    }
}

INLINE void multiply(const Gemm& p, Schedule& s, u32 warp) {
    const u32 lane = threadIdx.x % 32;
    const auto release = [&](Barrier empty) {
        if (lane < CLUSTER) CLUSTER == 1 ? empty.arrive() : empty.arrive_at(lane);
    };
    await_earlier_kernels();
    s.for_tiles(p, [&](u32 first_row, u32 first_output) {
        float sums[COLUMNS / 8][4] = {};
        pin(sums);
        Barrier last = {};
        for (u32 step = 0; step < s.steps; step++, s.ring.advance()) {
            s.ring.await_full();
            begin_products();
            UNROLL for (u32 i = 0; i < SLABS; i++) {
                const Operand rows = Operand::at(s.slab(i) + warp / 4 * 64 * LINE_BYTES, ATOM_BYTES);
                const Operand weights = Operand::at(s.slab(i) + p.tile_rows * LINE_BYTES, ATOM_BYTES);
                UNROLL for (u32 at = 0; at < LINE_BYTES; at += 32) {
                    wgmma(sums, rows.plus(at), weights.plus(at), true);
                }
            }
            commit_products();
            await_products<1>();
            if (step > 0) release(last);
            last = s.ring.empty();
        }
        await_products<0>();
        pin(sums);
        release(last);
        store(p, sums, first_row + 16 * warp, min(first_row + p.tile_rows, p.rows), first_output);
    });
}

KERNEL __launch_bounds__(128 * WARPGROUPS + 64, 1) matmul_hopper(const __grid_constant__ Gemm product) {
    Schedule schedule(product);
    const u32 warp = warp_index();
    let_next_kernel_start();
    if (threadIdx.x == 0) {
        prefetch(product.weights);
        schedule.ring.init(2, 4 * WARPGROUPS * CLUSTER);
    }
    CLUSTER > 1 ? sync_cluster() : __syncthreads();
    if (warp < 4 * WARPGROUPS) {
        multiply(product, schedule, warp);
    } else if (is_elected()) {
        warp == 4 * WARPGROUPS ? load_weights(product, schedule) : load_rows(product, schedule);
    }
    // No block may end while another can still arrive at its barriers.
    if (CLUSTER > 1) sync_cluster();
}
