// A batch-invariant GEMM: out[rows, outputs] = in[rows, inputs] * weights[outputs, inputs]^T, with the same bits for a
// row in any batch.
//
// The three kernels differ only in how they divide the outputs among blocks and warps. `inputs` and `outputs` are multiples
// of 8.

// Neighbouring blocks share one column of weights across this many row tiles, so that both operands stay in L2.
constexpr u32 BAND = 16;

template <int M, int N, int DEPTH, int WARPS_M, int WARPS_N, int STAGES>
INLINE void multiply(const bf16* in, const bf16* weights, void* out, u32 rows, u32 outputs, u32 inputs, bool f32_out) {
    using Block = GemmBlock<M, N, DEPTH, WARPS_M, WARPS_N, STAGES>;
    const u32 band_blocks = BAND * ((outputs + N - 1) / N), band = blockIdx.x / band_blocks;
    const u32 band_height = min(BAND, (rows + M - 1) / M - band * BAND), in_band = blockIdx.x % band_blocks;
    const u32 first_row = (band * BAND + in_band % band_height) * M, first_output = in_band / band_height * N;
    const auto lines = [inputs](const bf16* tile, u32 count) {
        return [=](u32 line) { return Line{tile + (line < count ? line * inputs : 0), line < count}; };
    };

    let_next_kernel_start();
    await_earlier_kernels();
    typename Block::Sums sums = {};
    Block::accumulate(sums, inputs, lines(in + u64(first_row) * inputs, rows - first_row),
                      lines(weights + u64(first_output) * inputs, outputs - first_output));

    UNROLL for (int half_tile = 0; half_tile < 2 * Block::TILES_M; half_tile++) {
        const u32 row = first_row + Block::row(half_tile);
        UNROLL for (int n = 0; n < 2 * Block::TILES_N; n++) {
            const u32 output = first_output + Block::column(n);
            if (row >= rows || output >= outputs) continue;
            const float2 pair = Block::pair(sums, half_tile, n);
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
