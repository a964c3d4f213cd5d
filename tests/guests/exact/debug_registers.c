// Hardware breakpoints and watchpoints, set as gdb sets them, fire where they should and only there.
#include "exact.h"
#include <stddef.h>
#include <sys/ptrace.h>
#include <sys/user.h>

// DR7: register 0 watches writes to 4 bytes, 1 any access to 8, 2 execution, and 3 writes to 1.
enum { ENABLE = 0x55, CONDITIONS = 0x10bd << 16 };
static volatile int written, beside;
static volatile long accessed;
static char filled[3 * PAGE];

static __attribute__((noipa)) void called(void) { beside++; }

static void child(void) {
    ptrace(PTRACE_TRACEME, 0, 0, 0);
    raise(SIGSTOP);
    // Long enough for KVM, which would not stop.
    unsigned rounds = HOT_ROUNDS / 6;
    __asm__ volatile("1: dec %0; jnz 1b" : "+r"(rounds) : : "cc");
    beside = written;
    written = 1;
    beside = accessed;
    called();
    called();
    char *to = filled;
    size_t length = sizeof filled;
    __asm__ volatile("rep stosb" : "+D"(to), "+c"(length) : "a"(1) : "memory");
    _exit(0);
}

static size_t debug_register(int number) {
    return offsetof(struct user, u_debugreg) + number * sizeof(long);
}

int main(void) {
    int status, pid = fork();
    if (!pid) child();
    CHECK(wait(&status) == pid);
    uintptr_t values[] = {(uintptr_t)&written, (uintptr_t)&accessed, (uintptr_t)called,
                          (uintptr_t)&filled[PAGE + 5]};
    for (size_t i = 0; i < COUNT(values); i++)
        CHECK(ptrace(PTRACE_POKEUSER, pid, debug_register(i), values[i]) == 0);
    CHECK(ptrace(PTRACE_POKEUSER, pid, debug_register(7), ENABLE | CONDITIONS) == 0);

    const int expected[] = {0, 1, 2, 2, 3};
    for (size_t i = 0; i < COUNT(expected); i++) {
        CHECK(ptrace(PTRACE_CONT, pid, 0, 0) == 0 && wait(&status) == pid);
        CHECK(WIFSTOPPED(status) && WSTOPSIG(status) == SIGTRAP);
        CHECK((ptrace(PTRACE_PEEKUSER, pid, debug_register(6), 0) & 15) == 1 << expected[i]);
        uintptr_t rip = ptrace(PTRACE_PEEKUSER, pid, offsetof(struct user, regs.rip), 0);
        CHECK((rip == (uintptr_t)called) == (expected[i] == 2));
        CHECK((int)ptrace(PTRACE_PEEKDATA, pid, &written, 0) == 1);
        printf("register %d fired\n", expected[i]);
    }
    CHECK(ptrace(PTRACE_CONT, pid, 0, 0) == 0 && wait(&status) == pid && WIFEXITED(status));
}
