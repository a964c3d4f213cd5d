#include "../check.h"

static void run(void) {
    volatile char *text = HIDE(malloc(10)); // related
    for (int i = 0; i < (fixed ? 10 : 11); i++)
        text[i] = 'x'; // fault
    free((char *)text);
}
