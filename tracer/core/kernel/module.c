/* The module tracer.core._kernel. */
#include "kernel.h"

enum { KEEP_GIL_BELOW = 1 << 16 };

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

int worst_without_gil(const Tensor *x) {
    PyThreadState *thread = x->numel < KEEP_GIL_BELOW ? NULL : PyEval_SaveThread();
    int result = worst(x);
    if (thread) PyEval_RestoreThread(thread);
    return result;
}

Statistics statistics_without_gil(const Tensor *x, double divisor) {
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

static PyObject *choose(PyObject *self, PyObject *most_vector_bits) {
    const int bits = (int)PyLong_AsLong(most_vector_bits);
    return PyErr_Occurred() ? NULL : PyUnicode_FromString(choose_passes(bits) ? "avx2" : "portable");
}

static PyMethodDef METHODS[] = {
    {"measure", (PyCFunction)(void (*)(void))measure, METH_FASTCALL, "The packed statistics of a tensor."},
    {"classify", (PyCFunction)(void (*)(void))classify, METH_FASTCALL, "0 if all is finite, 2 if there is NaN, else 1."},
    {"address", address, METH_O, "Where an array's first element lies."},
    {"choose", choose, METH_O, "Picks the best passes for this processor, and returns their name."},
    {NULL},
};
static PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, "_kernel", NULL, -1, METHODS};

PyMODINIT_FUNC PyInit__kernel(void) {
    make_signs();
    name_event_attributes();
    PyObject *module = PyModule_Create(&MODULE);
    PyMethodDef *const others[] = {EVENT_METHODS, EXIT_METHODS, SIGNAL_METHODS, TORCH_METHODS, UPDATE_METHODS, XLA_METHODS};
    for (size_t at = 0; module && at < sizeof others / sizeof *others; at++)
        if (PyModule_AddFunctions(module, others[at])) Py_CLEAR(module);
    return module;
}
