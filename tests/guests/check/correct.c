// Correct code that a checker could take for wrong. Helgrind does, as it knows no atomics or pipes.
#include "check.h"
#include <linux/futex.h>
#include <malloc.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <wchar.h>

// Vector code reads past each of these, into slack, headers and freed neighbours.
static void strings(void) {
    for (size_t length = 0; length < 150; length++) {
        char *text = HIDE(malloc(length + 1)), *copy = HIDE(malloc(length + 40));
        wchar_t *wide = HIDE(malloc((length + 1) * sizeof *wide));
        free(HIDE(malloc(length)));
        memset(text, 'a', length);
        wmemset(wide, L'a', length);
        text[length] = wide[length] = 0;
        BRANCH(strlen(strcpy(copy, text)) + wcslen(wide) != 2 * length);
        BRANCH(strcmp(HIDE(copy), text) || strcasecmp(copy, text) || memcmp(copy, text, length));
        BRANCH(strchr(copy, 'b') || strrchr(text, 'b') || memchr(text, 'b', length));
        BRANCH(strstr(strcat(copy, "xyz"), "ab") || strspn(text, "ab") != strcspn(text, "xy"));
        BRANCH(snprintf(copy, length + 40, "%s %d", text, 5) < 0);
        free(text), free(copy), free(wide);
    }
}

static void on_signal(int number, siginfo_t *info, __attribute__((unused)) void *context) {
    BRANCH(info->si_signo != number);
}

static void kernel(void) {
    struct stat *status = HIDE(malloc(sizeof *status));
    BRANCH(stat("/", status) || status->st_rdev);
    free(status);
    char *roomy = HIDE(malloc(1));
    ((volatile char *)roomy)[malloc_usable_size(roomy) - 1] = 1;
    free(roomy);
    // The program maps what the allocator has just given back.
    free(HIDE(malloc(1 << 20)));
    char *mapped = mmap(NULL, 1 << 20, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    BRANCH(mapped[8192]);
    sigaction(SIGUSR1, &(struct sigaction){.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO}, NULL);
    raise(SIGUSR1);
}

static volatile int by_atomic, by_futex, by_pipe, by_once, futex_word;
static atomic_int is_published;
static pthread_once_t once = PTHREAD_ONCE_INIT;
static int ends[2];

static void initialize(void) { by_once = 1; }

static void *send(void *unused) {
    pthread_once(&once, initialize);
    by_atomic = by_once;
    is_published = 1;
    by_futex = 1;
    while (syscall(SYS_futex, &futex_word, FUTEX_WAKE_PRIVATE, 1) != 1)
        usleep(1000);
    by_pipe = 1;
    BRANCH(write(ends[1], "", 1) != 1);
    return unused;
}

static void *receive(void *unused) {
    char byte;
    pthread_once(&once, initialize);
    sink = by_once;
    while (!is_published)
        usleep(1000);
    sink = by_atomic;
    syscall(SYS_futex, &futex_word, FUTEX_WAIT_PRIVATE, 0, NULL);
    sink = by_futex;
    BRANCH(read(ends[0], &byte, 1) != 1 || !by_pipe);
    return unused;
}

// Each of these gets the stack and the blocks of the one before, which nobody has joined.
static void *come_and_go(void *unused) {
    volatile char local[64], *block = HIDE(malloc(64));
    local[9] = block[9] = 1;
    free((char *)block);
    return local[9] ? unused : NULL;
}

static void run(void) {
    strings();
    kernel();
    BRANCH(pipe(ends));
    both(send, receive);
    for (int i = 0; i < 3; i++) {
        pthread_detach(start(come_and_go, NULL));
        usleep(20000);
    }
}
