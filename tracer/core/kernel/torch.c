/* Reads PyTorch's tensors, and writes their rows, with no Python between. */
#include "kernel.h"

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
        row.statistics = statistics_without_gil(&x, PyFloat_AsDouble(args[7]));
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

static PyObject *know_torch(PyObject *self, PyObject *args) {
    PyObject *capsule, *types, *names, *is_neg, *offset;
    if (!PyArg_ParseTuple(args, "OO!O!OO", &capsule, &PyTuple_Type, &types, &PyTuple_Type, &names, &is_neg, &offset)) return NULL;
    const DLPackExchange *exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
    if (!exchange) return NULL;
    torch.exchange = exchange->major == 1 && exchange->describe ? exchange : NULL;
    torch.types = Py_NewRef(types), torch.dtype_names = Py_NewRef(names);
    torch.is_neg = Py_NewRef(is_neg), torch.storage_offset = Py_NewRef(offset);
    IS_USUAL = PyUnicode_InternFromString("is_usual"), LEVEL = PyUnicode_InternFromString("level");
    NUMBER = PyUnicode_InternFromString("number"), FORMS = PyUnicode_InternFromString("forms");
    INDEX = PyUnicode_InternFromString("index"), CPU = PyUnicode_InternFromString("cpu");
    return PyBool_FromLong(find_threads());
}

static PyObject *use_threads(PyObject *self, PyObject *count) {
    torch.threads = (int)PyLong_AsLong(count);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

PyMethodDef TORCH_METHODS[] = {
    {"know_torch", know_torch, METH_VARARGS, NULL},
    {"use_threads", use_threads, METH_O, NULL},
    {"record_tensor", (PyCFunction)(void (*)(void))record_tensor, METH_FASTCALL, NULL},
    {"classify_tensor", classify_tensor, METH_O, NULL},
    {NULL},
};
