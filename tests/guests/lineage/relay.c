// Copies its input to its output by a detour: relay shared|socket|mapped.
#include <err.h>
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST = 1 << 16 };

static char buffer[MOST];

static size_t read_all(int from, char *bytes) {
    size_t length = 0;
    for (ssize_t more; (more = read(from, bytes + length, MOST - length)) > 0;) length += more;
    return length;
}

static void write_all(int to, const char *bytes, size_t length) {
    if (write(to, bytes, length) != (ssize_t)length) err(1, "write");
}

// A child reads into memory that it shares with its parent.
static void by_shared_memory(void) {
    struct {
        size_t length;
        char bytes[MOST];
    } *shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (fork() == 0) {
        shared->length = read_all(0, shared->bytes);
        _exit(0);
    }
    wait(NULL);
    write_all(1, shared->bytes, shared->length);
}

static void by_unix_socket(void) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends)) err(1, "socketpair");
    if (fork() == 0) {
        write_all(ends[0], buffer, read_all(0, buffer));
        _exit(0);
    }
    close(ends[0]);
    write_all(1, buffer, read_all(ends[1], buffer));
}

// It stores to a mapping of a file, and reads the file.
static void by_mapped_file(void) {
    size_t length = read_all(0, buffer);
    int file = open("/tmp", O_TMPFILE | O_RDWR, 0600);
    if (ftruncate(file, length)) err(1, "ftruncate");
    char *mapped = mmap(NULL, MOST, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    memcpy(mapped, buffer, length);
    write_all(1, buffer, read_all(file, buffer));
}

int main(int argc, char **argv) {
    const char *way = argc == 2 ? argv[1] : "";
    if (strcmp(way, "shared") == 0) by_shared_memory();
    else if (strcmp(way, "socket") == 0) by_unix_socket();
    else if (strcmp(way, "mapped") == 0) by_mapped_file();
    else errx(1, "usage: relay shared|socket|mapped");
}
