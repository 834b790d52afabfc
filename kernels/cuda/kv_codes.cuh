// The types of the KV cache. The 8-bit ones are as in reference/kv_codes.rs: each block of 32 values has a power of two as
// its scale. It follows bytes.cuh. Defined by the host: KV_TYPE.
//
// A code times its scale is exactly a bf16. So attention expands them on their way to shared memory, and then computes as it
// does for a cache of bf16.

enum { KV_BF16, KV_INT8, KV_FP8 };

constexpr bool HAS_CODES = KV_TYPE != KV_BF16;
constexpr int STORED_BYTES = HAS_CODES ? 1 : 2, SCALE_BLOCK = 32;
constexpr u32 LOWEST_SCALE = 83, HIGHEST_SCALE = 246;

// The cache holds only finite values, so that a weight of zero hides one.
INLINE void store_finite(bf16* to, Eight x) {
    UNROLL for (int i = 0; i < 8; i++) x.v[i] = fminf(fmaxf(x.v[i], -LARGEST_BF16), LARGEST_BF16);
    store_eight(to, x);
}

// The largest exponent field among the values that are not NaN.
INLINE u32 highest_exponent(const Eight& x) {
    float most = 0.0f;
    UNROLL for (int i = 0; i < 8; i++) most = fmaxf(most, fabsf(x.v[i]));
    return __float_as_uint(most) >> 23;
}

// The scale of a block with that exponent, as an exponent field too.
INLINE u32 scale_of(u32 exponent) {
    constexpr u32 SHIFT = KV_TYPE == KV_INT8 ? 6 : 7;
    return min(max(exponent, LOWEST_SCALE + SHIFT) - SHIFT, HIGHEST_SCALE);
}

INLINE uint2 encode(const Eight& x, u32 scale) {
    u32 words[2] = {};
    UNROLL for (int i = 0; i < 8; i++) {
        const float scaled = (x.v[i] == x.v[i] ? x.v[i] : 0.0f) * __uint_as_float((254 - scale) << 23);
        u32 code;
        if constexpr (KV_TYPE == KV_INT8) {
            // Adding 1.5 * 2^23 rounds it to a whole number, in the low bits.
            code = __float_as_uint(fminf(fmaxf(scaled, -127.0f), 127.0f) + 12582912.0f) & 255;
        } else {
            const u32 bits = __float_as_uint(fminf(fmaxf(fabsf(scaled), 0x1p-6f), 448.0f));
            code = ((bits + 0x7ffff + (bits >> 20 & 1) >> 20) - (120 << 3)) | (__float_as_uint(scaled) >> 31 << 7);
        }
        words[i / 4] |= code << 8 * (i % 4);
    }
    return make_uint2(words[0], words[1]);
}

// Writes the values of 16 codes as bf16. With codes of zero, they are finite whatever byte `scale` is.
INLINE void expand_codes(uint4* to, uint4 codes, u32 scale) {
    scale = min(max(scale, LOWEST_SCALE), HIGHEST_SCALE);
    const auto pair = [&](u32 word, int half) {
        if constexpr (KV_TYPE == KV_INT8) {
            const auto value = [&](int i) { return byte_less(word ^ 0x80808080u, i, 128) * __uint_as_float(scale << 23); };
            return pack(value(2 * half), value(2 * half + 1));
        } else {
            // No code is zero or subnormal, so its fields move to those of a bf16, and the scale is added to its exponent.
            return (permute(word, 0, half ? 0xb3a2 : 0x9180) << 4 & 0x87f087f0u) + (scale - 7) * 0x00800080u;
        }
    };
    to[0] = make_uint4(pair(codes.x, 0), pair(codes.x, 1), pair(codes.y, 0), pair(codes.y, 1));
    to[1] = make_uint4(pair(codes.z, 0), pair(codes.z, 1), pair(codes.w, 0), pair(codes.w, 1));
}
