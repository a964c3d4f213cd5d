// Faults of each kind, cold and right after a hot loop. The handler must see what it sees natively.
// cc: -mno-red-zone
#include "exact.h"
#include <setjmp.h>

#define ALIGNMENT_CHECK "0x40000"
// Carry, parity, adjust, zero, sign, direction and overflow.
#define VISIBLE_FLAGS 0xcd5

// Each is a function of `edge`, where a writable page meets one with no rights.
#define FAULT(name, code)                                                                          \
    extern const char name[];                                                                      \
    __asm__(".text\n" #name ": mov $0x1111, %eax; mov $0x2222, %ecx; xor %edx, %edx\n"             \
            "mov %rdi, %rsi; cmp %ecx, %eax\n" code "\nret")

FAULT(divide_by_zero, "mov $0, %ecx; div %ecx");
FAULT(divide_overflow, "mov $0x80000000, %eax; cltd; mov $-1, %ecx; idiv %ecx");
FAULT(unaligned_vector, "movaps -33(%rdi), %xmm0");
FAULT(alignment_check, "pushf; orl $" ALIGNMENT_CHECK ", (%rsp); popf; mov -33(%rdi), %eax");
FAULT(sse_divide, "push $0x1d80; ldmxcsr (%rsp); cvtsi2sd %eax, %xmm0; pxor %xmm1, %xmm1\n"
                  "divsd %xmm1, %xmm0");
FAULT(x87_divide, "push $0x37b; fldcw (%rsp); fldz; fld1; fdiv %st(1), %st; fwait");
FAULT(straddling_load, "mov -3(%rdi), %rax");
FAULT(straddling_store, "mov %rcx, -3(%rdi)");
FAULT(straddling_add, "add %rcx, -3(%rdi)");
FAULT(straddling_vector, "vpcmpeqd %ymm0, %ymm0, %ymm0; vmovdqu %ymm0, -5(%rdi)");
FAULT(straddling_string, "sub $6, %rdi; mov $5, %ecx; rep stosl");
FAULT(straddling_fetch, "movw $0xb848, -2(%rdi); lea -2(%rdi), %rdi; jmp *%rdi");
FAULT(invalid, "ud2");
FAULT(privileged, "hlt");
FAULT(breakpoint, "int3");

static const struct {
    const char *name, *code;
} faults[] = {
#define ROW(name) {#name, name}
    ROW(divide_by_zero),   ROW(divide_overflow),   ROW(unaligned_vector),  ROW(alignment_check),
    ROW(sse_divide),       ROW(x87_divide),        ROW(straddling_load),   ROW(straddling_store),
    ROW(straddling_add),   ROW(straddling_vector), ROW(straddling_string), ROW(straddling_fetch),
    ROW(invalid),          ROW(privileged),        ROW(breakpoint),
};

static sigjmp_buf resume;
static uint8_t *edge;
static const char *current;

// An address, in terms that do not depend on where things were loaded.
static void print_place(const char *what, greg_t address) {
    if (labs(address - (greg_t)edge) < PAGE)
        printf(" %s=edge%+lld", what, address - (greg_t)edge);
    else if (labs(address - (greg_t)current) < PAGE)
        printf(" %s=code%+lld", what, address - (greg_t)current);
    else
        printf(" %s=%llx", what, address);
}

static void report(int signal, siginfo_t *info, void *context) {
    __asm__ volatile("pushf; andl $~" ALIGNMENT_CHECK ", (%%rsp); popf" : : : "cc", "memory");
    const mcontext_t *machine = &((ucontext_t *)context)->uc_mcontext;
    const greg_t *registers = machine->gregs;
    printf(" signal=%d code=%d trap=%lld error=%llx", signal, info->si_code, registers[REG_TRAPNO],
           registers[REG_ERR]);
    print_place("address", (greg_t)info->si_addr);
    print_place("rip", registers[REG_RIP]);
    print_place("rdi", registers[REG_RDI]);
    printf(" rax=%llx rcx=%llx rdx=%llx flags=%llx mxcsr=%x x87=%x", registers[REG_RAX],
           registers[REG_RCX], registers[REG_RDX], registers[REG_EFL] & VISIBLE_FLAGS,
           machine->fpregs->mxcsr, machine->fpregs->swd & 0xb8ff);
    siglongjmp(resume, 1);
}

static void provoke(const char *code) {
    uint64_t *last_word = (uint64_t *)edge - 1;
    *last_word = 0;
    current = code;
    if (!sigsetjmp(resume, 0))
        ((void (*)(uint8_t *))code)(edge);
    printf(" stored=%lx\n", *last_word);
}

int main(void) {
    edge = map(2 * PAGE, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE) + PAGE;
    CHECK(mprotect(edge, PAGE, PROT_NONE) == 0);
    const int signals[] = {SIGFPE, SIGSEGV, SIGBUS, SIGILL, SIGTRAP};
    for (unsigned i = 0; i < COUNT(signals); i++)
        handle(signals[i], report);
    for (unsigned i = 0; i < 2 * COUNT(faults); i++) {
        printf("%s:", faults[i / 2].name);
        if (i % 2)
            hot_loop();
        provoke(faults[i / 2].code);
    }
}
