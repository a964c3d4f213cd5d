#include "../check.h"

static void *release(void *block) {
    free(block); // related
    return HIDE((void *)NULL);
}

static void run(void) {
    long *numbers = HIDE(calloc(8, sizeof *numbers));
    pthread_join(start(release, fixed ? malloc(1) : numbers), NULL);
    sink = numbers[6]; // fault
    if (fixed)
        free(numbers);
}
