// Sets titles as servers do: over its arguments, and on into its environment.

#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

extern char **environ;

static char *area;
static size_t room;

static void set_title(const char *title)
{
    memset(area, 0, room);
    strncpy(area, title, room - 1);
}

// Starts a child that sets a title, if it is given one, and ends without another system call.
static void child(const char *title)
{
    if (fork() == 0) {
        if (title)
            set_title(title);
        _exit(0);
    }
    wait(NULL);
}

int main(int argc, char **argv)
{
    (void)argc;
    area = argv[0];
    for (char **variable = environ; *variable; variable++)
        room = *variable + strlen(*variable) + 1 - area;
    set_title("db: main");
    child("db: writer, which has a long title");
    child(NULL);
    return 0;
}
