// A little of everything that a debugger has to follow. It ends by becoming another program.
// cc: -O0
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static volatile int signals_seen;
static char inbox[8];
static int counters[8];
static char large[2][40000];
static char untouched[3][4096] __attribute__((aligned(4096), used));

static int triple(int number) {
    counters[0] += 1000;
    printf("tripling %d\n", number);
    return 3 * number;
}

static void on_signal(int number) {
    signals_seen += number;
}

static void vectors(void) {
    static const int lanes[8] = {1, 2, 3, 4, 5, 6, 7, 8};
    __asm__ volatile("vmovdqu %0, %%ymm3; fldpi\n"
                     "vectors_loaded: fstp %%st(0); vzeroupper"
                     :
                     : "m"(lanes)
                     : "xmm3");
}

static void copy(void) {
    void *to = large[1], *from = large[0] + 1;
    unsigned long length = sizeof large[0] - 1;
    memset(large[0], 7, sizeof large[0]);
    __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(length) : : "memory");
}

static void rewrite(void) {
    int rights = PROT_READ | PROT_WRITE | PROT_EXEC;
    unsigned char *code = mmap(NULL, 4096, rights, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (unsigned char round = 1; round <= 3; round++) {
        // mov $round, %eax; ret
        memcpy(code, (unsigned char[]){0xb8, round, 0, 0, 0, 0xc3}, 6);
        counters[7] += ((int (*)(void))code)();
    }
    munmap(code, 4096);
}

static void receive(void) {
    int ends[2];
    if (pipe(ends) || write(ends[1], "letter", 6) != 6 || read(ends[0], inbox, 6) != 6)
        abort();
}

static void count(void) {
    for (int i = 0; i < 8; i++)
        counters[i] += i + 1;
}

static void round_of_work(void) {
    raise(SIGUSR1);
    copy();
    rewrite();
    usleep(20000);
}

int main(int argc, char **argv) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    signal(SIGUSR1, on_signal);
    printf("result %d\n", triple(argc));
    count();
    vectors();
    receive();
    for (int round = 0; round < 10; round++)
        round_of_work();
    printf("counter %d\n", counters[0]);
    if (argc > 1) {
        for (volatile int spin = 0; spin < 3000000; spin++) {}
        execv(argv[1], argv + 1);
    }
    return 3;
}
