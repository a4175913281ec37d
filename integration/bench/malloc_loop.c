// Prints the nanoseconds that a malloc and its free take, with a thousand small blocks alive.
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { LIVE = 1024, CALLS = 50000000 };

int main(void) {
    static void *volatile blocks[LIVE];
    for (unsigned call = 0; call < CALLS; call++) {
        free(blocks[call % LIVE]);
        blocks[call % LIVE] = malloc(16 + call % 7 * 16);
    }
    printf("%f\n", 1e9 * (double)clock() / CLOCKS_PER_SEC / CALLS);
}
