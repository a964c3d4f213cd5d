// A whole guest with no third-party code, which boots in no time. It greets the line that it reads
// from the serial port, then spins in user mode and prints how far it got at each timer interrupt.
// cc: -ffreestanding -nostdlib -static -fpie -fno-stack-protector -fcf-protection=none
// cc: -mno-red-zone -mgeneral-regs-only -Wl,--build-id=none -T tiny/kernel.ld
#include <stdint.h>

enum { SERIAL = 0x3f8, SERIAL_STATUS = SERIAL + 5, DATA_READY = 1 };
enum { SLEEP_PORT = 0x600, POWER_OFF = 0x34 };
enum { TSC_DEADLINE = 0x6e0, APIC_EOI = 0x80b, APIC_SPURIOUS = 0x80f, APIC_TIMER = 0x832 };
enum { KERNEL_CODE = 0x10, USER_DATA = 0x2b, USER_CODE = 0x33, TASK = 0x38 };
enum { TIMER_VECTOR = 0x20, TIMER_NANOSECONDS = 10000000, ROUNDS = 8 };
enum { PAGE_TABLES = 0x2000, PAGE_USER = 4, KERNEL_STACK = 0x80000, USER_STACK = 0x90000 };
#define EFER 0xc0000080
#define STAR 0xc0000081
#define LSTAR 0xc0000082
#define FMASK 0xc0000084
#define INTERRUPT_FLAG 0x200

struct __attribute__((packed)) table {
    uint16_t limit;
    const void *base;
};

static uint64_t gdt[9] = {
    [2] = 0x00af9b000000ffff, 0x00cf93000000ffff, [5] = 0x00cff3000000ffff, 0x00affb000000ffff};
static uint64_t idt[2 * (TIMER_VECTOR + 1)];
static uint32_t task[26] = {[1] = KERNEL_STACK};
static volatile uint64_t interrupts, spins;
static char line[64];

static void out(uint16_t port, uint8_t value) {
    __asm__ volatile("out %0, %1" ::"a"(value), "d"(port));
}

static uint8_t in(uint16_t port) {
    uint8_t value;
    __asm__ volatile("in %1, %0" : "=a"(value) : "d"(port));
    return value;
}

static inline __attribute__((always_inline)) void set_msr(uint32_t msr, uint64_t value) {
    __asm__ volatile("wrmsr" ::"c"(msr), "a"((uint32_t)value), "d"(value >> 32));
}

static void print(const char *text) {
    while (*text)
        out(SERIAL, *text++);
}

__attribute__((interrupt)) static void timer(__attribute__((unused)) void *frame) {
    interrupts++;
    set_msr(TSC_DEADLINE, __builtin_ia32_rdtsc() + TIMER_NANOSECONDS);
    set_msr(APIC_EOI, 0);
}

// The one system call prints a number, and turns the machine off after the last round.
__attribute__((used)) static void system_call(uint64_t number, uint64_t is_last) {
    for (int shift = 60; shift >= 0; shift -= 4)
        out(SERIAL, "0123456789abcdef"[number >> shift & 15]);
    print("\n");
    if (is_last)
        out(SLEEP_PORT, POWER_OFF);
}

__attribute__((naked)) static void system_call_entry(void) {
    __asm__("push %rcx; push %r11; call system_call; pop %r11; pop %rcx; sysretq");
}

static void report(uint64_t number, uint64_t is_last) {
    __asm__ volatile("syscall"
                     : "+D"(number), "+S"(is_last)::"rax", "rcx", "rdx", "r8", "r9", "r10", "r11");
}

// It has a page to itself, which KVM may run.
__attribute__((section(".spin"), noinline)) static void spin(uint64_t round) {
    while (interrupts < round)
        spins++;
}

#ifdef OTHER_USER
static void user(void);
#else
static void user(void) {
    for (uint64_t round = 1; round <= ROUNDS; round++) {
        spin(round);
        report(spins, 0);
    }
    uint64_t random;
    __asm__ volatile("rdrand %0" : "=r"(random)::"cc");
    report(random, 1);
}
#endif

static void greet(void) {
    for (unsigned length = 0; length < sizeof line - 1; length++) {
        while (!(in(SERIAL_STATUS) & DATA_READY)) {
        }
        if ((line[length] = in(SERIAL)) == '\n')
            break;
    }
    print("hello, ");
    print(line);
}

// Everything lies in the first 2 MiB, which the boot loader maps to itself with one large page.
static void load_tables(void) {
    uint64_t *levels = (uint64_t *)PAGE_TABLES, handler = (uint64_t)timer;
    for (int level = 0; level < 3; level++)
        levels[512 * level] |= PAGE_USER;
    gdt[TASK / 8] = 0x89ul << 40 | (uint64_t)task << 16 | (sizeof task - 1);
    idt[2 * TIMER_VECTOR] = handler >> 16 << 48 | 0x8eul << 40 | KERNEL_CODE << 16 | (handler & 0xffff);
    struct table segments = {sizeof gdt - 1, gdt}, gates = {sizeof idt - 1, idt};
    __asm__ volatile("mov %0, %%cr3; lgdt %1; lidt %2; ltr %w3" ::"r"(levels), "m"(segments),
                     "m"(gates), "r"(TASK)
                     : "memory");
}

void start(void) {
    greet();
    load_tables();
    // The processor as Linux sets it up: PAE, SSE and AVX, system calls and no-execute pages.
    __asm__ volatile("mov %0, %%cr4; xsetbv" ::"r"(0x40620ul), "c"(0), "a"(7), "d"(0));
    set_msr(EFER, 0xd01);
    set_msr(STAR, (uint64_t)(USER_DATA - 8) << 48 | (uint64_t)KERNEL_CODE << 32);
    set_msr(LSTAR, (uint64_t)system_call_entry);
    set_msr(FMASK, INTERRUPT_FLAG);
    set_msr(APIC_SPURIOUS, 0x1ff);
    set_msr(APIC_TIMER, 2 << 17 | TIMER_VECTOR);
    set_msr(TSC_DEADLINE, __builtin_ia32_rdtsc() + TIMER_NANOSECONDS);
    __asm__ volatile("push %0; push %1; push %2; push %3; push %4; iretq" ::"i"(USER_DATA),
                     "i"(USER_STACK), "i"(INTERRUPT_FLAG | 2), "i"(USER_CODE), "r"(user));
}
