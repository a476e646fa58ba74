/* A program that JAX compiled for the CPU calls the kernel, with no Python between. */
#include "kernel.h"

/* The leading fields of the structures in xla/ffi/api/c_api.h, whose layout is fixed for major version 0. jaxlib
 * need not be installed when this is built. */
#define XLA_HEAD size_t struct_size; struct XlaExtension *extension
typedef struct { size_t struct_size; struct { XLA_HEAD; int major, minor; } version; uint32_t traits; } XlaMetadata;
struct XlaExtension { size_t struct_size; int type; struct XlaExtension *next; XlaMetadata *metadata; };
typedef struct { XLA_HEAD; int dtype; void *data; int64_t rank, *sizes; } XlaBuffer;
typedef struct { XLA_HEAD; int64_t count; int *types; XlaBuffer **buffers; } XlaBuffers;
typedef struct { XLA_HEAD; const void *api, *context; int stage; XlaBuffers arguments, results; } XlaCall;

/* Returns 0 if XLA only asks for the version. The arguments are the tensor and its dtype's code. */
static int xla_tensor(XlaCall *call, Tensor *x) {
    if (call->extension && call->extension->type == 1) {
        XlaMetadata *metadata = call->extension->metadata;
        metadata->version.struct_size = sizeof metadata->version;
        metadata->version.extension = NULL;
        metadata->version.major = 0;
        metadata->version.minor = 3;
        metadata->traits = 0;
        return 0;
    }
    const XlaBuffer *tensor = call->arguments.buffers[0];
    x->data = tensor->data;
    x->dtype = *(const int32_t *)call->arguments.buffers[1]->data;
    x->axes = 0;
    x->threads = 1;
    x->numel = 1;
    for (int64_t axis = 0; axis < tensor->rank; axis++) x->numel *= tensor->sizes[axis];
    return 1;
}

static void *xla_measure(XlaCall *call) {
    Tensor x;
    if (xla_tensor(call, &x)) {
        Statistics result = statistics(&x, 1);
        memcpy(call->results.buffers[0]->data, &result, sizeof result);
    }
    return NULL;
}

static void *xla_classify(XlaCall *call) {
    Tensor x;
    if (xla_tensor(call, &x)) *(int32_t *)call->results.buffers[0]->data = worst(&x);
    return NULL;
}

static PyObject *xla_handlers(PyObject *self, PyObject *nothing) {
    return Py_BuildValue("NN", PyCapsule_New((void *)xla_measure, NULL, NULL),
                         PyCapsule_New((void *)xla_classify, NULL, NULL));
}

PyMethodDef XLA_METHODS[] = {
    {"xla_handlers", xla_handlers, METH_NOARGS, "measure and classify, as targets for jax.ffi."},
    {NULL},
};
