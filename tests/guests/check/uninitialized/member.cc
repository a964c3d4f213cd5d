#include "../check.h"

struct Counter {
    int count, limit;
    explicit Counter(bool whole) : count(0) {
        if (whole)
            limit = 3;
    }
};

static void run() {
    Counter *counter = HIDE(new Counter(fixed)); // related
    BRANCH(counter->count < counter->limit); // fault
    delete counter;
}
