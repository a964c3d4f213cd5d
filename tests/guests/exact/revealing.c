// Instructions that would reveal the host or the engine, each right after a hot loop: in the
// program's own text, in generated code, and with the instruction across a page boundary.
#include "exact.h"

// Each probe is a function of (rounds, area). It loops, runs the instruction, and leaves all that
// the instruction tells in the area. Each has its own page, so that none bars another from KVM.
#define PROBE(name, before, instruction, after)                                                    \
    extern const uint8_t name##_start[], name##_at[], name##_end[];                                \
    __asm__(".text; .balign 4096\n" #name "_start: push %rbx\n"                                    \
            "1: dec %edi; jnz 1b\n"                                                                \
            "xor %eax, %eax; xor %ebx, %ebx; xor %ecx, %ecx; xor %edx, %edx\n" before "\n" #name   \
            "_at: " instruction "\n" after "\n"                                                    \
            "mov %rax, 1024(%rsi); mov %rbx, 1032(%rsi); mov %rcx, 1040(%rsi)\n"                   \
            "mov %rdx, 1048(%rsi); pop %rbx; ret\n" #name "_end: .balign 4096")

PROBE(rdtsc, "", "rdtsc", "");
PROBE(rdtscp, "", "rdtscp", "");
PROBE(rdrand, "", "rdrand %rax", "");
PROBE(rdseed, "2:", "rdseed %rax", "jnc 2b");
PROBE(rdpid, "", "rdpid %rax", "");
PROBE(cpuid, "mov $7, %eax", "cpuid", "");
PROBE(xgetbv, "", "xgetbv", "");
// The segment whose limit tells Linux's vDSO which processor it is on.
PROBE(lsl, "mov $0x7b, %ecx", "lsl %ecx, %eax", "");
PROBE(fnstenv, "fld1; fsqrt", "fnstenv (%rsi)", "fninit");
PROBE(xsave, "vzeroall; fninit; mov $7, %eax", "xsave (%rsi)", "");

enum kind {
    CHANGES, // It never gives the same twice.
    FIXED,   // On one processor it always gives the same.
    PLACED,  // The same, as long as the code stays where it is.
};

static const struct probe {
    const char *name;
    const uint8_t *start, *at, *end;
    enum kind kind;
} probes[] = {
#define ROW(name, kind) {#name, name##_start, name##_at, name##_end, kind}
    ROW(rdtsc, CHANGES), ROW(rdtscp, CHANGES), ROW(rdrand, CHANGES), ROW(rdseed, CHANGES),
    ROW(rdpid, FIXED),   ROW(cpuid, FIXED),    ROW(xgetbv, FIXED),   ROW(lsl, FIXED),
    ROW(fnstenv, PLACED), ROW(xsave, PLACED),
};

static uint64_t run(const uint8_t *code, unsigned rounds) {
    static _Alignas(64) uint64_t area[132];
    memset(area, 0, sizeof area);
    ((void (*)(unsigned, void *))code)(rounds, area);
    uint64_t digest = 0;
    for (unsigned i = 0; i < COUNT(area); i++)
        digest = digest * 0x100000001b3 + area[i];
    return digest;
}

static const uint8_t *generate(const struct probe *probe, size_t offset) {
    uint8_t *pages = map(2 * PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE);
    memcpy(pages + offset, probe->start, probe->end - probe->start);
    CHECK(mprotect(pages, 2 * PAGE, PROT_READ | PROT_EXEC) == 0);
    return pages + offset;
}

int main(void) {
    for (const struct probe *probe = probes; probe < probes + COUNT(probes); probe++) {
        const uint8_t *places[] = {probe->start, generate(probe, 0),
                                   generate(probe, PAGE - 1 - (probe->at - probe->start))};
        uint64_t first = run(probe->start, 1);
        for (unsigned i = 0; i < COUNT(places); i++) {
            uint64_t cold = run(places[i], 1), hot = run(places[i], HOT_ROUNDS);
            printf("~ %s %016lx %016lx\n", probe->name, cold, hot);
            CHECK((cold != hot) == (probe->kind == CHANGES));
            CHECK(probe->kind != FIXED || hot == first);
        }
        printf("%s ok\n", probe->name);
    }
}
