// A whole guest with two vCPUs and no third-party code. The first starts the second, both count, and
// the first prints how far the other has come at a few of its own counts.
// cc: -ffreestanding -nostdlib -static -fpie -fno-stack-protector -fcf-protection=none
// cc: -mno-red-zone -mgeneral-regs-only -Wl,--build-id=none -T tiny/kernel.ld
#include <stdint.h>

enum { SERIAL = 0x3f8, SLEEP_PORT = 0x600, POWER_OFF = 0x34 };
enum { APIC_SPURIOUS = 0x80f, APIC_COMMAND = 0x830, INIT = 0x4500, START_UP = 0x4600 };
enum { TRAMPOLINE = 0x10000, OTHERS_COUNT = 0x11000, ROUNDS = 4 };

// From real mode straight to 64 bits, on the boot loader's page tables.
__asm__(".code16\n"
        "trampoline: lgdtl %cs:segments - trampoline\n"
        "mov $0x20, %eax; mov %eax, %cr4\n"
        "mov $0x2000, %eax; mov %eax, %cr3\n"
        "mov $0xc0000080, %ecx; mov $0x100, %eax; xor %edx, %edx; wrmsr\n"
        "mov $0x80000011, %eax; mov %eax, %cr0\n"
        "ljmpl $8, $0x10000 + count - trampoline\n"
        ".code64\n"
        "count: incq 0x11000; jmp count\n"
        "segments: .word 15; .long 0x10000 + segments - trampoline; .word 0\n"
        ".quad 0x00af9b000000ffff\n"
        "trampoline_end:");
__attribute__((visibility("hidden"))) extern const char trampoline[], trampoline_end[];

static void out(uint16_t port, uint8_t value) {
    __asm__ volatile("out %0, %1" ::"a"(value), "d"(port));
}

static void set_msr(uint32_t msr, uint64_t value) {
    __asm__ volatile("wrmsr" ::"c"(msr), "a"((uint32_t)value), "d"(value >> 32) : "memory");
}

void start(void) {
    for (uintptr_t at = (uintptr_t)trampoline; at < (uintptr_t)trampoline_end; at++)
        *(volatile char *)(TRAMPOLINE + at - (uintptr_t)trampoline) = *(const char *)at;
    set_msr(APIC_SPURIOUS, 0x1ff);
    set_msr(APIC_COMMAND, 1ul << 32 | INIT);
    set_msr(APIC_COMMAND, 1ul << 32 | START_UP | TRAMPOLINE >> 12);
    for (int round = 0; round < ROUNDS; round++) {
        for (volatile int spins = 0; spins < 2000000; spins++) {
        }
        uint64_t count = *(volatile uint64_t *)OTHERS_COUNT;
        for (int shift = 60; shift >= 0; shift -= 4)
            out(SERIAL, "0123456789abcdef"[count >> shift & 15]);
        out(SERIAL, '\n');
    }
    out(SLEEP_PORT, POWER_OFF);
}
