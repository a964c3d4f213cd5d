// A timer signal that samples a loop's progress. The samples show exactly where it landed.
#pragma once

#include "exact.h"

// What the including program defines: how far its loop has got, or 0 if the signal missed it.
static uint64_t progress(const mcontext_t *machine);

static uint64_t samples[6];
static volatile unsigned sampled;
// The loop runs, without a system call, until this is set.
static volatile uint8_t done;

static void arm_timer(void) {
    CHECK(setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 3000}, NULL) == 0);
}

static void sample(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)info;
    uint64_t value = progress(&((ucontext_t *)context)->uc_mcontext);
    if (value && (!sampled || value != samples[sampled - 1]))
        samples[sampled++] = value;
    if (sampled == COUNT(samples))
        done = 1;
    else
        arm_timer();
}

static void start_sampling(void) {
    handle(SIGALRM, sample);
    arm_timer();
}

static void print_samples(void) {
    for (unsigned i = 0; i < sampled; i++)
        printf("~ %lu\n", samples[i]);
    printf("%u samples\n", sampled);
}
