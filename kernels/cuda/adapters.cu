// LoRA for a batch that has many adapters: `shrink` multiplies rows by their adapters' A, and `expand` adds their products
// with B to the product with the matrix itself. It follows fragments.cuh.
//
// Prefill and decode run the same mma steps, and an mma gives a row the same bits whatever its other rows hold. So a row's
// result depends only on the model and its adapter. Sizes that are called units count eight values.

constexpr int THREADS = 256, WARPS = THREADS / 32;

// An adapter starts with an Update for each matrix of the program, as adapters/image.rs writes it. Places count 16 bytes
// from that start.
struct alignas(16) Update {
    u32 a, ranks;  // A has a multiple of 16 rows, and none if the matrix is not adapted
    u32 parts, part_count;
};

// Some neighbouring outputs of a matrix, with their rows of B.
struct alignas(16) Part {
    u32 b, first_output, outputs;
    u32 first_unit, units;  // among a row's reduced values
    float scale;
};

// Rows of the step that have one adapter. They ascend, and the last is repeated to make 16.
struct alignas(16) RowTile {
    const uint4* adapter;
    u32 count, unused;
    u32 rows[16];

    INLINE Update update(u32 matrix) const { return reinterpret_cast<const Update*>(adapter)[matrix]; }
};

// The part of a plan that adapters/mod.rs writes.
struct alignas(16) RowTiles {
    u32 count;

    INLINE const RowTile& operator[](u32 index) const { return reinterpret_cast<const RowTile*>(this + 1)[index]; }
};

// blockIdx.y spreads the tiles over blocks, and blockIdx.x the rows of A, 16 at a time. The warps take turns at the inputs,
// 32 at a time, and their sums are added from the first.
KERNEL __launch_bounds__(THREADS, 2) shrink(const RowTiles* tiles, u32 matrix, const uint4* input, u32 input_units,
                                            u32* reduced, u32 reduced_units) {
    constexpr int AHEAD = 4;
    __shared__ float2 of_warp[WARPS][4][32];
    let_next_kernel_start();
    await_earlier_kernels();
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, group = lane / 4, member = lane % 4;
    for (u32 index = blockIdx.y; index < tiles->count; index += gridDim.y) {
        const RowTile& tile = (*tiles)[index];
        const Update update = tile.update(matrix);
        for (u32 first = 16 * blockIdx.x; first < update.ranks; first += 16 * gridDim.x) {
            const uint4* a = tile.adapter + update.a + u64(first + group) * input_units;
            const uint4* lines[4] = {input + u64(tile.rows[group]) * input_units,
                                     input + u64(tile.rows[group + 8]) * input_units, a, a + 8 * input_units};
            float sums[2][4] = {};
            for (u32 start = 4 * warp; start < input_units; start += 4 * WARPS * AHEAD) {
                uint4 loaded[AHEAD][4];
                UNROLL for (int i = 0; i < AHEAD; i++) {
                    const u32 unit = start + 4 * WARPS * i + member;
                    UNROLL for (int j = 0; j < 4; j++) loaded[i][j] = unit < input_units ? lines[j][unit] : uint4{};
                }
                UNROLL for (int i = 0; i < AHEAD; i++) {
                    UNROLL for (int n = 0; n < 2; n++) mma_units(sums[n], loaded[i][0], loaded[i][1], loaded[i][2 + n]);
                }
            }
            UNROLL for (int i = 0; i < 4; i++) {
                of_warp[warp][i][lane] = make_float2(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
            }
            __syncthreads();
            if (const u32 row = group + 8 * (warp % 2); warp < 4 && row < tile.count) {
                float2 total = {};
                UNROLL for (int other = 0; other < WARPS; other++) {
                    const float2 sum = of_warp[other][warp][lane];
                    total = make_float2(total.x + sum.x, total.y + sum.y);
                }
                reduced[(u64(tile.rows[row]) * reduced_units + first / 8 + warp / 2) * 4 + member] = pack(total.x, total.y);
            }
            __syncthreads();
        }
    }
}

// As in adapters/kernels.rs. It has the step's rows from `first_row` to before `end_row`. With GATED_STRIPS it is f32, and
// eight gates alternate with their eight ups.
struct Product {
    void* values;
    u32 first_row, end_row, units;
    enum : u32 { BF16, F32, GATED_STRIPS } form;

    INLINE u64 place(u32 row, u32 unit) const {
        if (form == GATED_STRIPS) unit = unit < units / 2 ? 2 * unit : 2 * unit - units + 1;
        return u64(row - first_row) * units + unit;
    }

    INLINE Eight load(u32 row, u32 unit) const {
        const u64 at = place(row, unit);
        return form == BF16 ? load_eight(static_cast<const bf16*>(values) + 8 * at) : static_cast<const Eight*>(values)[at];
    }

    INLINE void store(u32 row, u32 unit, const Eight& x) const {
        if (form == BF16) {
            store_eight(static_cast<bf16*>(values) + 8 * place(row, unit), x);
        } else {
            static_cast<Eight*>(values)[place(row, unit)] = x;
        }
    }
};

// Adds one part's update to the 32 outputs from `first` on, in a tile's rows. The rows of B are dealt out among four mmas so
// that each lane ends with eight neighbouring outputs.
INLINE void add_part(const RowTile& tile, const Part& part, const uint4* reduced, u32 reduced_units, u32 first,
                     const Product& product) {
    const u32 group = threadIdx.x % 32 / 4, member = threadIdx.x % 4, rows[2] = {tile.rows[group], tile.rows[group + 8]};
    float sums[4][4] = {};
    for (u32 start = 0; start < part.units; start += 4) {
        const u32 unit = start + member;
        const auto load = [&](u32 row) {
            return unit < part.units ? reduced[u64(row) * reduced_units + part.first_unit + unit] : uint4{};
        };
        const uint4 upper = load(rows[0]), lower = load(rows[1]);
        UNROLL for (int i = 0; i < 4; i++) {
            const u32 own = first + 8 * (group / 2) + 2 * i + group % 2 - part.first_output;
            const bool is_real = unit < part.units && own < part.outputs;
            mma_units(sums[i], upper, lower, is_real ? tile.adapter[part.b + own * part.units + unit] : uint4{});
        }
    }
    const u32 unit = first / 8 + member;
    UNROLL for (int half = 0; half < 2; half++) {
        const u32 row = rows[half];
        if (group + 8 * half >= tile.count || row < product.first_row || row >= product.end_row || unit >= product.units) continue;
        Eight x = product.load(row, unit);
        UNROLL for (int i = 0; i < 8; i++) {
            if (8 * unit + i - part.first_output < part.outputs) x.v[i] += sums[i / 2][2 * half + i % 2] * part.scale;
        }
        product.store(row, unit, x);
    }
}

// blockIdx.y spreads the tiles over blocks, and a warp has 32 outputs. Parts may start anywhere, so one thread adds all those
// that share a unit.
KERNEL __launch_bounds__(THREADS, 2) expand(const RowTiles* tiles, u32 matrix, const uint4* reduced, u32 reduced_units,
                                            const Product product) {
    let_next_kernel_start();
    await_earlier_kernels();
    const u32 first = blockIdx.x * THREADS + threadIdx.x / 32 * 32;
    for (u32 index = blockIdx.y; index < tiles->count; index += gridDim.y) {
        const RowTile& tile = (*tiles)[index];
        if (tile.rows[0] >= product.end_row || tile.rows[15] < product.first_row) continue;
        const Update update = tile.update(matrix);
        for (u32 at = 0; at < update.part_count; at++) {
            const Part part = reinterpret_cast<const Part*>(tile.adapter + update.parts)[at];
            if (first < part.first_output + part.outputs && part.first_output < first + 32) {
                add_part(tile, part, reduced, reduced_units, first, product);
            }
        }
    }
}

// As `activate` in rows.cu, for GATED_STRIPS. It gives the bits of quantized.cu's own activation.
KERNEL __launch_bounds__(THREADS) activate_strips(const Eight* strips, bf16* activated, u32 width, const Gating gating) {
    let_next_kernel_start();
    await_earlier_kernels();
    const u32 unit = blockIdx.y * THREADS + threadIdx.x;
    if (unit >= width / 8) return;
    const u64 at = u64(blockIdx.x) * (width / 8) + unit;
    Eight x = strips[2 * at];
    const Eight up = strips[2 * at + 1];
    UNROLL for (int i = 0; i < 8; i++) x.v[i] = gated(x.v[i], up.v[i], gating);
    store_eight(activated + 8 * at, x);
}
