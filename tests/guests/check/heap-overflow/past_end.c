#include "../check.h"

static void run(void) {
    int *numbers = HIDE(calloc(6, sizeof *numbers)); // related
    sink = numbers[fixed ? 5 : 6]; // fault
    free(numbers);
}
