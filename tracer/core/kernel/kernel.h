/* The statistics of a tensor in one pass. twin.py computes the same with NumPy, and defines them. */
#pragma once
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

enum { MAX_AXES = 64 };
enum { FINITE, HAS_INF, HAS_NAN };

/* In the order of DTYPES in statistics.py. */
enum { F32, F16, BF16, F64, I8, I16, I32, I64, U8, U16, U32, U64, BOOL, DTYPE_COUNT };
static const int ITEM_BYTES[DTYPE_COUNT] = {4, 2, 2, 8, 1, 2, 4, 8, 1, 2, 4, 8, 1};

typedef struct {
    const char *data;
    int dtype, axes; /* no axes: contiguous */
    int threads;     /* how many may share the work */
    int64_t numel, size[MAX_AXES], stride_bytes[MAX_AXES];
} Tensor;

typedef struct {
    int64_t numel;
    double abs_sum, mean, rms, min, max;
    int64_t zero_count, nan_count, inf_count;
    double fingerprint;
} Statistics;

/* scan.c */
void make_signs(void);
int choose_passes(int most_vector_bits);
int find_threads(void);
void lay_out(Tensor *x, int axes, const int64_t *shape, const int64_t *steps, int any_order);
Statistics statistics(const Tensor *x, double divisor);
int worst(const Tensor *x);

/* module.c */
Statistics statistics_without_gil(const Tensor *x, double divisor);
int worst_without_gil(const Tensor *x);

/* torch.c */
int describe_in_any_order(PyObject *tensor, Tensor *x);

/* events.c */
void name_event_attributes(void);
int set_place(PyObject *thread, int64_t node_index, int64_t since_ns);

extern PyMethodDef EVENT_METHODS[], EXIT_METHODS[], SIGNAL_METHODS[], TORCH_METHODS[], UPDATE_METHODS[], XLA_METHODS[];

/* Takes over the reference. -1 after an error. */
static inline int64_t integer(PyObject *value) {
    int64_t found = value ? PyLong_AsLongLong(value) : -1;
    Py_XDECREF(value);
    return found;
}

/* The clock of `time.perf_counter_ns` on Linux. */
static inline int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}
