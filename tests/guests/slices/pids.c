// Two processes get pid 777 in turn, and a third is process 1 of a pid namespace of its own.
#include "slices.h"
#include <sched.h>

static void run(const char *name) {
    pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_NAME, name);
        printf("%s is %d\n", name, getpid());
        exit(0);
    }
    reap(child);
}

static void run_as_777(const char *name) {
    int last = open("/proc/sys/kernel/ns_last_pid", O_WRONLY);
    CHECK(write(last, "776", 3) == 3);
    run(name);
}

int main(void) {
    run_as_777("first");
    run_as_777("second");
    CHECK(unshare(CLONE_NEWPID) == 0);
    run("contained");
}
