// A server with Heartbleed's bug: heartbeat DATABASE REQUESTS. Each connection has one request.
//
//     LOGIN USER PASSWORD     is answered with "welcome" or "denied"
//     BEAT LENGTH PAYLOAD     is answered with LENGTH bytes of the payload, however short that is
// cc: -lsqlite3
#include <err.h>
#include <netinet/in.h>
#include <sqlite3.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SESSIONS = 4 };

static struct {
    char request[64];
    // The rows of the last users to log in.
    char sessions[SESSIONS][64];
} state;

static void answer(int client, const char *bytes, size_t length) {
    if (write(client, bytes, length) != (ssize_t)length) err(1, "write");
}

static void log_in(int client, sqlite3_stmt *query, int user, const char *password) {
    static unsigned logins;
    sqlite3_bind_int(query, 1, user);
    if (sqlite3_step(query) == SQLITE_ROW &&
        strcmp((const char *)sqlite3_column_text(query, 0), password) == 0) {
        char *session = state.sessions[logins++ % SESSIONS];
        strncpy(session, (const char *)sqlite3_column_text(query, 1), sizeof *state.sessions - 1);
        answer(client, "welcome\n", 8);
    } else {
        answer(client, "denied\n", 7);
    }
    sqlite3_reset(query);
}

static void beat(int client, const char *payload, size_t length) {
    char *reply = malloc(length);
    if (!reply) err(1, "malloc");
    memcpy(reply, payload, length);
    answer(client, reply, length);
    free(reply);
}

int main(int argc, char **argv) {
    sqlite3 *database;
    sqlite3_stmt *query;
    if (argc != 3 || sqlite3_open(argv[1], &database) ||
        sqlite3_prepare_v2(database, "select password, card from users where id = ?", -1, &query, NULL))
        errx(1, "usage: heartbeat DATABASE REQUESTS");
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(80)};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 16))
        err(1, "listen");
    puts("listening");
    fflush(stdout);

    for (int left = atoi(argv[2]); left > 0; left--) {
        int client = accept(listener, NULL, NULL), number, rest;
        memset(state.request, 0, sizeof state.request);
        if (read(client, state.request, sizeof state.request - 1) < 0) err(1, "read");
        if (sscanf(state.request, "LOGIN %d %n", &number, &rest) == 1)
            log_in(client, query, number, state.request + rest);
        else if (sscanf(state.request, "BEAT %d %n", &number, &rest) == 1)
            beat(client, state.request + rest, number);
        close(client);
    }
    // The last answer is still on its way.
    getchar();
}
