// io_uring completes a read while the process spins in user mode, with no system call to go by.
#include "slices.h"
#include <linux/io_uring.h>

int main(void) {
    struct io_uring_params parameters = {0};
    int ring = syscall(SYS_io_uring_setup, 4, &parameters), ends[2];
    CHECK(ring >= 0 && pipe(ends) == 0);
    int rights = PROT_READ | PROT_WRITE;
    uint8_t *queues = mmap(NULL, PAGE, rights, MAP_SHARED, ring, IORING_OFF_SQ_RING);
    struct io_uring_sqe *entry = mmap(NULL, PAGE, rights, MAP_SHARED, ring, IORING_OFF_SQES);
    CHECK(queues != MAP_FAILED && entry != MAP_FAILED);

    uint8_t *buffer = map(PAGE, rights, MAP_PRIVATE);
    show("before", buffer, PAGE);
    *entry = (struct io_uring_sqe){
        .opcode = IORING_OP_READ, .fd = ends[0], .addr = (uintptr_t)buffer, .len = PAGE};
    __atomic_store_n((unsigned *)(queues + parameters.sq_off.tail), 1, __ATOMIC_RELEASE);
    CHECK(syscall(SYS_io_uring_enter, ring, 1, 0, 0, NULL, 0) == 1);

    pid_t writer = fork_outsider();
    if (writer == 0) {
        usleep(5000);
        fill(buffer, PAGE, 1);
        _exit(write(ends[1], buffer, PAGE) != PAGE);
    }
    while (!__atomic_load_n((unsigned *)(queues + parameters.cq_off.tail), __ATOMIC_ACQUIRE)) {
    }
    CHECK(((struct io_uring_cqe *)(queues + parameters.cq_off.cqes))->res == PAGE);
    show("after", buffer, PAGE);
    reap(writer);
}
