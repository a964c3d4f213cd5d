/*
 * Marks a program's secrets, so that `relog redact --tainted` can remove them from a recording.
 *
 * A mark is one no-op instruction. It reads no memory, never leaves KVM and means nothing outside
 * a replay, so a program can ship with its marks. On other processors than x86-64 it is empty.
 */
#ifndef RELOG_TAINT_H
#define RELOG_TAINT_H

#include <stddef.h>

#if defined(__x86_64__) && !defined(__ILP32__) && defined(__GNUC__)
/* nop [rax + rax + 0x474c52NN]. The clobber keeps the bytes in memory across the mark. */
#define RELOG_MARK(kind, address, length)                                                          \
    __asm__ __volatile__(".byte 0x0f, 0x1f, 0x84, 0x00, " #kind ", 0x52, 0x4c, 0x47"               \
                         :                                                                         \
                         : "D"(address), "S"(length)                                               \
                         : "memory")
#else
#define RELOG_MARK(kind, address, length) ((void)(address), (void)(length))
#endif

/* Declares secret what the bytes hold now, and all that is made from it. */
static __inline__ void relog_taint(const void *address, size_t length) {
    RELOG_MARK(1, address, length);
}

/* Declares harmless what the bytes hold now, such as a signature. */
static __inline__ void relog_untaint(const void *address, size_t length) {
    RELOG_MARK(0, address, length);
}

#undef RELOG_MARK

#endif
