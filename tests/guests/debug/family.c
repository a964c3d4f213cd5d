// Forks a child that does some work of its own.
// cc: -O0
#include <sys/wait.h>
#include <unistd.h>

static int work(int share) {
    return 2 * share;
}

int main(void) {
    pid_t child = fork();
    if (child == 0)
        return work(21);
    waitpid(child, NULL, 0);
    return work(1);
}
