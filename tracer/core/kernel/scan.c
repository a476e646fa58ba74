/* Walks a tensor in row-major blocks, whatever its strides, and shares the blocks among threads. */
#include "passes.h"
#include <dlfcn.h>

enum { CHUNK = 64 * BLOCK, TILE_ROWS = 16, MAX_TILE_COLUMNS = 1 << 16 };

void make_signs(void) {
    for (uint32_t i = 0; i < SIGN_COUNT; i++) SIGNS[i] = (i % 2 ? ODD_SIGNS : EVEN_SIGNS)[i / 2] = mix(i + 1) >> 31 ? -1 : 1;
}

int choose_passes(int most_vector_bits) {
#ifdef HAVE_AVX2
    use_avx2 = most_vector_bits >= 256 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    use_avx512 = use_avx2 && most_vector_bits >= 512 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
#endif
    return use_avx2;
}

/* Merges the axes that lie evenly in memory. Strides count elements; without them the tensor is contiguous.
 * With `any_order`, the axes are put in the order of memory, and repeats of an element are left out. */
void lay_out(Tensor *x, int axes, const int64_t *shape, const int64_t *steps, int any_order) {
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

/* An odd number of cache lines, or the rows of a tile would push each other out of the first cache. */
static int64_t tile_width(const Tensor *x) { return ((x->size[x->axes - 1] + 15) / 16 | 1) * 16; }

static void open_cursor(Cursor *cursor, const Tensor *x) {
    const int last = x->axes - 1;
    cursor->x = x;
    cursor->tile = NULL;
    cursor->tile_from = NULL;
    if (use_avx2 && last > 0 && ITEM_BYTES[x->dtype] == 4 && x->stride_bytes[last - 1] == 4 &&
        x->size[last - 1] >= TILE_ROWS && x->size[last] >= 8 && x->size[last] <= MAX_TILE_COLUMNS)
        cursor->tile = aligned_alloc(64, TILE_ROWS * tile_width(x) * sizeof(float));
}

#ifdef HAVE_AVX2
/* Each column of the tile is one cache line of the tensor. */
AVX2 static void fill_tile(const char *from, int64_t stride_bytes, int64_t columns, int64_t width, float *tile) {
    for (int64_t next = 0; next < columns; next += 8) {
        const int64_t column = next + 8 > columns ? columns - 8 : next;
        for (int i = 0; i < 8; i++) __builtin_prefetch(from + (column + 16 + i) * stride_bytes);
        for (int row = 0; row < TILE_ROWS; row += 4) {
            const char *at = from + column * stride_bytes + 4 * row;
            __m256 v[4];
            for (int i = 0; i < 4; i++) {
                v[i] = _mm256_loadu2_m128((const float *)(at + (i + 4) * stride_bytes), (const float *)(at + i * stride_bytes));
            }
            __m256 a = _mm256_unpacklo_ps(v[0], v[1]), b = _mm256_unpackhi_ps(v[0], v[1]);
            __m256 c = _mm256_unpacklo_ps(v[2], v[3]), d = _mm256_unpackhi_ps(v[2], v[3]);
            float *out = tile + row * width + column;
            _mm256_storeu_ps(out, _mm256_shuffle_ps(a, c, 0x44));
            _mm256_storeu_ps(out + width, _mm256_shuffle_ps(a, c, 0xEE));
            _mm256_storeu_ps(out + 2 * width, _mm256_shuffle_ps(b, d, 0x44));
            _mm256_storeu_ps(out + 3 * width, _mm256_shuffle_ps(b, d, 0xEE));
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
        if (from != cursor->tile_from)
            fill_tile(cursor->tile_from = from, *stride_bytes, x->size[last], tile_width(x), cursor->tile);
        from = (const char *)(cursor->tile + (row - first) * tile_width(x));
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

int find_threads(void) { return (in_parallel = dlsym(RTLD_DEFAULT, "GOMP_parallel")) != NULL; }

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

Statistics statistics(const Tensor *x, double divisor) {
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

int worst(const Tensor *x) {
    Job job = {x, 1, (x->numel + CHUNK - 1) / CHUNK};
    run(classify_chunks, &job);
    return job.worst & HAS_NAN ? HAS_NAN : job.worst;
}
