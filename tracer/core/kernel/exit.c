/* Tells the job's watcher of an exit status that is not 0. Python's own exit handlers never learn the status. */
#include "kernel.h"

#include <poll.h>
#include <unistd.h>

extern int on_exit(void (*)(int, void *), void *) __attribute__((weak)); /* only glibc has it */

enum { WAIT_MS = 20000 };
static struct {
    int file, offset, pipe;
    pid_t pid;
} watcher;

static void at_exit(int status, void *unused) {
    const int64_t cell = status & 255;
    if (cell && getpid() == watcher.pid && pwrite(watcher.file, &cell, sizeof cell, watcher.offset) == sizeof cell)
        poll(&(struct pollfd){.fd = watcher.pipe, .events = POLLIN}, 1, WAIT_MS); /* so the store has it when we are gone */
}

static PyObject *report_exit_status(PyObject *self, PyObject *args) {
    if (!PyArg_ParseTuple(args, "iii", &watcher.file, &watcher.offset, &watcher.pipe)) return NULL;
    if (on_exit && !watcher.pid) on_exit(at_exit, NULL);
    watcher.pid = getpid();
    return Py_NewRef(Py_None);
}

PyMethodDef EXIT_METHODS[] = {
    {"report_exit_status", report_exit_status, METH_VARARGS, NULL},
    {NULL},
};
