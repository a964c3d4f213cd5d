/* Prints, for each byte of its argument, an entry of a constant table, and never reads that itself. */
#include <stdio.h>
#include <sys/uio.h>
#include <unistd.h>

static const char table[4096] __attribute__((aligned(4096))) = {['0' ... 'z'] = '#'};

int main(int argc, char **argv) {
    dprintf(1, "%p\n", table);
    for (int i = 0; argc > 1 && argv[1][i]; i++) {
        struct iovec entry = {(void *)&table[(unsigned char)argv[1][i]], 1};
        if ((i % 2 ? write(1, entry.iov_base, 1) : writev(1, &entry, 1)) != 1)
            return 1;
    }
    dprintf(1, "\ndone\n");
    return 0;
}
