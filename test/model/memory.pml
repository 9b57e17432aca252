/* The slots of one lane on every rank, and stores that land late.
 *
 * A word stands for a header, a vector or a side word. In place of data it holds a tag, the number
 * of its round, so that a reader can tell a stale word from a fresh one.
 *
 * With FREE_ORDER, each push and each clear lands at any time and in any order. Without it, the
 * order is the worst: a push lands at once, and a clear only when it must. In both, a fence
 * completes its thread's clears and the end of a kernel completes them all, unless they are in
 * HOST_MEMORY. Neither is trusted to complete a push.
 */

/* A slot's cells: VECTORS vectors, their side words, and the header. */
#define HEADER (2 * VECTORS)
#define CELLS (HEADER + 1)
#define WORDS_PER_RANK (2 * CELLS * RANKS)
#define WORDS (RANKS * WORDS_PER_RANK)
/* Where rank 0's word of a cell is; the other senders' follow. SIDE leads on to the side word. */
#define CELL_AT(receiver, stage, cell) ((((receiver) * 2 + (stage)) * CELLS + (cell)) * RANKS)
#define SIDE (VECTORS * RANKS)
#define IS_OWN_SLOT(at) ((at) / WORDS_PER_RANK == (at) % RANKS)

#define EMPTY 0
#define TAGS 4       /* tells a round from the one before it in the same stage */
#define TAG_BITS 7   /* 1 to TAGS */
#define ESCAPE 8
#define DIFFERENT 16 /* the header of another call, or a vector that is not the right one */
#define CLEARING 32  /* plus the thread: consumed, and its clear has not landed */

byte word[WORDS];
#if FREE_ORDER
byte in_flight[WORDS];
#endif

hidden byte scan;

/* A word that is not EMPTY is either live, or has a clear on its way that would erase this one. */
inline land(at, value) {
    CHECK(no_live_word_is_overwritten, word[at] == EMPTY || IS_OWN_SLOT(at));
    word[at] = value
}

inline store(at, value) {
#if FREE_ORDER
    CHECK(no_live_word_is_overwritten, in_flight[at] == EMPTY || IS_OWN_SLOT(at));
    in_flight[at] = value
#else
    land(at, value)
#endif
}

inline fence(rank, id) {
    for (scan : rank * WORDS_PER_RANK .. (rank + 1) * WORDS_PER_RANK - 1) {
        word[scan] = (word[scan] == CLEARING + id -> EMPTY : word[scan])
    }
}

/* What nobody reads would only multiply the states, so the own slot is forgotten here. */
#define FORGETS(at) (IS_OWN_SLOT(at) && MUTANT != READ_OWN_SLOT)

inline complete_kernel_stores(rank) {
    for (scan : rank * WORDS_PER_RANK .. (rank + 1) * WORDS_PER_RANK - 1) {
#if FREE_ORDER
        in_flight[scan] = (FORGETS(scan) -> EMPTY : in_flight[scan]);
#endif
        word[scan] =
            ((word[scan] >= CLEARING && !HOST_MEMORY) || FORGETS(scan) -> EMPTY : word[scan])
    }
}

#if FREE_ORDER
proctype deliver(byte at) {
end:
    do
    :: d_step { in_flight[at] != EMPTY -> land(at, in_flight[at]); in_flight[at] = EMPTY }
    :: d_step { word[at] >= CLEARING -> word[at] = EMPTY }
    od
}
#endif
