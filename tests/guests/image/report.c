// The only program of an image: says who it is and what each argument names. After an argument
// of "wait", it waits for a signal.
// cc: -static
#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static void describe(const char *path) {
    struct stat file;
    if (stat(path, &file) != 0) {
        printf("%s: %s\n", path, strerror(errno));
        return;
    }
    printf("%s %o %u:%u %lu links, modified %ld", path, file.st_mode, file.st_uid, file.st_gid,
           file.st_nlink, file.st_mtime);
    if (S_ISDIR(file.st_mode)) {
        puts("");
        return;
    }
    FILE *content = fopen(path, "r");
    if (content == NULL) {
        printf(": %s\n", strerror(errno));
        return;
    }
    char line[64];
    printf(": %s", fgets(line, sizeof line, content) != NULL ? line : "\n");
    fclose(content);
}

static void wait_for_signal(void) {
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    puts("waiting");
    fflush(stdout);
    printf("signal %d\n", sigwaitinfo(&all, NULL));
}

int main(int count, char **arguments) {
    char folder[PATH_MAX];
    printf("user %u:%u with %d groups in %s, HOME=%s GREETING=%s\n", getuid(), getgid(),
           getgroups(0, NULL), getcwd(folder, sizeof folder), getenv("HOME"), getenv("GREETING"));
    for (int i = 1; i < count; i++) {
        if (strcmp(arguments[i], "wait") == 0) {
            wait_for_signal();
        } else {
            describe(arguments[i]);
        }
    }
    return 0;
}
