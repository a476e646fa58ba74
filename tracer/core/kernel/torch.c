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
static PyObject *PLAN, *STATISTICS_ONLY, *LEVEL, *NUMBER, *FORMS, *INDEX, *CPU, *STEP, *POSITIONS, *BACKWARD_POSITION, *TRACER_NS, *BASE;
static const uint64_t MAX_OFFSET_BYTES = 1ull << 44;
enum { BACKWARD = 1 };

static int dtype_of(const DLTensor *t) {
    const int size = t->bits == 8 ? 0 : t->bits == 16 ? 1 : t->bits == 32 ? 2 : t->bits == 64 ? 3 : -1;
    static const int KINDS[7][4] = {
        {I8, I16, I32, I64}, {U8, U16, U32, U64}, {-1, F16, F32, F64}, {-1, -1, -1, -1},
        {-1, BF16, -1, -1},  {-1, -1, -1, -1},    {BOOL, -1, -1, -1},
    };
    return size < 0 || t->kind > 6 || t->lanes != 1 ? -1 : KINDS[t->kind][size];
}

static int64_t of_plan(PyObject *step, PyObject *name) {
    PyObject *plan = PyObject_GetAttr(step, PLAN);
    int64_t found = plan ? integer(PyObject_GetAttr(plan, name)) : -1;
    Py_XDECREF(plan);
    return found;
}

/* Counts the time since `began_ns` as the tracer's, as ThreadState.resume does. */
static void count_time(PyObject *thread, int64_t began_ns) {
    PyObject *total = PyLong_FromLongLong(integer(PyObject_GetAttr(thread, TRACER_NS)) + now_ns() - began_ns);
    if (total && !PyErr_Occurred()) PyObject_SetAttr(thread, TRACER_NS, total);
    Py_XDECREF(total);
}

/* Asking lets go of the GIL, which costs more than the statistics of a small tensor. So only those are asked that can
 * be: views, and the imaginary part of a conjugate, which has gaps unless it is one element. */
static int is_negated(PyObject *tensor, const Tensor *x) {
    PyObject *base = x->axes || x->numel <= 1 ? NULL : PyObject_GetAttr(tensor, BASE);
    Py_XDECREF(base);
    return base != Py_None && (PyErr_Occurred() || integer(PyObject_CallFunctionObjArgs(torch.is_neg, tensor, NULL)));
}

/* Whether the values of `tensor` lie plainly in the CPU's memory. Any other is left to Python. */
static int describe(PyObject *tensor, int any_order, DLTensor *t, Tensor *x) {
    PyObject *type = (PyObject *)Py_TYPE(tensor);
    if (!torch.exchange || (type != PyTuple_GetItem(torch.types, 0) && type != PyTuple_GetItem(torch.types, 1))) return 0;
    int is_plain = !torch.exchange->describe(tensor, t) && t->device_type == 1 && t->data && t->axes <= MAX_AXES &&
                   (x->dtype = dtype_of(t)) >= 0;
    if (is_plain) x->data = t->data + t->offset_bytes;
    if (is_plain && (uint64_t)(uintptr_t)x->data < MAX_OFFSET_BYTES) { /* freed memory has its offset for an address */
        int64_t offset = integer(PyObject_CallFunctionObjArgs(torch.storage_offset, tensor, NULL));
        is_plain = offset >= 0 && (intptr_t)x->data != offset * ITEM_BYTES[x->dtype];
    }
    if (is_plain) {
        x->threads = torch.threads;
        lay_out(x, t->axes, t->shape, t->strides, any_order);
    }
    if (is_plain && (any_order || !is_negated(tensor, x))) return 1;
    PyErr_Clear();
    return 0;
}

/* As `describe`, and false for a tensor that repeats its elements, since `x` would have each of them once. */
int describe_in_any_order(PyObject *tensor, Tensor *x) {
    DLTensor t;
    if (!describe(tensor, 1, &t, x)) return 0;
    for (int axis = 0; t.strides && axis < t.axes; axis++)
        if (t.shape[axis] > 1 && !t.strides[axis]) return 0;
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

/* True if the plan asks for statistics only, and the tensor is plain and has the node's last form. */
static int is_routine(PyObject *step, PyObject *node, int phase, PyObject *index, PyObject *tensor, Tensor *x) {
    DLTensor t;
    if (of_plan(step, STATISTICS_ONLY) != 1 || !describe(tensor, 0, &t, x)) return 0;
    PyObject *forms = PyObject_GetAttr(node, FORMS), *of_phase = forms ? PyTuple_GetItem(forms, phase) : NULL;
    PyObject *form = of_phase ? PyDict_GetItemWithError(of_phase, index) : NULL;
    int is_same = form && has_form(&t, x->dtype, form);
    Py_XDECREF(forms);
    return is_same;
}

static void add_row(PyObject *rows, PyObject *step, PyObject *node, Row *row, const Tensor *x, PyObject *scale) {
    if (PyErr_Occurred() || of_plan(step, LEVEL) < 1000) return;
    row->step = integer(PyObject_GetAttr(step, NUMBER));
    row->node = (int32_t)integer(PyObject_GetAttr(node, INDEX));
    row->statistics = statistics_without_gil(x, PyFloat_AsDouble(scale));
    Py_ssize_t size = PyByteArray_Size(rows);
    if (!PyErr_Occurred() && !PyByteArray_Resize(rows, size + sizeof *row))
        memcpy(PyByteArray_AsString(rows) + size, row, sizeof *row);
}

static PyObject *record_tensor(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 8) return PyErr_Format(PyExc_TypeError, "record_tensor() takes 8 arguments");
    PyObject *rows = args[0], *step = args[1], *node = args[2], *index = args[5], *scale = args[7];
    Row row = {.position = PyLong_AsLong(args[3]), .phase = PyLong_AsLong(args[4]), .output = PyLong_AsLong(index)};
    Tensor x;
    int is_done = PyFloat_CheckExact(scale) && is_routine(step, node, row.phase, index, args[6], &x);
    if (is_done) add_row(rows, step, node, &row, &x, scale);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(is_done);
}

static int is_of_step(PyObject *call, PyObject *step) {
    PyObject *own = call == Py_None ? Py_NewRef(step) : PyObject_GetAttr(call, STEP);
    Py_XDECREF(own);
    return own == step;
}

/* All of a call's gradients have the position of its first. */
static int64_t backward_position(PyObject *call, PyObject *step) {
    int64_t known = call == Py_None ? -1 : integer(PyObject_GetAttr(call, BACKWARD_POSITION));
    if (known >= 0 || PyErr_Occurred()) return known;
    PyObject *counter = PyObject_GetAttr(step, POSITIONS), *position = counter ? PyIter_Next(counter) : NULL;
    Py_XDECREF(counter);
    if (position && call != Py_None) PyObject_SetAttr(call, BACKWARD_POSITION, position);
    return integer(position);
}

static PyObject *record_gradient(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 4) return PyErr_Format(PyExc_TypeError, "record_gradient() takes 4 arguments");
    PyObject *targets = args[2], *gradient = args[3];
    int is_done = 0;
    if (PyList_Size(args[0]) == 1 && PyList_Size(targets) == 1) {
        PyObject *pass = Py_NewRef(PyList_GetItem(args[0], 0)), *target = PyList_GetItem(targets, 0);
        PyObject *step = PyTuple_GetItem(pass, 1), *node = PyTuple_GetItem(target, 0);
        PyObject *index = PyTuple_GetItem(target, 1), *call = PyTuple_GetItem(target, 2);
        const int64_t began_ns = now_ns();
        Tensor x;
        if ((is_done = is_of_step(call, step) && is_routine(step, node, BACKWARD, index, gradient, &x))) {
            Row row = {.position = backward_position(call, step), .phase = BACKWARD, .output = PyLong_AsLong(index)};
            add_row(PyTuple_GetItem(pass, 0), step, node, &row, &x, PyTuple_GetItem(pass, 2));
            if (!PyErr_Occurred() && call != Py_None) set_place(PyTuple_GetItem(pass, 3), integer(PyObject_GetAttr(node, INDEX)), began_ns);
            if (!PyErr_Occurred()) count_time(PyTuple_GetItem(pass, 3), began_ns);
        }
        Py_DECREF(pass);
    }
    if (PyErr_Occurred()) { /* Python tries again, under the guard that keeps our faults from the program */
        if (!PyErr_ExceptionMatches(PyExc_Exception)) return NULL;
        PyErr_Clear();
        is_done = 0;
    }
    return is_done ? Py_NewRef(Py_None) : PyObject_CallFunctionObjArgs(args[1], targets, gradient, NULL);
}

static PyObject *note_time(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    if (count < 5) return PyErr_Format(PyExc_TypeError, "note_time() takes at least 5 arguments");
    if (!set_place(args[2], PyLong_AsLongLong(args[4]), now_ns())) return NULL;
    PyObject *entry = Py_BuildValue("ONN", args[3], PyObject_CallNoArgs(args[1]), PyObject_GetAttr(args[2], TRACER_NS));
    int has_failed = !entry || PyList_Append(args[0], entry);
    Py_XDECREF(entry);
    return has_failed ? NULL : Py_NewRef(Py_None);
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
    STATISTICS_ONLY = PyUnicode_InternFromString("statistics_only"), LEVEL = PyUnicode_InternFromString("level");
    NUMBER = PyUnicode_InternFromString("number"), FORMS = PyUnicode_InternFromString("forms");
    INDEX = PyUnicode_InternFromString("index"), CPU = PyUnicode_InternFromString("cpu");
    STEP = PyUnicode_InternFromString("step"), POSITIONS = PyUnicode_InternFromString("positions");
    BACKWARD_POSITION = PyUnicode_InternFromString("backward_position"), TRACER_NS = PyUnicode_InternFromString("tracer_ns");
    PLAN = PyUnicode_InternFromString("plan"), BASE = PyUnicode_InternFromString("_base");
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
    {"record_gradient", (PyCFunction)(void (*)(void))record_gradient, METH_FASTCALL, NULL},
    {"note_time", (PyCFunction)(void (*)(void))note_time, METH_FASTCALL, NULL},
    {"classify_tensor", classify_tensor, METH_O, NULL},
    {NULL},
};
