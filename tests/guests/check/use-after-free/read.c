#include "../check.h"

static void run(void) {
    long *numbers = HIDE(calloc(8, sizeof *numbers));
    if (!fixed)
        free(HIDE(numbers)); // related
    sink = numbers[5]; // fault
    if (fixed)
        free(numbers);
}
