/* Notices a signal at once. Python runs its handlers only when the main thread comes back from C code, which a thread
 * that waits in a collective may never do. exits.py says what happens then. */
#include "kernel.h"

#include <signal.h>
#include <unistd.h>

#ifdef __linux__
#pragma weak timer_create /* before glibc 2.34 these are in librt, which Python has loaded */
#pragma weak timer_settime
#endif

enum { LAST_RESORT_S = 5 };
static void (*pythons_handler)(int);
static volatile sig_atomic_t waiting;
static volatile int64_t waiting_since_ns;

static void end_by(int number) {
    signal(number, SIG_DFL);
    kill(getpid(), number);
}

#ifdef __linux__
static struct {
    timer_t id;
    pid_t pid; /* a forked child does not inherit a timer */
} timers[NSIG];

static void make_timer(int number) {
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = number};
    if (timer_create && timers[number].pid != getpid() && !timer_create(CLOCK_MONOTONIC, &event, &timers[number].id))
        timers[number].pid = getpid();
}

/* Has the signal come again after so many seconds; 0 takes that back. */
static void set_timer(int number, int seconds) {
    if (timers[number].pid == getpid()) timer_settime(timers[number].id, 0, &(struct itimerspec){.it_value.tv_sec = seconds}, NULL);
}
#else
static void make_timer(int number) {}
static void set_timer(int number, int seconds) {}
#endif

static int has_waited(double seconds) { return waiting && now_ns() - waiting_since_ns >= seconds * 1e9; }

static void on_signal(int number) {
    if (has_waited(LAST_RESORT_S)) {
        end_by(number);
    } else if (!waiting) {
        waiting_since_ns = now_ns(), waiting = number;
        set_timer(number, LAST_RESORT_S);
    }
    pythons_handler(number);
}

static PyObject *notice_signal(PyObject *self, PyObject *given) {
    const int number = (int)PyLong_AsLong(given);
    struct sigaction action;
    if (PyErr_Occurred()) return NULL;
    if (sigaction(number, NULL, &action)) return PyErr_SetFromErrno(PyExc_OSError);
    if (action.sa_handler != on_signal && action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN) {
        make_timer(number);
        pythons_handler = action.sa_handler, waiting = 0;
        action.sa_handler = on_signal;
        sigaction(number, &action, NULL);
    }
    return Py_NewRef(Py_None);
}

static PyObject *take_signal(PyObject *self, PyObject *least_s) {
    const int number = has_waited(PyFloat_AsDouble(least_s)) ? waiting : 0;
    if (number) set_timer(number, 0), waiting = 0;
    return PyErr_Occurred() ? NULL : PyLong_FromLong(number);
}

static PyObject *end_by_signal(PyObject *self, PyObject *number) {
    end_by((int)PyLong_AsLong(number));
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

PyMethodDef SIGNAL_METHODS[] = {
    {"notice_signal", notice_signal, METH_O, NULL},
    {"take_signal", take_signal, METH_O, NULL},
    {"end_by_signal", end_by_signal, METH_O, NULL},
    {NULL},
};
