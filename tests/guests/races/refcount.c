// A reference count is lowered and tested in two steps, so both owners can free the object.
// cc: -O0
#include "race.h"

static _Atomic int references = 2;
static void *object;

static void *release(void *unused) {
    work(1000);
    references--;
    if (references == 0) free(object);
    return unused;
}

int main(void) {
    object = malloc(4000);
    both(release, release);
}
