// The main loop of a batch-invariant GEMM on mma.sync, which matmul.cu and experts.cu share.
//
// Each output is one chain of mma steps over the inputs, 16 at a time from the first, whatever the sizes of a block.

// A row of an operand. One that is not real reads as zeros, and its address must still be inside the operand.
struct Line {
    const bf16* start;
    bool is_real;
};

// A stage of TILE_ROWS x DEPTH values. The 16-byte units of a row are permuted, so that ldmatrix meets no bank twice.
template <int TILE_ROWS, int DEPTH, int THREADS>
struct Operand {
    static constexpr int UNITS = DEPTH / 8, ROWS_AT_ONCE = THREADS / UNITS, BYTES = TILE_ROWS * DEPTH * 2;

    static INLINE u32 offset(u32 row, u32 unit) { return (row * UNITS + (unit ^ row % 8)) * 16; }

    // Inputs past the last read as zeros.
    template <typename Lines>
    static INLINE void load(u32 stage, Lines line_of, u32 inputs, u32 first_input) {
        const u32 unit = threadIdx.x % UNITS, input = first_input + 8 * unit;
        UNROLL for (int pass = 0; pass < TILE_ROWS / ROWS_AT_ONCE; pass++) {
            const u32 row = pass * ROWS_AT_ONCE + threadIdx.x / UNITS;
            const Line line = line_of(row);
            const bool real = line.is_real && input < inputs;
            copy_async(stage + offset(row, unit), line.start + (real ? input : 0), real);
        }
    }
};

// A block's M rows times N columns of weights.
template <int M, int N, int DEPTH, int WARPS_M, int WARPS_N, int STAGES>
struct GemmBlock {
    static constexpr int THREADS = 32 * WARPS_M * WARPS_N, TILES_M = M / WARPS_M / 16, TILES_N = N / WARPS_N / 16;
    using A = Operand<M, DEPTH, THREADS>;
    using B = Operand<N, DEPTH, THREADS>;
    using Sums = float[TILES_M][2 * TILES_N][4];

    static INLINE u32 warp_row() { return threadIdx.x / 32 / WARPS_N * TILES_M * 16; }
    static INLINE u32 warp_column() { return threadIdx.x / 32 % WARPS_N * TILES_N * 16; }

    // This thread has two neighbouring sums for each `half_tile` below 2 * TILES_M and each `n` below 2 * TILES_N.
    static INLINE u32 row(int half_tile) { return warp_row() + 8 * half_tile + threadIdx.x % 32 / 4; }
    static INLINE u32 column(int n) { return warp_column() + 8 * n + 2 * (threadIdx.x % 4); }

    // Adding zero turns -0 into 0, the one difference that the steps of zeros past the last input can make.
    static INLINE float2 pair(const Sums& sums, int half_tile, int n) {
        const float* sum = &sums[half_tile / 2][n][2 * (half_tile % 2)];
        return make_float2(sum[0] + 0.0f, sum[1] + 0.0f);
    }

    // `row_of` gives the Line of each of the block's rows, and `column_of` that of each of its columns of weights.
    template <typename Rows, typename Columns>
    static INLINE void accumulate(Sums& sums, u32 inputs, Rows row_of, Columns column_of) {
        const u32 lane = threadIdx.x % 32, steps = (inputs + DEPTH - 1) / DEPTH;
        const auto stage_of = [](u32 step) { return dynamic_shared() + step % STAGES * (A::BYTES + B::BYTES); };
        const auto load = [&](u32 step) {
            if (step < steps) {
                A::load(stage_of(step), row_of, inputs, step * DEPTH);
                B::load(stage_of(step) + A::BYTES, column_of, inputs, step * DEPTH);
            }
            commit_copies();
        };
        for (u32 step = 0; step < STAGES - 1; step++) load(step);
        for (u32 step = 0; step < steps; step++) {
            await_copies<STAGES - 2>();
            __syncthreads();
            load(step + STAGES - 1);
            const u32 stage = stage_of(step);
            UNROLL for (int k = 0; k < DEPTH / 16; k++) {
                u32 a[TILES_M][4];
                UNROLL for (int m = 0; m < TILES_M; m++) {
                    load_matrices(a[m], stage + A::offset(warp_row() + 16 * m + lane % 16, 2 * k + lane / 16));
                }
                UNROLL for (int n = 0; n < TILES_N; n++) {
                    u32 b[4];
                    const u32 column = warp_column() + 16 * n + lane / 16 * 8 + lane % 8;
                    load_matrices(b, stage + A::BYTES + B::offset(column, 2 * k + lane / 8 % 2));
                    UNROLL for (int m = 0; m < TILES_M; m++) {
                        mma(sums[m][2 * n], a[m], b[0], b[1]);
                        mma(sums[m][2 * n + 1], a[m], b[2], b[3]);
                    }
                }
            }
        }
    }
};
