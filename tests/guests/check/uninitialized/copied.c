#include "../check.h"

struct record {
    char tag;
    long used, spare[3];
};

static void run(void) {
    struct record *record = HIDE(malloc(sizeof *record)); // related
    record->tag = 1;
    record->used = 2;
    struct record copy = *HIDE(record), *again = HIDE(malloc(sizeof copy));
    memcpy(again, HIDE(&copy), sizeof copy - fixed);
    BRANCH(fixed ? again->used : again->spare[1]); // fault
    free(again);
    free(record);
}
