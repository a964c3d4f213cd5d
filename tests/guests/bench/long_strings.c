// Compares and searches long strings with `repe cmpsb` and `repne scasb`.
#include <stdio.h>
#include <string.h>

enum { LENGTH = 1 << 16, ROUNDS = 8000 };
static char one[LENGTH], other[LENGTH];

int main(void) {
    memset(one, 'a', LENGTH - 1);
    memset(other, 'a', LENGTH);
    puts("start");
    fflush(stdout);
    unsigned long left = 0;
    for (int round = 0; round < ROUNDS; round++) {
        const char *from = one, *to = other;
        unsigned long count = LENGTH + 1;
        __asm__ volatile("repe cmpsb" : "+S"(from), "+D"(to), "+c"(count) : : "memory", "cc");
        left += count;
        to = one, count = LENGTH + 1;
        __asm__ volatile("repne scasb" : "+D"(to), "+c"(count) : "a"(0) : "memory", "cc");
        left += count;
    }
    printf("%lu\n", left);
}
