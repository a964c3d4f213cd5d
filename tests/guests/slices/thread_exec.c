// A second thread calls exec while the first spins, and takes over the first's id.
// cc: -pthread
#include "slices.h"
#include <pthread.h>

static void *replace(void *program) {
    puts("in the second thread");
    fflush(stdout);
    execlp(program, program, "again", NULL);
    exit(1);
}

int main(int count, char **arguments) {
    if (count > 1) {
        printf("after exec, the thread's id is the pid: %d\n", gettid() == getpid());
        return 0;
    }
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, replace, arguments[0]) == 0);
    for (;;)
        hot_loop();
}
