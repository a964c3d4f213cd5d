// Code is rewritten through a second mapping: between calls, by the code itself, and by the kernel.
#include "exact.h"

// add(rounds, constant) adds its own immediate in a loop. If `constant` is not null, each round
// increments the immediate through it, so the next round must see new code.
extern const uint8_t add_start[], add_immediate_end[], add_end[];
__asm__(".text\n"
        "add_start: xor %eax, %eax\n"
        "1: add $0x12345678, %rax\n"
        "add_immediate_end: test %rsi, %rsi; jz 2f\n"
        "incl (%rsi)\n"
        "2: dec %edi; jnz 1b; ret\n"
        "add_end:");

int main(void) {
    int file = memfd_create("code", 0);
    CHECK(ftruncate(file, PAGE) == 0);
    uint8_t *data = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    uint8_t *code = mmap(NULL, PAGE, PROT_READ | PROT_EXEC, MAP_SHARED, file, 0);
    CHECK(data != MAP_FAILED && code != MAP_FAILED);
    memcpy(data, add_start, (uintptr_t)add_end - (uintptr_t)add_start);
    uint64_t (*add)(unsigned, void *) = (uint64_t(*)(unsigned, void *))code;
    size_t immediate = (uintptr_t)add_immediate_end - (uintptr_t)add_start - sizeof(uint32_t);

    for (uint32_t value = 1; value <= 3; value++) {
        memcpy(data + immediate, &value, sizeof value);
        printf("between calls: %lu\n", add(HOT_ROUNDS, NULL));
    }
    hot_loop();
    printf("by itself: %lu\n", add(500, data + immediate));
    uint32_t value = 77;
    CHECK(pwrite(file, &value, sizeof value, immediate) == sizeof value);
    printf("by the kernel: %lu\n", add(HOT_ROUNDS, NULL));
}
