// What the kernels of latent attention share. It follows rope.cuh.

// RoPE on a part of a head or of a key.
struct PartialRope {
    const float* frequencies;
    u32 pairs, first, is_interleaved;
    float scale;  // on the cosine and the sine

    INLINE uint2 places(u32 pair) const {
        const u32 x = first + (is_interleaved ? 2 * pair : pair);
        return make_uint2(x, x + (is_interleaved ? 1 : pairs));
    }

    INLINE float2 rotate(float x, float y, u32 position, u32 pair) const {
        const float2 turned = rotation(position, frequencies[pair], scale);
        return make_float2(fmaf(x, turned.x, -y * turned.y), fmaf(y, turned.x, x * turned.y));
    }
};

// Two mmas over 32 inputs, of which each lane has eight neighbours. Both sides take the inputs in the same order, so
// the order does not matter. `upper` and `lower` are of rows lane / 4 and lane / 4 + 8, and `right` of column lane / 4.
INLINE void mma_units(float (&sums)[4], uint4 upper, uint4 lower, uint4 right) {
    const u32 front[4] = {upper.x, lower.x, upper.y, lower.y}, back[4] = {upper.z, lower.z, upper.w, lower.w};
    mma(sums, front, right.x, right.y);
    mma(sums, back, right.z, right.w);
}
