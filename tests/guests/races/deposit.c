// A lost update: two deposits, and no lock.
// cc: -O0
#include "race.h"

static long balance;

static void *deposit(void *unused) {
    work(1000);
    long old = balance;
    balance = old + 100; // the lost update
    return unused;
}

int main(void) {
    both(deposit, deposit);
    assert(balance == 200);
}
