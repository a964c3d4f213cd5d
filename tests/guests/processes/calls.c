// Makes system calls whose decoding `relog strace` is checked on, and ends with a crash.
#include <fcntl.h>
#include <signal.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <unistd.h>

static void ignore(int signal) { (void)signal; }

int main(void) {
    int ends[2];
    char buffer[64];
    struct iovec parts[] = {{"one ", 4}, {"two\n", 4}};
    open("/no/such file", O_RDONLY | O_CLOEXEC);
    if (pipe2(ends, O_NONBLOCK) != 0 || writev(ends[1], parts, 2) != 8 ||
        read(ends[0], buffer, sizeof buffer) != 8) {
        return 1;
    }

    sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 50000}, {0, 50000}}, NULL);
    pause();
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 0}, {0, 0}}, NULL);
    *(volatile int *)0x1000 = 1;
    return 0;
}
