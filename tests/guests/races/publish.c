// An object is published before it is filled in.
// cc: -O0
#include "race.h"

static struct config {
    const char *name;
} storage, *volatile config;

static void *load(void *unused) {
    work(1000);
    config = &storage;
    config->name = "relog";
    return unused;
}

static void *use(void *unused) {
    work(1000);
    return config ? (void *)strlen(config->name) : unused;
}

int main(void) { both(load, use); }
