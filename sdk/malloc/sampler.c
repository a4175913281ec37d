// A library for LD_PRELOAD that samples the allocations of whichever allocator comes after it.
#define _GNU_SOURCE
#include <malloc.h>

#include "operators.h"
#include "python.h"

#define MAX_STRATUM ((size_t)1 << 32)

// It tells profcol that this file's frames are not the program's.
const char profcol_malloc_sampler = 1;

static void *first_malloc(size_t size);
static void *first_calloc(size_t count, size_t size);
static void first_free(void *block);

// The loader allocates before any constructor has run, so the first calls look the allocator up.
static struct {
    void *(*malloc)(size_t size);
    void *(*calloc)(size_t count, size_t size);
    void (*free)(void *block);
    void *(*realloc)(void *block, size_t size);
    void *(*valloc)(size_t size);
    void *(*memalign)(size_t alignment, size_t size);
    void *(*aligned_alloc)(size_t alignment, size_t size);
    int (*posix_memalign)(void **block, size_t alignment, size_t size);
} next = {.malloc = first_malloc, .calloc = first_calloc, .free = first_free};

static void find_allocator(void) {
    static int has_begun;
    if (LIKELY(has_begun))
        return;
    has_begun = 1;
    next.free = dlsym(RTLD_NEXT, "free");
    next.realloc = dlsym(RTLD_NEXT, "realloc");
    next.valloc = dlsym(RTLD_NEXT, "valloc");
    next.memalign = dlsym(RTLD_NEXT, "memalign");
    next.aligned_alloc = dlsym(RTLD_NEXT, "aligned_alloc");
    next.posix_memalign = dlsym(RTLD_NEXT, "posix_memalign");
    next.calloc = dlsym(RTLD_NEXT, "calloc");
    next.malloc = dlsym(RTLD_NEXT, "malloc");
}

static void *allocators_file(void) {
    return file_of(next.malloc);
}

// An older glibc's `dlsym` asks for memory itself, and gets by without.
static void *first_malloc(size_t size) {
    find_allocator();
    return next.malloc == first_malloc ? NULL : next.malloc(size);
}

static void *first_calloc(size_t count, size_t size) {
    find_allocator();
    return next.calloc == first_calloc ? NULL : next.calloc(count, size);
}

static void first_free(void *block) {
    find_allocator();
    if (next.free != first_free)
        next.free(block);
}

RARE static void *sampled_malloc(size_t size) {
    size_t weight = weigh();
    return report(next.malloc(size), size, weight);
}

// The usual way ends in a jump to the allocator, and needs no frame.
void *malloc(size_t size) {
    return is_within_gap(size) ? next.malloc(size) : sampled_malloc(size);
}

RELEASE(free, next.free(block), (void *block), (block))

// In musl, this and those below call `malloc`.
void *calloc(size_t count, size_t size) {
    size_t bytes_left = thread.bytes_left;
    return count_once(next.calloc(count, size), count * size, bytes_left);
}

void *realloc(void *block, size_t size) {
    find_allocator();
    if (may_be_reported(block))
        forget(block);
    size_t bytes_left = thread.bytes_left;
    return count_once(next.realloc(block, size), size, bytes_left);
}

void *valloc(size_t size) {
    find_allocator();
    size_t bytes_left = thread.bytes_left;
    return count_once(next.valloc(size), size, bytes_left);
}

void *memalign(size_t alignment, size_t size) {
    find_allocator();
    size_t bytes_left = thread.bytes_left;
    return count_once(next.memalign(alignment, size), size, bytes_left);
}

void *aligned_alloc(size_t alignment, size_t size) {
    find_allocator();
    size_t bytes_left = thread.bytes_left;
    return count_once(next.aligned_alloc(alignment, size), size, bytes_left);
}

int posix_memalign(void **block, size_t alignment, size_t size) {
    find_allocator();
    size_t bytes_left = thread.bytes_left;
    int error = next.posix_memalign(block, alignment, size);
    if (!error)
        count_once(*block, size, bytes_left);
    return error;
}

__attribute__((constructor)) static void start(void) {
    find_allocator();
    const char *text = getenv("PROFCOL_SAMPLE_BYTES");
    long bytes = text ? atol(text) : 0;
    if (bytes > 0 && (size_t)bytes <= MAX_STRATUM)
        usual_stratum = bytes;
    has_started = 1;
    hook_python();
}
