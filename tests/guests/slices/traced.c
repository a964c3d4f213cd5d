// A debugger outside the slice writes the process's data, code and registers, and single-steps it.
#include "slices.h"
#include <sys/ptrace.h>
#include <sys/user.h>

static volatile long value = 1;

__attribute__((noipa)) static int answer(void) { return 1; }

static void wait_for_stop(pid_t process) {
    int status;
    CHECK(waitpid(process, &status, 0) == process && WIFSTOPPED(status));
}

int main(void) {
    pid_t process = fork();
    if (process == 0) {
        CHECK(ptrace(PTRACE_TRACEME, 0, 0, 0) == 0);
        printf("before: %ld %d\n", value, answer());
        long in_register = 1;
        __asm__ volatile("int3; nop; nop; nop" : "+b"(in_register) : : "memory");
        printf("after: %ld %d %ld\n", value, answer(), in_register);
        CHECK(value == 2 && answer() == 3 && in_register == 4);
        exit(0);
    }
    prctl(PR_SET_NAME, "outsider");
    wait_for_stop(process);
    struct user_regs_struct registers;
    CHECK(ptrace(PTRACE_GETREGS, process, 0, &registers) == 0);
    registers.rbx = 4;
    CHECK(ptrace(PTRACE_SETREGS, process, 0, &registers) == 0);
    CHECK(ptrace(PTRACE_POKEDATA, process, &value, 2) == 0);
    const long return_three = 0xc300000003b8; // mov $3, %eax; ret
    long after_it = ptrace(PTRACE_PEEKTEXT, process, answer, 0) & ~0xffffffffffffL;
    CHECK(ptrace(PTRACE_POKETEXT, process, answer, after_it | return_three) == 0);
    for (int step = 0; step < 2; step++) {
        CHECK(ptrace(PTRACE_SINGLESTEP, process, 0, 0) == 0);
        wait_for_stop(process);
    }
    CHECK(ptrace(PTRACE_CONT, process, 0, 0) == 0);
    reap(process);
}
