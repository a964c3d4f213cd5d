// A timer lands on every instruction of a loop between two system calls, late in the loop too:
// in bursts that stay in the translator, and in bursts that move to KVM and end by themselves.
#include "exact.h"

// Each instruction of the loop is two bytes long.
enum { INSTRUCTIONS = 5, ALL = (1 << INSTRUCTIONS) - 1, MOST_SIGNALS = 10000 };
void spin(unsigned rounds);
__asm__(".text\n"
        "spin: add %edi, %eax; xor %eax, %edx; add %edx, %eax; dec %edi; jnz spin; ret");

static volatile unsigned rounds, signals, hit;

static void sample(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)info;
    const greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    uint64_t instruction = (registers[REG_RIP] - (uint64_t)spin) / 2;
    if (instruction < INSTRUCTIONS && (unsigned)registers[REG_RDI] < rounds / 2)
        hit |= 1 << instruction;
    signals++;
}

int main(void) {
    handle(SIGALRM, sample);
    struct itimerval period = {{.tv_usec = 1000}, {.tv_usec = 1000}};
    CHECK(setitimer(ITIMER_REAL, &period, NULL) == 0);
    for (rounds = 2000; rounds <= 400000; rounds *= 200) {
        for (signals = hit = 0; hit != ALL && signals < MOST_SIGNALS; getppid())
            spin(rounds);
        printf("~ %u rounds: %#x after %u signals\n", rounds, hit, signals);
        CHECK(hit == ALL);
    }
}
