/* The statistics of a tensor in one pass. twin.py computes the same with NumPy, and defines them.
 *
 * The tensor is read in row-major blocks of 1024 elements. A block of float32, float16 or bfloat16 takes
 * the fast pass, in float32. If its sums show that float32 was not enough (NaN, Inf, squares that overflow
 * or vanish), or it has another type, it takes a pass in float64: a careful one only if it has NaN or Inf.
 */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <dlfcn.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GNUC__)
#define HAVE_AVX2 1
#define AVX2 __attribute__((target("avx2,fma,f16c")))
#include <immintrin.h>
#endif

enum { BLOCK = 1024, SIGN_OFFSETS = 256, MAX_AXES = 64, KEEP_GIL_BELOW = 1 << 16 };
enum { CHUNK = 64 * BLOCK, TILE_ROWS = 16, MAX_TILE_COLUMNS = 1 << 16 };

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
    int threads;     /* how many may share the work */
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

/* A place in a strided tensor, in row-major order. */
typedef struct {
    const Tensor *x;
    int64_t index[MAX_AXES];
    float *tile; /* of a transposed matrix, some rows the right way round */
    const char *tile_from;
} Cursor;

static void seek(Cursor *cursor, int64_t start) {
    const Tensor *x = cursor->x;
    for (int axis = x->axes - 1; axis >= 0; axis--) cursor->index[axis] = start % x->size[axis], start /= x->size[axis];
}

static void open_cursor(Cursor *cursor, const Tensor *x) {
    const int last = x->axes - 1;
    cursor->x = x;
    cursor->tile = NULL;
    cursor->tile_from = NULL;
    if (use_avx2 && last > 0 && ITEM_BYTES[x->dtype] == 4 && x->stride_bytes[last - 1] == 4 &&
        x->size[last - 1] >= TILE_ROWS && x->size[last] >= 8 && x->size[last] <= MAX_TILE_COLUMNS)
        cursor->tile = malloc(TILE_ROWS * x->size[last] * sizeof(float));
}

#ifdef HAVE_AVX2
/* Each column of the tile is one cache line of the tensor. */
AVX2 static void fill_tile(const char *from, int64_t stride_bytes, int64_t columns, float *tile) {
    for (int64_t next = 0; next < columns; next += 8) {
        const int64_t column = next + 8 > columns ? columns - 8 : next;
        for (int row = 0; row < TILE_ROWS; row += 4) {
            const char *at = from + column * stride_bytes + 4 * row;
            __m256 v[4];
            for (int i = 0; i < 4; i++) {
                if (!row) __builtin_prefetch(at + (i + 16) * stride_bytes), __builtin_prefetch(at + (i + 20) * stride_bytes);
                v[i] = _mm256_loadu2_m128((const float *)(at + (i + 4) * stride_bytes), (const float *)(at + i * stride_bytes));
            }
            __m256 a = _mm256_unpacklo_ps(v[0], v[1]), b = _mm256_unpackhi_ps(v[0], v[1]);
            __m256 c = _mm256_unpacklo_ps(v[2], v[3]), d = _mm256_unpackhi_ps(v[2], v[3]);
            float *out = tile + row * columns + column;
            _mm256_storeu_ps(out, _mm256_shuffle_ps(a, c, 0x44));
            _mm256_storeu_ps(out + columns, _mm256_shuffle_ps(a, c, 0xEE));
            _mm256_storeu_ps(out + 2 * columns, _mm256_shuffle_ps(b, d, 0x44));
            _mm256_storeu_ps(out + 3 * columns, _mm256_shuffle_ps(b, d, 0xEE));
        }
    }
}
#endif

/* Where the rest of the cursor's row lies, and with what stride. */
static const char *rest_of_row(Cursor *cursor, int64_t *stride_bytes) {
    const Tensor *x = cursor->x;
    const int last = x->axes - 1;
    const char *from = x->data;
    for (int axis = 0; axis < last; axis++) from += cursor->index[axis] * x->stride_bytes[axis];
    *stride_bytes = x->stride_bytes[last];
#ifdef HAVE_AVX2
    if (cursor->tile) {
        int64_t row = cursor->index[last - 1], first = row - row % TILE_ROWS;
        if (first + TILE_ROWS > x->size[last - 1]) first = x->size[last - 1] - TILE_ROWS;
        from -= 4 * (row - first);
        if (from != cursor->tile_from) fill_tile(cursor->tile_from = from, *stride_bytes, x->size[last], cursor->tile);
        from = (const char *)(cursor->tile + (row - first) * x->size[last]);
        *stride_bytes = 4;
    }
#endif
    return from + cursor->index[last] * *stride_bytes;
}

/* The next n elements, side by side: where they lie if they are so already, or else in `staged`. */
static const char *gather(Cursor *cursor, int n, char *staged) {
    const Tensor *x = cursor->x;
    const int last = x->axes - 1, item = ITEM_BYTES[x->dtype];
    int64_t *index = cursor->index, stride;
    for (char *out = staged; n;) {
        const char *from = rest_of_row(cursor, &stride);
        int count = x->size[last] - index[last] < n ? (int)(x->size[last] - index[last]) : n;
        n -= count;
        index[last] += count;
        for (int axis = last; axis > 0 && index[axis] == x->size[axis]; axis--) index[axis] = 0, index[axis - 1]++;
#define COPY(bytes) for (int i = 0; i < count; i++) memcpy(out + i * bytes, from + i * stride, bytes)
        if (stride == item && !n && out == staged) return from;
        else if (stride == item) memcpy(out, from, (size_t)count * item);
        else if (item == 4) COPY(4);
        else if (item == 2) COPY(2);
        else if (item == 8) COPY(8);
        else COPY(1);
        out += count * item;
    }
    return staged;
}

static Totals scan_chunk(Cursor *cursor, int64_t chunk, double unit) {
    const Tensor *x = cursor->x;
    const int item = ITEM_BYTES[x->dtype];
    const int64_t end = (chunk + 1) * CHUNK < x->numel ? (chunk + 1) * CHUNK : x->numel;
    Totals totals = NOTHING;
    double staged[BLOCK], doubles[BLOCK];
    seek(cursor, chunk * CHUNK);
#ifdef HAVE_AVX2
    _Alignas(32) Lanes lanes;
    if (use_avx2) clear_lanes(&lanes);
#endif
    for (int64_t start = chunk * CHUNK; start < end; start += BLOCK) {
        int n = end - start < BLOCK ? (int)(end - start) : BLOCK, done = 0;
        const char *data = x->axes ? gather(cursor, n, (char *)staged) : x->data + start * item;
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

/* ---- Threads ---- */

/* The entry to the OpenMP that the framework has loaded, whose threads are awake; threads of our own would fight
 * them for the cores. GNU's, LLVM's and Intel's all have it. */
static void (*in_parallel)(void (*)(void *), void *, unsigned, unsigned);

typedef struct {
    const Tensor *x;
    double unit;
    int64_t chunks, next;
    Totals *totals; /* of each chunk, to be added in order: the result does not depend on the threads */
    int worst;
} Job;

static int64_t take_chunk(Job *job) { return __atomic_fetch_add(&job->next, 1, __ATOMIC_RELAXED); }

static void run(void (*work)(void *), Job *job) {
    /* Always the whole team: OpenMP ends the threads that a smaller one leaves out. */
    job->x->threads > 1 && job->chunks > 1 && in_parallel ? in_parallel(work, job, job->x->threads, 0) : work(job);
}

static void scan_chunks(void *argument) {
    Job *job = argument;
    Cursor cursor;
    open_cursor(&cursor, job->x);
    for (int64_t chunk; (chunk = take_chunk(job)) < job->chunks;) job->totals[chunk] = scan_chunk(&cursor, chunk, job->unit);
    free(cursor.tile);
}

static Totals scan(const Tensor *x, double unit) {
    Totals totals = NOTHING;
    Job job = {x, unit, (x->numel + CHUNK - 1) / CHUNK};
    if (x->threads > 1 && job.chunks > 1 && (job.totals = malloc(job.chunks * sizeof totals))) {
        run(scan_chunks, &job);
        for (int64_t chunk = 0; chunk < job.chunks; chunk++) merge(&totals, job.totals + chunk, 1);
        free(job.totals);
        return totals;
    }
    Cursor cursor;
    open_cursor(&cursor, x);
    for (int64_t chunk = 0; chunk < job.chunks; chunk++) {
        Totals part = scan_chunk(&cursor, chunk, unit);
        merge(&totals, &part, 1);
    }
    free(cursor.tile);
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

static void classify_chunks(void *argument) {
    Job *job = argument;
    const Tensor *x = job->x;
    Cursor cursor = {x};
    double staged[BLOCK];
    for (int64_t chunk; (chunk = take_chunk(job)) < job->chunks;) {
        const int64_t end = (chunk + 1) * CHUNK < x->numel ? (chunk + 1) * CHUNK : x->numel, most = x->axes ? BLOCK : CHUNK;
        seek(&cursor, chunk * CHUNK);
        for (int64_t start = chunk * CHUNK; start < end; start += most) {
            int n = (int)(end - start < most ? end - start : most);
            const char *data = x->axes ? gather(&cursor, n, (char *)staged) : x->data + start * ITEM_BYTES[x->dtype];
            int found = worst_of(data, x->dtype, n);
            if (found) __atomic_fetch_or(&job->worst, found, __ATOMIC_RELAXED);
        }
    }
}

static int worst(const Tensor *x) {
    Job job = {x, 1, (x->numel + CHUNK - 1) / CHUNK};
    run(classify_chunks, &job);
    return job.worst & HAS_NAN ? HAS_NAN : job.worst;
}

/* ---- Python ---- */

/* Merges the axes that lie evenly in memory. Strides count elements; without them the tensor is contiguous.
 * With `any_order`, the axes are put in the order of memory, and repeats of an element are left out. */
static void lay_out(Tensor *x, int axes, const int64_t *shape, const int64_t *steps, int any_order) {
    int64_t sizes[MAX_AXES], strides[MAX_AXES];
    int count = 0;
    x->numel = 1;
    for (int axis = 0; axis < axes; axis++) {
        if (steps && shape[axis] > 1) {
            int64_t stride = steps[axis] * ITEM_BYTES[x->dtype];
            if (any_order && !stride) continue;
            int at = count++;
            for (; any_order && at && strides[at - 1] < stride; at--) sizes[at] = sizes[at - 1], strides[at] = strides[at - 1];
            sizes[at] = shape[axis];
            strides[at] = stride;
        }
        x->numel *= shape[axis];
    }
    x->axes = 0;
    for (int axis = 0; axis < count; axis++) {
        int64_t size = sizes[axis];
        if (x->axes && x->stride_bytes[x->axes - 1] == size * strides[axis]) size *= x->size[--x->axes];
        x->size[x->axes] = size;
        x->stride_bytes[x->axes++] = strides[axis];
    }
    if (x->axes == 1 && x->stride_bytes[0] == ITEM_BYTES[x->dtype]) x->axes = 0;
}

/* Reads (address, dtype, shape, strides or None). */
static int parse_tensor(PyObject *const *args, int any_order, Tensor *x) {
    x->data = PyLong_AsVoidPtr(args[0]);
    x->dtype = (int)PyLong_AsLong(args[1]);
    x->threads = 1;
    Py_ssize_t axes = PyTuple_Size(args[2]);
    if (PyErr_Occurred()) return 0;
    if (x->dtype < 0 || x->dtype >= DTYPE_COUNT || axes > MAX_AXES) {
        PyErr_SetString(PyExc_ValueError, "unknown dtype, or too many axes");
        return 0;
    }
    int64_t shape[MAX_AXES], steps[MAX_AXES];
    for (Py_ssize_t axis = 0; axis < axes; axis++) {
        shape[axis] = PyLong_AsLongLong(PyTuple_GetItem(args[2], axis));
        PyObject *step = args[3] == Py_None ? Py_False : PyTuple_GetItem(args[3], axis);
        if (!step) return 0;
        steps[axis] = PyLong_AsLongLong(step);
    }
    lay_out(x, (int)axes, shape, args[3] == Py_None ? NULL : steps, any_order);
    return !PyErr_Occurred();
}

static int worst_without_gil(const Tensor *x) {
    PyThreadState *thread = x->numel < KEEP_GIL_BELOW ? NULL : PyEval_SaveThread();
    int result = worst(x);
    if (thread) PyEval_RestoreThread(thread);
    return result;
}

static Statistics statistics_without_gil(const Tensor *x, double divisor) {
    PyThreadState *thread = x->numel < KEEP_GIL_BELOW ? NULL : PyEval_SaveThread();
    Statistics result = statistics(x, divisor);
    if (thread) PyEval_RestoreThread(thread);
    return result;
}

static PyObject *classify(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    Tensor x;
    if (count != 4) return PyErr_Format(PyExc_TypeError, "classify() takes 4 arguments");
    return parse_tensor(args, 1, &x) ? PyLong_FromLong(worst_without_gil(&x)) : NULL;
}

static PyObject *measure(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    Tensor x;
    if (count != 5) return PyErr_Format(PyExc_TypeError, "measure() takes 5 arguments");
    double divisor = PyFloat_AsDouble(args[4]);
    if (!parse_tensor(args, 0, &x)) return NULL;
    Statistics result = statistics_without_gil(&x, divisor);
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

/* ---- PyTorch's tensors, with no Python between ---- */

/* From dlpack.h, whose layout is fixed for major version 1. */
typedef struct {
    char *data;
    int32_t device_type, device_number, axes;
    uint8_t kind, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t offset_bytes;
} DLTensor;
typedef struct {
    uint32_t major, minor;
    void *older, *allocate, *export_owning, *import_owning;
    int (*describe)(PyObject *, DLTensor *);
} DLPackExchange;

static struct {
    const DLPackExchange *exchange;
    PyObject *types, *dtype_names, *is_neg, *storage_offset;
    int threads;
} torch = {.threads = 1};
static PyObject *IS_USUAL, *LEVEL, *NUMBER, *FORMS, *INDEX, *CPU;

/* The latest tensor that was measured, while nothing can have written to it. */
static struct {
    int is_wanted, dtype;
    const char *data;
    double divisor;
    Statistics statistics;
} latest;

static int dtype_of(const DLTensor *t) {
    const int size = t->bits == 8 ? 0 : t->bits == 16 ? 1 : t->bits == 32 ? 2 : t->bits == 64 ? 3 : -1;
    static const int KINDS[7][4] = {
        {I8, I16, I32, I64}, {U8, U16, U32, U64}, {-1, F16, F32, F64}, {-1, -1, -1, -1},
        {-1, BF16, -1, -1},  {-1, -1, -1, -1},    {BOOL, -1, -1, -1},
    };
    return size < 0 || t->kind > 6 || t->lanes != 1 ? -1 : KINDS[t->kind][size];
}

/* Takes over the reference. -1 after an error. */
static int64_t integer(PyObject *value) {
    int64_t found = value ? PyLong_AsLongLong(value) : -1;
    Py_XDECREF(value);
    return found;
}

/* Whether the values of `tensor` lie plainly in the CPU's memory. Any other is left to Python. */
static int describe(PyObject *tensor, int any_order, DLTensor *t, Tensor *x) {
    PyObject *type = (PyObject *)Py_TYPE(tensor);
    if (!torch.exchange || (type != PyTuple_GetItem(torch.types, 0) && type != PyTuple_GetItem(torch.types, 1))) return 0;
    int is_plain = !torch.exchange->describe(tensor, t) && t->device_type == 1 && t->data && t->axes <= MAX_AXES &&
                   (x->dtype = dtype_of(t)) >= 0 && !integer(PyObject_CallFunctionObjArgs(torch.is_neg, tensor, NULL));
    if (is_plain) { /* a tensor whose memory was freed has its offset for an address */
        int64_t offset = integer(PyObject_CallFunctionObjArgs(torch.storage_offset, tensor, NULL));
        x->data = t->data + t->offset_bytes;
        is_plain = offset >= 0 && (intptr_t)x->data != offset * ITEM_BYTES[x->dtype];
    }
    if (!is_plain) {
        PyErr_Clear();
        return 0;
    }
    x->threads = torch.threads;
    lay_out(x, t->axes, t->shape, t->strides, any_order);
    return 1;
}

static int has_form(const DLTensor *t, int dtype, PyObject *form) {
    PyObject *shape = PyTuple_GetItem(form, 0);
    if (PyTuple_Size(shape) != t->axes || PyUnicode_Compare(PyTuple_GetItem(form, 2), CPU) ||
        PyUnicode_Compare(PyTuple_GetItem(form, 1), PyTuple_GetItem(torch.dtype_names, dtype)))
        return 0;
    for (int axis = 0; axis < t->axes; axis++)
        if (PyLong_AsLongLong(PyTuple_GetItem(shape, axis)) != t->shape[axis]) return 0;
    return 1;
}

static Statistics statistics_or_latest(const Tensor *x, double divisor) {
    if (latest.data == x->data && !x->axes && latest.statistics.numel == x->numel && latest.dtype == x->dtype &&
        latest.divisor == divisor)
        return latest.statistics;
    Statistics found = statistics_without_gil(x, divisor);
    if (latest.is_wanted && !x->axes)
        latest.data = x->data, latest.dtype = x->dtype, latest.divisor = divisor, latest.statistics = found;
    return found;
}

/* A row of `values`, as tables.py packs it. */
typedef struct __attribute__((packed)) {
    int64_t step;
    int32_t position, node;
    uint8_t phase;
    int32_t output;
    Statistics statistics;
} Row;

static PyObject *record_tensor(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 8) return PyErr_Format(PyExc_TypeError, "record_tensor() takes 8 arguments");
    PyObject *rows = args[0], *step = args[1], *node = args[2], *tensor = args[6];
    DLTensor t;
    Tensor x;
    if (!PyFloat_CheckExact(args[7]) || integer(PyObject_GetAttr(step, IS_USUAL)) != 1 || !describe(tensor, 0, &t, &x))
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_False);
    Row row = {.phase = (uint8_t)PyLong_AsLong(args[4])};
    PyObject *forms = PyObject_GetAttr(node, FORMS), *of_phase = forms ? PyTuple_GetItem(forms, row.phase) : NULL;
    PyObject *form = of_phase ? PyDict_GetItemWithError(of_phase, args[5]) : NULL;
    int is_same = form && has_form(&t, x.dtype, form);
    Py_XDECREF(forms);
    if (is_same && integer(PyObject_GetAttr(step, LEVEL)) >= 1000) {
        row.step = integer(PyObject_GetAttr(step, NUMBER));
        row.position = (int32_t)PyLong_AsLong(args[3]);
        row.node = (int32_t)integer(PyObject_GetAttr(node, INDEX));
        row.output = (int32_t)PyLong_AsLong(args[5]);
        row.statistics = statistics_or_latest(&x, PyFloat_AsDouble(args[7]));
        Py_ssize_t size = PyByteArray_Size(rows);
        if (PyErr_Occurred() || PyByteArray_Resize(rows, size + sizeof row)) return NULL;
        memcpy(PyByteArray_AsString(rows) + size, &row, sizeof row);
    }
    return PyErr_Occurred() ? NULL : PyBool_FromLong(is_same);
}

static PyObject *classify_tensor(PyObject *self, PyObject *tensor) {
    DLTensor t;
    Tensor x;
    return PyLong_FromLong(!describe(tensor, 1, &t, &x) ? -1 : x.dtype > F64 ? FINITE : worst_without_gil(&x));
}

static PyObject *forget_latest(PyObject *self, PyObject *keep_the_next) {
    latest.data = NULL;
    latest.is_wanted = keep_the_next == Py_True;
    Py_RETURN_NONE;
}

static PyObject *know_torch(PyObject *self, PyObject *args) {
    PyObject *capsule, *types, *names, *is_neg, *offset;
    if (!PyArg_ParseTuple(args, "OO!O!OO", &capsule, &PyTuple_Type, &types, &PyTuple_Type, &names, &is_neg, &offset)) return NULL;
    const DLPackExchange *exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    if (!exchange) return NULL;
    torch.exchange = exchange->major == 1 && exchange->describe ? exchange : NULL;
    torch.types = Py_NewRef(types), torch.dtype_names = Py_NewRef(names);
    torch.is_neg = Py_NewRef(is_neg), torch.storage_offset = Py_NewRef(offset);
    in_parallel = dlsym(RTLD_DEFAULT, "GOMP_parallel");
    return PyBool_FromLong(in_parallel != NULL);
}

static PyObject *use_threads(PyObject *self, PyObject *count) {
    torch.threads = (int)PyLong_AsLong(count);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef METHODS[] = {
    {"know_torch", know_torch, METH_VARARGS, NULL},
    {"use_threads", use_threads, METH_O, NULL},
    {"record_tensor", (PyCFunction)(void (*)(void))record_tensor, METH_FASTCALL, NULL},
    {"classify_tensor", classify_tensor, METH_O, NULL},
    {"forget_latest", forget_latest, METH_O, NULL},
    {"measure", (PyCFunction)(void (*)(void))measure, METH_FASTCALL, "The packed statistics of a tensor."},
    {"classify", (PyCFunction)(void (*)(void))classify, METH_FASTCALL, "0 if all is finite, 2 if there is NaN, else 1."},
    {"address", address, METH_O, "Where an array's first element lies."},
    {"choose", choose, METH_O, "Picks the best passes for this processor, and returns their name."},
    {NULL},
};
static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, "_kernel", NULL, -1, METHODS};

PyMODINIT_FUNC PyInit__kernel(void) {
    for (uint32_t i = 0; i < sizeof SIGNS / sizeof *SIGNS; i++) SIGNS[i] = mix(i + 1) >> 31 ? -1 : 1;
    IS_USUAL = PyUnicode_InternFromString("is_usual"), LEVEL = PyUnicode_InternFromString("level");
    NUMBER = PyUnicode_InternFromString("number"), FORMS = PyUnicode_InternFromString("forms");
    INDEX = PyUnicode_InternFromString("index"), CPU = PyUnicode_InternFromString("cpu");
    return PyModule_Create(&MODULE);
}
