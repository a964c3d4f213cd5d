// Double initialisation: two threads each find that there is no instance yet.
// cc: -O0
#include "race.h"

static int instances[2], *instance, *seen[2];

static void *get(void *number) {
    work(1000);
    if (!instance) instance = &instances[(long)number];
    seen[(long)number] = instance;
    return NULL;
}

int main(void) {
    both(get, get);
    assert(seen[0] == seen[1]);
}
