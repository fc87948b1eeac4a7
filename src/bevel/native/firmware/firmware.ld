/* The host fills in the names in capitals. Nothing limits the sizes here: the host measures the
 * image, and words the refusal.
 *
 * The stack is at the bottom of RAM and the model's memory at the top, so neither runs over the
 * agent's variables. */
ENTRY(bevel_reset)

/* Only what is stored is in a segment, so that no tool tries to flash RAM. */
PHDRS { vectors PT_LOAD; field PT_LOAD; code PT_LOAD; data PT_LOAD; }

SECTIONS {
    .vectors $VECTORS_START : { KEEP(*(.vectors)) } :vectors
    .field $FIELD_START : { $FIELD_CONTENTS } :field
    .text $CODE_START : { *(.text .text.*) } :code
    .rodata : { *(.rodata .rodata.* .srodata .srodata.*) . = ALIGN(8); }
    bevel_data_in_flash = .;

    .stack $RAM_START (NOLOAD) : {
        bevel_stack_bottom = .;
        . += $STACK_BYTES;
        bevel_stack_top = .;
    } :NONE
    .data : AT(bevel_data_in_flash) {
        bevel_data_start = .;
        *(.data .data.* .sdata .sdata.*)
        . = ALIGN(4);
        bevel_data_end = .;
    } :data
    .bss (NOLOAD) : AT(ADDR(.bss)) {
        *(.sbss .sbss.* COMMON EXCLUDE_FILE(image.o) .bss EXCLUDE_FILE(image.o) .bss.*)
        image.o(.bss .bss.*)
        . = ALIGN(4);
        bevel_zeros_end = .;
    } :NONE

    /DISCARD/ : { *(.ARM.exidx .ARM.exidx.* .ARM.extab .ARM.extab.* .eh_frame) }
}
