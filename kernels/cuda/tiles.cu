// Writes the trailers of KV tiles, checks them, and moves whole tiles. Defined by the host: ROW_BYTES, SCALE_BYTES,
// KV_HEADS, PAGE_TOKENS and TILE_BYTES.
//
// A tile is K[PAGE_TOKENS][ROW_BYTES], V likewise, scales[PAGE_TOKENS][SCALE_BYTES], zeros, and the trailer. A warp takes a
// tile, and lane i every 32nd unit of 16 bytes. A CRC is linear, so each lane sums its own words, each moved by its distance
// from the end, and the sums add up.

constexpr int THREADS = 512, WARPS = THREADS / 32;
constexpr int UNITS = TILE_BYTES / 16, ROUNDS = (UNITS + 31) / 32;
// A lane has this many loads in flight: up to six, and no more than it takes to make the batches equal.
constexpr int BATCHES = (ROUNDS + 5) / 6, AHEAD = (ROUNDS + BATCHES - 1) / BATCHES;
// Zeros in front change no sum, so the last unit can be made to fall to the last lane of the last round.
constexpr int LEAD = 32 * AHEAD * BATCHES - UNITS;

// Polynomials modulo CRC32C's, with x^0 in the top bit. See crc.rs.
struct CrcTables {
    uint4 to_end[16][4][8];  // two bits in each place of a word, times x^(128 * (31 - lane)) for each lane
    u32 skip_round[256][4];  // a byte in each place, times x^4096
    u32 skip_word[8][16];    // four bits in each place, times x^32
    u32 of_zeros;            // the checksum of a tile of zeros
};

// The word `index` strides from `address` in shared memory. Left to the compiler, this takes twice the instructions.
template <int STRIDE>
INLINE u32 look_up(u32 address, u32 index) {
    u32 word;
    asm("mad.lo.u32 %0, %1, %2, %3;" : "=r"(address) : "r"(index), "n"(STRIDE), "r"(address));
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address));
    return word;
}

// One thread's view of the tables in shared memory. No lookup has a bank conflict.
class Crc {
    struct Shared {
        // Banks 8p to 8p + 7 each hold the table for place p. The warp's quarters take a word's bytes in different
        // orders, so that every lane is in a bank of its own.
        uint4 skip_round[256 * 8];
        // Each lane's tables are in its own bank.
        uint4 to_end[16 * 4 * 8];
        // Each of these tables is narrower than the banks.
        u32 skip_word[8][16];
    };

    const Shared* shared;
    u32 banks[4], byte_selectors[4], of_zeros;

    INLINE u32 skip_round(u32 word) const {
        u32 sum = 0;
        UNROLL for (int i = 0; i < 4; i++) sum ^= look_up<128>(banks[i], __byte_perm(word, 0, byte_selectors[i]));
        return sum;
    }

    INLINE u32 skip_word(u32 word) const {
        u32 sum = 0;
        UNROLL for (int i = 0; i < 8; i++) sum ^= shared->skip_word[i][word >> 4 * i & 15];
        return sum;
    }

    INLINE u32 to_end(u32 word) const {
        u32 sum = 0;
        const u32 own = banks[0] + sizeof(Shared::skip_round);
        UNROLL for (int i = 0; i < 16; i++) sum ^= look_up<128>(own + 512 * i, word >> 2 * i & 3);
        return sum;
    }

public:
    // Every thread of the block must make one.
    INLINE explicit Crc(const CrcTables* __restrict__ tables) {
        static_assert(THREADS == 16 * 4 * 8);
        __shared__ Shared own;
        const u32 thread = threadIdx.x;
        UNROLL for (int i = 0; i < 256 * 8 / THREADS; i++) {
            const u32 at = THREADS * i + thread, entry = tables->skip_round[at / 8][at % 8 / 2];
            own.skip_round[at] = make_uint4(entry, entry, entry, entry);
        }
        own.to_end[thread] = tables->to_end[thread / 32][thread / 8 % 4][thread % 8];
        if (thread < 8 * 16) own.skip_word[thread / 16][thread % 16] = tables->skip_word[thread / 16][thread % 16];
        UNROLL for (int i = 0; i < 4; i++) {
            const u32 bank = (thread + 8 * i) % 32;
            banks[i] = u32(__cvta_generic_to_shared(own.skip_round)) + 4 * bank;
            byte_selectors[i] = 0x4440 + bank / 8;
        }
        shared = &own;
        of_zeros = tables->of_zeros;
        __syncthreads();
    }

    // A lane's four sums over the units that `load` gives. `use` is shown each of them, in order.
    template <typename Load, typename Use>
    INLINE uint4 sum(Load load, Use use) const {
        uint4 sums = {};
        int first = int(threadIdx.x % 32) - LEAD;
        _Pragma("unroll 1") for (int batch = 0; batch < BATCHES; batch++, first += 32 * AHEAD) {
            const auto is_real = [&](int i) { return 32 * i >= LEAD || first + 32 * i >= 0; };
            uint4 units[AHEAD];
            UNROLL for (int i = 0; i < AHEAD; i++) units[i] = is_real(i) ? load(first + 32 * i) : uint4{};
            UNROLL for (int i = 0; i < AHEAD; i++) {
                if (is_real(i)) use(first + 32 * i, units[i]);
                sums = make_uint4(skip_round(sums.x) ^ units[i].x, skip_round(sums.y) ^ units[i].y,
                                  skip_round(sums.z) ^ units[i].z, skip_round(sums.w) ^ units[i].w);
            }
        }
        return sums;
    }

    // Gives every lane the XOR of the tile's last word and the CRC32C of all before it.
    INLINE u32 finish(uint4 sums) const {
        const u32 sum = skip_word(skip_word(skip_word(sums.x) ^ sums.y) ^ sums.z) ^ sums.w;
        return __reduce_xor_sync(ALL_LANES, to_end(sum)) ^ of_zeros;
    }
};

// A lane's last unit of a tile, with zeros wherever that is not the label.
INLINE uint4 label_unit(uint4 tag, u32 layer, u32 head) {
    const u32 lane = threadIdx.x % 32;
    return lane == 30 ? make_uint4(0, tag.x, tag.y, tag.z) : lane == 31 ? make_uint4(tag.w, layer, head, 0) : uint4{};
}

struct alignas(16) TrailerWrite {
    uint4 tag;
    u32 page[MAX_GROUPS];
    u32 rows, unused[3];
};

// Finishes the tiles of layers[first_layer] and of the `layer_count - 1` after it: zeros for unused rows, and trailers.
KERNEL __launch_bounds__(THREADS, 2) write_trailers(const Plan* __restrict__ plan, u32 section, u32 group,
                                           u32 least_rows,
                                           const CrcTables* __restrict__ tables, const u32* __restrict__ layers,
                                           u32 first_layer, u32 layer_count, u32 first_head, char* arena,
                                           u32 page_bytes) {
    constexpr int ROW = ROW_BYTES / 16, HALF = PAGE_TOKENS * ROW;
    const Crc crc(tables);
    const Section trailer_writes = plan->sections[section];
    const u32 lane = threadIdx.x % 32, jobs = trailer_writes.count * layer_count * KV_HEADS;
    for (u32 job = blockIdx.x * WARPS + threadIdx.x / 32; job < jobs; job += gridDim.x * WARPS) {
        const TrailerWrite& page = plan->at<TrailerWrite>(trailer_writes.at)[job / KV_HEADS / layer_count];
        // The scratch page stands for one that has left the window.
        if (page.page[group] == 0) continue;
        const u32 layer = first_layer + job / KV_HEADS % layer_count, head = job % KV_HEADS;
        const u32 used = max(page.rows, least_rows) * ROW;
        uint4* tile = reinterpret_cast<uint4*>(arena + u64(page.page[group]) * page_bytes) +
                      (layer * KV_HEADS + head) * UNITS;
        // The scales need not end with a unit, so the rest of their last is cleared first.
        const u32 scale_bytes = page.rows * SCALE_BYTES, scale_units = (scale_bytes + 15) / 16;
        if (SCALE_BYTES > 0) {
            if (scale_bytes + lane < 16 * scale_units) reinterpret_cast<char*>(tile + 2 * HALF)[scale_bytes + lane] = 0;
            __syncwarp();
        }
        const auto is_kept = [&](int at) { return u32(at) < used || u32(at - HALF) < used || u32(at - 2 * HALF) < scale_units; };
        const auto clear = [&](int at, uint4) {
            if (!is_kept(at)) tile[at] = uint4{};
        };
        const uint4 sums = crc.sum([&](int at) { return is_kept(at) ? tile[at] : uint4{}; }, clear);

        uint4 last = label_unit(page.tag, layers[layer], first_head + head);
        const u32 checksum = crc.finish(make_uint4(sums.x ^ last.x, sums.y ^ last.y, sums.z ^ last.z, sums.w ^ last.w));
        if (lane == 31) last.w = checksum;
        if (lane >= 30) tile[UNITS - 32 + int(lane)] = last;
    }
}

// Neighbouring tiles of one page, and the tag that they should have.
struct alignas(16) Check {
    uint4 tag;
    uint4* tiles;
    const uint4* source;  // where a pull finds them
    u32 first, count;     // among the page's tiles
};

// Lowers a verdict, which starts as NONE, to twice the place of a bad tile in its page, plus one if its checksum holds.
template <bool PULLS>
INLINE void check_tiles(const Check* __restrict__ checks, u32 check_count, u32 most_tiles,
                        const CrcTables* __restrict__ tables, const u32* __restrict__ layers, u32 first_head,
                        u32* verdicts) {
    const Crc crc(tables);
    const u32 lane = threadIdx.x % 32;
    for (u32 job = blockIdx.x * WARPS + threadIdx.x / 32; job < check_count * most_tiles; job += gridDim.x * WARPS) {
        const u32 index = job / most_tiles, number = job % most_tiles;
        const Check& check = checks[index];
        uint4* tile = check.tiles + number * UNITS;
        const uint4* source = PULLS ? check.source + number * UNITS : tile;
        if (number >= check.count) continue;
        // What is checked is what is stored, however the source changes meanwhile.
        uint4 last = {};
        const auto keep = [&](int at, uint4 unit) {
            if (PULLS) __stcs(tile + at, unit);
            last = unit;
        };
        const bool is_whole = crc.finish(crc.sum([&](int at) { return __ldcs(source + at); }, keep)) == 0;

        const u32 place = check.first + number;
        const uint4 label = label_unit(check.tag, layers[place / KV_HEADS], first_head + place % KV_HEADS);
        const bool is_labelled =
            last.y == label.y && last.z == label.z && (lane == 30 ? last.w == label.w : last.x == label.x);
        if (lane >= 30 && !(is_whole && is_labelled)) atomicMin(verdicts + index, 2 * place + is_whole);
    }
}

KERNEL __launch_bounds__(THREADS, 2) check(const Check* checks, u32 check_count, u32 most_tiles,
                                           const CrcTables* tables, const u32* layers, u32 first_head, u32* verdicts) {
    check_tiles<false>(checks, check_count, most_tiles, tables, layers, first_head, verdicts);
}

// Copies the tiles from their sources as it checks them.
KERNEL __launch_bounds__(THREADS, 2) pull(const Check* checks, u32 check_count, u32 most_tiles,
                                          const CrcTables* tables, const u32* layers, u32 first_head, u32* verdicts) {
    check_tiles<true>(checks, check_count, most_tiles, tables, layers, first_head, verdicts);
}

// Bytes that are contiguous both in an arena and in a staging buffer. All three are multiples of 16.
struct alignas(16) Piece {
    u64 in_arena;
    u32 in_staging, bytes;
};

// A block moves one piece.
KERNEL __launch_bounds__(THREADS) move_pieces(const Piece* pieces, char* arena, char* staging, u32 to_arena) {
    const Piece piece = pieces[blockIdx.x];
    uint4* in_arena = reinterpret_cast<uint4*>(arena + piece.in_arena);
    uint4* in_staging = reinterpret_cast<uint4*>(staging + piece.in_staging);
    const uint4* __restrict__ from = to_arena ? in_staging : in_arena;
    uint4* __restrict__ to = to_arena ? in_arena : in_staging;
    for (u32 at = threadIdx.x; at < piece.bytes / 16; at += THREADS) to[at] = from[at];
}
