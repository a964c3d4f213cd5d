// fork, vfork and exec, with a hot loop on each side of each.
#include "exact.h"

static volatile int written_by_child;

static void wait_for(const char *what, pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status));
    printf("%s: status %d, the parent sees %d\n", what, WEXITSTATUS(status), written_by_child);
}

int main(int count, char **arguments) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    hot_loop();
    if (count > 1) {
        printf("running again, %s\n", arguments[1]);
        return strcmp(arguments[1], "in a child") == 0 ? 5 : 0;
    }

    pid_t child = fork();
    hot_loop();
    if (child == 0) {
        written_by_child = 1;
        puts("forked");
        _exit(4);
    }
    wait_for("fork", child);

    child = vfork();
    if (child == 0) {
        hot_loop();
        written_by_child = 2;
        execlp(arguments[0], arguments[0], "in a child", NULL);
        _exit(1);
    }
    wait_for("vfork", child);

    execlp(arguments[0], arguments[0], "in place", NULL);
    return 1;
}
