/* Measures what an update does to float32 parameters on the CPU. metrics/updates.py has the same in torch ops. */
#include <math.h>

#include "kernel.h"

enum { RUN = 16 }; /* as in updates.py */

/* A tensor's sample is `runs` runs of `length` elements, which begin `stride` elements apart. */
typedef struct {
    const float *data;
    int64_t runs, length, stride;
} Sample;

static int is_dense_float32(PyObject *tensor, Tensor *x) {
    return describe_in_any_order(tensor, x) && x->dtype == F32 && !x->axes;
}

/* Returns the number of sampled elements, or -1 if a tensor is of another kind. A stride of 0 means all elements. */
static int64_t find_samples(PyObject *tensors, PyObject *strides, Sample *samples) {
    int64_t total = 0;
    for (Py_ssize_t at = 0; at < PyList_Size(tensors); at++) {
        Tensor x;
        PyObject *given = PyList_GetItem(strides, at);
        const int64_t stride = given ? PyLong_AsLongLong(given) : -1;
        if (stride < 0 || !is_dense_float32(PyList_GetItem(tensors, at), &x) || (stride && x.numel < RUN)) return -1;
        samples[at] = (Sample){(const float *)x.data, stride ? (x.numel - RUN) / stride + 1 : 1, stride ? RUN : x.numel, stride};
        total += samples[at].runs * samples[at].length;
    }
    return total;
}

static PyObject *copy_samples(const Sample *samples, Py_ssize_t count, int64_t total) {
    PyObject *result = PyBytes_FromStringAndSize(NULL, total * sizeof(float));
    float *to = result ? (float *)PyBytes_AsString(result) : NULL;
    for (const Sample *s = samples; to && s < samples + count; s++)
        for (int64_t run = 0; run < s->runs; run++, to += s->length) {
            __builtin_prefetch(s->data + (run + 16) * s->stride);
            s->stride ? memcpy(to, s->data + run * s->stride, RUN * sizeof *to) : memcpy(to, s->data, s->length * sizeof *to);
        }
    return result;
}

static PyObject *compare_samples(const Sample *samples, Py_ssize_t count, const float *before) {
    PyObject *result = PyBytes_FromStringAndSize(NULL, count * 2 * sizeof(double));
    char *to = result ? PyBytes_AsString(result) : NULL;
    for (const Sample *s = samples; to && s < samples + count; s++, to += 2 * sizeof(double)) {
        double changes[RUN] = {0}, sizes[RUN] = {0}, sums[2] = {0};
        for (int64_t run = 0; run < s->runs; run++, before += s->length) {
            const float *now = s->data + run * s->stride;
            __builtin_prefetch(now + 16 * s->stride);
            for (int64_t start = 0; start < s->length; start += RUN)
                for (int lane = 0, lanes = s->length - start < RUN ? s->length - start : RUN; lane < lanes; lane++) {
                    const double old = before[start + lane], change = now[start + lane] - old;
                    changes[lane] += change * change, sizes[lane] += old * old;
                }
        }
        for (int lane = 0; lane < RUN; lane++) sums[0] += changes[lane], sums[1] += sizes[lane];
        for (int at = 0; at < 2; at++) sums[at] = sqrt(sums[at] / (s->runs * s->length));
        memcpy(to, sums, sizeof sums);
    }
    return result;
}

static PyObject *sample_tensors(PyObject *self, PyObject *args) {
    PyObject *tensors, *strides, *before = NULL, *result = NULL;
    if (!PyArg_ParseTuple(args, "O!O!|S", &PyList_Type, &tensors, &PyList_Type, &strides, &before)) return NULL;
    const Py_ssize_t count = PyList_Size(tensors);
    Sample *samples = PyMem_Malloc(count * sizeof *samples);
    if (!samples) return PyErr_NoMemory();
    const int64_t total = find_samples(tensors, strides, samples);
    if (total >= 0 && !before) result = copy_samples(samples, count, total);
    else if (total >= 0 && PyBytes_Size(before) == total * (int64_t)sizeof(float))
        result = compare_samples(samples, count, (const float *)PyBytes_AsString(before));
    PyMem_Free(samples);
    return result || PyErr_Occurred() ? result : Py_NewRef(Py_None);
}

static PyObject *norm_of_tensors(PyObject *self, PyObject *tensors) {
    double squares = 0;
    for (Py_ssize_t at = 0; at < PyList_Size(tensors); at++) {
        Tensor x;
        if (!is_dense_float32(PyList_GetItem(tensors, at), &x)) return Py_NewRef(Py_None);
        const Statistics found = statistics_without_gil(&x, 1);
        squares += found.nan_count ? NAN : found.inf_count ? INFINITY : found.rms * found.rms * found.numel;
    }
    return PyErr_Occurred() ? NULL : PyFloat_FromDouble(sqrt(squares));
}

PyMethodDef UPDATE_METHODS[] = {
    {"sample_tensors", sample_tensors, METH_VARARGS, NULL},
    {"norm_of_tensors", norm_of_tensors, METH_O, NULL},
    {NULL},
};
