// Makes processes in every way that `relog ps` has to follow, and prints "NAME PID" for each,
// with the pid that the root namespace has for it.
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static char *self;

static void finish(const char *name, pid_t child) {
    dprintf(1, "%s %d\n", name, child);
    waitpid(child, NULL, 0);
}

// Runs `body` in a child with this name.
static pid_t spawn(const char *name, void (*body)(void)) {
    pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_NAME, name);
        body();
        _exit(0);
    }
    finish(name, child);
    return child;
}

static void fail(void) { _exit(42); }

static void crash(void) { *(volatile int *)0x1000 = 1; }

static void die(void) { raise(SIGKILL); }

static void spin(void) {
    while (clock() < CLOCKS_PER_SEC / 20) {
    }
}

static void *call_exec(void *unused) {
    execl(self, "second", "--exit", "a b", NULL);
    return unused;
}

static void exec_from_a_thread(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, call_exec, NULL);
    pause();
}

static void *exit_late(void *unused) {
    usleep(20000);
    exit(9);
    return unused;
}

static void outlive_the_leader(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, exit_late, NULL);
    syscall(SYS_exit, 0);
}

static void be_init(void) { _exit(getpid() == 1 ? 11 : 1); }

static void make_a_namespace(void) {
    if (unshare(CLONE_NEWPID) == 0) {
        spawn("inner-init", be_init);
    }
}

int main(int argc, char **argv) {
    if (argc > 1) {
        return 7;
    }
    self = realpath("/proc/self/exe", NULL);
    dprintf(1, "%s %d\n", argv[0], getpid());

    spawn("fails", fail);
    spawn("crashes", crash);
    spawn("killed", die);
    spawn("spins", spin);
    spawn("exec-thread", exec_from_a_thread);
    spawn("outlives", outlive_the_leader);
    spawn("unshares", make_a_namespace);
    spawn("\033[2J\n\xff", fail);

    pid_t child = vfork();
    if (child == 0) {
        execl(self, "vforked", "--exit", NULL);
        _exit(1);
    }
    finish("vforked", child);

    pid_t reused = spawn("first-owner", fail);
    dprintf(open("/proc/sys/kernel/ns_last_pid", O_WRONLY), "%d", reused - 1);
    spawn("second-owner", die);
    return 0;
}
