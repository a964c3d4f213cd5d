/* Like Linux, the kernel is linked for the upper half and entered at a physical address. */
UPPER_HALF = 0xffffffff80000000;
physical_start = start - UPPER_HALF;
ENTRY(physical_start)

SECTIONS
{
    . = UPPER_HALF + 1M;
    .text : AT(1M) { *(.text*) *(.rodata*) }
    .spin : ALIGN(4K) { *(.spin) }
    .data : ALIGN(4K) { *(.data*) *(.bss*) }
    /DISCARD/ : { *(.note*) *(.eh_frame*) }
}
