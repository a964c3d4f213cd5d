#include "../check.h"

struct Owner {
    long *volatile data = new long;
    __attribute__((noinline)) ~Owner() { delete data; }
};

static void run() {
    Owner *first = new Owner, *second = fixed ? new Owner : new Owner(*first);
    delete first; // related
    delete second; // fault
    sink = 0;
}
