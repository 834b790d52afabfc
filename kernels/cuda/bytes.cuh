// Turns 8-bit codes into floats, without the slow conversion instructions.

// Each nibble of the selector's low half picks one of the eight bytes of `low` and `high`. With its top bit set,
// it repeats that byte's sign.
INLINE u32 permute(u32 low, u32 high, u32 selector) {
    u32 picked;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(picked) : "r"(low), "r"(high), "r"(selector));
    return picked;
}

// Byte `index` of `word`, less `zero`. The byte becomes the low bits of 2^23.
INLINE float byte_less(u32 word, int index, int zero) {
    return __uint_as_float(permute(word, 0x4b000000u, 0x7440 + index)) - float((1 << 23) + zero);
}

// Byte `index` of `word` as an FP8 E4M3 float. Its fields move to those of an f32, whose exponent has another bias.
INLINE float fp8(u32 word, int index) {
    return __uint_as_float(int(word << (24 - 8 * index)) >> 4 & 0x87f00000u) * 0x1p120f;
}
