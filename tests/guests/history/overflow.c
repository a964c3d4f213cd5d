// Overflows a buffer into a pointer, works on for a while, and crashes on the pointer. The tests of
// `core` and `query` find their lines by the comments that start with an at sign.
// cc: -O0 -Wno-stringop-overflow
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

struct {
    char name[16];
    int *visits;
} session;
struct {
    int hot, cold;
} neighbours;
int visits, from_thread;
char request[64];
static __thread int local = 5;

static void work(int rounds) {
    for (int i = 0; i < rounds; i++) {
        neighbours.hot++; // @hot
    }
}

void milestone(int number) { (void)number; }

static void *helper(void *unused) {
    from_thread = gettid(); // @thread
    pause();
    return unused;
}

static void remember(const char *name) {
    strcpy(session.name, name); // @overflow
}

static void count_visit(void) {
    ++*session.visits; // @crash
}

int main(int argc, char **argv) {
    pthread_t thread;
    int ends[2];
    char *heap = strdup("on the heap");
    pthread_create(&thread, NULL, helper, NULL);
    while (!from_thread) {
        usleep(1000);
    }
    session.visits = &visits; // @healthy
    neighbours.cold = 7;      // @cold
    local = 6;
    milestone(1); // @first
    usleep(100000);
    work(1000000);
    neighbours.cold = 7; // @silent

    if (argc < 2 || pipe(ends) != 0 || write(ends[1], argv[1], strlen(argv[1])) < 0 ||
        read(ends[0], request, sizeof request - 1) < 0) { // @read
        return 1;
    }
    remember(request);
    work(1500000);
    milestone(2); // @second
    usleep(100000);
    milestone(strlen(heap) + local);
    count_visit(); // @caller
}
