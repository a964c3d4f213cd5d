// Writes a file in the current folder in each way that there is. Each gets what `source` holds.
// cc: -static
#include "slices/slices.h"
#include <linux/io_uring.h>
#include <string.h>
#include <sys/sendfile.h>

enum { SIZE = 3 * PAGE };
static _Alignas(PAGE) char bytes[SIZE];

static int create(const char *name, int flags) {
    int file = open(name, O_RDWR | O_CREAT | flags, 0600);
    CHECK(file >= 0);
    return file;
}

static void write_by_ring(int file) {
    struct io_uring_params parameters = {0};
    int ring = syscall(SYS_io_uring_setup, 4, &parameters);
    int rights = PROT_READ | PROT_WRITE;
    uint8_t *queues = mmap(NULL, PAGE, rights, MAP_SHARED, ring, IORING_OFF_SQ_RING);
    struct io_uring_sqe *entry = mmap(NULL, PAGE, rights, MAP_SHARED, ring, IORING_OFF_SQES);
    CHECK(queues != MAP_FAILED && entry != MAP_FAILED);
    *entry = (struct io_uring_sqe){
        .opcode = IORING_OP_WRITE, .fd = file, .addr = (uintptr_t)bytes, .len = SIZE};
    __atomic_store_n((unsigned *)(queues + parameters.sq_off.tail), 1, __ATOMIC_RELEASE);
    CHECK(syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0) == 1);
    CHECK(((struct io_uring_cqe *)(queues + parameters.cq_off.cqes))->res == SIZE);
}

int main(void) {
    int source = open("source", O_RDONLY);
    CHECK(pread(source, bytes, SIZE, 0) == SIZE);

    int mapped = create("mapped", 0);
    CHECK(ftruncate(mapped, SIZE) == 0);
    char *mapping = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, mapped, 0);
    CHECK(mapping != MAP_FAILED);
    memcpy(mapping, bytes, SIZE);
    CHECK(munmap(mapping, SIZE) == 0);

    CHECK(sendfile(create("sent", 0), source, NULL, SIZE) == SIZE);
    write_by_ring(create("ringed", 0));
    CHECK(write(create("direct", O_DIRECT), bytes, SIZE) == SIZE);

    int unlinked = create("unlinked", 0);
    CHECK(unlink("unlinked") == 0 && write(unlinked, bytes, SIZE) == SIZE);

    // This one has a hole of two pages before the bytes, and their first page is punched out.
    int sparse = create("sparse", 0);
    CHECK(pwrite(sparse, bytes, SIZE, 2 * PAGE) == SIZE);
    CHECK(fallocate(sparse, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 2 * PAGE, PAGE) == 0);
}
