// A 32-bit program that only exits.
// cc: -m32 -static -nostdlib -fno-pie
__asm__(".globl _start; _start: mov $1, %eax; xor %ebx, %ebx; int $0x80");
