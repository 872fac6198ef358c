/* The least, greatest, sum and sum of squares of some numbers, with AVX2 where there is any. */
#include <math.h>
#include <stddef.h>

typedef struct { double low, high, total, squares; } Moments;

static inline Moments merged(Moments a, Moments b) {
    Moments both = {a.low < b.low ? a.low : b.low, a.high > b.high ? a.high : b.high,
                    a.total + b.total, a.squares + b.squares};
    return both;
}

static Moments plain_moments(const void *values, int wide, size_t start, size_t end) {
    Moments all = {INFINITY, -INFINITY, 0, 0};
    for (size_t at = start; at < end; at++) {
        double value = wide ? ((const double *)values)[at] : ((const float *)values)[at];
        Moments one = {value, value, value, value * value};
        all = merged(all, one);
    }
    return all;
}

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>

__attribute__((target("avx2"))) static Moments avx2_moments(const void *values, int wide, size_t size) {
    enum { CHAINS = 3, STRIDE = 4 * CHAINS }; /* Independent sums hide the adder's latency. */
    __m256d low[CHAINS], high[CHAINS], total[CHAINS], squares[CHAINS];
    for (int chain = 0; chain < CHAINS; chain++) {
        low[chain] = _mm256_set1_pd(INFINITY), high[chain] = _mm256_set1_pd(-INFINITY);
        total[chain] = squares[chain] = _mm256_setzero_pd();
    }
    size_t at = 0;
    while (at + STRIDE <= size) {
#pragma GCC unroll 3
        for (int chain = 0; chain < CHAINS; chain++, at += 4) {
            __m256d four = wide ? _mm256_loadu_pd((const double *)values + at)
                                : _mm256_cvtps_pd(_mm_loadu_ps((const float *)values + at));
            low[chain] = _mm256_min_pd(low[chain], four);
            high[chain] = _mm256_max_pd(high[chain], four);
            total[chain] += four;
            squares[chain] += four * four;
        }
    }
    Moments all = plain_moments(values, wide, at, size);
    for (int chain = 0; chain < CHAINS; chain++)
        for (int lane = 0; lane < 4; lane++) {
            Moments one = {low[chain][lane], high[chain][lane], total[chain][lane], squares[chain][lane]};
            all = merged(all, one);
        }
    return all;
}
#endif

/* `values` are doubles if `wide`, and otherwise floats. */
static inline Moments moments(const void *values, int wide, size_t size) {
#if defined(__x86_64__) && defined(__GNUC__)
    if (__builtin_cpu_supports("avx2")) return avx2_moments(values, wide, size);
#endif
    return plain_moments(values, wide, 0, size);
}
