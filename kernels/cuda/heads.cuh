// What the kernels of latent attention share. It follows rope.cuh and fragments.cuh.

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
