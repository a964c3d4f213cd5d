#include "../check.h"
#include <vector>

static void run() {
    std::vector<long> numbers(8);
    long *fifth = HIDE(&numbers[4]);
    numbers.resize(1000); // related
    sink = fixed ? numbers[4] : *fifth; // fault
}
