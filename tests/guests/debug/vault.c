// Counts an attempt while it handles a password, and leaves some of the password in a register.
// cc: -O0
static const char password[] = "open-sesame-4711";
static volatile int attempts = 40;

static void idle(void) {
    for (volatile int round = 0; round < 2000; round++) {}
}

static void check(void) {
    idle();
    __asm__ volatile("mov %0, %%r12" : : "m"(password)); // nothing in main uses r12
    attempts += 2;
}

static int report(void) {
    return attempts;
}

int main(void) {
    check();
    idle();
    return report() != 42;
}
