#include "../check.h"

struct person {
    long age[3];
    char *volatile name;
};

static void run(void) {
    struct person *person = HIDE(malloc(sizeof *person));
    person->name = malloc(24); // fault
    if (fixed)
        free(person->name);
    free(HIDE(person));
}
