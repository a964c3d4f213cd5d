#include "../check.h"

static void run(void) {
    volatile int *numbers = HIDE(fixed ? calloc(4, 4) : malloc(16)); // related
    int sum = 0;
    for (int i = 0; i < 4; i++)
        sum += 3 * numbers[i];
    BRANCH(sum > 100); // fault
    free((int *)numbers);
}
