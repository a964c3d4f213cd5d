// Use after free: the log is closed without waiting for the worker that writes to it.
// cc: -O0
#include "race.h"

static struct log {
    long lines;
} *logger;
static volatile int is_stopping;

static void *serve(void *unused) {
    while (!is_stopping) {
        struct log *log = logger;
        if (log) assert(log->lines++ < 1000000);
        work(20000);
    }
    return unused;
}

int main(void) {
    logger = calloc(1, sizeof *logger);
    pthread_t worker;
    pthread_create(&worker, NULL, serve, NULL);
    usleep(500);
    struct log *log = logger;
    is_stopping = 1, logger = NULL;
    free(log);
    pthread_join(worker, NULL);
}
