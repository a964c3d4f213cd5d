// Runs an AVX-512 instruction, or with an argument one that no processor has.
int main(int argc, char **argv) {
    (void)argv;
    if (argc > 1)
        __builtin_trap();
    __asm__ volatile("vpxord %zmm0, %zmm0, %zmm0");
}
