/* The work of the module hooks while a call repeats an earlier one: to append one event. events.py reads the log. */
#include "kernel.h"

/* As EVENT in events.py. */
typedef struct {
    int64_t program_ns, real_ns, position;
} Event;

/* The items of EventLog.state. */
enum { EXPECTED, CALLS, EVENTS, SEQUENCES, THREAD, STEP, NEXT_SEQUENCE, GRAD_MODE, HAS_GRAD, WRAPPED, WANTS_OUTPUTS, NODES_AFTER };

static PyObject *TRACER_NS, *RUNNING_CALL, *FRAME, *PARENT, *POSITIONS, *POSITION, *SEQUENCE, *END_SEQUENCE, *PLACE, *CELLS;

void name_event_attributes(void) {
    TRACER_NS = PyUnicode_InternFromString("tracer_ns"), RUNNING_CALL = PyUnicode_InternFromString("running_call");
    FRAME = PyUnicode_InternFromString("frame"), PARENT = PyUnicode_InternFromString("parent");
    POSITIONS = PyUnicode_InternFromString("positions"), POSITION = PyUnicode_InternFromString("position");
    SEQUENCE = PyUnicode_InternFromString("sequence"), END_SEQUENCE = PyUnicode_InternFromString("end_sequence");
    PLACE = PyUnicode_InternFromString("place"), CELLS = PyUnicode_InternFromString("cells");
}

/* As CurrentPlace.enter: the first two cells of place_file.py. False after an error. */
int set_place(PyObject *thread, int64_t node_index, int64_t since_ns) {
    PyObject *place = PyObject_GetAttr(thread, PLACE), *cells = place ? PyObject_GetAttr(place, CELLS) : NULL;
    Py_buffer view;
    const int is_done = cells && !PyObject_GetBuffer(cells, &view, PyBUF_WRITABLE);
    if (is_done) {
        ((int64_t *)view.buf)[0] = node_index, ((int64_t *)view.buf)[1] = since_ns;
        PyBuffer_Release(&view);
    }
    Py_XDECREF(cells);
    Py_XDECREF(place);
    return is_done;
}

/* Takes over the reference to `value`. False after an error. */
static int assign(PyObject *owner, PyObject *name, PyObject *value) {
    int is_done = value && !PyObject_SetAttr(owner, name, value);
    Py_XDECREF(value);
    return is_done;
}

/* The call that the next event belongs to, if that event is the entry or the exit of `callee`. A borrowed reference. */
static PyObject *expected_call(PyObject *log, PyObject *callee, PyObject *is_entry) {
    PyObject *expected = PyTuple_GetItem(log, EXPECTED);
    const Py_ssize_t at = PyList_Size(PyTuple_GetItem(log, SEQUENCES));
    if (at >= PyList_Size(expected)) return NULL;
    PyObject *next = PyList_GetItem(expected, at), *found = PyObject_CallNoArgs(PyTuple_GetItem(next, 0));
    Py_XDECREF(found);
    if (found != callee || PyTuple_GetItem(next, 1) != is_entry) return NULL;
    return PyList_GetItem(PyTuple_GetItem(log, CALLS), PyLong_AsSsize_t(PyTuple_GetItem(next, 2)));
}

/* Gives the call its autograd number, and counts the time since `began_ns` as the tracer's. False after an error. */
static int append(PyObject *log, PyObject *call, PyObject *sequence_name, int64_t began_ns, int64_t position) {
    PyObject *events = PyTuple_GetItem(log, EVENTS), *thread = PyTuple_GetItem(log, THREAD);
    PyObject *sequence = PyObject_CallNoArgs(PyTuple_GetItem(log, NEXT_SEQUENCE));
    if (!assign(call, sequence_name, Py_XNewRef(sequence)) || PyList_Append(PyTuple_GetItem(log, SEQUENCES), sequence)) {
        Py_XDECREF(sequence);
        return 0;
    }
    Py_DECREF(sequence);
    const Py_ssize_t at = PyList_Size(PyTuple_GetItem(log, SEQUENCES)) - 1;
    if (!set_place(thread, PyLong_AsLongLong(PyList_GetItem(PyTuple_GetItem(log, NODES_AFTER), at)), began_ns)) return 0;
    Event *event = (Event *)PyByteArray_AsString(events) + at;
    event->program_ns = began_ns - integer(PyObject_GetAttr(thread, TRACER_NS));
    event->position = position;
    event->real_ns = now_ns();
    return assign(thread, TRACER_NS, PyLong_FromLongLong(event->real_ns - event->program_ns));
}

static PyObject *log_entry(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 3) return PyErr_Format(PyExc_TypeError, "log_entry() takes 3 arguments");
    const int64_t began_ns = now_ns();
    PyObject *log = args[0], *call = expected_call(log, args[1], Py_True);
    if (!call) return PyErr_Occurred() ? NULL : PyBool_FromLong(args[1] == PyTuple_GetItem(log, WRAPPED));
    PyObject *has_grad = PyObject_CallNoArgs(PyTuple_GetItem(log, GRAD_MODE));
    Py_XDECREF(has_grad);
    if (has_grad != PyTuple_GetItem(log, HAS_GRAD)) return has_grad ? Py_NewRef(Py_False) : NULL;
    int is_done = assign(call, FRAME, Py_NewRef(args[2])) && assign(PyTuple_GetItem(log, THREAD), RUNNING_CALL, Py_NewRef(call)) &&
                  append(log, call, SEQUENCE, began_ns, -1);
    return is_done ? Py_NewRef(Py_True) : NULL;
}

static PyObject *log_exit(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 3) return PyErr_Format(PyExc_TypeError, "log_exit() takes 3 arguments");
    const int64_t began_ns = now_ns();
    PyObject *log = args[0], *call = args[2] == Py_None ? NULL : expected_call(log, args[1], Py_False); /* it may have raised */
    if (!call) return PyErr_Occurred() ? NULL : PyBool_FromLong(args[1] == PyTuple_GetItem(log, WRAPPED));
    PyObject *counter = PyObject_GetAttr(PyTuple_GetItem(log, STEP), POSITIONS);
    const int64_t position = counter ? integer(PyIter_Next(counter)) : -1;
    Py_XDECREF(counter);
    int is_done = position >= 0 && assign(call, POSITION, PyLong_FromLongLong(position)) && assign(call, FRAME, Py_NewRef(Py_None)) &&
                  assign(PyTuple_GetItem(log, THREAD), RUNNING_CALL, PyObject_GetAttr(call, PARENT)) &&
                  append(log, call, END_SEQUENCE, began_ns, position);
    return is_done ? Py_NewRef(PyTuple_GetItem(log, WANTS_OUTPUTS) == Py_True ? call : Py_True) : NULL;
}

PyMethodDef EVENT_METHODS[] = {
    {"log_entry", (PyCFunction)(void (*)(void))log_entry, METH_FASTCALL, "(log, callee, frame): True if it was expected."},
    {"log_exit", (PyCFunction)(void (*)(void))log_exit, METH_FASTCALL,
     "(log, callee, result): False if it was not expected, the call if its outputs are wanted, and else True."},
    {NULL},
};
