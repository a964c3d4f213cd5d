/* A parent that never sees the secret, a child that does, and then a child that does not. */
#include <fcntl.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { LENGTH = 24, PAGE = 4096, SIZE = 32 * PAGE };

static unsigned char *map(void) {
    return mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

/* Forks with four bytes in a register. The parent wipes it at once, and the child gets it. */
static uint32_t bequeath(const unsigned char *bytes) {
    uint64_t result = SYS_fork;
    uint32_t legacy;
    __asm__ volatile("mov (%2), %1; syscall; test %0, %0; jz 1f; xor %1, %1; 1:"
                     : "+a"(result), "=&b"(legacy)
                     : "r"(bytes)
                     : "rcx", "r11", "cc", "memory");
    if (result != 0) {
        wait(NULL);
        /* Outlasts the cut, which would otherwise reach into the next process. */
        __asm__ volatile("mov $1000, %%edi; 1: dec %%edi; jnz 1b; syscall" : : "a"(SYS_exit) : "rdi");
    }
    return legacy;
}

static void keeper(const char *path) {
    unsigned char *pages = map();
    if (read(open(path, O_RDONLY), pages, LENGTH) != LENGTH)
        exit(1);
    for (int page = 1; page < SIZE / PAGE; page++)
        memcpy(pages + page * PAGE, pages, LENGTH);
    /* Keeps the child from running before its parent waits. */
    sched_setscheduler(0, SCHED_FIFO | SCHED_RESET_ON_FORK, &(struct sched_param){1});
    uint32_t legacy = bequeath(pages);
    printf("inherited <%.4s>\n", (const char *)&legacy);
}

/* Gets the frames that the keeper has left. */
static void bystander(__attribute__((unused)) const char *path) {
    volatile unsigned char *pages = map();
    for (int page = 0; page < SIZE / PAGE; page++)
        pages[page * PAGE] += 1;
    printf("counted %d\n", pages[SIZE - PAGE]);
}

static void run(const char *name, void (*child)(const char *), const char *path) {
    if (fork() == 0) {
        prctl(PR_SET_NAME, name);
        child(path);
        exit(0);
    }
    wait(NULL);
}

int main(int argc, char **argv) {
    run("keeper", keeper, argv[argc - 1]);
    run("bystander", bystander, NULL);
    return 0;
}
