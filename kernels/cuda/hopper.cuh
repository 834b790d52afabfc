// The instructions that only sm_90a has: barriers in shared memory, the tensor copy engine (TMA), and wgmma.

// A CUtensorMap.
struct alignas(64) TensorMap {
    u64 opaque[16];
};

// Every tile in shared memory has rows of 128 bytes, swizzled in groups of eight that start on a multiple of 1,024.
constexpr u32 LINE_BYTES = 128, LINE_VALUES = 64, ATOM_BYTES = 8 * LINE_BYTES;

// threadIdx.x / 32, in a way that lets the compiler see that the whole warp has one value.
INLINE u32 warp_index() { return __shfl_sync(ALL_LANES, threadIdx.x / 32, 0); }

// True in one lane. What only it does, the compiler can keep in the warp's uniform registers.
INLINE bool is_elected() {
    u32 is;
    asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(is));
    return is;
}

struct Barrier {
    u32 address;

    INLINE void init(u32 arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
    }

    INLINE void arrive() const {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
    }

    // At the same barrier of the cluster's block `rank`.
    INLINE void arrive_at(u32 rank) const {
        u32 there;
        asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(there) : "r"(address), "r"(rank));
        asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(there) : "memory");
    }

    // Arrives, and makes the phase wait for copies of `bytes` too.
    INLINE void expect(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
    }

    INLINE void wait(u32 parity) const {
        u32 is_over;
        do {
            asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                         : "=r"(is_over)
                         : "r"(address), "r"(parity)
                         : "memory");
        } while (!is_over);
    }
};

// A place in a ring of stages, each with a barrier that says it is full and one that says it is empty.
struct Ring {
    u32 barriers, stages, stage = 0, parity = 0;

    INLINE Barrier full() const { return {barriers + 16 * stage}; }
    INLINE Barrier empty() const { return {barriers + 16 * stage + 8}; }
    INLINE void await_full() const { full().wait(parity); }
    // The first time round, it returns at once.
    INLINE void await_empty() const { empty().wait(parity ^ 1); }

    INLINE void advance() {
        if (++stage == stages) stage = 0, parity ^= 1;
    }

    // One thread calls it, before a barrier of the block or the cluster.
    INLINE void init(u32 writers, u32 readers) const {
        for (u32 at = barriers; at < barriers + 16 * stages; at += 16) {
            Barrier{at}.init(writers);
            Barrier{at + 8}.init(readers);
        }
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
};

INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

INLINE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

// Data that is read once should not push anything else out of L2.
INLINE u64 cache_policy(bool is_read_once) {
    u64 once, usual;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(once));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(usual));
    return is_read_once ? once : usual;
}

// Starts to copy the map's box that begins `at`. What lies outside the tensor arrives as zeros.
INLINE void load_box(u32 to, const TensorMap& map, const u32 (&at)[3], Barrier full, u64 policy) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
        "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(full.address), "l"(policy)
        : "memory");
}

// The same, to the same place in each of the cluster's blocks that has a bit in `blocks`.
INLINE void multicast_box(u32 to, const TensorMap& map, const u32 (&at)[3], Barrier full, u64 policy, u32 blocks) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(to),
        "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(full.address), "h"((unsigned short)blocks), "l"(policy)
        : "memory");
}

INLINE void load_box(u32 to, const TensorMap& map, const u32 (&at)[5], Barrier full, u64 policy) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(to),
        "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(full.address), "l"(policy)
        : "memory");
}

// An operand of wgmma in shared memory.
struct Operand {
    u32 low, high;

    // Groups of eight lines are `group_bytes` apart. If a line runs along the outputs, the line with the next 64
    // outputs is `next_line_bytes` further on.
    static INLINE Operand at(u32 address, u32 group_bytes, u32 next_line_bytes = 16) {
        constexpr u32 SWIZZLE_128 = 1u << 30;
        return {(address & 0x3ffff) >> 4 | next_line_bytes >> 4 << 16, group_bytes >> 4 | SWIZZLE_128};
    }

    INLINE u64 plus(u32 bytes) const { return u64(high) << 32 | (low + (bytes >> 4)); }
};

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all of this warp's committed products but the newest PENDING groups.
template <int PENDING>
INLINE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of registers that a product writes across this point. They must start
// with some value too, or CUDA 12's assembler waits after every product.
template <int TILES>
INLINE void pin(float (&d)[TILES][4]) {
    UNROLL for (int i = 0; i < 4 * TILES; i++) asm volatile("" : "+f"(d[i / 4][i % 4])::"memory");
}

// wgmma names each accumulator. NAMES_n and SUMS_n list those of n outputs.
#define NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define NAMES_32 NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_48 NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define NAMES_64 NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_80 NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define NAMES_96 NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define NAMES_112 NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define NAMES_128 NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define NAMES_144 NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define NAMES_160 NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define NAMES_176 NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define NAMES_192 NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define NAMES_208 NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define NAMES_224 NAMES_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define NAMES_240 NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define NAMES_256 NAMES_240 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define SUMS_OF(n) "+f"(d[n][0]), "+f"(d[n][1]), "+f"(d[n][2]), "+f"(d[n][3])
#define SUMS_16 SUMS_OF(0), SUMS_OF(1)
#define SUMS_32 SUMS_16, SUMS_OF(2), SUMS_OF(3)
#define SUMS_48 SUMS_32, SUMS_OF(4), SUMS_OF(5)
#define SUMS_64 SUMS_48, SUMS_OF(6), SUMS_OF(7)
#define SUMS_80 SUMS_64, SUMS_OF(8), SUMS_OF(9)
#define SUMS_96 SUMS_80, SUMS_OF(10), SUMS_OF(11)
#define SUMS_112 SUMS_96, SUMS_OF(12), SUMS_OF(13)
#define SUMS_128 SUMS_112, SUMS_OF(14), SUMS_OF(15)
#define SUMS_144 SUMS_128, SUMS_OF(16), SUMS_OF(17)
#define SUMS_160 SUMS_144, SUMS_OF(18), SUMS_OF(19)
#define SUMS_176 SUMS_160, SUMS_OF(20), SUMS_OF(21)
#define SUMS_192 SUMS_176, SUMS_OF(22), SUMS_OF(23)
#define SUMS_208 SUMS_192, SUMS_OF(24), SUMS_OF(25)
#define SUMS_224 SUMS_208, SUMS_OF(26), SUMS_OF(27)
#define SUMS_240 SUMS_224, SUMS_OF(28), SUMS_OF(29)
#define SUMS_256 SUMS_240, SUMS_OF(30), SUMS_OF(31)

// d (64 x N) = a (64 x 16) * b (16 x N), plus d if it `adds`. Each of four warps has 16 rows, laid out as for `mma`.
#define WGMMA(N, A, B, ADDS)                                                                                   \
    INLINE void wgmma(float (&d)[N / 8][4], u64 a, u64 b, u32 adds) {                                          \
        asm volatile("{.reg .pred p; setp.ne.u32 p, %" #ADDS ", 0; wgmma.mma_async.sync.aligned.m64n" #N       \
                     "k16.f32.bf16.bf16 {" NAMES_##N "}, %" #A ", %" #B ", p, 1, 1, 0, 0;}"                    \
                     : SUMS_##N                                                                                \
                     : "l"(a), "l"(b), "r"(adds));                                                             \
    }
WGMMA(32, 16, 17, 18)
WGMMA(48, 24, 25, 26)
WGMMA(64, 32, 33, 34)
WGMMA(80, 40, 41, 42)
WGMMA(128, 64, 65, 66)
WGMMA(160, 80, 81, 82)
WGMMA(192, 96, 97, 98)
WGMMA(224, 112, 113, 114)
WGMMA(256, 128, 129, 130)

// The same with a in registers. A line of b runs along the outputs if it is TRANSPOSED.
#define WGMMA_FROM_REGISTERS(N, A, B, ADDS, IS_TRANSPOSED)                                                     \
    template <int TRANSPOSED>                                                                                  \
    INLINE void wgmma(float (&d)[N / 8][4], const u32 (&a)[4], u64 b, u32 adds) {                              \
        asm volatile("{.reg .pred p; setp.ne.u32 p, %" #ADDS ", 0; wgmma.mma_async.sync.aligned.m64n" #N       \
                     "k16.f32.bf16.bf16 {" NAMES_##N "}, {" A "}, %" #B ", p, 1, 1, %" #IS_TRANSPOSED ";}"     \
                     : SUMS_##N                                                                                \
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds), "n"(TRANSPOSED));        \
    }
WGMMA_FROM_REGISTERS(64, "%32,%33,%34,%35", 36, 37, 38)
WGMMA_FROM_REGISTERS(128, "%64,%65,%66,%67", 68, 69, 70)
