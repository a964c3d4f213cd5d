#include "../check.h"
#include <atomic>
#include <thread>

static std::atomic<long> safe;
static volatile long plain;

static void count() {
    if (fixed)
        safe++;
    else
        plain = plain + 1; // fault // related
}

static void run() {
    std::thread one(count), other(count);
    one.join();
    other.join();
}
