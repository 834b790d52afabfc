// A batch-invariant GEMM: out[rows, outputs] = in[rows, inputs] * weights[outputs, inputs]^T, with the same bits for a
// row in any batch.
//
// Each output is one chain of mma steps over the inputs, 16 at a time from the first. The three kernels differ only in
// how they divide the outputs among blocks and warps. `inputs` and `outputs` are multiples of 8.

// A stage of TILE_ROWS x DEPTH values. The 16-byte units of a row are permuted, so that ldmatrix meets no bank twice.
template <int TILE_ROWS, int DEPTH, int THREADS>
struct Operand {
    static constexpr int UNITS = DEPTH / 8, ROWS_AT_ONCE = THREADS / UNITS, BYTES = TILE_ROWS * DEPTH * 2;

    static INLINE u32 offset(u32 row, u32 unit) { return (row * UNITS + (unit ^ row % 8)) * 16; }

    // `tile` has `rows` rows left in its matrix. What lies outside the matrix reads as zeros.
    static INLINE void load(u32 stage, const bf16* tile, u32 rows, u32 inputs, u32 first_input) {
        const u32 unit = threadIdx.x % UNITS, input = first_input + 8 * unit;
        UNROLL for (int pass = 0; pass < TILE_ROWS / ROWS_AT_ONCE; pass++) {
            const u32 row = pass * ROWS_AT_ONCE + threadIdx.x / UNITS;
            const bool real = row < rows && input < inputs;
            copy_async(stage + offset(row, unit), tile + (real ? row * inputs + input : 0), real);
        }
    }
};

// Neighbouring blocks share one column of weights across this many row tiles, so that both operands stay in L2.
constexpr u32 BAND = 16;

template <int M, int N, int DEPTH, int WARPS_M, int WARPS_N, int STAGES>
INLINE void multiply(const bf16* in, const bf16* weights, void* out, u32 rows, u32 outputs, u32 inputs, bool f32_out) {
    constexpr int THREADS = 32 * WARPS_M * WARPS_N, TILES_M = M / WARPS_M / 16, TILES_N = N / WARPS_N / 16;
    using A = Operand<M, DEPTH, THREADS>;
    using B = Operand<N, DEPTH, THREADS>;

    const u32 band_blocks = BAND * ((outputs + N - 1) / N), band = blockIdx.x / band_blocks;
    const u32 band_height = min(BAND, (rows + M - 1) / M - band * BAND), in_band = blockIdx.x % band_blocks;
    const u32 first_row = (band * BAND + in_band % band_height) * M, first_output = in_band / band_height * N;
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const u32 warp_row = warp / WARPS_N * TILES_M * 16, warp_output = warp % WARPS_N * TILES_N * 16;
    const u32 steps = (inputs + DEPTH - 1) / DEPTH;

    const auto stage_of = [](u32 step) { return dynamic_shared() + step % STAGES * (A::BYTES + B::BYTES); };
    const auto load = [&](u32 step) {
        if (step < steps) {
            A::load(stage_of(step), in + u64(first_row) * inputs, rows - first_row, inputs, step * DEPTH);
            B::load(stage_of(step) + A::BYTES, weights + u64(first_output) * inputs, outputs - first_output, inputs,
                    step * DEPTH);
        }
        commit_copies();
    };

    let_next_kernel_start();
    await_earlier_kernels();
    float sums[TILES_M][2 * TILES_N][4] = {};
    for (u32 step = 0; step < STAGES - 1; step++) load(step);
    for (u32 step = 0; step < steps; step++) {
        await_copies<STAGES - 2>();
        __syncthreads();
        load(step + STAGES - 1);
        const u32 stage = stage_of(step);
        UNROLL for (int k = 0; k < DEPTH / 16; k++) {
            u32 a[TILES_M][4];
            UNROLL for (int m = 0; m < TILES_M; m++) {
                load_matrices(a[m], stage + A::offset(warp_row + 16 * m + lane % 16, 2 * k + lane / 16));
            }
            UNROLL for (int n = 0; n < TILES_N; n++) {
                u32 b[4];
                const u32 output = warp_output + 16 * n + lane / 16 * 8 + lane % 8;
                load_matrices(b, stage + A::BYTES + B::offset(output, 2 * k + lane / 8 % 2));
                UNROLL for (int m = 0; m < TILES_M; m++) {
                    mma(sums[m][2 * n], a[m], b[0], b[1]);
                    mma(sums[m][2 * n + 1], a[m], b[2], b[3]);
                }
            }
        }
    }

    UNROLL for (int half_tile = 0; half_tile < 2 * TILES_M; half_tile++) {
        const u32 row = first_row + warp_row + 8 * half_tile + lane / 4;
        UNROLL for (int n = 0; n < 2 * TILES_N; n++) {
            const u32 output = first_output + warp_output + 8 * n + 2 * (lane % 4);
            if (row >= rows || output >= outputs) continue;
            // Adding zero turns -0 into 0, the one difference that the steps of zeros past the last input can make.
            const float* sum = &sums[half_tile / 2][n][2 * (half_tile % 2)];
            const float2 pair = make_float2(sum[0] + 0.0f, sum[1] + 0.0f);
            const u64 at = (u64(row) * outputs + output) / 2;
            if (f32_out) {
                static_cast<float2*>(out)[at] = pair;
            } else {
                static_cast<u32*>(out)[at] = pack(pair.x, pair.y);
            }
        }
    }
}

// matmul/mma.rs holds the same sizes.
#define MATMUL(name, M, N, DEPTH, WARPS_M, WARPS_N, STAGES)                                                  \
    KERNEL __launch_bounds__(32 * WARPS_M * WARPS_N, 2)                                                      \
        name(const bf16* in, const bf16* weights, void* out, u32 rows, u32 outputs, u32 inputs, u32 f32_out) { \
        multiply<M, N, DEPTH, WARPS_M, WARPS_N, STAGES>(in, weights, out, rows, outputs, inputs, f32_out);   \
    }

// Few rows are bound by reading the weights: narrow tiles reach every SM, and a deep pipeline keeps loads in flight.
MATMUL(matmul_16, 16, 32, 128, 1, 2, 6)
MATMUL(matmul_64, 64, 64, 64, 2, 2, 6)
MATMUL(matmul_128, 128, 128, 64, 2, 2, 3)
