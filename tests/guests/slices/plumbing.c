// A parent sends its child 12 MiB that do not compress: through a pipe in small and large writes,
// and then through a socket. The child reads them in pieces of other sizes.
#include "slices.h"
#include <sys/socket.h>

#define PART (4 << 20)
// Where every second character of a token lies in what is sent last.
#define NOTE 1000
#define NOTE_LENGTH 8

static const char *volatile token = "Fj6Qz2XwN8rTk4Vb";

static void send_in(int to, uint8_t *memory, size_t piece) {
    uint64_t state = piece;
    for (size_t i = 0; i < PART / sizeof state; i++) {
        state ^= state << 13, state ^= state >> 7, state ^= state << 17;
        ((uint64_t *)memory)[i] = state;
    }
    for (size_t i = 0; i < NOTE_LENGTH && piece == 1 << 16; i++)
        memory[NOTE + i] = token[2 * i];
    for (size_t done = 0; done < PART; done += piece) {
        size_t length = piece < PART - done ? piece : PART - done;
        CHECK(write(to, memory + done, length) == (ssize_t)length);
    }
}

static void receive_in(int from, uint8_t *memory, size_t piece) {
    uint64_t sum = 0;
    for (ssize_t length; (length = read(from, memory + 3, piece)) > 0;)
        for (ssize_t i = 0; i < length; i += 64)
            sum += memory[3 + i];
    printf("received %lu\n", sum);
}

int main(void) {
    uint8_t *memory = map(PART, PROT_READ | PROT_WRITE, MAP_PRIVATE);
    int ends[2], sockets[2];
    CHECK(pipe(ends) == 0 && socketpair(AF_UNIX, SOCK_STREAM, 0, sockets) == 0);
    pid_t child = fork();
    if (child == 0) {
        close(ends[1]), close(sockets[1]);
        receive_in(ends[0], memory, 50000);
        CHECK(recv(sockets[0], memory, 2 * NOTE, MSG_WAITALL) == 2 * NOTE);
        CHECK(write(1, "note ", 5) + write(1, memory + NOTE, NOTE_LENGTH) + write(1, "\n", 1) == 14);
        receive_in(sockets[0], memory, 1 << 17);
        return 0;
    }
    send_in(ends[1], memory, 10007);
    send_in(ends[1], memory, PART);
    close(ends[1]);
    send_in(sockets[1], memory, 1 << 16);
    close(sockets[1]);
    reap(child);
}
