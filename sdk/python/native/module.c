// Keeps the thread's record equal to the span of the running contextvars.Context.
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdatomic.h>

#include "process_context.h"

// The trace id, the span id and the flags, as a bytes object holds them.
enum { ID_BYTES = 24, SPAN_BYTES = 25 };

struct record {
    unsigned char ids[ID_BYTES];
    volatile unsigned char valid;
    unsigned char trace_flags;
    unsigned short attribute_bytes;
};

__attribute__((visibility("default"))) _Thread_local struct record *volatile otel_thread_ctx_v1;
static _Thread_local struct record record;
// A context variable, so that each task has its own span and a new task inherits one.
static PyObject *active_span;
// Called when a thread shows a context that nobody entered: its own, or a greenlet's.
static PyObject *on_new_base;
// Both are compared and never followed.
static _Thread_local const void *base_context;
static _Thread_local const void *watched_context;

static void write_record(const char *span) {
    record.valid = 0;
    if (!span)
        return;
    atomic_signal_fence(memory_order_seq_cst);
    memcpy(record.ids, span, ID_BYTES);
    record.trace_flags = (unsigned char)span[ID_BYTES];
    otel_thread_ctx_v1 = &record;
    atomic_signal_fence(memory_order_seq_cst);
    record.valid = 1;
}

// Leaves a pending exception as it is.
static void refresh(void) {
    PyObject *span = NULL;
    PyContextVar_Get(active_span, NULL, &span);
    int is_span = span && PyBytes_Check(span) && PyBytes_GET_SIZE(span) == SPAN_BYTES;
    write_record(is_span ? PyBytes_AS_STRING(span) : NULL);
    Py_XDECREF(span);
}

#if PY_VERSION_HEX >= 0x030E0000
static int on_switch(PyContextEvent event, PyObject *context) {
    (void)event;
    watched_context = context;
    refresh();
    return 0;
}

static int watch_switches(void) {
    return PyContext_AddWatcher(on_switch) < 0 ? -1 : 0;
}
#else
static PyObject *run_watched(PyObject *context, PyObject *const *arguments, Py_ssize_t count,
                             PyObject *names) {
    if (count < 1) {
        PyErr_SetString(PyExc_TypeError, "run() missing 1 required positional argument");
        return NULL;
    }
    if (PyContext_Enter(context))
        return NULL;
    const void *outer = watched_context;
    watched_context = context;
    refresh();
    PyObject *result = PyObject_Vectorcall(arguments[0], arguments + 1, (size_t)count - 1, names);
    watched_context = outer;
    if (PyContext_Exit(context))
        Py_CLEAR(result);
    const void *current = PyThreadState_Get()->context;
    if (current == outer || current == base_context)
        refresh();
    else
        write_record(NULL);
    return result;
}

// Before 3.14 nothing reports a switch, but asyncio, trio and thread pools all switch through Context.run.
static int watch_switches(void) {
    static PyMethodDef run = {"run", (PyCFunction)(void (*)(void))run_watched, METH_FASTCALL | METH_KEYWORDS,
                              "Call a callable in the context."};
#if PY_VERSION_HEX >= 0x030C0000
    PyObject *methods = PyType_GetDict(&PyContext_Type);
#else
    PyObject *methods = PyContext_Type.tp_dict;
#endif
    PyObject *descriptor = PyDescr_NewMethod(&PyContext_Type, &run);
    // Bytecode that was specialized for the old method may still point to it.
    Py_XINCREF(PyDict_GetItemString(methods, "run"));
    int result = descriptor ? PyDict_SetItemString(methods, "run", descriptor) : -1;
    Py_XDECREF(descriptor);
    PyType_Modified(&PyContext_Type);
    return result;
}
#endif

// Whether leaving the current context will be seen. If not, its span would stick to whatever runs next.
static int is_watched(void) {
    PyObject *current = PyThreadState_Get()->context;
    if (current == watched_context || current == base_context)
        return 1;
    // Entering fails for a context that something else, such as uvloop, has entered.
    if (PyContext_Enter(current) || PyContext_Exit(current)) {
        PyErr_Clear();
        return 0;
    }
    base_context = current;
    Py_XDECREF(PyObject_CallNoArgs(on_new_base));
    PyErr_Clear();
    return 1;
}

static PyObject *set_span(PyObject *module, PyObject *span) {
    (void)module;
    PyObject *token = PyContextVar_Set(active_span, span);
    if (!token)
        return NULL;
    Py_DECREF(token);
    if (is_watched())
        refresh();
    else
        write_record(NULL);
    Py_RETURN_NONE;
}

static PyObject *refresh_now(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    refresh();
    Py_RETURN_NONE;
}

static PyObject *start(PyObject *module, PyObject *callback) {
    (void)module;
    if (!on_new_base) {
        if (watch_switches())
            return NULL;
        Py_INCREF(callback);
        on_new_base = callback;
    }
    Py_RETURN_NONE;
}

static PyObject *publish_process(PyObject *module, PyObject *payload) {
    (void)module;
    char *bytes;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(payload, &bytes, &size))
        return NULL;
    if (publish_process_context(bytes, (size_t)size))
        return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {{"start", start, METH_O, NULL},
                                  {"set_span", set_span, METH_O, NULL},
                                  {"refresh", refresh_now, METH_NOARGS, NULL},
                                  {"publish_process", publish_process, METH_O, NULL},
                                  {NULL, NULL, 0, NULL}};

PyMODINIT_FUNC PyInit__native(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1,
                                     .m_methods = functions};
    active_span = PyContextVar_New("profcol_span", NULL);
    PyObject *module = active_span ? PyModule_Create(&definition) : NULL;
#ifdef Py_GIL_DISABLED
    if (module)
        PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED);
#endif
    return module;
}
