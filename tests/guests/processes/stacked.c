// Keeps making a call on whose return the kernel stacks many signal handlers.
#include <signal.h>
#include <stddef.h>
#include <time.h>

enum { SIGNALS = 24 };

static void handler(int number) {
    (void)number;
}

int main(void) {
    sigset_t all;
    sigfillset(&all);
    for (int i = 0; i < SIGNALS; i++) {
        signal(SIGRTMIN + i, handler);
    }
    while (clock() < CLOCKS_PER_SEC / 10) {
        sigprocmask(SIG_BLOCK, &all, NULL);
        for (int i = 0; i < SIGNALS; i++) {
            raise(SIGRTMIN + i);
        }
        sigprocmask(SIG_UNBLOCK, &all, NULL);
    }
    return 0;
}
