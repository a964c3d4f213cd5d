// One process reads a counter that another writes. The writer takes another name, which leaves it
// outside the reader's slice.
#include "exact.h"
#include <sys/prctl.h>

int main(void) {
    volatile uint64_t *counter = (uint64_t *)map(PAGE, PROT_READ | PROT_WRITE, MAP_SHARED);
    volatile uint64_t *stop = counter + 1;
    pid_t writer = fork();
    if (writer == 0) {
        prctl(PR_SET_NAME, "writer");
        while (!*stop)
            ++*counter;
        _exit(0);
    }
    uint64_t last = 0, looks = 0;
    for (int changes = 0; changes < 4; looks++) {
        uint64_t now = *counter;
        if (now != last) {
            CHECK(now > last);
            printf("~ %lu after %lu looks\n", now, looks);
            last = now;
            changes++;
        }
    }
    *stop = 1;
    CHECK(wait(NULL) == writer);
    puts("the counter only rose");
}
