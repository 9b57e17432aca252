/* Puts the file FATBIN into the library as SYMBOL. */
    .section .rodata
    .balign 64
    .globl SYMBOL
    .hidden SYMBOL
SYMBOL:
    .incbin FATBIN
    .section .note.GNU-stack, "", %progbits
