// Workers compute for a while, and then push their results on a list without a lock.
// cc: -O0
#include "race.h"

static struct result {
    struct result *next;
} results[2], *list;

static void *compute(void *number) {
    work(300000);
    struct result *own = &results[(long)number];
    own->next = list;
    list = own;
    return NULL;
}

int main(void) {
    both(compute, compute);
    assert(list->next);
}
