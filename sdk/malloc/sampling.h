// Chooses allocations, and reports them and their frees through USDTs.
//
// A thread's allocations are laid end to end and cut into strata, with one random point in each. An
// allocation weighs as much as the strata whose points it holds. That is unbiased, and keeps totals within a
// stratum.
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <time.h>

#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define RARE __attribute__((noinline, cold))

#define USUAL_STRATUM ((size_t)512 << 10)
// After a burst, samples are thinned until the process has about a thousand a second.
#define NS_PER_SAMPLE 1000000LL
#define BURST_SAMPLES 8192
#define SAMPLES_PER_DOUBLING 256
#define MAX_DOUBLINGS 24
#define BUCKET_BITS 14
#define BUCKET_SLOTS 8

// A USDT is an instruction that does nothing, and a note that tells a tracer where it and its arguments are.
#define USDT(name, operands, ...)                                                                            \
    __asm__ volatile("0: nop\n"                                                                              \
                     ".pushsection .note.stapsdt, \"\", \"note\"\n"                                          \
                     ".balign 4\n"                                                                           \
                     ".4byte 8, 2f - 1f, 3\n"                                                                \
                     ".asciz \"stapsdt\"\n"                                                                  \
                     "1: .8byte 0b, usdt_base, 0\n"                                                          \
                     ".asciz \"otel_memory\", \"" name "\", \"" operands "\"\n"                              \
                     "2: .balign 4\n"                                                                        \
                     ".popsection" ::__VA_ARGS__)
__asm__(".pushsection .stapsdt.base, \"a\"\nusdt_base: .byte 0\n.popsection");

static size_t usual_stratum = USUAL_STRATUM;
// Before our constructor, a sanitizer may not have found the functions that it wraps.
static int has_started;
static int (*is_cleaning_up)(void);
// When the samples so far would have ended at the steady rate. A race only loses a count.
static int64_t paid_until_ns;

// Any other model of access could allocate.
static _Thread_local __attribute__((tls_model("initial-exec"))) struct {
    // Up to the next point, and from there to the end of its stratum.
    size_t bytes_left;
    size_t after_point;
    size_t stratum;
    uint64_t random;
} thread;

// The blocks that have been reported, by their hash. Nearly every `free` looks only at a count of 0.
static uint8_t counts[1 << BUCKET_BITS];
static void *blocks[1 << BUCKET_BITS][BUCKET_SLOTS];

static inline size_t bucket_of(const void *block) {
    return (uintptr_t)block * 0x9e3779b97f4a7c15 >> (64 - BUCKET_BITS);
}

static inline int may_be_reported(const void *block) {
    return __atomic_load_n(&counts[bucket_of(block)], __ATOMIC_RELAXED) != 0;
}

static int exchange_block(size_t bucket, void *before, void *after) {
    for (int slot = 0; slot < BUCKET_SLOTS; slot++) {
        void **place = &blocks[bucket][slot], *expected = before;
        if (__atomic_load_n(place, __ATOMIC_RELAXED) == before &&
            __atomic_compare_exchange_n(place, &expected, after, 0, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
            __atomic_fetch_add(&counts[bucket], after ? 1 : -1, __ATOMIC_RELAXED);
            return 1;
        }
    }
    return 0;
}

RARE static void report_free(void *block) {
    USDT("free", "8@%0", "r"(block));
}

// It comes before the block is freed, after which another thread could be given the same.
RARE static void forget(void *block) {
    if (block && exchange_block(bucket_of(block), block, NULL) && !(is_cleaning_up && is_cleaning_up()))
        report_free(block);
}

static int64_t now_ns(void) {
    struct timespec time = {0};
    if (has_started)
        clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static size_t random_below(size_t limit) {
    thread.random = thread.random * 6364136223846793005 + 1442695040888963407;
    return (unsigned __int128)thread.random * limit >> 64;
}

// Past the rate, a light sample is kept by chance and weighs more. Wider strata would be cheaper, but a
// thread that then allocates little would never get to the end of one.
static size_t thinned(size_t weight, int64_t now) {
    int64_t paid_until = __atomic_load_n(&paid_until_ns, __ATOMIC_RELAXED);
    paid_until = (paid_until > now ? paid_until : now) + NS_PER_SAMPLE;
    int64_t doublings = ((paid_until - now) / NS_PER_SAMPLE - BURST_SAMPLES) / SAMPLES_PER_DOUBLING;
    size_t least =
        doublings <= 0 ? 0 : usual_stratum << (doublings < MAX_DOUBLINGS ? doublings : MAX_DOUBLINGS);
    if (!weight || (weight < least && random_below(least) >= weight))
        return 0;
    __atomic_store_n(&paid_until_ns, paid_until, __ATOMIC_RELAXED);
    return weight < least ? least : weight;
}

// Counts the bytes, and tells whether they hold no point. If they do, `weigh` has to follow.
static inline int is_within_gap(size_t size) {
    return LIKELY(!__builtin_sub_overflow(thread.bytes_left, size, &thread.bytes_left));
}

RARE static size_t weigh(void) {
    size_t beyond_point = -thread.bytes_left, weight = 0, stratum = usual_stratum;
    int64_t now = now_ns();
    thread.random ^= now ^ (uintptr_t)&thread;
    for (;;) {
        size_t whole = beyond_point > thread.after_point ? (beyond_point - thread.after_point) / stratum : 0;
        weight += thread.stratum + whole * stratum;
        beyond_point -= whole * stratum;
        size_t point = random_below(stratum), gap = thread.after_point + point;
        thread.stratum = stratum, thread.after_point = stratum - point;
        if (beyond_point <= gap) {
            thread.bytes_left = gap - beyond_point;
            return thinned(weight, now);
        }
        beyond_point -= gap;
    }
}

RARE static void *report(void *block, size_t size, size_t weight) {
    if (!block || !weight)
        return block;
    USDT("alloc", "8@%0 8@%1 8@%2", "r"(block), "r"(size), "r"(weight));
    // A block whose free would go unseen must not look like a leak.
    if (!exchange_block(bucket_of(block), NULL, block))
        report_free(block);
    return block;
}

// `bytes_left` is from before the call that gave the block. If it has changed, an inner call has counted
// that.
static inline void *count_once(void *block, size_t size, size_t bytes_left) {
    return thread.bytes_left != bytes_left || is_within_gap(size) ? block : report(block, size, weigh());
}

#define RELEASE(name, call, parameters, arguments)                                                           \
    RARE static void reported_##name parameters {                                                            \
        forget(block);                                                                                       \
        call;                                                                                                \
    }                                                                                                        \
    void name parameters {                                                                                   \
        if (LIKELY(!may_be_reported(block)))                                                                 \
            call;                                                                                            \
        else                                                                                                 \
            reported_##name arguments;                                                                       \
    }
