// Unpacks a matrix in the layout that packing.rs describes and writes. It follows bytes.cuh.
//
// Defined by the host: CODES, BITS, ZERO, CODES_BELOW_128, TABLE_0 to TABLE_3, HEADER_BYTES, RECORD_BYTES, and for each of
// the four factors its TYPE, its RUN, which is 0 if the format lacks it, and its place AT.

constexpr int STRIP = 16, SLAB = 128, BLOCK = 32, WHOLE_ROW = 1 << 30;

enum { INTEGERS, TABLE, FP8, FLOATS };
enum { TYPE_I8, TYPE_E8M0, TYPE_E4M3, TYPE_F16, TYPE_BF16, TYPE_F32 };

template <int TYPE>
INLINE float read_factor(const char* values, u32 index) {
    const auto bytes = reinterpret_cast<const unsigned char*>(values);
    const auto halves = reinterpret_cast<const unsigned short*>(values);
    float value;
    if constexpr (TYPE == TYPE_I8) value = static_cast<signed char>(bytes[index]);
    if constexpr (TYPE == TYPE_E8M0) value = __uint_as_float(u32(bytes[index]) << 23);
    if constexpr (TYPE == TYPE_E4M3) value = fp8(bytes[index], 0);
    if constexpr (TYPE == TYPE_F16) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(halves[index]));
    if constexpr (TYPE == TYPE_BF16) value = low_half(halves[index]);
    if constexpr (TYPE == TYPE_F32) value = reinterpret_cast<const float*>(values)[index];
    return value;
}

// One factor of one row of a strip.
template <int TYPE, int RUN, int AT>
struct Factor {
    // It has no initializer, since NVRTC 13.0 applies one only to the first row of a two-dimensional array.
    float of_row;

    INLINE void read_header(const char* header, u32 row) {
        of_row = RUN == WHOLE_ROW ? read_factor<TYPE>(header + AT, row) : 1.0f;
    }

    // Its value for the weight at `place` among the 1,024 of one half of a record.
    INLINE float at(const char* record, u32 half, u32 place) const {
        if constexpr (RUN == 0 || RUN == WHOLE_ROW) {
            return of_row;
        } else {
            return read_factor<TYPE>(record + AT, half * (8 * SLAB / RUN) + place / RUN);
        }
    }
};

struct Factors {
    Factor<TYPE_0, RUN_0, AT_0> fine_scale;
    Factor<TYPE_1, RUN_1, AT_1> coarse_scale;
    Factor<TYPE_2, RUN_2, AT_2> fine_offset;
    Factor<TYPE_3, RUN_3, AT_3> coarse_offset;

    INLINE void read_header(const char* header, u32 row) {
        fine_scale.read_header(header, row);
        coarse_scale.read_header(header, row);
        fine_offset.read_header(header, row);
        coarse_offset.read_header(header, row);
    }

    INLINE float scale(const char* record, u32 half, u32 place) const {
        return fine_scale.at(record, half, place) * coarse_scale.at(record, half, place);
    }

    INLINE float offset(const char* record, u32 half, u32 place) const {
        return RUN_2 == 0 ? 0.0f : fine_offset.at(record, half, place) * coarse_offset.at(record, half, place);
    }
};

INLINE u32 slab_count(u32 inputs) { return (inputs + SLAB - 1) / SLAB; }

// A strip's header. Its records follow.
INLINE const char* strip_at(const char* matrix, u32 strip, u32 inputs) {
    return matrix + u64(strip) * (HEADER_BYTES + slab_count(inputs) * RECORD_BYTES);
}

// The 32 weights that a lane has in one half of a record: those of row 8 * half + lane / 4, from input 32 * (lane % 4) on.
class Block {
    static constexpr int GROUPS = RUN_0 == BLOCK / 2 ? 2 : 1;

    u32 words[BITS];
    float scale[GROUPS], offset[GROUPS];

    // The bits of a code that are in wider planes. As many words come before this plane's.
    static constexpr __device__ int below(int width) { return BITS & -2 * width; }

    template <int WIDTH>
    INLINE void load_plane(const char* planes, u32 lane) {
        if constexpr ((BITS & WIDTH) != 0) {
            constexpr int AT_ONCE = WIDTH < 4 ? WIDTH : 4;
            struct alignas(4 * AT_ONCE) Words {
                u32 v[AT_ONCE];
            };
            UNROLL for (int first = below(WIDTH); first < below(WIDTH) + WIDTH; first += AT_ONCE) {
                const Words loaded = reinterpret_cast<const Words*>(planes + 128 * first)[lane];
                UNROLL for (int i = 0; i < AT_ONCE; i++) words[first + i] = loaded.v[i];
            }
        }
        if constexpr (WIDTH > 1) load_plane<WIDTH / 2>(planes, lane);
    }

    // Codes 4 * index to 4 * index + 3, a byte each.
    template <int WIDTH = 8>
    INLINE u32 quad(int index) const {
        u32 bytes = 0;
        if constexpr ((BITS & WIDTH) != 0) {
            const u32 word = words[below(WIDTH) + index * WIDTH / 8];
            bytes = (word >> index * WIDTH % 8 & 0x01010101u * ((1 << WIDTH) - 1)) << below(WIDTH);
        }
        if constexpr (WIDTH > 1) bytes |= quad<WIDTH / 2>(index);
        return bytes;
    }

    // The table's entries for the four nibbles in the low half of `codes`.
    static INLINE u32 look_up(u32 codes) {
        // An entry's sign is then 0, which is what a nibble with its top bit set gives.
        if (CODES_BELOW_128) return permute(TABLE_0, TABLE_1, codes) | permute(TABLE_2, TABLE_3, codes ^ 0x8888);
        const u32 low = permute(TABLE_0, TABLE_1, codes & 0x7777), high = permute(TABLE_2, TABLE_3, codes & 0x7777);
        return permute(low, high, 0x3210 | (codes & 0x8888) >> 1);
    }

    INLINE float weight(int index) const {
        const int group = index * GROUPS / BLOCK, i = index % 8;
        // A word's nibbles are its codes 0, 4, 1, 5, 2, 6, 3 and 7.
        const u32 bytes = CODES == TABLE ? look_up(words[index / 8] >> i / 2 % 2 * 16) : quad(index / 4);
        const int byte = CODES == TABLE ? i % 2 * 2 + i / 4 : i % 4;
        if constexpr (CODES == FP8) {
            return fp8(bytes, byte) * scale[group];
        } else if constexpr (CODES_BELOW_128) {
            return fmaf(__uint_as_float(permute(bytes, 0x43000000u, 0x7044 + (byte << 8))), scale[group], offset[group]);
        } else {
            return fmaf(byte_less(bytes, byte, ZERO), scale[group], offset[group]);
        }
    }

public:
    INLINE Block(const char* record, const Factors& factors, u32 half, u32 lane) {
        load_plane<16>(record + half * 128 * BITS, lane);
        UNROLL for (int group = 0; group < GROUPS; group++) {
            const u32 place = BLOCK * lane + BLOCK / GROUPS * group;
            scale[group] = factors.scale(record, half, place);
            offset[group] = factors.offset(record, half, place);
            // A code below 128 is read as the f32 128 + code. Taking the excess off here saves an addition for each weight.
            if (CODES_BELOW_128) offset[group] = fmaf(-float(128 + ZERO), scale[group], offset[group]);
        }
    }

    // Weights 8 * index to 8 * index + 7, as bf16.
    INLINE uint4 unit(int index) const {
        const auto pair = [&](int at) { return CODES == FLOATS ? words[at] : pack(weight(2 * at), weight(2 * at + 1)); };
        return make_uint4(pair(4 * index), pair(4 * index + 1), pair(4 * index + 2), pair(4 * index + 3));
    }
};
