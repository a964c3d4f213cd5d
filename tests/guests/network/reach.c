// reach tcp|udp HOST PORT [SOCKETS [BYTES]]: talks to an echo server on that many sockets at once,
// and prints how it went.
#include <errno.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static char sent[60000], received[sizeof sent];
static int sockets[1000];

static const char *reach(int type, const char *host, const char *port, int count, int bytes) {
    struct addrinfo hints = {.ai_socktype = type}, *found;
    int error = getaddrinfo(host, port, &hints, &found);
    if (error) return gai_strerror(error);
    for (int i = 0; i < bytes; i++) sent[i] = (char)(i % 251);
    for (int i = 0; i < count; i++) {
        sockets[i] = socket(found->ai_family, type, 0);
        if (connect(sockets[i], found->ai_addr, found->ai_addrlen)) return strerror(errno);
    }
    for (int i = 0; i < count; i++)
        if (send(sockets[i], sent, bytes, 0) != bytes) return strerror(errno);
    for (int i = 0; i < count; i++) {
        ssize_t length = recv(sockets[i], received, bytes, MSG_WAITALL);
        if (length < 0) return strerror(errno);
        if (length != bytes || memcmp(sent, received, bytes)) return "wrong answer";
    }
    return "ok";
}

int main(int argc, char **argv) {
    if (argc < 4) return 2;
    int type = strcmp(argv[1], "udp") ? SOCK_STREAM : SOCK_DGRAM;
    int count = argc > 4 ? atoi(argv[4]) : 1, bytes = argc > 5 ? atoi(argv[5]) : 10;
    printf("%s %s %s: %s\n", argv[1], argv[2], argv[3], reach(type, argv[2], argv[3], count, bytes));
    return 0;
}
