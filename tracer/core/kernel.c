/* The statistics of a tensor in one pass. twin.py computes the same with NumPy, and defines them.
 *
 * The tensor is read in row-major blocks of 1024 elements. A block of float32, float16 or bfloat16 takes
 * the fast pass, in float32. If its sums show that float32 was not enough (NaN, Inf, squares that overflow
 * or vanish), or it has another type, it takes a pass in float64: a careful one only if it has NaN or Inf.
 */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GNUC__)
#define HAVE_AVX2 1
#define AVX2 __attribute__((target("avx2,fma,f16c")))
#include <immintrin.h>
#endif

enum { BLOCK = 1024, SIGN_OFFSETS = 256, MAX_AXES = 64, KEEP_GIL_BELOW = 1 << 16 };

/* In the order of DTYPES in statistics.py. */
enum { F32, F16, BF16, F64, I8, I16, I32, I64, U8, U16, U32, U64, BOOL, DTYPE_COUNT };
static const int ITEM_BYTES[DTYPE_COUNT] = {4, 2, 2, 8, 1, 2, 4, 8, 1, 2, 4, 8, 1};

typedef struct {
    double abs_sum, sum, squares, fingerprint, min, max;
    int64_t zeros, nans, infs;
} Totals;
static const Totals NOTHING = {0, 0, 0, 0, INFINITY, -INFINITY, 0, 0, 0};

typedef struct {
    const char *data;
    int dtype, axes; /* no axes: contiguous */
    int64_t numel, size[MAX_AXES], stride_bytes[MAX_AXES];
} Tensor;

/* An element's sign in the fingerprint is the product of these two. */
typedef struct {
    const float *of_element;
    double of_block;
} Signs;

static _Alignas(32) float SIGNS[BLOCK + 8 * SIGN_OFFSETS];
static int use_avx2;

static uint32_t mix(uint32_t x) {
    x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
    x = (x ^ (x >> 13)) * 0xC2B2AE35u;
    return x ^ (x >> 16);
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

/* n is a multiple of 16. Adds nothing, and returns 0, if the block needs the careful pass. */
AVX2 __attribute__((noinline)) static int fast_avx2(const float *x, Signs signs, size_t n, Lanes *lanes) {
    const __m256 zero = _mm256_setzero_ps(), magnitude = _mm256_castsi256_ps(_mm256_set1_epi32(0x7FFFFFFF));
    __m256 sum = zero, squares0 = zero, squares1 = zero, print0 = zero, print1 = zero;
    __m256 low = lanes->min, high = lanes->max;
    __m256i zeros = _mm256_setzero_si256();
    __m256 abs_parts[BLOCK / 256]; /* in memory: the loop needs every register */
    for (size_t start = 0; start < BLOCK; start += 256) {
        /* At most 16 roundings reach an element, so abs_sum is within 16 * 2^-24 < 1e-6 for any input. */
        __m256 abs_part = zero;
        for (size_t i = start, end = start + 256 < n ? start + 256 : n; i < end; i += 16) {
            __builtin_prefetch(x + i + 128);
            __m256 a = _mm256_loadu_ps(x + i), b = _mm256_loadu_ps(x + i + 8);
            __m256 abs_a = _mm256_and_ps(a, magnitude), abs_b = _mm256_and_ps(b, magnitude);
            abs_part = _mm256_add_ps(abs_part, _mm256_add_ps(abs_a, abs_b));
            sum = _mm256_add_ps(sum, _mm256_add_ps(a, b));
            squares0 = _mm256_fmadd_ps(a, a, squares0);
            squares1 = _mm256_fmadd_ps(b, b, squares1);
            print0 = _mm256_fmadd_ps(a, _mm256_load_ps(signs.of_element + i), print0);
            print1 = _mm256_fmadd_ps(b, _mm256_load_ps(signs.of_element + i + 8), print1);
            low = _mm256_min_ps(low, _mm256_min_ps(a, b));
            high = _mm256_max_ps(high, _mm256_max_ps(a, b));
            /* Packing saturates, so only a zero packs to zero. */
            __m256i packed = _mm256_packs_epi32(_mm256_castps_si256(abs_a), _mm256_castps_si256(abs_b));
            zeros = _mm256_sub_epi16(zeros, _mm256_cmpeq_epi16(packed, _mm256_setzero_si256()));
        }
        abs_parts[start / 256] = abs_part;
    }
    __m256 squares = _mm256_add_ps(squares0, squares1);
    __m256d abs_sum = (widen(abs_parts[0]) + widen(abs_parts[1])) + (widen(abs_parts[2]) + widen(abs_parts[3]));
    int overflows = _mm256_movemask_ps(_mm256_cmp_ps(squares, _mm256_set1_ps(INFINITY), _CMP_NLT_UQ));
    int vanishes = !_mm256_movemask_ps(_mm256_cmp_ps(squares, _mm256_set1_ps(1e-30f), _CMP_GT_OQ));
    if (overflows || (vanishes && total(abs_sum) != 0)) return 0;
    lanes->abs_sum += abs_sum;
    lanes->squares += widen(squares);
    lanes->sum += widen(sum);
    lanes->fingerprint += widen(_mm256_add_ps(print0, print1)) * signs.of_block;
    lanes->zeros += widen(_mm256_cvtepi32_ps(_mm256_madd_epi16(zeros, _mm256_set1_epi16(1))));
    lanes->min = low;
    lanes->max = high;
    return 1;
}

/* n is a multiple of 8. The squares show whether the block was finite. */
AVX2 static Totals hopeful_avx2(const double *x, const float *signs, int n) {
    const __m256d zero = _mm256_setzero_pd(), sign_bit = _mm256_set1_pd(-0.0);
    __m256d abs_sum = zero, sum = zero, squares0 = zero, squares1 = zero, print0 = zero, print1 = zero;
    __m256d low = _mm256_set1_pd(INFINITY), high = -low;
    __m256i zeros = _mm256_setzero_si256();
    for (int i = 0; i < n; i += 8) {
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

/* n is a positive multiple of 8. */
AVX2 static const float *to_floats_avx2(const char *data, int dtype, int n, float *out) {
    if (dtype == F32) return (const float *)data;
    int i = 0;
    do {
        __m128i bits = _mm_loadu_si128((const __m128i *)(data + 2 * i));
        __m256i shifted = _mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16);
        _mm256_storeu_ps(out + i, dtype == F16 ? _mm256_cvtph_ps(bits) : _mm256_castsi256_ps(shifted));
    } while ((i += 8) < n);
    return out;
}

/* Takes the leading multiple of 16 elements, and returns how many that is. */
AVX2 static int block_avx2(const char *data, int dtype, int n, Signs signs, double unit, Lanes *lanes, Totals *totals) {
    float floats[BLOCK];
    double doubles[BLOCK];
    if (!(n &= ~15)) return 0;
    if (dtype <= BF16) {
        const float *x = to_floats_avx2(data, dtype, n, floats);
        if (fast_avx2(x, signs, n, lanes)) return n;
        for (int i = 0; i < n; i += 4) _mm256_storeu_pd(doubles + i, _mm256_cvtps_pd(_mm_loadu_ps(x + i)));
    } else if (dtype != F64) {
        to_doubles(data, dtype, n, doubles);
    }
    Totals part = careful_avx2(dtype == F64 ? (const double *)data : doubles, signs.of_element, n, unit);
    merge(totals, &part, signs.of_block);
    return n;
}
#endif

/* ---- Walking a tensor ---- */

/* Copies the next n elements in row-major order, and advances `index` past them. */
static void gather(const Tensor *x, int64_t *index, int n, char *out) {
    const int last = x->axes - 1, item = ITEM_BYTES[x->dtype];
    const int64_t stride = x->stride_bytes[last];
    while (n) {
        const char *from = x->data;
        for (int axis = 0; axis <= last; axis++) from += index[axis] * x->stride_bytes[axis];
        int count = x->size[last] - index[last] < n ? (int)(x->size[last] - index[last]) : n;
#define COPY(bytes) for (int i = 0; i < count; i++) memcpy(out + i * bytes, from + i * stride, bytes)
        /* Of a transposed matrix, four rows at a time, which share their cache lines. */
#define COPY_ROWS(bytes)                                                                                     \
    for (int i = 0; i < count; i++)                                                                          \
        for (int row = 0; row < 4; row++) memcpy(out + (row * count + i) * bytes, from + i * stride + row * bytes, bytes)
        if (last && item >= 4 && x->stride_bytes[last - 1] == item && !index[last] && 4 * x->size[last] <= n &&
            index[last - 1] + 4 <= x->size[last - 1]) {
            if (item == 4) COPY_ROWS(4);
            else COPY_ROWS(8);
            out += 3 * count * item, n -= 3 * count, index[last - 1] += 3;
        } else if (stride == item) memcpy(out, from, (size_t)count * item);
        else if (item == 4) COPY(4);
        else if (item == 2) COPY(2);
        else if (item == 8) COPY(8);
        else COPY(1);
        out += count * item;
        n -= count;
        index[last] += count;
        for (int axis = last; axis > 0 && index[axis] == x->size[axis]; axis--) index[axis] = 0, index[axis - 1]++;
    }
}

static Totals scan(const Tensor *x, double unit) {
    Totals totals = NOTHING;
    int64_t index[MAX_AXES];
    double staged[BLOCK], doubles[BLOCK];
    const int item = ITEM_BYTES[x->dtype];
    memset(index, 0, x->axes * sizeof *index);
#ifdef HAVE_AVX2
    _Alignas(32) Lanes lanes;
    if (use_avx2) clear_lanes(&lanes);
#endif
    for (int64_t start = 0; start < x->numel; start += BLOCK) {
        int n = x->numel - start < BLOCK ? (int)(x->numel - start) : BLOCK, done = 0;
        const char *data = x->axes ? (const char *)staged : x->data + start * item;
        if (x->axes) gather(x, index, n, (char *)staged);
        uint32_t key = mix((uint32_t)(start / BLOCK) + 1);
        Signs signs = {SIGNS + 8 * (key % SIGN_OFFSETS), 1 - 2.0 * (key >> 31)};
#ifdef HAVE_AVX2
        if (use_avx2) done = block_avx2(data, x->dtype, n, signs, unit, &lanes, &totals);
#endif
        if (done < n) {
            to_doubles(data + done * item, x->dtype, n - done, doubles);
            Totals part = careful_portable(doubles, signs.of_element + done, n - done, unit);
            merge(&totals, &part, signs.of_block);
        }
    }
#ifdef HAVE_AVX2
    if (use_avx2) {
        Totals fast = sum_lanes(&lanes);
        merge(&totals, &fast, 1);
    }
#endif
    return totals;
}

typedef struct {
    int64_t numel;
    double abs_sum, mean, rms, min, max;
    int64_t zero_count, nan_count, inf_count;
    double fingerprint;
} Statistics;

static Statistics statistics(const Tensor *x, double divisor) {
    double unit = 1;
    Totals t = scan(x, unit);
    double finite = (double)(x->numel - t.nans - t.infs), peak = fmax(-t.min, t.max);
    if (!finite) return (Statistics){x->numel, 0, NAN, NAN, NAN, NAN, 0, t.nans, t.infs, 0};
    /* The squares of such float64 values leave its range: scan again in another unit. */
    if (peak > 1e140 || (peak > 0 && peak < 1e-140)) t = scan(x, unit = peak > 1 ? 0x1p-600 : 0x1p600);
    double back = 1 / unit / divisor;
    return (Statistics){x->numel,        t.abs_sum * back, t.sum / finite * back, sqrt(t.squares / finite) * back,
                        t.min / divisor, t.max / divisor,  t.zeros,               t.nans,
                        t.infs,          t.fingerprint * back};
}

/* ---- Looking only for NaN and Inf ---- */

enum { FINITE, HAS_INF, HAS_NAN };

/* Without its sign, Inf is above every number as an integer, and NaN is above Inf. Compilers vectorise this. */
#define PEAK(type, infinity)                                                                                 \
    {                                                                                                        \
        type peaks[32] = {0}, peak = 0, x;                                                                   \
        const type unsigned_part = (type)-1 >> 1;                                                            \
        int64_t i = 0;                                                                                       \
        for (; i + 32 <= n; i += 32)                                                                         \
            for (int lane = 0; lane < 32; lane++) {                                                          \
                memcpy(&x, data + (i + lane) * sizeof x, sizeof x);                                          \
                x &= unsigned_part;                                                                          \
                peaks[lane] = x > peaks[lane] ? x : peaks[lane];                                             \
            }                                                                                                \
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

static int worst(const Tensor *x) {
    if (!x->axes) return worst_of(x->data, x->dtype, x->numel);
    int64_t index[MAX_AXES] = {0};
    double staged[BLOCK];
    int found = FINITE;
    for (int64_t start = 0; start < x->numel; start += BLOCK) {
        int n = x->numel - start < BLOCK ? (int)(x->numel - start) : BLOCK;
        gather(x, index, n, (char *)staged);
        int here = worst_of((const char *)staged, x->dtype, n);
        found = here > found ? here : found;
    }
    return found;
}

/* ---- XLA: a program that JAX compiled for the CPU calls the kernel, with no Python between ---- */

/* The leading fields of the structures in xla/ffi/api/c_api.h, whose layout is fixed for major version 0. jaxlib
 * need not be installed when this is built. */
#define XLA_HEAD size_t struct_size; struct XlaExtension *extension
typedef struct { size_t struct_size; struct { XLA_HEAD; int major, minor; } version; uint32_t traits; } XlaMetadata;
struct XlaExtension { size_t struct_size; int type; struct XlaExtension *next; XlaMetadata *metadata; };
typedef struct { XLA_HEAD; int dtype; void *data; int64_t rank, *sizes; } XlaBuffer;
typedef struct { XLA_HEAD; int64_t count; int *types; XlaBuffer **buffers; } XlaBuffers;
typedef struct { XLA_HEAD; const void *api, *context; int stage; XlaBuffers arguments, results; } XlaCall;

/* Returns 0 if XLA only asks for the version. The arguments are the tensor and its dtype's code. */
static int xla_tensor(XlaCall *call, Tensor *x) {
    if (call->extension && call->extension->type == 1) {
        XlaMetadata *metadata = call->extension->metadata;
        metadata->version.struct_size = sizeof metadata->version;
        metadata->version.extension = NULL;
        metadata->version.major = 0;
        metadata->version.minor = 3;
        metadata->traits = 0;
        return 0;
    }
    const XlaBuffer *tensor = call->arguments.buffers[0];
    x->data = tensor->data;
    x->dtype = *(const int32_t *)call->arguments.buffers[1]->data;
    x->axes = 0;
    x->numel = 1;
    for (int64_t axis = 0; axis < tensor->rank; axis++) x->numel *= tensor->sizes[axis];
    return 1;
}

static void *xla_measure(XlaCall *call) {
    Tensor x;
    if (xla_tensor(call, &x)) {
        Statistics result = statistics(&x, 1);
        memcpy(call->results.buffers[0]->data, &result, sizeof result);
    }
    return NULL;
}

static void *xla_classify(XlaCall *call) {
    Tensor x;
    if (xla_tensor(call, &x)) *(int32_t *)call->results.buffers[0]->data = worst(&x);
    return NULL;
}

/* ---- Python ---- */

/* Reads (address, dtype, shape, strides or None), merging the axes that lie evenly in memory.
 * With `any_order`, the axes are put in the order of memory, and repeats of an element are left out. */
static int parse_tensor(PyObject *const *args, int any_order, Tensor *x) {
    x->data = PyLong_AsVoidPtr(args[0]);
    x->dtype = (int)PyLong_AsLong(args[1]);
    Py_ssize_t axes = PyTuple_Size(args[2]);
    if (PyErr_Occurred()) return 0;
    if (x->dtype < 0 || x->dtype >= DTYPE_COUNT || axes > MAX_AXES) {
        PyErr_SetString(PyExc_ValueError, "unknown dtype, or too many axes");
        return 0;
    }
    int64_t sizes[MAX_AXES], strides[MAX_AXES];
    int count = 0;
    x->numel = 1;
    for (Py_ssize_t axis = 0; axis < axes; axis++) {
        int64_t size = PyLong_AsLongLong(PyTuple_GetItem(args[2], axis));
        if (args[3] != Py_None && size > 1) {
            PyObject *item = PyTuple_GetItem(args[3], axis);
            if (!item) return 0;
            int64_t stride = PyLong_AsLongLong(item) * ITEM_BYTES[x->dtype];
            if (any_order && !stride) continue;
            int at = count++;
            for (; any_order && at && strides[at - 1] < stride; at--) sizes[at] = sizes[at - 1], strides[at] = strides[at - 1];
            sizes[at] = size;
            strides[at] = stride;
        }
        x->numel *= size;
    }
    x->axes = 0;
    for (int axis = 0; axis < count; axis++) {
        int64_t size = sizes[axis];
        if (x->axes && x->stride_bytes[x->axes - 1] == size * strides[axis]) size *= x->size[--x->axes];
        x->size[x->axes] = size;
        x->stride_bytes[x->axes++] = strides[axis];
    }
    if (x->axes == 1 && x->stride_bytes[0] == ITEM_BYTES[x->dtype]) x->axes = 0;
    return !PyErr_Occurred();
}

static PyObject *classify(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    Tensor x;
    if (count != 4) return PyErr_Format(PyExc_TypeError, "classify() takes 4 arguments");
    if (!parse_tensor(args, 1, &x)) return NULL;
    PyThreadState *thread = x.numel < KEEP_GIL_BELOW ? NULL : PyEval_SaveThread();
    int result = worst(&x);
    if (thread) PyEval_RestoreThread(thread);
    return PyLong_FromLong(result);
}

static PyObject *measure(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    Tensor x;
    if (count != 5) return PyErr_Format(PyExc_TypeError, "measure() takes 5 arguments");
    double divisor = PyFloat_AsDouble(args[4]);
    if (!parse_tensor(args, 0, &x)) return NULL;
    PyThreadState *thread = x.numel < KEEP_GIL_BELOW ? NULL : PyEval_SaveThread();
    Statistics result = statistics(&x, divisor);
    if (thread) PyEval_RestoreThread(thread);
    return PyBytes_FromStringAndSize((const char *)&result, sizeof result);
}

/* Much faster than NumPy's own ways to the address. */
static PyObject *address(PyObject *self, PyObject *array) {
    Py_buffer view;
    if (PyObject_GetBuffer(array, &view, PyBUF_STRIDES)) return NULL;
    void *data = view.buf;
    PyBuffer_Release(&view);
    return PyLong_FromVoidPtr(data);
}

static PyObject *choose(PyObject *self, PyObject *allow_vectors) {
#ifdef HAVE_AVX2
    use_avx2 = PyObject_IsTrue(allow_vectors) && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#endif
    return PyUnicode_FromString(use_avx2 ? "avx2" : "portable");
}

static PyObject *xla_handlers(PyObject *self, PyObject *nothing) {
    return Py_BuildValue("NN", PyCapsule_New((void *)xla_measure, NULL, NULL),
                         PyCapsule_New((void *)xla_classify, NULL, NULL));
}

static PyMethodDef METHODS[] = {
    {"xla_handlers", xla_handlers, METH_NOARGS, "measure and classify, as targets for jax.ffi."},
    {"measure", (PyCFunction)(void (*)(void))measure, METH_FASTCALL, "The packed statistics of a tensor."},
    {"classify", (PyCFunction)(void (*)(void))classify, METH_FASTCALL, "0 if all is finite, 2 if there is NaN, else 1."},
    {"address", address, METH_O, "Where an array's first element lies."},
    {"choose", choose, METH_O, "Picks the best passes for this processor, and returns their name."},
    {NULL},
};
static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, "_kernel", NULL, -1, METHODS};

PyMODINIT_FUNC PyInit__kernel(void) {
    for (uint32_t i = 0; i < sizeof SIGNS / sizeof *SIGNS; i++) SIGNS[i] = mix(i + 1) >> 31 ? -1 : 1;
    return PyModule_Create(&MODULE);
}
