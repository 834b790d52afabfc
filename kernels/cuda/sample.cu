// The sampler: temperature, top-k, top-p, min-p and logprobs, with the arithmetic of reference/sample.rs. Defined by
// the host: VOCAB, PITCH (floats from one row of logits to the next), MAX_TOP and RADIX_BITS.
//
// Probabilities are integers, so neither the order of atomics nor the number of threads can change a result.

constexpr int THREADS = 1 << RADIX_BITS, WARPS = THREADS / 32;
constexpr float LARGEST = 3.402823466e38f;
constexpr float FULL_WEIGHT = 1099511627776.0f;

struct alignas(16) LogitsRequest {
    u32 row;
    u32 given;         // NONE samples a token
    u32 alternatives;  // NONE asks for no logprobs
    u32 top;           // where the alternatives go among the results
    float sharpness;   // 0 is greedy
    u32 top_k;
    float top_p;
    u32 adjustment_count;
    u64 random, least_weight;
    u32 adjustments;   // in words from the plan's start
    u32 allowed;  // the same, or NONE
    u32 asked, asked_count;  // the place of the ids whose logprobs go after the alternatives
};

struct alignas(16) LogitAdjustment {
    u32 token;
    float penalty, add;
    float original;  // room for the logit while it is adjusted
};

struct alignas(8) Scored {
    u32 token;
    float logprob;
};

INLINE float clean(float logit) { return fminf(fmaxf(logit, negative_infinity()), LARGEST) + 0.0f; }

// Logits as the sampler sees them: clean, and banned unless `allowed` is null or has the token's bit.
struct Logits {
    const float* raw;
    const u32* allowed;

    // The token's bit is the lowest.
    INLINE u32 bits_from(u32 token) const { return allowed ? allowed[token / 32] >> token % 32 : ~0u; }
    INLINE float operator[](u32 token) const {
        return bits_from(token) & 1 ? clean(raw[token]) : negative_infinity();
    }
};

INLINE u64 rank(float logit, u32 token) {
    const u32 bits = __float_as_uint(logit);
    return u64(logit < 0.0f ? ~bits : bits | 0x80000000u) << 32 | ~token;
}

INLINE u32 token_of(u64 rank) { return ~u32(rank); }

INLINE u64 weight(float logit, float best, float sharpness) {
    constexpr float ROUNDER = 12582912.0f + 127.0f;
    const float x = fmaxf((logit - best) * sharpness, -127.0f);
    const float rounded = x + ROUNDER, fraction = x - (rounded - ROUNDER);
    const float coefficients[5] = {0.009671513f, 0.055507336f, 0.24022242f, 0.693147f, 1.0f};
    float power = 0.0013264725f;
    UNROLL for (int i = 0; i < 5; i++) power = fmaf(power, fraction, coefficients[i]);
    return __float2ull_rn(power * __uint_as_float(__float_as_uint(rounded) << 23) * FULL_WEIGHT);
}

// Calls visit(logit, token) for the tokens of quads `first`, `first + step` and so on, below `end`.
template <typename Visit>
INLINE void for_quads(Logits logits, u32 first, u32 end, u32 step, Visit visit) {
    constexpr int AHEAD = 4;
    for (; first < end; first += AHEAD * step) {
        float4 quads[AHEAD];
        UNROLL for (int i = 0; i < AHEAD; i++) {
            quads[i] = reinterpret_cast<const float4*>(logits.raw)[min(first + i * step, end - 1)];
        }
        UNROLL for (int i = 0; i < AHEAD; i++) {
            if (first + i * step >= end) break;
            const float four[4] = {quads[i].x, quads[i].y, quads[i].z, quads[i].w};
            const u32 bits = logits.bits_from(4 * (first + i * step));
            UNROLL for (int j = 0; j < 4; j++) {
                const u32 token = 4 * (first + i * step) + j;
                if (VOCAB % 4 == 0 || token < VOCAB) visit(bits >> j & 1 ? clean(four[j]) : negative_infinity(), token);
            }
        }
    }
}

constexpr u32 QUADS = (VOCAB + 3) / 4;

template <typename Visit>
INLINE void for_tokens(Logits logits, Visit visit) {
    for_quads(logits, threadIdx.x, QUADS, THREADS, visit);
}

// The sum of `value` over this thread and the ones before it, and over all threads.
struct Scan {
    u64 through, total;
};

INLINE Scan scan(u64 value) {
    __shared__ u64 of_warp[WARPS];
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const auto scan_warp = [&](u64 x) {
        UNROLL for (u32 step = 1; step < 32; step *= 2) {
            const u64 before = __shfl_up_sync(ALL_LANES, x, step);
            if (lane >= step) x += before;
        }
        return x;
    };
    value = scan_warp(value);
    if (lane == 31) of_warp[warp] = value;
    __syncthreads();
    const u64 own = lane < WARPS ? of_warp[lane] : 0, through = scan_warp(own);
    __syncthreads();
    return {value + __shfl_sync(ALL_LANES, through - own, warp), __shfl_sync(ALL_LANES, through, 31)};
}

// Gives every thread the value of the one thread that `has` it.
INLINE u64 broadcast(bool has, u64 value) {
    __shared__ u64 shared;
    if (has) shared = value;
    __syncthreads();
    value = shared;
    __syncthreads();
    return value;
}

INLINE u32 likeliest(Logits logits) {
    u64 best = 0;
    for_tokens(logits, [&](float logit, u32 token) { best = max(best, rank(logit, token)); });
    return token_of(block_reduce<THREADS>(best, [](u64 a, u64 b) { return max(a, b); }));
}

// Radix select: a rank such that the tokens at or above it are the fewest whose `measure`s add up to `goal(sum of all
// measures)`, not counting those that measure 0. Each round sorts the ranks that are still open into one bin for each
// thread.
template <typename Measure, typename Goal>
INLINE u64 select(Logits logits, Measure measure, Goal goal) {
    // Shared memory has no 64-bit atomic add, so a bin's sum is two words.
    __shared__ u32 low[THREADS], high[THREADS], members[THREADS];
    u64 base = 0, needed = 0;
    for (int open_bits = 64; open_bits > 0; open_bits -= RADIX_BITS) {
        const int shift = max(open_bits - RADIX_BITS, 0);
        const u32 bin = THREADS - 1 - threadIdx.x;
        low[bin] = high[bin] = members[bin] = 0;
        __syncthreads();
        for_tokens(logits, [&](float logit, u32 token) {
            const u64 digit = (rank(logit, token) - base) >> shift;
            if (digit >= 1u << (open_bits - shift)) return;
            const u64 amount = measure(logit, token);
            if (amount == 0) return;
            const u32 carry = atomicAdd(&low[digit], u32(amount)) > ~u32(amount), upper = u32(amount >> 32) + carry;
            if (upper != 0) atomicAdd(&high[digit], upper);
            atomicAdd(&members[digit], 1);
        });
        __syncthreads();
        const u64 own = u64(high[bin]) << 32 | low[bin];
        const Scan sums = scan(own);
        if (open_bits == 64) needed = goal(sums.total);
        const bool holds_last = sums.through >= needed && sums.through - own < needed;
        const bool is_settled = members[bin] == 1 || sums.through == needed;
        base += broadcast(holds_last, bin) << shift;
        needed = broadcast(holds_last, is_settled ? 0 : needed - (sums.through - own));
        if (needed == 0) break;
    }
    return base;
}

INLINE u64 select_count(Logits logits, u32 count) {
    return select(logits, [](float, u32) { return u64(1); }, [&](u64) { return u64(count); });
}

// The first token at which the running sum of `kept` weights exceeds a random threshold. Each warp sums one stretch of
// the vocabulary, and then the whole block walks the stretch that holds the threshold.
template <typename Kept>
INLINE u32 walk(Logits logits, u64 random, Kept kept) {
    constexpr u32 STRETCH = (QUADS + WARPS - 1) / WARPS;
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    u64 own = 0;
    for_quads(logits, warp * STRETCH + lane, min((warp + 1) * STRETCH, QUADS), 32,
              [&](float logit, u32 token) { own += kept(logit, token); });
    UNROLL for (int step = 16; step > 0; step /= 2) own += __shfl_xor_sync(ALL_LANES, own, step);
    if (lane != 0) own = 0;
    Scan sums = scan(own);
    u64 threshold = __umul64hi(random, sums.total);
    const auto holds_threshold = [&] { return sums.through > threshold && sums.through - own <= threshold; };
    u32 token = 4 * STRETCH * u32(broadcast(holds_threshold(), warp)) + threadIdx.x;
    threshold = broadcast(holds_threshold(), threshold - (sums.through - own));
    for (;; token += THREADS) {
        own = token < VOCAB ? kept(logits[token], token) : 0;
        sums = scan(own);
        if (sums.total > threshold) return u32(broadcast(holds_threshold(), token));
        threshold -= sums.total;
    }
}

INLINE u32 sample_token(Logits logits, const LogitsRequest& request) {
    const u32 first = likeliest(logits);
    const float best = logits[first], sharpness = request.sharpness;
    if (sharpness == 0.0f || best == negative_infinity()) return first;
    u64 least_rank = request.top_k > 0 && request.top_k < VOCAB ? select_count(logits, request.top_k) : 0;
    u64 least_weight = 0;
    const auto kept = [&](float logit, u32 token) {
        if (rank(logit, token) < least_rank) return u64(0);
        const u64 amount = weight(logit, best, sharpness);
        return amount < least_weight ? 0 : amount;
    };
    if (request.top_p < 1.0f) {
        const auto share = [&](u64 whole) {
            return min(max(__double2ull_ru(double(whole) * request.top_p), u64(1)), whole);
        };
        least_rank = max(least_rank, select(logits, kept, share));
    }
    least_weight = request.least_weight;
    return walk(logits, request.random, kept);
}

// The natural logarithm of a positive x, to about one unit in the last place: e * ln 2 + 2 * atanh((m - 1) / (m + 1)),
// where x = m * 2^e.
INLINE double logarithm(double x) {
    constexpr long long SQRT_HALF = 0x3fe6a09e667f3bcd;
    const long long bits = __double_as_longlong(x), exponent = (bits - SQRT_HALF) >> 52;
    const double m = __longlong_as_double(bits - (exponent << 52)), z = (m - 1.0) / (m + 1.0);
    double series = 0.0;
    UNROLL for (int odd = 23; odd > 1; odd -= 2) series = fma(series, z * z, 2.0 / odd);
    return fma(double(int(exponent)), 0.6931471805599453, fma(series, z * z * z, 2.0 * z));
}

INLINE void score(Logits logits, u32 token, u32 alternatives, const u32* asked, u32 asked_count, float* logprob,
                  Scored* top) {
    __shared__ u64 ranks[MAX_TOP];
    __shared__ u32 found;
    if (threadIdx.x == 0) found = 0;
    const float best = logits[likeliest(logits)];
    const u64 least_rank = alternatives > 0 ? select_count(logits, alternatives) : ~u64(0);
    u64 total = 0;
    for_tokens(logits, [&](float logit, u32 id) {
        total += weight(logit, best, LOG2_E);
        if (rank(logit, id) >= least_rank) ranks[atomicAdd(&found, 1)] = rank(logit, id);
    });
    total = block_reduce<THREADS>(total, [](u64 a, u64 b) { return a + b; });
    if (threadIdx.x >= max(max(alternatives, asked_count), 1u)) return;
    const float log_total = float(logarithm(double(total) * (1.0 / FULL_WEIGHT)));
    const auto logprob_of = [&](u32 id) { return fmaxf(logits[id] - best - log_total, -LARGEST); };
    if (threadIdx.x == 0) *logprob = logprob_of(token);
    for (u32 i = threadIdx.x; i < asked_count; i += THREADS) {
        reinterpret_cast<float*>(top + alternatives)[i] = logprob_of(asked[i]);
    }
    if (threadIdx.x < alternatives) {
        const u64 own = ranks[threadIdx.x];
        u32 place = 0;
        for (u32 other = 0; other < alternatives; other++) place += ranks[other] > own;
        top[place] = {token_of(own), logprob_of(token_of(own))};
    }
}

// A block serves logits request `first + blockIdx.x` from its row of `slab`, which it adjusts in place and then
// restores.
KERNEL __launch_bounds__(THREADS) sample_and_score(Plan* plan, u32 section, u32 first, float* slab, Scored* results) {
    static_assert(THREADS >= MAX_TOP, "a thread places one alternative");
    let_next_kernel_start();
    await_earlier_kernels();
    const Section logits_requests = plan->sections[section];
    const u32 index = first + blockIdx.x;
    if (index >= logits_requests.count) return;
    const LogitsRequest& request = plan->at<LogitsRequest>(logits_requests.at)[index];
    float* logits = slab + u64(blockIdx.x) * PITCH;

    u32 token = request.given;
    if (token == NONE) {
        LogitAdjustment* adjustments = const_cast<LogitAdjustment*>(plan->at<LogitAdjustment>(request.adjustments));
        for (u32 i = threadIdx.x; i < request.adjustment_count; i += THREADS) {
            LogitAdjustment& adjustment = adjustments[i];
            adjustment.original = logits[adjustment.token];
            const float logit = clean(adjustment.original);
            logits[adjustment.token] = (logit > 0.0f ? logit / adjustment.penalty : logit * adjustment.penalty) + adjustment.add;
        }
        __syncthreads();
        token = sample_token({logits, request.allowed == NONE ? nullptr : plan->at<u32>(request.allowed)}, request);
        __syncthreads();
        for (u32 i = threadIdx.x; i < request.adjustment_count; i += THREADS) {
            logits[adjustments[i].token] = adjustments[i].original;
        }
        __syncthreads();
    }
    if (threadIdx.x == 0) results[index] = {token, 0.0f};
    if (request.alternatives == NONE) return;
    score({logits, nullptr}, token, request.alternatives, plan->at<u32>(request.asked), request.asked_count,
          &results[index].logprob, results + request.top);
}
