// Serves in the background, once its ports are open:
//   7, TCP and UDP    sends back what it gets
//   8, TCP and UDP    logs that it was reached
//   53, UDP           logs each name, and knows far.test (192.0.2.2) and near.test (127.0.0.1)
#include <err.h>
#include <netinet/in.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { ECHO_TCP, ECHO_UDP, TRAP_TCP, TRAP_UDP, NAMES, SERVERS, MOST_SOCKETS = 1000 };
enum { DNS_HEADER = 12, TYPE_A = 1, TYPE_TXT = 16, NO_SUCH_NAME = 3 };

static struct pollfd sockets[MOST_SOCKETS];
static unsigned char buffer[65536];

static void serve(int index, int type, int port) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(port)};
    int server = socket(AF_INET, type, 0);
    if (bind(server, (struct sockaddr *)&address, sizeof address)) err(1, "port %d", port);
    if (type == SOCK_STREAM) listen(server, MOST_SOCKETS);
    sockets[index] = (struct pollfd){.fd = server, .events = POLLIN};
}

// Turns the query in the buffer into its answer, and returns the length of that.
static size_t answer_query(void) {
    char name[256] = "";
    unsigned char *end = buffer + DNS_HEADER;
    for (; *end; end += 1 + *end) sprintf(name + strlen(name), "%.*s.", *end, end + 1);
    puts(name);
    unsigned char type = end[2];
    end += 5;
    const char *address = !strcmp(name, "far.test.")    ? "\xc0\x00\x02\x02"
                          : !strcmp(name, "near.test.") ? "\x7f\x00\x00\x01"
                                                        : NULL;
    int has_record = address && (type == TYPE_A || type == TYPE_TXT);
    const unsigned char header[] = {0x81, 0x80 | (address ? 0 : NO_SUCH_NAME), 0, 1, 0, has_record, 0, 0, 0, 0};
    memcpy(buffer + 2, header, sizeof header);
    if (has_record) {
        const unsigned char record[] = {0xc0, DNS_HEADER, 0, type, 0, 1, 0, 0, 0, 60, 0, 4};
        end = mempcpy(mempcpy(end, record, sizeof record), type == TYPE_A ? address : "\3hey", 4);
    }
    return end - buffer;
}

static void take(int index) {
    int socket = sockets[index].fd;
    if (index == TRAP_TCP || index == TRAP_UDP) {
        puts("port 8 was reached");
        sockets[index].fd = -1;
    } else if (index == ECHO_TCP) {
        int unused = SERVERS;
        while (sockets[unused].fd >= 0)
            if (++unused == MOST_SOCKETS) errx(1, "too many clients");
        sockets[unused] = (struct pollfd){.fd = accept(socket, NULL, NULL), .events = POLLIN};
    } else {
        struct sockaddr_in from;
        socklen_t size = sizeof from;
        ssize_t length = recvfrom(socket, buffer, sizeof buffer, 0, (struct sockaddr *)&from, &size);
        if (index == NAMES) length = answer_query();
        if (length > 0) {
            sendto(socket, buffer, length, MSG_NOSIGNAL, (struct sockaddr *)&from, size);
        } else {
            close(socket);
            sockets[index].fd = -1;
        }
    }
}

int main(void) {
    setlinebuf(stdout);
    for (int index = 0; index < MOST_SOCKETS; index++) sockets[index].fd = -1;
    serve(ECHO_TCP, SOCK_STREAM, 7);
    serve(ECHO_UDP, SOCK_DGRAM, 7);
    serve(TRAP_TCP, SOCK_STREAM, 8);
    serve(TRAP_UDP, SOCK_DGRAM, 8);
    serve(NAMES, SOCK_DGRAM, 53);
    if (fork()) return 0;
    while (poll(sockets, MOST_SOCKETS, -1) > 0)
        for (int index = 0; index < MOST_SOCKETS; index++)
            if (sockets[index].revents) take(index);
    return 1;
}
