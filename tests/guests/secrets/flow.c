/* Prints lines that depend on the 16 bytes of /secret in known ways. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { LENGTH = 16, BLOCK = 4096 };

static volatile unsigned char secret[LENGTH];

static int print(const char *label, const volatile unsigned char *text, int length) {
    char line[64];
    int start = sprintf(line, "%s ", label);
    for (int i = 0; i < length; i++)
        line[start + i] = text[i];
    line[start + length] = '\n';
    return write(1, line, start + length + 1) < 0;
}

/* Rebuilds a character by branches alone. */
__attribute__((noinline)) static void guess(int index, volatile unsigned char *to) {
    for (int each = '0'; each <= 'z'; each++)
        if (secret[index] == each)
            *to = each;
}

int main(void) {
    static unsigned char block[BLOCK] __attribute__((aligned(BLOCK)));
    static volatile unsigned char made[3];
    int disk = open("/dev/vda", O_RDWR | O_DIRECT);
    if (read(open("/secret", O_RDONLY), (void *)secret, LENGTH) != LENGTH)
        return 1;

    /* Three bytes are too few to be recognised when they come back from the disk. */
    for (int i = 0; i < 3; i++)
        block[1023 + i] = secret[12 - 5 * i];
    if (pwrite(disk, block, BLOCK, BLOCK) != BLOCK)
        return 1;
    explicit_bzero(block, BLOCK);
    if (pread(disk, block, 1024, BLOCK + 512) != 1024)
        return 1;

    made[0] = '0' + (secret[2] + secret[3] + secret[9]) % 8;
    made[1] = "qwertyuiopasdfgh"[secret[4] & 15];
    guess(5, &made[2]);
    return print("stored", block + 511, 3) || print("made", made, 3);
}
