/* One pass that counts numbers by slot, and finds their least, greatest, sum and sum of squares.
   The counting keeps the integer units busy and the sums the vector units, so each hides the other.
   `values` are doubles if `wide`, and otherwise floats. Without `tallies`, nothing is counted. */
#include <math.h>
#include <stddef.h>
#include <stdint.h>

enum {
    LANES = 8, /* Separate tallies, so that equal neighbours do not wait for each other. */
    SLOTS = 1576, /* The default edges need 1,551. */
    CELL_BITS_32 = 19, /* A cell is the numbers that share a sign, an exponent and four more bits. */
    CELL_BITS_64 = 48,
};

typedef uint32_t Lane[SLOTS];
typedef struct { double low, high, total, squares; } Moments;

static inline Moments merged(Moments a, Moments b) {
    Moments both = {a.low < b.low ? a.low : b.low, a.high > b.high ? a.high : b.high,
                    a.total + b.total, a.squares + b.squares};
    return both;
}

static inline size_t slot(const void *values, int wide, size_t at, const void *offsets) {
    if (wide) {
        uint64_t bits = ((const uint64_t *)values)[at];
        return (bits + ((const uint64_t *)offsets)[bits >> CELL_BITS_64]) >> CELL_BITS_64;
    }
    uint32_t bits = ((const uint32_t *)values)[at];
    return (bits + ((const uint32_t *)offsets)[bits >> CELL_BITS_32]) >> CELL_BITS_32;
}

static Moments plain_tally(
    const void *values, int wide, size_t start, size_t end, const void *offsets, Lane *tallies
) {
    Moments all = {INFINITY, -INFINITY, 0, 0};
    for (size_t at = start; at < end; at++) {
        double value = wide ? ((const double *)values)[at] : ((const float *)values)[at];
        Moments one = {value, value, value, value * value};
        all = merged(all, one);
        if (tallies) tallies[at % LANES][slot(values, wide, at, offsets)]++;
    }
    return all;
}

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2"), always_inline)) static inline

typedef struct { __m256d low, high, total, squares; } Chain;

AVX2 Chain with_four(
    Chain chain, const void *values, int wide, size_t at, const void *offsets, Lane *tallies, int lane
) {
    __m256d four = wide ? _mm256_loadu_pd((const double *)values + at)
                        : _mm256_cvtps_pd(_mm_loadu_ps((const float *)values + at));
    if (tallies) {
        tallies[lane][slot(values, wide, at, offsets)]++;
        tallies[lane + 1][slot(values, wide, at + 1, offsets)]++;
        tallies[lane + 2][slot(values, wide, at + 2, offsets)]++;
        tallies[lane + 3][slot(values, wide, at + 3, offsets)]++;
    }
    Chain next = {_mm256_min_pd(chain.low, four), _mm256_max_pd(chain.high, four),
                  chain.total + four, chain.squares + four * four};
    return next;
}

AVX2 Moments with_chain(Moments all, Chain chain) {
    for (int lane = 0; lane < 4; lane++) {
        Moments one = {chain.low[lane], chain.high[lane], chain.total[lane], chain.squares[lane]};
        all = merged(all, one);
    }
    return all;
}

AVX2 Moments avx2_loop(
    const void *values, int wide, size_t size, const void *offsets, Lane *tallies
) {
    /* Independent sums hide the adder's latency. As an array, GCC would keep them in memory. */
    Chain a = {_mm256_set1_pd(INFINITY), _mm256_set1_pd(-INFINITY)}, b = a, c = a;
    size_t at = 0;
    for (; at + 12 <= size; at += 12) {
        a = with_four(a, values, wide, at, offsets, tallies, 0);
        b = with_four(b, values, wide, at + 4, offsets, tallies, 4);
        c = with_four(c, values, wide, at + 8, offsets, tallies, 0);
    }
    Moments rest = plain_tally(values, wide, at, size, offsets, tallies);
    return with_chain(with_chain(with_chain(rest, a), b), c);
}

__attribute__((target("avx2"))) static Moments avx2_tally(
    const void *values, int wide, size_t size, const void *offsets, Lane *tallies
) { /* Each case gets a loop of its own. */
    if (!tallies) return wide ? avx2_loop(values, 1, size, 0, 0) : avx2_loop(values, 0, size, 0, 0);
    if (wide) return avx2_loop(values, 1, size, offsets, tallies);
    return avx2_loop(values, 0, size, offsets, tallies);
}
#endif

static Moments tally(const void *values, int wide, size_t size, const void *offsets, Lane *tallies) {
#if defined(__x86_64__) && defined(__GNUC__)
    if (__builtin_cpu_supports("avx2")) return avx2_tally(values, wide, size, offsets, tallies);
#endif
    return plain_tally(values, wide, 0, size, offsets, tallies);
}
