// What every kernel file starts with. It includes no header, so NVRTC alone compiles it.
//
// Files are compiled with contraction off: a multiply and an add are fused only where fmaf says so.
// No kernel calls the compiler's math library, whose results change between its versions.

typedef unsigned int u32;
typedef unsigned long long u64;
typedef unsigned short bf16;

#define KERNEL extern "C" __global__ void
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

constexpr u32 ALL_LANES = 0xffffffffu;
constexpr u32 NONE = 0xffffffffu;
constexpr float LOG2_E = 1.44269504088896341f;
constexpr float LARGEST_BF16 = 3.38953139e38f;

// A step's plan, as plan.rs writes it: the sections' places, one Row for each token, then the sections.
struct alignas(8) Section {
    u32 at;  // in words from the plan's start
    u32 count;
};

constexpr int MAX_GROUPS = 4;

struct alignas(8) Row {
    u32 token;  // with SAMPLED set, an index among the sampled tokens of the step before
    u32 position;
    u32 page[MAX_GROUPS];  // where its K and V go in each cache group
};

constexpr u32 SAMPLED = 0x80000000u;

struct Plan {
    Section sections[2 + 3 * MAX_GROUPS];

    INLINE const Row& row(u32 index) const { return reinterpret_cast<const Row*>(this + 1)[index]; }

    template <typename T>
    INLINE const T* at(u32 word) const {
        return reinterpret_cast<const T*>(reinterpret_cast<const u32*>(this) + word);
    }
};

// Programmatic dependent launch (PDL): from sm_90 on, a step's kernels are launched so that each may start before the
// one before it has ended. Until it has called `await_earlier_kernels`, a kernel may read only the plan and the
// weights, and write nothing. Pointers to anything else must not be __restrict__, which would let the compiler read
// through them too early.
INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

INLINE float negative_infinity() { return __uint_as_float(0xff800000u); }

INLINE float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

INLINE float fast_rsqrt(float x) {
    float y;
    asm("rsqrt.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

INLINE float logistic(float x) { return __fdividef(1.0f, 1.0f + fast_exp2(fminf(-LOG2_E * x, 126.0f))); }

INLINE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

INLINE float low_half(u32 pair) { return __uint_as_float(pair << 16); }
INLINE float high_half(u32 pair) { return __uint_as_float(pair & 0xffff0000u); }

INLINE float times_sigmoid(float value, float logit) { return __fdividef(value, 1.0f + fast_exp2(-LOG2_E * logit)); }

// SiLU and GELU's tanh form are both the gate times a sigmoid.
INLINE float gated(float gate, float up, bool is_gelu) {
    const float logit = is_gelu ? 1.59576912160573071f * gate * fmaf(0.044715f * gate, gate, 1.0f) : gate;
    return times_sigmoid(gate, logit) * up;
}

// An activation, as in matmul/mod.rs. Only a clamped one has the last three.
struct Gating {
    enum : u32 { SILU, GELU, CLAMPED } kind;
    float limit, alpha, up_offset;
};

INLINE float gated(float gate, float up, const Gating& gating) {
    if (gating.kind != Gating::CLAMPED) return gated(gate, up, gating.kind == Gating::GELU);
    gate = fminf(gate, gating.limit);
    up = fmaxf(fminf(up, gating.limit), -gating.limit) + gating.up_offset;
    return __fdividef(gate, 1.0f + fast_exp2(-LOG2_E * gating.alpha * gate)) * up;
}

// Eight values: one 16-byte access as bf16, two as f32.
struct alignas(16) Eight {
    float v[8];
};

INLINE Eight load_eight(const bf16* from) {
    const uint4 bits = *reinterpret_cast<const uint4*>(from);
    const u32 pairs[4] = {bits.x, bits.y, bits.z, bits.w};
    Eight out;
    UNROLL for (int i = 0; i < 4; i++) {
        out.v[2 * i] = low_half(pairs[i]);
        out.v[2 * i + 1] = high_half(pairs[i]);
    }
    return out;
}

INLINE void store_eight(bf16* to, const Eight& x) {
    *reinterpret_cast<uint4*>(to) =
        make_uint4(pack(x.v[0], x.v[1]), pack(x.v[2], x.v[3]), pack(x.v[4], x.v[5]), pack(x.v[6], x.v[7]));
}

INLINE float add_squares(float sum, const Eight x) {
    UNROLL for (int i = 0; i < 8; i++) sum = fmaf(x.v[i], x.v[i], sum);
    return sum;
}

INLINE Eight plus(Eight x, const Eight y) {
    UNROLL for (int i = 0; i < 8; i++) x.v[i] += y.v[i];
    return x;
}

// The last part of an RMS norm.
INLINE Eight weighted(Eight x, float scale, const Eight weight) {
    UNROLL for (int i = 0; i < 8; i++) x.v[i] = x.v[i] * scale * weight.v[i];
    return x;
}

// Combines one value from each thread in a fixed order, and gives every thread the result.
template <int THREADS, typename T, typename Combine>
INLINE T block_reduce(T value, Combine combine) {
    constexpr int WARPS = THREADS / 32;
    __shared__ T of_warp[WARPS];
    UNROLL for (int step = 16; step > 0; step /= 2) value = combine(value, __shfl_xor_sync(ALL_LANES, value, step));
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warp[threadIdx.x % WARPS];
    UNROLL for (int step = WARPS / 2; step > 0; step /= 2) {
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, step));
    }
    __syncthreads();
    return value;
}

extern __shared__ __align__(1024) char dynamic_bytes[];

INLINE u32 dynamic_shared() { return static_cast<u32>(__cvta_generic_to_shared(dynamic_bytes)); }

// Starts a copy of 16 bytes to shared memory. If `real` is false it reads nothing and writes zeros.
INLINE void copy_async(u32 to, const void* from, bool real) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(real ? 16 : 0) : "memory");
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's committed copies but the newest PENDING groups.
template <int PENDING>
INLINE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Four 8x8 matrices. Lanes 8i to 8i + 7 give the rows of matrix i.
INLINE void load_matrices(u32 (&r)[4], u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(row)
                 : "memory");
}

INLINE void load_matrices_transposed(u32 (&r)[4], u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                 : "r"(row)
                 : "memory");
}

// c (16x8) += a (16x16) * b (16x8). c[r] is row lane / 4 + 8 * (r / 2), column 2 * (lane % 4) + r % 2.
INLINE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
