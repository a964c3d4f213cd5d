#include "../check.h"

static void run() {
    try {
        long *numbers = HIDE(new long[10]); // fault
        if (!fixed)
            throw 1;
        delete[] numbers;
    } catch (int) {
    }
}
