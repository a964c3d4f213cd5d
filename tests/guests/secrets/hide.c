/* Handles the secrets in the files of a folder in ways that a plain search would miss. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../../../guest-tools/include/relog_taint.h"

enum { LENGTH = 24, PAGE = 4096 };

static void load(const char *name, void *to) {
    int file = open(name, O_RDONLY);
    if (read(file, to, LENGTH) != LENGTH)
        exit(1);
    close(file);
}

/* An encoding that no search knows, by way of a table. */
static void print_spelt(const char *label, const volatile unsigned char *secret) {
    char text[2 * LENGTH + 1] = "";
    for (int i = 0; i < LENGTH; i++) {
        text[2 * i] = "qwertyuiopasdfgh"[secret[i] >> 4];
        text[2 * i + 1] = "qwertyuiopasdfgh"[secret[i] & 15];
    }
    printf("%s <%s>\n", label, text);
    fflush(stdout);
}

static void decrypt(const char *name, volatile unsigned char *to) {
    unsigned char cipher[LENGTH];
    load(name, cipher);
    for (int i = 0; i < LENGTH; i++)
        to[i] = cipher[i] ^ (0x80 + 3 * i);
}

int main(int argc, char **argv) {
    static unsigned char plain[LENGTH], decrypted[LENGTH], marked[LENGTH], fleeting[LENGTH];
    if (argc < 2 || chdir(argv[1]))
        return 1;

    /* First, so that it is not cut along with the other secrets. */
    decrypt("fleeting", fleeting);
    explicit_bzero(fleeting, LENGTH);

    load("plain", plain);
    print_spelt("plain", plain);
    if (fork() == 0) {
        print_spelt("child", plain);
        return 0;
    }
    wait(NULL);

    decrypt("encrypted", decrypted);
    print_spelt("decrypted", decrypted);

    /* Five bytes on one page and the rest on the next, which lie apart in RAM. */
    const unsigned char *pages = mmap(NULL, 2 * PAGE, PROT_READ, MAP_PRIVATE, open("torn", O_RDONLY), 0);
    print_spelt("torn", pages + PAGE - 5);

    load("marked", marked);
    relog_taint(marked, LENGTH);
    print_spelt("marked", marked);
    unsigned sum = 0;
    for (int i = 0; i < LENGTH; i++)
        sum += marked[i];
    relog_untaint(&sum, sizeof sum);
    printf("sum %u\n", sum);
    fflush(stdout);

    puts("done");
    return 0;
}
