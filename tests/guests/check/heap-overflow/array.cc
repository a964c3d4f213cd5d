#include "../check.h"

static void run() {
    volatile short *numbers = HIDE(new short[5]); // related
    numbers[fixed ? 4 : 5] = 1; // fault
    delete[] numbers;
}
