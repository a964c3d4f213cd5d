// Two children borrow the address space in turn. Each writes to pages of the stack, and becomes `echo`.
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PAGES = 64, PAGE_SIZE = 4096 };

static void run(volatile char *pages, const char *word) {
    if (vfork() == 0) {
        for (int page = 0; page < PAGES; page++) pages[page * PAGE_SIZE] = 2;
        execlp("echo", "echo", word, (char *)NULL);
        _exit(1);
    }
    wait(NULL);
}

int main(void) {
    char pages[2][PAGES * PAGE_SIZE];
    memset(pages, 1, sizeof pages);
    run(pages[0], "one");
    run(pages[1], "two");
}
