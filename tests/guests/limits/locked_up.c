// A kernel that spins for ever with interrupts off.
// cc: -nostdlib -static -Wl,--build-id=none -T tiny/kernel.ld
__asm__(".globl start; start: cli; 1: .rept 30; nop; .endr; jmp 1b");
