// A process with no third-party code, not even a C library. What it prints depends on a system
// call's result, on the clock and on a random number.
// cc: -ffreestanding -nostdlib -static -fno-stack-protector -Wl,--build-id=none -s
#include <stdint.h>
#include <sys/syscall.h>

static long call(long number, long first, const void *second, long third) {
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(first), "S"(second), "d"(third)
                     : "rcx", "r11", "memory");
    return number;
}

static void print(uint64_t number) {
    char text[17];
    for (int digit = 0; digit < 16; digit++)
        text[digit] = "0123456789abcdef"[number >> (60 - 4 * digit) & 15];
    text[16] = '\n';
    call(SYS_write, 1, text, sizeof text);
}

void _start(void) {
    // A slice that starts during this second holds nothing from before the exec.
    uint64_t time[2] = {1, 0}, state;
    call(SYS_nanosleep, (long)time, 0, 0);
    call(SYS_clock_gettime, 0, time, 0);
    print(time[1]);
    __asm__ volatile("rdrand %0" : "=r"(state)::"cc");
    for (int round = 0; round < 4; round++) {
        for (int step = 0; step < 1000000; step++)
            state = state * 6364136223846793005 + 1;
        print(state ^ __builtin_ia32_rdtsc());
    }
    call(SYS_exit, 0, 0, 0);
}
