// A CGI program with a buffer overflow: a long name runs into the pointer that follows it.
// cc: -O0
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <syslog.h>

struct request {
    char name[16];
    const char *greeting;
};

static void read_name(struct request *request, const char *query) {
    char *to = request->name;
    while (*query && *query != '&')
        *to++ = *query++; // the overflow
}

static int is_authorised(void) {
    const char *header = getenv("HTTP_AUTHORIZATION");
    return header && strncmp(header, "Bearer ", 7) == 0 && strlen(header) > 20;
}

static void respond(const struct request *request) {
    char initial = request->greeting[0]; // the crash
    printf("Content-Type: text/plain\r\n\r\n%c%s, %s\n", initial, request->greeting + 1,
           request->name);
}

int main(void) {
    struct request *request = calloc(1, 64);
    const char *query = getenv("QUERY_STRING");
    if (!request || !query)
        abort();
    request->greeting = is_authorised() ? "Welcome back" : "Hello";
    syslog(LOG_INFO, "greeting a visitor with '%s'", request->greeting);
    read_name(request, query);
    respond(request);
    free(request);
    return 0;
}
