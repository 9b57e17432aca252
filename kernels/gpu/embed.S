/* Puts the file FATBIN into the library as SYMBOL. The NUL ends it if it is PTX text. */
    .section .rodata
    .balign 64
    .globl SYMBOL
    .hidden SYMBOL
SYMBOL:
    .incbin FATBIN
    .byte 0
    .section .note.GNU-stack, "", %progbits
