// C++'s `new` and `delete`. The standard library's call `malloc`, but those of jemalloc and tcmalloc do not.
#pragma once
#include <dlfcn.h>
#include <stdlib.h>

#include "sampling.h"

// Every form has at most these, and ignores the registers that it has no use for.
#define NEW_PARAMETERS (size_t size, size_t second, size_t third)
#define DELETE_PARAMETERS (void *block, size_t second, size_t third)

struct form {
    const char *name;
    void *next;
    // Whether `next` belongs to the allocator, and so has to be counted here.
    int is_counted;
};

static void find_allocator(void);
static void *allocators_file(void);

static void *file_of(void *function) {
    Dl_info about;
    return dladdr(function, &about) ? about.dli_fbase : NULL;
}

// A C program has no C++ library among its own, but one that it loads later still calls us.
RARE static void *find_next(struct form *form) {
    find_allocator();
    void *next = dlsym(RTLD_NEXT, form->name);
    form->is_counted = next && file_of(next) == allocators_file();
    const char *libraries[] = {"libstdc++.so.6", "libc++.so.1"};
    for (size_t position = 0; !next && position < sizeof(libraries) / sizeof(*libraries); position++) {
        void *library = dlopen(libraries[position], RTLD_LAZY | RTLD_NOLOAD);
        next = library ? dlsym(library, form->name) : NULL;
    }
    dlerror();
    return next;
}

static void *new_by_malloc NEW_PARAMETERS {
    (void)second, (void)third;
    return malloc(size ? size : 1);
}

static void *aligned_new_by_malloc NEW_PARAMETERS {
    (void)third;
    void *block;
    return posix_memalign(&block, second < sizeof(void *) ? sizeof(void *) : second, size ? size : 1) ? NULL
                                                                                                      : block;
}

// There is no library that could throw `bad_alloc`.
static void *or_abort(void *block) {
    if (!block)
        abort();
    return block;
}

static void *new_or_abort NEW_PARAMETERS {
    return or_abort(new_by_malloc(size, second, third));
}

static void *aligned_new_or_abort NEW_PARAMETERS {
    return or_abort(aligned_new_by_malloc(size, second, third));
}

static void delete_by_free DELETE_PARAMETERS {
    (void)second, (void)third;
    free(block);
}

static inline void *next_of(struct form *form, void *otherwise) {
    void *next = __atomic_load_n(&form->next, __ATOMIC_ACQUIRE);
    if (LIKELY(next))
        return next;
    next = find_next(form);
    __atomic_store_n(&form->next, next ? next : otherwise, __ATOMIC_RELEASE);
    return form->next;
}

#define NEW(symbol, otherwise)                                                                               \
    void *symbol NEW_PARAMETERS {                                                                            \
        static struct form form = {#symbol, NULL, 0};                                                        \
        void *(*next)NEW_PARAMETERS = next_of(&form, otherwise);                                             \
        if (!form.is_counted)                                                                                \
            return next(size, second, third);                                                                \
        size_t bytes_left = thread.bytes_left;                                                               \
        return count_once(next(size, second, third), size, bytes_left);                                      \
    }

#define DELETE(symbol)                                                                                       \
    void symbol DELETE_PARAMETERS {                                                                          \
        static struct form form = {#symbol, NULL, 0};                                                        \
        void(*next) DELETE_PARAMETERS = next_of(&form, delete_by_free);                                      \
        if (form.is_counted && may_be_reported(block))                                                       \
            forget(block);                                                                                   \
        next(block, second, third);                                                                          \
    }

// For single objects and for arrays.
#define BOTH_NEW(rest, otherwise) NEW(_Znwm##rest, otherwise) NEW(_Znam##rest, otherwise)
#define BOTH_DELETE(rest) DELETE(_ZdlPv##rest) DELETE(_ZdaPv##rest)

// clang-format off
BOTH_NEW(, new_or_abort)
BOTH_NEW(RKSt9nothrow_t, new_by_malloc)
BOTH_NEW(St11align_val_t, aligned_new_or_abort)
BOTH_NEW(St11align_val_tRKSt9nothrow_t, aligned_new_by_malloc)
BOTH_DELETE()
BOTH_DELETE(m)
BOTH_DELETE(RKSt9nothrow_t)
BOTH_DELETE(St11align_val_t)
BOTH_DELETE(mSt11align_val_t)
BOTH_DELETE(St11align_val_tRKSt9nothrow_t)
// clang-format on
