// One thread rewrites, and then unmaps, the code that another is spinning in.
#include "vcpus.h"
#include <setjmp.h>

// mov eax, 1; cmp eax, 1; je to the start; ret
static const uint8_t SPIN[] = {0xb8, 1, 0, 0, 0, 0x83, 0xf8, 1, 0x74, 0xf6, 0xc3};
static uint8_t *code;
static atomic_int spins;
static sigjmp_buf back;

static void on_fault(int signal, siginfo_t *info, void *context) {
    (void)context;
    CHECK(signal == SIGSEGV && (size_t)((uint8_t *)info->si_addr - code) < sizeof SPIN);
    siglongjmp(back, 1);
}

static void *spin(void *number) {
    move_to((long)number);
    if (sigsetjmp(back, 1)) return NULL;
    for (;;) {
        code[1] = 1;
        spins++;
        printf("rewritten to %d\n", ((int (*)(void))code)());
    }
}

static void wait_for_spin(int number) {
    while (spins < number) usleep(1000);
    usleep(5000);
}

int main(void) {
    code = map(PAGE, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE);
    memcpy(code, SPIN, sizeof SPIN);
    handle(SIGSEGV, on_fault);
    pthread_t spinner = start(spin, 1);
    move_to(0);
    for (int round = 1; round <= 3; round++) {
        wait_for_spin(round);
        *(volatile uint8_t *)&code[1] = round + 1;
    }
    wait_for_spin(4);
    CHECK(munmap(code, PAGE) == 0);
    join(spinner);
    puts("unmapped");
}
