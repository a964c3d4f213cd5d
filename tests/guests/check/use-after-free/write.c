#include "../check.h"

static void run(void) {
    volatile char *text = HIDE(malloc(100));
    if (!fixed)
        free((char *)HIDE(text)); // related
    text[50] = 1; // fault
    if (fixed)
        free((char *)text);
}
