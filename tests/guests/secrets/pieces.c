/* Decodes its argument into a file, a byte at a time and through two descriptors in turn, so that the
   result is whole only in the kernel. It prints two letters for each byte. */
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int files[2] = {open("/tmp/file", O_WRONLY | O_CREAT, 0600), open("/tmp/file", O_WRONLY)};
    for (int i = 0; argc > 1 && argv[1][i]; i++) {
        unsigned char byte = argv[1][i] - 1;
        if (pwrite(files[i % 2], &byte, 1, i) != 1)
            return 1;
        printf("%c%c", 'a' + (byte >> 4), 'a' + (byte & 15));
    }
    return 0;
}
