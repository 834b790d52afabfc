// Everything that writes or moves pages. Defined by the host: HEAD_DIM, HEADS, KV_HEADS, PAGE_TOKENS and TILE_BYTES.
//
// The heads are those of one rank. A tile is K[PAGE_TOKENS][HEAD_DIM], V likewise, and the trailer.

constexpr int THREADS = 256;
constexpr int PAIRS = HEAD_DIM / 2;
constexpr float LARGEST_BF16 = 3.38953139e38f;

// A job is eight pairs of one head.
constexpr int UNITS = PAIRS / 8;

// A block rotates one row's Q in place, and puts its rotated K and its V in its page. First it adds `bias`, and norms
// each head of Q and K, unless those pointers are null.
KERNEL __launch_bounds__(THREADS) rope_and_store(const Plan* __restrict__ plan, u32 group,
                                                 const float* __restrict__ frequencies, bf16* __restrict__ qkv,
                                                 const Eight* __restrict__ bias, const Eight* __restrict__ query_norm,
                                                 const Eight* __restrict__ key_norm, float epsilon,
                                                 char* __restrict__ layer, u32 page_bytes) {
    __shared__ Eight cosines[UNITS], sines[UNITS];
    __shared__ float squares[(HEADS + KV_HEADS) * UNITS];
    qkv += u64(blockIdx.x) * (HEADS + 2 * KV_HEADS) * HEAD_DIM;
    const auto load = [&](u32 head, u32 unit) {
        Eight x = load_eight(qkv + head * HEAD_DIM + 8 * unit);
        if (bias) {
            const Eight change = bias[head * 2 * UNITS + unit];
            UNROLL for (int i = 0; i < 8; i++) x.v[i] += change.v[i];
        }
        return x;
    };
    for (u32 job = threadIdx.x; query_norm && job < (HEADS + KV_HEADS) * UNITS; job += THREADS) {
        const u32 head = job / UNITS, unit = job % UNITS;
        squares[job] = add_squares(add_squares(0.0f, load(head, unit)), load(head, UNITS + unit));
    }
    const Row& row = plan->row(blockIdx.x);
    if (threadIdx.x < PAIRS) {
        // The angle is an f32 product, as models are trained with. Whole turns come off in f64, which keeps it exact.
        const double turns = double(float(row.position) * frequencies[threadIdx.x]) * 0.15915494309189535;
        const u32 unit = threadIdx.x / 8, i = threadIdx.x % 8;
        sincospif(2.0f * float(turns - rint(turns)), &sines[unit].v[i], &cosines[unit].v[i]);
    }
    char* slot = layer + u64(row.page[group]) * page_bytes + row.position % PAGE_TOKENS * HEAD_DIM * 2;
    __syncthreads();

    for (u32 job = threadIdx.x; job < (HEADS + 2 * KV_HEADS) * UNITS; job += THREADS) {
        const u32 head = job / UNITS, unit = job % UNITS;
        bf16* to = qkv + head * HEAD_DIM;
        Eight x = load(head, unit), y = load(head, UNITS + unit);
        if (head < HEADS + KV_HEADS) {
            if (query_norm) {
                float sum = 0.0f;
                UNROLL for (int i = 0; i < UNITS; i++) sum += squares[head * UNITS + i];
                const float scale = rsqrtf(sum / HEAD_DIM + epsilon);
                const Eight* weight = head < HEADS ? query_norm : key_norm;
                x = weighted(x, scale, weight[unit]);
                y = weighted(y, scale, weight[UNITS + unit]);
            }
            const Eight cosine = cosines[unit], sine = sines[unit];
            UNROLL for (int i = 0; i < 8; i++) {
                const float first = x.v[i], second = y.v[i];
                x.v[i] = fmaf(first, cosine.v[i], -second * sine.v[i]);
                y.v[i] = fmaf(second, cosine.v[i], first * sine.v[i]);
            }
        }
        if (head >= HEADS) {
            // The cache holds only finite values, so that a weight of zero hides one from an earlier query.
            UNROLL for (int i = 0; i < 8; i++) {
                x.v[i] = fminf(fmaxf(x.v[i], -LARGEST_BF16), LARGEST_BF16);
                y.v[i] = fminf(fmaxf(y.v[i], -LARGEST_BF16), LARGEST_BF16);
            }
            const u32 kv = head - HEADS;
            to = reinterpret_cast<bf16*>(slot + kv % KV_HEADS * TILE_BYTES) + kv / KV_HEADS * PAGE_TOKENS * HEAD_DIM;
        }
        store_eight(to + 8 * unit, x);
        store_eight(to + PAIRS + 8 * unit, y);
    }
}

struct alignas(16) Stamp {
    u32 tag[4];
    u32 page[2];
    u32 rows, unused;
};

// Polynomials modulo CRC32C's, with x^0 in the top bit. See crc.rs.
struct CrcTables {
    u32 skip_warp[4][256];  // each byte of a word, times x^1024
    u32 to_end[32];         // x^(32 * (32 - lane))
};

INLINE u32 crc_multiply(u32 a, u32 b) {
    u32 product = 0;
    UNROLL for (int bit = 31; bit >= 0; bit--) {
        if (a >> bit & 1) product ^= b;
        b = b >> 1 ^ (b & 1 ? 0x82f63b78u : 0);
    }
    return product;
}

// A warp finishes one tile of layers[first_layer] or of the `layer_count - 1` after it. Lane i takes every 32nd word.
// A CRC is linear, so each lane sums its own words, each moved by its distance from the end, and those sums add up.
KERNEL __launch_bounds__(THREADS) stamp(const Plan* __restrict__ plan, u32 section, u32 group,
                                        const CrcTables* __restrict__ tables, const u32* __restrict__ layers,
                                        u32 first_layer, u32 layer_count, u32 first_head, char* arena, u32 page_bytes) {
    constexpr int WORDS = TILE_BYTES / 4 - 1, LABEL = WORDS - 6, HALF = PAGE_TOKENS * PAIRS;
    // Zeros in front change no sum, so the last word can be made to fall to the last lane of the last round.
    constexpr int AHEAD = 8, LEAD = (32 * AHEAD - WORDS % (32 * AHEAD)) % (32 * AHEAD);
    __shared__ u32 skip[4][256];
    UNROLL for (int byte = 0; byte < 4; byte++) skip[byte][threadIdx.x] = tables->skip_warp[byte][threadIdx.x];
    __syncthreads();

    const Section stamps = plan->sections[section];
    const u32 lane = threadIdx.x % 32, job = blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
    if (job >= stamps.count * layer_count * KV_HEADS) return;
    const Stamp& page = plan->at<Stamp>(stamps.at)[job / KV_HEADS / layer_count];
    // The scratch page stands for one that has left the window.
    if (page.page[group] == 0) return;
    const u32 layer = first_layer + job / KV_HEADS % layer_count, head = job % KV_HEADS;
    arena += u64(page.page[group]) * page_bytes;
    u32* tile = reinterpret_cast<u32*>(arena + (layer * KV_HEADS + head) * TILE_BYTES);
    const u32 used = page.rows * PAIRS;
    const auto is_kept = [&](int at) { return u32(at) < used || u32(at - HALF) < used; };

    u32 crc = 0;
    for (int first = int(lane) - LEAD; first < WORDS; first += 32 * AHEAD) {
        u32 words[AHEAD];
        UNROLL for (int i = 0; i < AHEAD; i++) words[i] = is_kept(first + 32 * i) ? tile[first + 32 * i] : 0;
        UNROLL for (int i = 0; i < AHEAD; i++) {
            const int at = first + 32 * i;
            u32 word = words[i];
            if (at >= LABEL) {
                word = at < LABEL + 4 ? page.tag[at - LABEL] : at == LABEL + 4 ? layers[layer] : first_head + head;
            }
            if (at >= 0 && !is_kept(at)) tile[at] = word;
            crc = skip[0][crc & 255] ^ skip[1][crc >> 8 & 255] ^ skip[2][crc >> 16 & 255] ^ skip[3][crc >> 24];
            crc ^= at == 0 ? ~word : word;
        }
    }
    crc = crc_multiply(crc, tables->to_end[lane]);
    UNROLL for (int step = 16; step > 0; step /= 2) crc ^= __shfl_xor_sync(ALL_LANES, crc, step);
    if (lane == 0) tile[WORDS] = ~crc;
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
