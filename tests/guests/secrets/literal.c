/* The secret is an immediate, in the page of a hot loop that never uses it. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int main(void) {
    unsigned long state = 88172645463325252;
    for (int round = 0; round < 20; round++) {
        char secret[32];
        strcpy(secret, "swordfish-991");
        __asm__ volatile("" ::"r"(secret) : "memory");
        printf("%.3s\n", secret + 2);
        for (int i = 0; i < 200000; i++)
            state ^= state << 13, state ^= state >> 7, state ^= state << 17;
        usleep(100);
    }
    printf("%lu\n", state);
    return 0;
}
