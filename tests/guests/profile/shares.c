// Spends a half, three tenths and a fifth of its CPU time in three functions, whose instructions
// differ in speed, and prints the microseconds of each. With an argument, it prints that and crashes instead.
#include <pthread.h>
#include <stdio.h>
#include <time.h>

static long cpu_time(void)
{
    struct timespec now;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static volatile unsigned long sink = 12345;

__attribute__((noinline)) static void divide(void)
{
    unsigned long value = -1;
    for (int i = 0; i < 200000; i++)
        value = -1ul / (value | 3) * sink + i;
    sink = value | 1;
}

__attribute__((noinline)) static void multiply(void)
{
    unsigned long value = sink;
    for (int i = 0; i < 500000; i++)
        value = value * value + 1;
    sink = value;
}

__attribute__((noinline)) static void add(void)
{
    unsigned long sum = 0;
    for (int i = 0; i < 1000000; i++)
        __asm__ volatile("add $1, %0" : "+r"(sum));
    sink = sum;
}

__attribute__((noinline)) static void spend(const char *name, void (*work)(void), long length)
{
    long start = cpu_time();
    while (cpu_time() < start + length)
        work();
    printf("%s %ld\n", name, cpu_time() - start);
}

static void *crash(void *address)
{
    pthread_setname_np(pthread_self(), "crasher");
    *(volatile int *)address = 1;
    return NULL;
}

int main(int count, char **arguments)
{
    if (count > 1) {
        pthread_t thread;
        fprintf(stderr, "%s\n", arguments[1]);
        pthread_create(&thread, NULL, crash, (void *)16);
        pthread_join(thread, NULL);
    }
    spend("divide", divide, 750000);
    spend("multiply", multiply, 450000);
    spend("add", add, 300000);
    return 0;
}
