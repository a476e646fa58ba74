/* The passes over one block of 1024 elements.
 *
 * A block of float32, float16 or bfloat16 takes the fast pass, in float32. If its sums show that float32 was not
 * enough (NaN, Inf, squares that overflow or vanish), or it has another type, it takes a pass in float64: a careful
 * one only if it has NaN or Inf.
 */
#include "kernel.h"
#include <math.h>
#include <stddef.h>

#if defined(__x86_64__) && defined(__GNUC__)
#define HAVE_AVX2 1
#define AVX2 __attribute__((target("avx2,fma,f16c")))
#define AVX512 __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,popcnt")))
#define INLINE static inline __attribute__((always_inline))
#include <immintrin.h>
#endif

enum { BLOCK = 1024, SIGN_OFFSETS = 256 };

typedef struct {
    double abs_sum, sum, squares, fingerprint, min, max;
    int64_t zeros, nans, infs;
} Totals;
static const Totals NOTHING = {0, 0, 0, 0, INFINITY, -INFINITY, 0, 0, 0};

/* An element's sign in the fingerprint is the product of these two. */
typedef struct {
    const float *of_element;
    double of_block;
} Signs;

enum { SIGN_COUNT = BLOCK + 8 * SIGN_OFFSETS };
static _Alignas(32) float SIGNS[SIGN_COUNT];
static float EVEN_SIGNS[SIGN_COUNT / 2], ODD_SIGNS[SIGN_COUNT / 2];
static int use_avx2, use_avx512;

static uint32_t mix(uint32_t x) {
    x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
    x = (x ^ (x >> 13)) * 0xC2B2AE35u;
    return x ^ (x >> 16);
}

/* For each 64 bytes that a pass reads. Most tensors have left the core's own caches, and the processor's prefetching
 * stops at the end of a page: far lines are called to the second cache, near ones to the first. */
static inline void read_ahead(const void *at) {
    __builtin_prefetch((const char *)at + 8192, 0, 2);
    __builtin_prefetch((const char *)at + 1024);
}

static void merge(Totals *into, const Totals *part, double sign) {
    into->abs_sum += part->abs_sum;
    into->sum += part->sum;
    into->squares += part->squares;
    into->fingerprint += sign * part->fingerprint;
    into->min = part->min < into->min ? part->min : into->min;
    into->max = part->max > into->max ? part->max : into->max;
    into->zeros += part->zeros;
    into->nans += part->nans;
    into->infs += part->infs;
}

/* ---- Portable passes ---- */

static double from_half(uint16_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double size = exponent == 31 ? (fraction ? NAN : INFINITY)
                  : exponent     ? (fraction + 1024) * 0x1p-25 * (1 << exponent)
                                 : fraction * 0x1p-24;
    return bits >> 15 ? -size : size;
}

static double from_bfloat(uint16_t bits) {
    uint32_t wide = (uint32_t)bits << 16;
    float value;
    memcpy(&value, &wide, 4);
    return value;
}

static void to_doubles(const char *data, int dtype, int n, double *out) {
#define CONVERT(code, type, expression)                                                                      \
    case code:                                                                                               \
        for (int i = 0; i < n; i++) {                                                                        \
            type x;                                                                                          \
            memcpy(&x, data + i * sizeof x, sizeof x);                                                       \
            out[i] = expression;                                                                             \
        }                                                                                                    \
        break;
    switch (dtype) {
        CONVERT(F32, float, x)
        CONVERT(F16, uint16_t, from_half(x))
        CONVERT(BF16, uint16_t, from_bfloat(x))
        CONVERT(F64, double, x)
        CONVERT(I8, int8_t, x)
        CONVERT(I16, int16_t, x)
        CONVERT(I32, int32_t, x)
        CONVERT(I64, int64_t, (double)x)
        CONVERT(U8, uint8_t, x)
        CONVERT(U16, uint16_t, x)
        CONVERT(U32, uint32_t, x)
        CONVERT(U64, uint64_t, (double)x)
        CONVERT(BOOL, uint8_t, x != 0)
    }
}

/* The sums are of x * unit. */
static Totals careful_portable(const double *x, const float *signs, int n, double unit) {
    Totals t = NOTHING;
    for (int i = 0; i < n; i++) {
        if (!isfinite(x[i])) {
            isnan(x[i]) ? t.nans++ : t.infs++;
            continue;
        }
        double scaled = x[i] * unit;
        t.abs_sum += fabs(scaled);
        t.sum += scaled;
        t.squares += scaled * scaled;
        t.fingerprint += scaled * signs[i];
        t.min = x[i] < t.min ? x[i] : t.min;
        t.max = x[i] > t.max ? x[i] : t.max;
        t.zeros += x[i] == 0;
    }
    return t;
}

/* ---- AVX2 passes ---- */
#ifdef HAVE_AVX2

AVX2 static inline __m256d widen(__m256 v) {
    return _mm256_add_pd(_mm256_cvtps_pd(_mm256_castps256_ps128(v)), _mm256_cvtps_pd(_mm256_extractf128_ps(v, 1)));
}

#define REDUCE(name, op)                                                                                     \
    AVX2 static inline double name(__m256d v) {                                                              \
        __m128d half = op(_mm256_castpd256_pd128(v), _mm256_extractf128_pd(v, 1));                           \
        return _mm_cvtsd_f64(op(half, _mm_unpackhi_pd(half, half)));                                         \
    }
REDUCE(total, _mm_add_pd)
REDUCE(lowest, _mm_min_pd)
REDUCE(highest, _mm_max_pd)
#define COUNT(v) (v[0] + v[1] + v[2] + v[3])

/* What the fast pass has summed so far, lane by lane. */
typedef struct {
    __m256d abs_sum, sum, squares, fingerprint, zeros;
    __m256 min, max;
} Lanes;

AVX2 static void clear_lanes(Lanes *lanes) {
    lanes->abs_sum = lanes->sum = lanes->squares = lanes->fingerprint = lanes->zeros = _mm256_setzero_pd();
    lanes->min = _mm256_set1_ps(INFINITY);
    lanes->max = _mm256_set1_ps(-INFINITY);
}

AVX2 static Totals sum_lanes(const Lanes *l) {
    __m128 low = _mm_min_ps(_mm256_castps256_ps128(l->min), _mm256_extractf128_ps(l->min, 1));
    __m128 high = _mm_max_ps(_mm256_castps256_ps128(l->max), _mm256_extractf128_ps(l->max, 1));
    return (Totals){total(l->abs_sum), total(l->sum), total(l->squares), total(l->fingerprint),
                    lowest(_mm256_cvtps_pd(low)), highest(_mm256_cvtps_pd(high)), (int64_t)total(l->zeros)};
}

/* Eight elements of float32, float16 or bfloat16. */
AVX2 INLINE __m256 load_floats(const char *at, int dtype) {
    if (dtype == F32) return _mm256_loadu_ps((const float *)at);
    __m128i bits = _mm_loadu_si128((const __m128i *)at);
    return dtype == F16 ? _mm256_cvtph_ps(bits) : _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16));
}

/* The sums of some hundred elements, in float32. The counts of zeros have 16 bits each. */
typedef struct {
    __m256 abs_sum, sum, squares[2], fingerprint[2], min, max;
    __m256i zeros;
} Sums;

/* Adds all but the fingerprint. Call it at most 16 times before `abs_sum` is taken: with 16 roundings, that is within
 * 16 * 2^-24 < 1e-6 for any input. */
AVX2 INLINE void add_pair(Sums *s, __m256 a, __m256 b) {
    const __m256 magnitude = _mm256_castsi256_ps(_mm256_set1_epi32(0x7FFFFFFF));
    __m256 abs_a = _mm256_and_ps(a, magnitude), abs_b = _mm256_and_ps(b, magnitude);
    s->abs_sum += abs_a + abs_b;
    s->sum += a + b;
    s->squares[0] = _mm256_fmadd_ps(a, a, s->squares[0]);
    s->squares[1] = _mm256_fmadd_ps(b, b, s->squares[1]);
    s->min = _mm256_min_ps(s->min, _mm256_min_ps(a, b));
    s->max = _mm256_max_ps(s->max, _mm256_max_ps(a, b));
    /* Packing saturates, so only a zero packs to zero. */
    __m256i packed = _mm256_packs_epi32(_mm256_castps_si256(abs_a), _mm256_castps_si256(abs_b));
    s->zeros = _mm256_sub_epi16(s->zeros, _mm256_cmpeq_epi16(packed, _mm256_setzero_si256()));
}

/* Adds nothing, and returns 0, if the sums show that float32 was not enough. */
AVX2 INLINE int add_sums(Lanes *lanes, const Sums *s, __m256d abs_sum, double sign) {
    __m256 squares = s->squares[0] + s->squares[1];
    int overflows = _mm256_movemask_ps(_mm256_cmp_ps(squares, _mm256_set1_ps(INFINITY), _CMP_NLT_UQ));
    int vanishes = !_mm256_movemask_ps(_mm256_cmp_ps(squares, _mm256_set1_ps(1e-30f), _CMP_GT_OQ));
    if (overflows || (vanishes && total(abs_sum) != 0)) return 0;
    lanes->abs_sum += abs_sum;
    lanes->squares += widen(squares);
    lanes->sum += widen(s->sum);
    lanes->fingerprint += widen(s->fingerprint[0] + s->fingerprint[1]) * sign;
    lanes->zeros += widen(_mm256_cvtepi32_ps(_mm256_madd_epi16(s->zeros, _mm256_set1_epi16(1))));
    lanes->min = s->min;
    lanes->max = s->max;
    return 1;
}

/* n is a multiple of 16. Adds nothing, and returns 0, if the block needs the careful pass. */
AVX2 INLINE int fast_pass(const char *x, int dtype, Signs signs, size_t n, Lanes *lanes) {
    const size_t item = dtype == F32 ? 4 : 2;
    Sums s = {.min = lanes->min, .max = lanes->max};
    __m256 abs_parts[BLOCK / 256]; /* in memory: the loop needs every register */
    for (size_t start = 0; start < BLOCK; start += 256) {
        s.abs_sum = _mm256_setzero_ps();
        for (size_t i = start, end = start + 256 < n ? start + 256 : n; i < end; i += 16) {
            read_ahead(x + i * item);
            __m256 a = load_floats(x + i * item, dtype), b = load_floats(x + (i + 8) * item, dtype);
            add_pair(&s, a, b);
            s.fingerprint[0] = _mm256_fmadd_ps(a, _mm256_load_ps(signs.of_element + i), s.fingerprint[0]);
            s.fingerprint[1] = _mm256_fmadd_ps(b, _mm256_load_ps(signs.of_element + i + 8), s.fingerprint[1]);
        }
        abs_parts[start / 256] = s.abs_sum;
    }
    __m256d abs_sum = (widen(abs_parts[0]) + widen(abs_parts[1])) + (widen(abs_parts[2]) + widen(abs_parts[3]));
    return add_sums(lanes, &s, abs_sum, signs.of_block);
}

AVX2 __attribute__((noinline)) static int fast_avx2(const char *x, int dtype, Signs signs, size_t n, Lanes *lanes) {
    if (dtype == F32) return fast_pass(x, F32, signs, n, lanes);
    return dtype == F16 ? fast_pass(x, F16, signs, n, lanes) : fast_pass(x, BF16, signs, n, lanes);
}

#define FOLD(op, v) op(_mm512_castps512_ps256(v), _mm512_extractf32x8_ps(v, 1))

/* `fast_pass` for a whole block of float16 or bfloat16, whose arithmetic takes longer than reading it. */
AVX512 INLINE int half_pass(const char *x, int dtype, Signs signs, Lanes *lanes) {
    /* bfloat16 is widened cheapest as its even and its odd elements. */
    const ptrdiff_t first = signs.of_element - SIGNS, step = dtype == F16 ? 32 : 16;
    const float *signs_a = dtype == F16 ? signs.of_element : EVEN_SIGNS + first / 2;
    const float *signs_b = dtype == F16 ? signs.of_element + 16 : ODD_SIGNS + first / 2;
    const __m512 zero = _mm512_setzero_ps();
    __m512 sum = zero, squares_a = zero, squares_b = zero, print_a = zero, print_b = zero;
    __m512 low = _mm512_set1_ps(INFINITY), high = -low;
    __m256d abs_sum = _mm256_setzero_pd();
    int nonzero = 0;
    for (int part = 0; part < 2; part++) {
        __m512 abs_part = zero;
        for (int i = 0; i < BLOCK / 64; i++, x += 64, signs_a += step, signs_b += step) {
            read_ahead(x);
            __m512i bits = _mm512_loadu_si512(x);
            __m512 a = dtype == F16 ? _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)x))
                                    : _mm512_castsi512_ps(_mm512_slli_epi32(bits, 16));
            __m512 b = dtype == F16 ? _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(x + 32)))
                                    : _mm512_castsi512_ps(bits & _mm512_set1_epi32((int)0xFFFF0000));
            abs_part += _mm512_abs_ps(a) + _mm512_abs_ps(b);
            sum += a + b;
            squares_a = _mm512_fmadd_ps(a, a, squares_a);
            squares_b = _mm512_fmadd_ps(b, b, squares_b);
            print_a = _mm512_fmadd_ps(a, _mm512_loadu_ps(signs_a), print_a);
            print_b = _mm512_fmadd_ps(b, _mm512_loadu_ps(signs_b), print_b);
            low = _mm512_min_ps(low, _mm512_min_ps(a, b));
            high = _mm512_max_ps(high, _mm512_max_ps(a, b));
            nonzero += __builtin_popcount(_mm512_test_epi16_mask(bits, _mm512_set1_epi16(0x7FFF)));
        }
        abs_sum += widen(_mm512_castps512_ps256(abs_part)) + widen(_mm512_extractf32x8_ps(abs_part, 1));
    }
    Sums s = {
        .sum = FOLD(_mm256_add_ps, sum),
        .squares = {FOLD(_mm256_add_ps, squares_a), FOLD(_mm256_add_ps, squares_b)},
        .fingerprint = {FOLD(_mm256_add_ps, print_a), FOLD(_mm256_add_ps, print_b)},
        .min = _mm256_min_ps(lanes->min, FOLD(_mm256_min_ps, low)),
        .max = _mm256_max_ps(lanes->max, FOLD(_mm256_max_ps, high)),
        .zeros = {BLOCK - nonzero},
    };
    return add_sums(lanes, &s, abs_sum, signs.of_block);
}

AVX512 static int half_avx512(const char *x, int dtype, Signs signs, Lanes *lanes) {
    return dtype == F16 ? half_pass(x, F16, signs, lanes) : half_pass(x, BF16, signs, lanes);
}

/* n is a multiple of 8. The squares show whether the block was finite. */
AVX2 static Totals hopeful_avx2(const double *x, const float *signs, int n) {
    const __m256d zero = _mm256_setzero_pd(), sign_bit = _mm256_set1_pd(-0.0);
    __m256d abs_sum = zero, sum = zero, squares0 = zero, squares1 = zero, print0 = zero, print1 = zero;
    __m256d low = _mm256_set1_pd(INFINITY), high = -low;
    __m256i zeros = _mm256_setzero_si256();
    for (int i = 0; i < n; i += 8) {
        read_ahead(x + i);
        __m256d a = _mm256_loadu_pd(x + i), b = _mm256_loadu_pd(x + i + 4);
        abs_sum += _mm256_andnot_pd(sign_bit, a) + _mm256_andnot_pd(sign_bit, b);
        sum += a + b;
        squares0 = _mm256_fmadd_pd(a, a, squares0);
        squares1 = _mm256_fmadd_pd(b, b, squares1);
        print0 = _mm256_fmadd_pd(a, _mm256_cvtps_pd(_mm_load_ps(signs + i)), print0);
        print1 = _mm256_fmadd_pd(b, _mm256_cvtps_pd(_mm_load_ps(signs + i + 4)), print1);
        low = _mm256_min_pd(low, _mm256_min_pd(a, b));
        high = _mm256_max_pd(high, _mm256_max_pd(a, b));
        zeros -= (__m256i)_mm256_cmp_pd(a, zero, _CMP_EQ_OQ) + (__m256i)_mm256_cmp_pd(b, zero, _CMP_EQ_OQ);
    }
    return (Totals){total(abs_sum), total(sum), total(squares0 + squares1), total(print0 + print1),
                    lowest(low), highest(high), COUNT(zeros)};
}

/* n is a multiple of 8. */
AVX2 static Totals careful_avx2(const double *x, const float *signs, int n, double unit) {
    if (unit == 1) {
        Totals hoped = hopeful_avx2(x, signs, n);
        if (isfinite(hoped.squares)) return hoped;
    }
    const __m256d zero = _mm256_setzero_pd(), sign_bit = _mm256_set1_pd(-0.0), infinity = _mm256_set1_pd(INFINITY);
    __m256d abs_sum = zero, sum = zero, squares = zero, print = zero, low = infinity, high = -infinity;
    __m256i zeros = _mm256_setzero_si256(), nans = zeros, finites = zeros;
    for (int i = 0; i < n; i += 4) {
        __m256d v = _mm256_loadu_pd(x + i);
        __m256d finite = _mm256_cmp_pd(_mm256_andnot_pd(sign_bit, v), infinity, _CMP_LT_OQ);
        __m256d scaled = _mm256_mul_pd(_mm256_and_pd(v, finite), _mm256_set1_pd(unit));
        abs_sum = _mm256_add_pd(abs_sum, _mm256_andnot_pd(sign_bit, scaled));
        sum = _mm256_add_pd(sum, scaled);
        squares = _mm256_fmadd_pd(scaled, scaled, squares);
        print = _mm256_fmadd_pd(scaled, _mm256_cvtps_pd(_mm_load_ps(signs + i)), print);
        low = _mm256_min_pd(low, _mm256_blendv_pd(infinity, v, finite));
        high = _mm256_max_pd(high, _mm256_blendv_pd(-infinity, v, finite));
        zeros = _mm256_sub_epi64(zeros, _mm256_castpd_si256(_mm256_cmp_pd(v, zero, _CMP_EQ_OQ)));
        nans = _mm256_sub_epi64(nans, _mm256_castpd_si256(_mm256_cmp_pd(v, v, _CMP_UNORD_Q)));
        finites = _mm256_sub_epi64(finites, _mm256_castpd_si256(finite));
    }
    return (Totals){total(abs_sum), total(sum), total(squares), total(print), lowest(low), highest(high),
                    COUNT(zeros), COUNT(nans), n - COUNT(finites) - COUNT(nans)};
}

/* Takes the leading multiple of 16 elements, and returns how many that is. */
AVX2 static int block_avx2(const char *data, int dtype, int n, Signs signs, double unit, Lanes *lanes, Totals *totals) {
    double doubles[BLOCK];
    if (!(n &= ~15)) return 0;
    if (dtype <= BF16) {
        int is_wide = use_avx512 && dtype != F32 && n == BLOCK;
        if (is_wide ? half_avx512(data, dtype, signs, lanes) : fast_avx2(data, dtype, signs, n, lanes)) return n;
        for (int i = 0; i < n; i += 8) {
            __m256 floats = load_floats(data + i * ITEM_BYTES[dtype], dtype);
            _mm256_storeu_pd(doubles + i, _mm256_cvtps_pd(_mm256_castps256_ps128(floats)));
            _mm256_storeu_pd(doubles + i + 4, _mm256_cvtps_pd(_mm256_extractf128_ps(floats, 1)));
        }
    } else if (dtype != F64) {
        to_doubles(data, dtype, n, doubles);
    }
    Totals part = careful_avx2(dtype == F64 ? (const double *)data : doubles, signs.of_element, n, unit);
    merge(totals, &part, signs.of_block);
    return n;
}
#endif

/* ---- Looking only for NaN and Inf ---- */

/* Without its sign, Inf is above every number as an integer, and NaN is above Inf. Compilers vectorise this. */
#define PEAK(type, infinity)                                                                                 \
    {                                                                                                        \
        type peaks[32] = {0}, peak = 0, x;                                                                   \
        const type unsigned_part = (type)-1 >> 1;                                                            \
        int64_t i = 0;                                                                                       \
        for (; i + 32 <= n; i += 32) {                                                                       \
            for (size_t at = 0; at < sizeof peaks; at += 64) read_ahead(data + i * sizeof x + at);           \
            for (int lane = 0; lane < 32; lane++) {                                                          \
                memcpy(&x, data + (i + lane) * sizeof x, sizeof x);                                          \
                x &= unsigned_part;                                                                          \
                peaks[lane] = x > peaks[lane] ? x : peaks[lane];                                             \
            }                                                                                                \
        }                                                                                                    \
        for (; i < n; i++) {                                                                                 \
            memcpy(&x, data + i * sizeof x, sizeof x);                                                       \
            x &= unsigned_part;                                                                              \
            peak = x > peak ? x : peak;                                                                      \
        }                                                                                                    \
        for (int lane = 0; lane < 32; lane++) peak = peaks[lane] > peak ? peaks[lane] : peak;                \
        return (peak >= infinity) + (peak > infinity);                                                       \
    }

static inline __attribute__((always_inline)) int worst_portable(const char *data, int dtype, int64_t n) {
    if (dtype == F32) PEAK(uint32_t, 0x7F800000u)
    if (dtype == F16) PEAK(uint16_t, 0x7C00u)
    if (dtype == BF16) PEAK(uint16_t, 0x7F80u)
    if (dtype == F64) PEAK(uint64_t, 0x7FF0000000000000u)
    return FINITE;
}

#ifdef HAVE_AVX2
AVX2 static int worst_avx2(const char *data, int dtype, int64_t n) { return worst_portable(data, dtype, n); }
#endif

static int worst_of(const char *data, int dtype, int64_t n) {
#ifdef HAVE_AVX2
    if (use_avx2) return worst_avx2(data, dtype, n);
#endif
    return worst_portable(data, dtype, n);
}
