#include "../check.h"

static void run(void) {
    char *text = HIDE(malloc(5)); // related
    memcpy(text, fixed ? "four" : "five!", 5);
    sink = strlen(HIDE(text)); // fault
    free(text);
}
