// Sends back whatever a client sends to TCP port 7, with a thread for each client.
#include <netinet/in.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

static void *serve(void *argument) {
    int client = (int)(intptr_t)argument;
    char buffer[16384];
    ssize_t length;
    while ((length = read(client, buffer, sizeof buffer)) > 0)
        if (send(client, buffer, length, MSG_NOSIGNAL) != length) break;
    close(client);
    return NULL;
}

int main(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(7)};
    int server = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(server, (struct sockaddr *)&address, sizeof address) || listen(server, 1024)) {
        perror("port 7");
        return 1;
    }
    puts("listening");
    fflush(stdout);
    for (;;) {
        pthread_t thread;
        intptr_t client = accept(server, NULL, NULL);
        if (client < 0 || pthread_create(&thread, NULL, serve, (void *)client)) return 1;
        pthread_detach(thread);
    }
}
