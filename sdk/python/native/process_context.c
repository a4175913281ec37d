// A mapping named OTEL_CTX, whose header points to the encoded resource.
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "process_context.h"

#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

// Older headers lack these.
enum { CLOSE_ON_EXEC = 1, ALLOW_SEALING = 2, NO_EXEC_SEAL = 8, SET_VMA = 0x53564d41 };
#define NAME "OTEL_CTX"

struct header {
    char signature[8];
    uint32_t version;
    _Atomic uint32_t size;
    // 0 during an update.
    _Atomic uint64_t published_at;
    char *_Atomic payload;
};

static struct header *header;
// A fork does not inherit the mapping.
static pid_t owner;

static struct header *map_header(void) {
    int file = (int)syscall(SYS_memfd_create, NAME, CLOSE_ON_EXEC | ALLOW_SEALING | NO_EXEC_SEAL);
    if (file < 0)
        file = (int)syscall(SYS_memfd_create, NAME, CLOSE_ON_EXEC | ALLOW_SEALING);
    int has_file = file >= 0 && !ftruncate(file, sizeof(struct header));
    struct header *mapped = mmap(NULL, sizeof(struct header), PROT_READ | PROT_WRITE,
                                 MAP_PRIVATE | (has_file ? 0 : MAP_ANONYMOUS), has_file ? file : -1, 0);
    if (file >= 0)
        close(file);
    if (mapped == MAP_FAILED)
        return NULL;
    madvise(mapped, sizeof(struct header), MADV_DONTFORK);
    *mapped = (struct header){.signature = NAME, .version = 2};
    return mapped;
}

int publish_process_context(const char *payload, size_t size) {
    if (!header || owner != getpid()) {
        header = map_header();
        owner = getpid();
    }
    char *copy = header ? malloc(size) : NULL;
    if (!copy)
        return -1;
    memcpy(copy, payload, size);
    struct timespec now;
    clock_gettime(CLOCK_BOOTTIME, &now);
    uint64_t nanos = (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
    uint64_t before = atomic_exchange(&header->published_at, 0);
    char *old = atomic_exchange(&header->payload, copy);
    header->size = (uint32_t)size;
    header->published_at = nanos > before ? nanos : before + 1;
    // Readers may watch for this call, so it is made also where the file gives the name.
    prctl(SET_VMA, 0, header, sizeof(struct header), NAME);
    free(old);
    return 0;
}
