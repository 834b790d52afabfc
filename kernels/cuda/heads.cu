// The operations on each head by itself. It is compiled after heads.cuh.

constexpr int THREADS = 128;

// A block rotates every head of one row, in place.
KERNEL __launch_bounds__(THREADS) rotate_heads(const Plan* plan, bf16* values, u32 heads, u32 head_dim,
                                               const PartialRope rope) {
    let_next_kernel_start();
    await_earlier_kernels();
    for (u32 job = threadIdx.x; job < heads * rope.pairs; job += THREADS) {
        bf16* head = values + (u64(blockIdx.x) * heads + job / rope.pairs) * head_dim;
        const u32 pair = job % rope.pairs, position = plan->row(blockIdx.x).position;
        const uint2 at = rope.places(pair);
        const float2 rotated = rope.rotate(low_half(head[at.x]), low_half(head[at.y]), position, pair);
        const u32 both = pack(rotated.x, rotated.y);
        head[at.x] = bf16(both);
        head[at.y] = bf16(both >> 16);
    }
}

// Multiplies head blockIdx.y of 16 rows by that head's matrix. Each warp takes 32 outputs at a time. Sizes count units of
// eight values.
KERNEL __launch_bounds__(THREADS) head_linear(const uint4* input, u32 head_units, const uint4* const* matrices,
                                              u32 input_units, u32 output_units, u32 rows, u32* output) {
    let_next_kernel_start();
    await_earlier_kernels();
    const u32 group = threadIdx.x % 32 / 4, member = threadIdx.x % 4, upper = 16 * blockIdx.x + group;
    const auto head_of = [&](u32 row) { return u64(row) * gridDim.y + blockIdx.y; };
    const uint4* matrix = matrices[blockIdx.y];
    for (u32 first = threadIdx.x / 32 * 4; first < output_units; first += THREADS / 32 * 4) {
        float sums[4][4] = {};
        for (u32 start = 0; start < input_units; start += 4) {
            const u32 unit = start + member;
            const auto load = [&](u32 row) {
                return unit < input_units && row < rows ? input[head_of(row) * head_units + unit] : uint4{};
            };
            const uint4 above = load(upper), below = load(upper + 8);
            UNROLL for (int i = 0; i < 4; i++) {
                const bool is_real = unit < input_units && first + i < output_units;
                mma_units(sums[i], above, below, is_real ? matrix[(8 * (first + i) + group) * input_units + unit] : uint4{});
            }
        }
        UNROLL for (int i = 0; i < 4; i++) {
            UNROLL for (int half = 0; half < 2; half++) {
                const u32 row = upper + 8 * half;
                if (first + i >= output_units || row >= rows) continue;
                output[(head_of(row) * output_units + first + i) * 4 + member] = pack(sums[i][2 * half], sums[i][2 * half + 1]);
            }
        }
    }
}
