// What experts.cu hands to a grouped GEMM.

// Some consecutive entries of the sorted slots, all of one of this rank's experts. One with no slots has no work.
struct alignas(16) Tile {
    u32 expert, first, count;
};
