// The gated delta rule. Defined by the host: KEY_DIM, VALUE_DIM, PAGE_TOKENS, BODY_BYTES and TILE_BYTES.
//
// A block takes one chunk through one value head, token by token, with the whole state in its registers. Prefill and
// decode take the same steps, and the state is never rounded, so neither the batch nor the chunking changes a bit.
//
// A tile is the matrix as float4[OWN_ROWS][THREADS], the history as float[HISTORY][CHANNELS], zeros, and the trailer.

// A thread has four columns. Eight neighbouring lanes share out their rows, four at a time.
constexpr int ROW_LANES = 8, THREADS = ROW_LANES * VALUE_DIM / 4, WARPS = THREADS / 32;
constexpr int OWN_ROWS = KEY_DIM / ROW_LANES;
constexpr int HISTORY = 3, CHANNELS = 2 * KEY_DIM + VALUE_DIM;
// The warps prepare this many tokens side by side before they pass through the state.
constexpr int BLOCK_TOKENS = 16;
constexpr float L2_EPSILON = 1e-6f;

// Some columns of a buffer.
struct Input {
    const bf16* first;
    u64 pitch;

    INLINE float at(u32 row, u32 column) const { return low_half(first[row * pitch + column]); }
};

struct Arguments {
    const Plan* plan;
    Input qkv, betas, decays, gates;
    const float4* convolution;
    const float *decay_biases, *log_rates, *norm;
    bf16* output;
    char* layer;
    u32 section, group, page_bytes, key_heads, heads_per_key, skipped_heads;
    u32 is_per_channel, is_silu_gate;
    float lower_bound;  // 0 if there is none
    float epsilon;
};

// Padding rows are in no chunk, so they touch no state.
struct alignas(16) Chunk {
    u32 first_row, rows;
    u32 source;  // the page of the state before its first token, or NONE
    u32 kept_rows;  // those before its draft
};

struct alignas(16) Token {
    float query[KEY_DIM], key[KEY_DIM], decays[KEY_DIM], value[VALUE_DIM], output[VALUE_DIM];
    float beta;
};

// softplus(x) * log2(e). The logarithm of 1 + y is the series of 2 * atanh(y / (2 + y)).
INLINE float softplus_in_bits(float x) {
    x *= LOG2_E;
    const float power = fast_exp2(fminf(x, -x)), ratio = __fdividef(power, 2.0f + power);
    float series = 1.0f / 13;
    UNROLL for (int odd = 11; odd > 0; odd -= 2) series = fmaf(series, ratio * ratio, 1.0f / odd);
    return fmaf(ratio * series, 2.0f * LOG2_E, fmaxf(x, 0.0f));
}

// The sum over each run of LANES lanes.
template <int LANES>
INLINE float sum_of_lanes(float x) {
    UNROLL for (int step = LANES / 2; step > 0; step /= 2) x += __shfl_xor_sync(ALL_LANES, x, step);
    return x;
}

// Four of a token's factors for rows of the state, for this thread's rows from `own_row` on.
INLINE void load_rows(float (&to)[4], const float* factors, int own_row) {
    const float4 x = reinterpret_cast<const float4*>(factors)[own_row / 4 * ROW_LANES + threadIdx.x % ROW_LANES];
    to[0] = x.x, to[1] = x.y, to[2] = x.z, to[3] = x.w;
}

// Takes one token into the state, and writes its output.
INLINE void advance(float (&state)[OWN_ROWS][4], Token& token) {
    const u32 column = threadIdx.x / ROW_LANES * 4;
    float sums[4] = {}, changes[4], keys[4], others[4];
    UNROLL for (int row = 0; row < OWN_ROWS; row += 4) {
        load_rows(keys, token.key, row);
        load_rows(others, token.decays, row);
        UNROLL for (int i = 0; i < 16; i++) {
            float& x = state[row + i / 4][i % 4];
            x *= others[i / 4];
            sums[i % 4] = fmaf(keys[i / 4], x, sums[i % 4]);
        }
    }
    UNROLL for (int i = 0; i < 4; i++) {
        changes[i] = (token.value[column + i] - sum_of_lanes<ROW_LANES>(sums[i])) * token.beta;
        sums[i] = 0.0f;
    }
    UNROLL for (int row = 0; row < OWN_ROWS; row += 4) {
        load_rows(keys, token.key, row);
        load_rows(others, token.query, row);
        UNROLL for (int i = 0; i < 16; i++) {
            float& x = state[row + i / 4][i % 4];
            x = fmaf(keys[i / 4], changes[i % 4], x);
            sums[i % 4] = fmaf(others[i / 4], x, sums[i % 4]);
        }
    }
    UNROLL for (int i = 0; i < 4; i++) sums[i] = sum_of_lanes<ROW_LANES>(sums[i]);
    if (threadIdx.x % ROW_LANES == 0) {
        *reinterpret_cast<float4*>(token.output + column) = make_float4(sums[0], sums[1], sums[2], sums[3]);
    }
}

// One chunk in the head blockIdx.x. A channel is one of the head's values of Q, K and V, in that order.
struct Task {
    const Arguments& arguments;
    const Chunk chunk;
    const float* history;
    u32 key_head;

    INLINE float4* tile(u32 page) const {
        return reinterpret_cast<float4*>(arguments.layer + u64(page) * arguments.page_bytes + blockIdx.x * TILE_BYTES);
    }

    INLINE u32 column(u32 channel) const {
        const u32 keys = arguments.key_heads * KEY_DIM;
        if (channel >= 2 * KEY_DIM) return 2 * keys + blockIdx.x * VALUE_DIM + channel - 2 * KEY_DIM;
        return channel / KEY_DIM * keys + key_head * KEY_DIM + channel % KEY_DIM;
    }

    // An input of the convolution. `index` counts the history's tokens and then the chunk's.
    INLINE float window(u32 index, u32 channel) const {
        if (index < HISTORY) return history[index * CHANNELS + channel];
        return arguments.qkv.at(chunk.first_row + index - HISTORY, column(channel));
    }

    INLINE float convolved(u32 index, u32 channel) const {
        const float4 weights = arguments.convolution[column(channel)];
        float sum = window(index, channel) * weights.x;
        sum = fmaf(window(index + 1, channel), weights.y, sum);
        sum = fmaf(window(index + 2, channel), weights.z, sum);
        sum = fmaf(window(index + 3, channel), weights.w, sum);
        return sum * logistic(sum);
    }

    // A warp's L2 norm of Q or K, times `factor`.
    INLINE void write_normed(float* to, u32 index, u32 first_channel, float factor) const {
        const u32 lane = threadIdx.x % 32;
        float values[KEY_DIM / 32], squares = 0.0f;
        UNROLL for (int i = 0; i < KEY_DIM / 32; i++) {
            values[i] = convolved(index, first_channel + 32 * i + lane);
            squares = fmaf(values[i], values[i], squares);
        }
        const float scale = fast_rsqrt(sum_of_lanes<32>(squares) + L2_EPSILON) * factor;
        UNROLL for (int i = 0; i < KEY_DIM / 32; i++) to[32 * i + lane] = values[i] * scale;
    }

    // A warp fills in the chunk's token `index`.
    INLINE void prepare(Token& token, u32 index) const {
        const u32 lane = threadIdx.x % 32, row = chunk.first_row + index;
        write_normed(token.query, index, 0, fast_rsqrt(KEY_DIM));
        write_normed(token.key, index, KEY_DIM, 1.0f);
        UNROLL for (int at = 0; at < VALUE_DIM; at += 32) {
            token.value[at + lane] = convolved(index, 2 * KEY_DIM + at + lane);
        }
        const float rate = fast_exp2(arguments.log_rates[blockIdx.x] * LOG2_E), bound = arguments.lower_bound;
        UNROLL for (int at = 0; at < KEY_DIM; at += 32) {
            const u32 input = arguments.is_per_channel ? blockIdx.x * KEY_DIM + at + lane : blockIdx.x;
            const float x = arguments.decays.at(row, input) + arguments.decay_biases[input];
            const float exponent = bound < 0.0f ? bound * LOG2_E * logistic(rate * x) : -rate * softplus_in_bits(x);
            token.decays[at + lane] = fast_exp2(exponent);
        }
        if (lane == 0) token.beta = logistic(arguments.betas.at(row, blockIdx.x));
    }

    // A warp norms and gates the output of the chunk's token `index`.
    INLINE void write_output(const Token& token, u32 index) const {
        const u32 lane = threadIdx.x % 32, row = chunk.first_row + index;
        float squares = 0.0f;
        UNROLL for (int at = 0; at < VALUE_DIM; at += 32) {
            squares = fmaf(token.output[at + lane], token.output[at + lane], squares);
        }
        const float scale = fast_rsqrt(sum_of_lanes<32>(squares) / VALUE_DIM + arguments.epsilon);
        UNROLL for (int at = 0; at < VALUE_DIM; at += 32) {
            const u32 own = blockIdx.x * VALUE_DIM + at + lane;
            const float x = arguments.gates.at(row, own), gate = (arguments.is_silu_gate ? x : 1.0f) * logistic(x);
            const float value = token.output[at + lane] * scale * arguments.norm[at + lane] * gate;
            arguments.output[u64(row) * gridDim.x * VALUE_DIM + own] = bf16(pack(value, 0.0f));
        }
    }

    // Fills the body of a tile, once the chunk's first `done` tokens are in the state.
    INLINE void save(const float (&state)[OWN_ROWS][4], u32 page, u32 done) const {
        float4* to = tile(page);
        UNROLL for (int row = 0; row < OWN_ROWS; row++) {
            to[row * THREADS + threadIdx.x] = make_float4(state[row][0], state[row][1], state[row][2], state[row][3]);
        }
        float* rest = reinterpret_cast<float*>(to + OWN_ROWS * THREADS);
        _Pragma("unroll 1") for (u32 at = threadIdx.x; at < BODY_BYTES / 4 - KEY_DIM * VALUE_DIM; at += THREADS) {
            rest[at] = at < HISTORY * CHANNELS ? window(done + at / CHANNELS, at % CHANNELS) : 0.0f;
        }
    }
};

// blockIdx.x is the value head, and blockIdx.y shares out the chunks.
KERNEL __launch_bounds__(THREADS) delta_rule(const Arguments arguments) {
    let_next_kernel_start();
    __shared__ Token tokens[BLOCK_TOKENS];
    __shared__ float history[HISTORY * CHANNELS];
    const Plan* plan = arguments.plan;
    const Section chunks = plan->sections[arguments.section];
    const u32 warp = threadIdx.x / 32;
    await_earlier_kernels();
    for (u32 number = blockIdx.y; number < chunks.count; number += gridDim.y) {
        const Chunk chunk = plan->at<Chunk>(chunks.at)[number];
        const Task task{arguments, chunk, history, (arguments.skipped_heads + blockIdx.x) / arguments.heads_per_key};
        const bool has_source = chunk.source != NONE;
        const float4* source = task.tile(has_source ? chunk.source : 0);
        float state[OWN_ROWS][4];
        UNROLL for (int row = 0; row < OWN_ROWS; row++) {
            const float4 x = has_source ? source[row * THREADS + threadIdx.x] : float4{};
            state[row][0] = x.x, state[row][1] = x.y, state[row][2] = x.z, state[row][3] = x.w;
        }
        for (u32 at = threadIdx.x; at < HISTORY * CHANNELS; at += THREADS) {
            history[at] = has_source ? reinterpret_cast<const float*>(source + OWN_ROWS * THREADS)[at] : 0.0f;
        }
        __syncthreads();
        for (u32 first = 0; first < chunk.rows; first += BLOCK_TOKENS) {
            const u32 count = min(chunk.rows - first, u32(BLOCK_TOKENS));
            for (u32 at = warp; at < count; at += WARPS) task.prepare(tokens[at], first + at);
            __syncthreads();
            for (u32 at = 0; at < count; at++) {
                advance(state, tokens[at]);
                const u32 done = first + at + 1;
                const Row& row = plan->row(chunk.first_row + first + at);
                const u32 page = row.page[arguments.group];
                const bool is_boundary = (row.position + 1) % PAGE_TOKENS == 0;
                const bool ends_page = done == chunk.kept_rows || (done < chunk.kept_rows && is_boundary);
                // Page 0 is the scratch page, which stands for a snapshot that is not kept.
                if (ends_page && page != 0) task.save(state, page, done);
            }
            __syncthreads();
            for (u32 at = warp; at < count; at += WARPS) task.write_output(tokens[at], first + at);
        }
    }
}
