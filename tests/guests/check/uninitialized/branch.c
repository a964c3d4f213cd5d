#include "../check.h"

static void run(void) {
    int *numbers = HIDE(malloc(40)); // related
    for (int i = 0; i < (fixed ? 10 : 9); i++)
        numbers[i] = i;
    BRANCH(HIDE(numbers)[9] == 7); // fault
    free(numbers);
}
