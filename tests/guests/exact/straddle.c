// Instructions that would reveal the host, at each offset round a page boundary. Each comes after a
// hot loop and after bytes that mislead whoever decodes the second page from its start.
#include "exact.h"
#include <setjmp.h>

// mov ecx, edi; 1: dec ecx; jnz 1b; mov eax, 7; xor edx, edx
static const char loop[] = "\x89\xf9\xff\xc9\x75\xfc\xb8\x07\x00\x00\x00\x31\xd2";
// fld1; fnstenv [rsi], and the like. The second byte of fld1 looks like a call.
static const char *const probes[] = {
    "\xd9\xe8\xd9\x36",
    "\xd9\xe8\x0f\xc7\x26",                 // xsavec, which the guest's processor lacks
    "\xd9\xe8\xeb\x03\x06\x48\xb8\xd9\x36", // fnstenv after a jump over data
};
// fninit; ret
static const char end[] = "\xdb\xe3\xc3";

static sigjmp_buf refused;

static void refuse(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)info, (void)context;
    siglongjmp(refused, 1);
}

// A digest of what the code stores, or 0 if it gets SIGILL.
static uint64_t run(const uint8_t *code, unsigned rounds) {
    static _Alignas(64) uint64_t area[128];
    memset(area, 0, sizeof area);
    if (sigsetjmp(refused, 0))
        return 0;
    ((void (*)(unsigned, void *))code)(rounds, area);
    uint64_t digest = 1;
    for (unsigned i = 0; i < COUNT(area); i++)
        digest = digest * 0x100000001b3 + area[i];
    return digest;
}

int main(void) {
    handle(SIGILL, refuse);
    for (unsigned i = 0; i < COUNT(probes); i++) {
        size_t length = strlen(probes[i]);
        for (size_t at = PAGE - length; at <= PAGE; at++) {
            uint8_t *code = map(2 * PAGE, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE);
            memset(code, 0x90, 2 * PAGE);
            memcpy(code, loop, sizeof loop - 1);
            memcpy(code + at, probes[i], length);
            memcpy(code + at + length, end, sizeof end - 1);
            // The first run is hot, so that the translator has not seen what follows the loop.
            uint64_t hot = run(code, HOT_ROUNDS), cold = run(code, 1);
            CHECK(hot == cold && run(code, HOT_ROUNDS) == cold);
        }
        printf("probe %u ok\n", i);
    }
}
