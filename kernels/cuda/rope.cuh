// What the kernels that apply RoPE share.

// The cosine and the sine of RoPE's angle, times `scale`, by Taylor series about the nearest quarter turn.
INLINE float2 rotation(u32 position, float frequency, float scale) {
    // The angle is an f32 product, as models are trained with. Whole turns come off in f64, which keeps it exact.
    const double turns = double(float(position) * frequency) * 0.15915494309189535;
    const double quarters = rint(4.0 * turns);
    const float x = float((4.0 * turns - quarters) * 1.5707963267948966), square = x * x;
    float cosine = 1.0f, sine = 1.0f;
    UNROLL for (int n = 10; n > 0; n -= 2) {
        cosine = fmaf(cosine, square * (-1.0f / (n * (n - 1))), 1.0f);
        sine = fmaf(sine, square * (-1.0f / (n * (n + 1))), 1.0f);
    }
    sine = sine * x * scale;
    cosine *= scale;
    const u32 quadrant = u32(__double2ll_rn(quarters));
    const float2 turned = quadrant & 1 ? make_float2(-sine, cosine) : make_float2(cosine, sine);
    return quadrant & 2 ? make_float2(-turned.x, -turned.y) : turned;
}
