/* Shared memory in a weak order: a rank's accesses to different words take effect in any order,
 * unless a release, an acquire or a fence forbids it. A rank sees its own stores at once.
 *
 * A slot's bytes are one word. It holds a tag, and is emptied when it is
 * read, so that a stale or an overwritten word shows. Each access takes its worst time: a store to
 * a slot or a waiter as late as it may, and a load from a slot as late or as early. An epoch lands at
 * any time.
 */

#define SLOTS (RANKS * RANKS)
#define EMPTY 0
#define NOBODY 0 /* ranks are stored plus 1 */

/* After an odd number of exchanges of headers alone, each goes with the pair's other slot. */
#define SLOT_WITH(header, crossed) (crossed -> (header) % RANKS * RANKS + (header) / RANKS : (header))

byte word[SLOTS];
byte late_store[SLOTS]; /* a tag that has not landed */
byte late_loader[SLOTS]; /* whose load has not been made */

byte epoch_at[SLOTS];
byte flying_epoch[SLOTS];
byte epoch_writer[SLOTS]; /* whose store of flying_epoch has not landed */
bool writer_is_crossed[SLOTS];
#define SEEN_EPOCH(slot) (epoch_writer[slot] == rank + 1 -> flying_epoch[slot] : epoch_at[slot])

byte waiter[RANKS];
byte late_waiter[RANKS];

hidden byte scan, data; /* only within a d_step */

inline finish_load(slot) {
    if
    :: late_loader[slot] != NOBODY -> word[slot] = EMPTY; late_loader[slot] = NOBODY
    :: else
    fi
}

inline finish_store(slot) {
    if
    :: late_store[slot] != EMPTY -> word[slot] = late_store[slot]; late_store[slot] = EMPTY
    :: else
    fi
}

inline store_slot(header, tag) { d_step {
    data = SLOT_WITH(header, is_crossed);
    if
    :: late_loader[data] == rank + 1 -> finish_load(data) /* the same word, so in order */
    :: else
    fi;
    CHECK(no_live_word_is_overwritten, word[data] == EMPTY && late_store[data] == EMPTY);
    late_store[data] = tag
} }

/* `early` is what the slot held before the epoch was loaded. */
inline load_slot(header, tag, early) { d_step {
    data = SLOT_WITH(header, is_crossed);
    CHECK(no_stale_word_is_consumed, (MUTANT == NO_ACQUIRE -> early : word[data]) == tag);
    late_loader[data] = rank + 1
} }

/* The store is a release: the writer's earlier loads and stores come first. */
inline land_epoch(slot) {
    data = SLOT_WITH(slot, writer_is_crossed[slot]);
    if
    :: MUTANT != RELEASE_OF_STORES_ONLY -> finish_load(data)
    :: else
    fi;
    if
    :: MUTANT != NO_RELEASE -> finish_store(data)
    :: else
    fi;
    epoch_at[slot] = flying_epoch[slot];
    flying_epoch[slot] = 0;
    writer_is_crossed[slot] = false;
    epoch_writer[slot] = NOBODY
}

inline land_own_epochs() {
    for (scan : 0 .. SLOTS - 1) {
        if
        :: epoch_writer[scan] == rank + 1 -> land_epoch(scan)
        :: else
        fi
    }
    skip
}

proctype deliver_epoch(byte at) {
end:
    do
    :: d_step { epoch_writer[at] != NOBODY -> land_epoch(at) }
    od
}
