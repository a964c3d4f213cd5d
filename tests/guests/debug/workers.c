// Threads that share a table, long after start-up. One of them spoils it, and another crashes.
// cc: -O0 -fPIE -pie
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

static __thread int worker_id = -1;
static int (*plugin_work)(int);
static pthread_barrier_t barrier;
static int answer = 42;

static struct {
    long totals[3];
    int *result;
} table = {.result = &answer};

static void record(int slot, long value) {
    table.totals[slot] = value; // the overflow
}

static void *work(void *argument) {
    worker_id = (int)(long)argument;
    pthread_setname_np(pthread_self(), worker_id == 3 ? "spoiler" : "worker");
    pthread_barrier_wait(&barrier);
    record(worker_id, plugin_work(worker_id));
    pthread_barrier_wait(&barrier);
    pause();
    return NULL;
}

int main(int argc, char **argv) {
    void *plugin = argc == 2 ? dlopen(argv[1], RTLD_NOW) : NULL;
    if (!plugin)
        return 1;
    plugin_work = (int (*)(int))dlsym(plugin, "plugin_work");
    pthread_barrier_init(&barrier, NULL, 4);
    for (long id = 1; id <= 3; id++) {
        pthread_t thread;
        pthread_create(&thread, NULL, work, (void *)id);
    }
    for (int tick = 0; tick < 6; tick++)
        usleep(250000);
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    return *table.result; // the crash
}
