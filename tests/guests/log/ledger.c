// Writes 1, 2, 3, ... to the start of a disk, and prints each number once it is flushed.
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

int main(void) {
    int disk = open("/dev/vda", O_WRONLY);
    for (uint64_t number = 1; number < 2000; number++) {
        if (write(disk, &number, sizeof number) != sizeof number || fdatasync(disk) != 0)
            return 1;
        printf("entry %lu\n", number);
        fflush(stdout);
        usleep(30000);
    }
    return 0;
}
