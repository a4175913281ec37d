// CPython takes its small objects from arenas of its own, so its allocator gets hooks too.
#pragma once
#include <errno.h>
#include <string.h>

#include "sampling.h"

// It passes larger requests on to `malloc`, unless it is built without the GIL.
#define LARGEST_POOLED_BYTES 512

enum { DOMAIN_OF_BUFFERS = 1, DOMAIN_OF_OBJECTS = 2 };

struct python_allocator {
    void *context;
    void *(*malloc)(void *context, size_t size);
    void *(*calloc)(void *context, size_t count, size_t size);
    void *(*realloc)(void *context, void *block, size_t size);
    void (*free)(void *context, void *block);
};

__attribute__((weak)) void PyMem_GetAllocator(int domain, struct python_allocator *allocator);
__attribute__((weak)) void PyMem_SetAllocator(int domain, struct python_allocator *allocator);
// The second is its name before 3.13.
__attribute__((weak)) int Py_IsFinalizing(void);
__attribute__((weak)) int _Py_IsFinalizing(void); // NOLINT(bugprone-reserved-identifier)

static struct python_allocator pythons[DOMAIN_OF_OBJECTS + 1];

#define PYTHON_HOOKS(prefix, next)                                                                           \
    __attribute__((noinline)) static void *prefix##_counted(void *context, size_t size) {                    \
        size_t bytes_left = thread.bytes_left;                                                               \
        return count_once((next).malloc(context, size), size, bytes_left);                                   \
    }                                                                                                        \
    static void *prefix##_malloc(void *context, size_t size) {                                               \
        if (!LIKELY(size <= LARGEST_POOLED_BYTES && size <= thread.bytes_left))                              \
            return prefix##_counted(context, size);                                                          \
        thread.bytes_left -= size;                                                                           \
        return (next).malloc(context, size);                                                                 \
    }                                                                                                        \
    static void *prefix##_calloc(void *context, size_t count, size_t size) {                                 \
        size_t bytes_left = thread.bytes_left;                                                               \
        return count_once((next).calloc(context, count, size), count * size, bytes_left);                    \
    }                                                                                                        \
    static void *prefix##_realloc(void *context, void *block, size_t size) {                                 \
        if (may_be_reported(block))                                                                          \
            forget(block);                                                                                   \
        size_t bytes_left = thread.bytes_left;                                                               \
        return count_once((next).realloc(context, block, size), size, bytes_left);                           \
    }                                                                                                        \
    static void prefix##_free(void *context, void *block);                                                   \
    RELEASE(prefix##_free, (next).free(context, block), (void *context, void *block), (context, block))      \
    static struct python_allocator prefix##_hooks = {NULL, prefix##_malloc, prefix##_calloc,                 \
                                                     prefix##_realloc, prefix##_free};

PYTHON_HOOKS(buffer, pythons[DOMAIN_OF_BUFFERS])
PYTHON_HOOKS(object, pythons[DOMAIN_OF_OBJECTS])

static void hook_python(void) {
    if (!PyMem_GetAllocator || !PyMem_SetAllocator)
        return;
    // The interpreter frees every object at its end, which would hide a leak. A program that embeds it goes
    // on.
    if (!strncmp(program_invocation_short_name, "python", strlen("python")))
        is_cleaning_up = Py_IsFinalizing ? Py_IsFinalizing : _Py_IsFinalizing;
    for (int domain = DOMAIN_OF_BUFFERS; domain <= DOMAIN_OF_OBJECTS; domain++) {
        struct python_allocator *hooks = domain == DOMAIN_OF_BUFFERS ? &buffer_hooks : &object_hooks;
        PyMem_GetAllocator(domain, &pythons[domain]);
        hooks->context = pythons[domain].context;
        PyMem_SetAllocator(domain, hooks);
    }
}
