/* The CPU protocol (docs/internals/cpu.md), on every rank, for an endless run of calls.
 *
 * The file that includes this one defines the case:
 *   RANKS, HUBS  with no hubs, every call is an exchange
 *   SLEEPS       whether a wait may sleep; if not, it spins
 *   LEAVES       whether a rank may leave between two calls; needs SLEEPS
 *   UNEVEN       whether there are rounds in which only some slots are filled
 *   REFUSALS     whether a call may follow one that was refused; not with SLEEPS
 *   MUTANT       from the list below
 */

/* Calls. Two-shot, and a message of many rounds, are runs of EXCHANGE. */
#define EXCHANGE 0
#define EMPTY_EXCHANGE 1 /* only headers change hands: the data is in them, or in the other slots */
#define AT_HUBS 2
#define FROM_ONE 3     /* a round of a broadcast from the chosen rank */
#define NOT_FROM_ONE 4 /* of an uneven gather, once the chosen rank's part has run out */
#define NOT_TO_ONE 5   /* of an uneven scatter, likewise */
#define KIND_BITS 7
#define LAST_RANK 8        /* is the chosen one, and not rank 0 */
#define ALL_REFUSED 16     /* the call before this one */
#define ONE_REFUSED 32     /* so the chosen rank is a call ahead, and no rank may finish */

#define KIND (call & KIND_BITS)
#define CHOSEN (call & LAST_RANK -> RANKS - 1 : 0)
#define IS_FILLED(sender, receiver) \
    (KIND == FROM_ONE -> sender == CHOSEN \
                       : (KIND != NOT_FROM_ONE || sender != CHOSEN) && \
                         (KIND != NOT_TO_ONE || receiver != CHOSEN))

/* Mutants: each breaks one rule. */
#define NONE 0
#define NO_RELEASE 1
#define RELEASE_OF_STORES_ONLY 2
#define NO_ACQUIRE 3
#define NO_SLEEPER_FENCE 4
#define WAITER_BEFORE_EPOCH 5
#define NAP_NEVER_ENDS 6
#define ARRIVAL_BEFORE_DEPARTURE 7
#define NO_FENCE_ON_LEAVING 8
#define SLOTS_KEEP_THEIR_OWNER 9
#define HUB_STEPS_FORWARD 10
#define ROOT_DOES_NOT_WAIT 11
#define EMPTY_RANK_DOES_NOT_WAIT 12
#define REFUSALS_ARE_NOT_COMPARED 13

/* Properties, as in lane.pml. A sleeper that is never woken is a deadlock. */
hidden byte no_stale_word_is_consumed, no_live_word_is_overwritten, no_rank_is_lost_that_has_sent;
hidden byte no_wrong_result_is_accepted;
#define CHECK(property, condition) property = (condition); assert(property)

#include "shm_memory.pml"

/* Epochs wrap all the time. */
#define WRAP 4
#define NEXT(number) (((number) + 1) % WRAP)
#define PREVIOUS(number) (((number) + WRAP - 1) % WRAP)
#define TERM_TAG 1
#define RESULT_TAG 2

#define HOME(peer) (rank * RANKS + (peer))
#define AWAY(peer) ((peer) * RANKS + rank)
#if MUTANT == SLOTS_KEEP_THEIR_OWNER
#define SENT(peer) HOME(peer)
#define HELD(peer) AWAY(peer)
#else
#define HELD(peer) (epoch % 2 * AWAY(peer) + (1 - epoch % 2) * HOME(peer))
#define SENT(peer) HELD(peer) /* what the next send gives away */
#endif
#define ARRIVED (SEEN_EPOCH(HELD(peer)) == epoch)

byte newest;        /* the last call that any rank has started */
bool behind[RANKS]; /* it has not started that one */

byte asleep_on[RANKS]; /* a slot, plus 1 */
bool nap_matters[RANKS];
bool has_left[RANKS];
bool failed;
bool states_refusal[SLOTS]; /* the one way in which headers differ here */

inline each_peer_below(limit) {
    peer = (peer == rank -> peer + 1 : peer);
    if
    :: peer >= limit -> peer = 0; break
    :: else
    fi
}

/* FUTEX_WAKE, which starts with a full fence. */
inline wake(slot) {
    land_own_epochs();
    asleep_on[peer] = (asleep_on[peer] == slot + 1 -> 0 : asleep_on[peer])
}

/* Gives `tag` in each slot, unless it is EMPTY. No fence parts the epochs from the waiters. */
inline send(new_epoch, receivers, tag) {
    do
    :: atomic {
        each_peer_below(receivers);
        if
        :: tag != EMPTY && IS_FILLED(rank, peer) -> store_slot(SENT(peer), tag)
        :: else
        fi;
        states_refusal[SENT(peer)] = is_comparing;
#if MUTANT == WAITER_BEFORE_EPOCH
        is_awaited = waiter[peer] == rank + 1
    };
    atomic {
#endif
        flying_epoch[SENT(peer)] = new_epoch;
        epoch_writer[SENT(peer)] = rank + 1;
        writer_is_crossed[SENT(peer)] = is_crossed;
#if !SLEEPS
        /* To a peer that only spins, a late epoch is the same as being slow itself. */
        d_step { land_epoch(SENT(peer)) };
#endif
        peer++
    }
    od;
#if SLEEPS
    do
    :: atomic {
        each_peer_below(receivers);
        is_awaited = (MUTANT == WAITER_BEFORE_EPOCH -> is_awaited : waiter[peer] == rank + 1)
    };
    d_step {
        if
        :: is_awaited -> wake(SENT(peer))
        :: else
        fi;
        is_awaited = false;
        peer++
    }
    od;
#endif
    atomic { epoch = new_epoch; is_crossed = is_crossed != (tag == EMPTY) }
}

/* Ends the rank if `peer` has left without sending. The load of `has_left` is an acquire. */
inline look_for_departure() {
#if MUTANT == ARRIVAL_BEFORE_DEPARTURE
    missing = !ARRIVED;
    missing = missing && has_left[peer];
#else
    missing = has_left[peer];
    missing = missing && !ARRIVED;
#endif
    atomic {
        if
        :: missing ->
            CHECK(no_rank_is_lost_that_has_sent, behind[peer]);
            failed = true
        :: else
        fi;
        missing = false
    }
}

/* FUTEX_WAIT, with a full fence between the waiter and the kernel's load of the epoch. A nap ends by
 * itself, but here only if the epoch was in flight at that load, or to see a failure. So a wake-up
 * that is lost in any other way is a deadlock. */
inline nap(stale) {
    d_step {
        land_own_epochs();
        if
        :: MUTANT != NO_SLEEPER_FENCE -> waiter[rank] = late_waiter[rank]
        :: else
        fi;
        CHECK(no_stale_word_is_consumed, ARRIVED || epoch_at[HELD(peer)] == stale);
        asleep_on[rank] = (ARRIVED -> 0 : HELD(peer) + 1);
        nap_matters[rank] = epoch_writer[HELD(peer)] != NOBODY && MUTANT != NAP_NEVER_ENDS
    };
    d_step {
        !asleep_on[rank] || (nap_matters[rank] && ARRIVED) || has_left[peer] || failed ->
        asleep_on[rank] = 0;
        nap_matters[rank] = false
    }
}

inline await(stale) {
    if
    :: ARRIVED
    :: d_step { !ARRIVED -> late_waiter[rank] = peer + 1 };
        do
        :: d_step { ARRIVED -> waiter[rank] = NOBODY; late_waiter[rank] = NOBODY }; break
        :: else ->
#if LEAVES
            look_for_departure();
            if
            :: failed -> goto done
            :: else
            fi;
#endif
            nap(stale)
        od
    fi
}

/* Expects `tag` in each slot, unless it is EMPTY. */
inline receive(senders, stale, tag) {
    do
    :: atomic {
        each_peer_below(senders);
        early = (MUTANT == NO_ACQUIRE -> word[SLOT_WITH(HELD(peer), is_crossed)] : EMPTY);
#if SLEEPS
    };
    await(stale);
    atomic {
#else
        CHECK(no_stale_word_is_consumed, ARRIVED || epoch_at[HELD(peer)] == stale);
        ARRIVED || failed;
        if
        :: !ARRIVED || states_refusal[HELD(peer)] != is_comparing -> failed = true; goto done
        :: else -> states_refusal[HELD(peer)] = false
        fi;
#endif
        if
        :: tag != EMPTY && IS_FILLED(peer, rank) -> load_slot(HELD(peer), tag, early)
        :: else
        fi;
        early = EMPTY;
        peer++
    }
    od
}

/* The first rank to reach a call chooses it. */
inline start_call() {
    if
    :: !behind[rank] ->
#if MUTANT == ROOT_DOES_NOT_WAIT || MUTANT == EMPTY_RANK_DOES_NOT_WAIT
        !behind[0] && !behind[RANKS - 1];
#endif
        for (peer : 0 .. RANKS - 1) { assert(!behind[peer]); behind[peer] = true }
        peer = 0;
        if
        :: newest = EXCHANGE
        :: newest = EMPTY_EXCHANGE
        :: HUBS -> newest = AT_HUBS
        :: UNEVEN -> newest = FROM_ONE
        :: UNEVEN -> newest = NOT_FROM_ONE
        :: UNEVEN -> newest = NOT_TO_ONE
        fi;
        if
        :: skip
        :: REFUSALS -> newest = newest | ALL_REFUSED
        :: REFUSALS -> newest = newest | ONE_REFUSED
        fi;
        if
        :: skip
        :: (newest & KIND_BITS) >= FROM_ONE || (newest & ONE_REFUSED) -> newest = newest | LAST_RANK
        fi
    :: else
    fi;
    behind[rank] = false;
    call = newest
}

#define IS_HUB (rank < HUBS)
#if MUTANT == HUB_STEPS_FORWARD
#define BACK NEXT
#define AHEAD PREVIOUS
#else
#define BACK PREVIOUS
#define AHEAD NEXT
#endif

proctype run_rank(byte rank) {
    byte epoch, peer, call, early;
    bool is_awaited, missing, is_comparing, is_crossed;

    do
    :: atomic { start_call() };
#if REFUSALS && MUTANT != REFUSALS_ARE_NOT_COMPARED
        if
        :: (call & ALL_REFUSED) || ((call & ONE_REFUSED) && rank == CHOSEN) ->
            is_comparing = true;
            send(NEXT(epoch), RANKS, EMPTY);
            receive(RANKS, PREVIOUS(epoch), EMPTY);
            is_comparing = false
        :: else
        fi;
#endif
        if
#if MUTANT == ROOT_DOES_NOT_WAIT
        :: KIND == FROM_ONE && rank == CHOSEN -> send(NEXT(epoch), RANKS, TERM_TAG)
#elif MUTANT == EMPTY_RANK_DOES_NOT_WAIT
        :: KIND == NOT_TO_ONE && rank == CHOSEN -> send(NEXT(epoch), RANKS, TERM_TAG)
#endif
        :: KIND == AT_HUBS ->
            send(NEXT(epoch), HUBS, TERM_TAG);
            receive(IS_HUB * RANKS, PREVIOUS(epoch), TERM_TAG);
            send(BACK(epoch), IS_HUB * RANKS, RESULT_TAG);
            receive(HUBS, AHEAD(epoch), RESULT_TAG)
        :: else ->
            send(NEXT(epoch), RANKS, (KIND != EMPTY_EXCHANGE) * TERM_TAG);
            receive(RANKS, PREVIOUS(epoch), (KIND != EMPTY_EXCHANGE) * TERM_TAG)
        fi;
#if REFUSALS
        atomic { CHECK(no_wrong_result_is_accepted, !(call & ONE_REFUSED)) }
#endif
    /* The peers hear of it through a socket, so after a fence. */
    :: d_step {
        LEAVES ->
        if
        :: MUTANT != NO_FENCE_ON_LEAVING -> land_own_epochs()
        :: else
        fi;
        has_left[rank] = true
    }; break
    od;
done:
    skip
}

init {
    byte index;

    atomic {
        for (index : 0 .. SLOTS - 1) {
            if
            :: SLEEPS && index / RANKS != index % RANKS -> run deliver_epoch(index)
            :: else
            fi
        }
        for (index : 0 .. RANKS - 1) {
            run run_rank(index)
        }
    }
}
