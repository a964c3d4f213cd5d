// A thread forks and sends signals while its siblings compute, and write pages that a fork protects.
#include "vcpus.h"

enum { WORKERS = 2, FORKS = 5, PAGES = 16 };
static volatile long cells[WORKERS][PAGES][PAGE / sizeof(long)];
static atomic_int is_over, signals;

static void count_signal(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)info, (void)context;
    signals++;
}

static void *compute(void *number) {
    move_to((long)number + 1);
    long rounds = 0;
    for (; !is_over; rounds++)
        for (int page = 0; page < PAGES; page++) cells[(long)number][page][0]++;
    return (void *)rounds;
}

int main(void) {
    handle(SIGUSR1, count_signal);
    pthread_t workers[WORKERS];
    for (long i = 0; i < WORKERS; i++) workers[i] = start(compute, i);
    move_to(0);
    for (int round = 0; round < FORKS; round++) {
        int status, child = fork();
        if (!child) {
            long before = cells[0][0][0];
            usleep(2000);
            _exit(cells[0][0][0] != before);
        }
        CHECK(pthread_kill(workers[round % WORKERS], SIGUSR1) == 0);
        CHECK(waitpid(child, &status, 0) == child && status == 0);
        while (signals <= round) usleep(500);
    }
    is_over = 1;
    for (int i = 0; i < WORKERS; i++) {
        long rounds = join(workers[i]);
        for (int page = 0; page < PAGES; page++) CHECK(cells[i][page][0] == rounds);
        printf("~ %ld rounds\n", rounds);
    }
    printf("%d signals\n", signals);
}
