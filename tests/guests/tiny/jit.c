// The tiny guest with a JIT, whose calls near the end of a page lead to a stub that rewrites them.
// After each case it prints how often the stub has run. That should be once for each call, but the
// first release ran it again.
// cc: -ffreestanding -nostdlib -static -fpie -fno-stack-protector -fcf-protection=none
// cc: -mno-red-zone -mgeneral-regs-only -Wl,--build-id=none -T tiny/kernel.ld
#define OTHER_USER
#include "kernel.c"

enum { CODE = 0x180000, PAGE = 0x1000, LATE = 0xff7, CALL = 0xe8, RETURN = 0xc3, CALL_LENGTH = 5 };
typedef void call(void);

static volatile uint64_t stub_runs, always_rewrites;

static void method(void) {}

static void stub(void) {
    uint8_t *after = __builtin_return_address(0);
    volatile int32_t *operand = (int32_t *)after - 1;
    int32_t wanted = (uint8_t *)method - after;
    stub_runs++;
    if (*operand != wanted || always_rewrites)
        *operand = wanted;
}

static call *emit(uint64_t page) {
    volatile uint8_t *code = (uint8_t *)(CODE + page * PAGE + LATE);
    code[0] = CALL;
    *(volatile int32_t *)(code + 1) = (uint64_t)stub - (uint64_t)code - CALL_LENGTH;
    code[CALL_LENGTH] = RETURN;
    return (call *)code;
}

static void run(call *code, uint64_t times) {
    while (times--)
        code();
}

// Long enough for a checkpoint, and so for a new batch of events.
static void end_batch(void) {
    spin(interrupts + 8);
}

static void end_case(uint64_t is_last) {
    report(stub_runs, is_last);
    end_batch();
}

static void user(void) {
    // The stub is new here, so the release translates it between the call and its return.
    always_rewrites = 1;
    run(emit(0), 5);
    end_case(0);

    // The stub writes the page again, which ends the mistake.
    run(emit(1), 5);
    end_case(0);

    // Two calls in one batch.
    run(emit(2), 5);
    run(emit(3), 5);
    end_case(0);

    // The mistake lasts from one batch into another, until something else writes the page.
    always_rewrites = 0;
    call *code = emit(4);
    run(code, 5);
    end_batch();
    run(code, 5);
    *((volatile uint8_t *)code - 1) = RETURN;
    run(code, 5);
    end_case(1);
}
