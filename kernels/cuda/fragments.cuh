// A tensor-core product whose operands come straight from 16-byte loads, with no ldmatrix.

// Two mmas over 32 inputs, of which each lane has eight neighbours. Both sides take the inputs in the same order, so
// the order does not matter. `upper` and `lower` are of rows lane / 4 and lane / 4 + 8, and `right` of column lane / 4.
INLINE void mma_units(float (&sums)[4], uint4 upper, uint4 lower, uint4 right) {
    const u32 front[4] = {upper.x, lower.x, upper.y, lower.y}, back[4] = {upper.z, lower.z, upper.w, lower.w};
    mma(sums, front, right.x, right.y);
    mma(sums, back, right.z, right.w);
}
