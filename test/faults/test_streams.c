/* Streams, and room on the device. */
#include "test/faults/scenario.h"
#include "test/faults/tamper.h"

#define CALLS 4

/* Each takes every lane that a device of a few SMs allows, with blocks of the largest size. */
static void prepare_calls(rank *self, call calls[CALLS])
{
    for (int i = 0; i < CALLS; i++)
        calls[i] = (call){i % 3, 12800, ONEHOP_BF16};
    calls_place(self, calls, CALLS);
    calls_fill(self, calls, CALLS);
}

static void launch_two_communicators_in_opposite_orders(rank *self, const scenario *given)
{
    rank twin = rank_twin(self, true);
    rank *faces[] = {self, &twin};
    call calls[2][CALLS];
    graph graphs[2];

    for (int i = 0; i < 2; i++) {
        connect_and_call(faces[i], given);
        prepare_calls(faces[i], calls[i]);
        graphs[i] = calls_capture(faces[i], calls[i], CALLS);
    }
    for (int turn = 0; turn < 2; turn++) {
        int i = (self->number + turn) % 2;
        /* The first communicator's kernels take all the room that they can. In a graph, no event
         * stands between them to keep the next from starting early. */
        if (turn == 0)
            graph_launch(faces[i], &graphs[i]);
        else
            calls_submit(faces[i], calls[i], CALLS);
        for (int polls = 0; turn == 0 && polls < 100; polls++)
            CHECK(self, oh_cu.StreamQuery(faces[i]->stream) == CUDA_ERROR_NOT_READY);
        rank_meet(self);
    }
    for (int i = 0; i < 2; i++)
        calls_check(faces[i], calls[i], CALLS);
    for (int i = 0; i < 2; i++)
        graph_destroy(faces[i], &graphs[i]);
    rank_disconnect(&twin);
    device_close(&twin);
}

static void alternate_between_streams(rank *self, const scenario *given)
{
    call calls[CALLS];
    CUevent event = NULL;

    connect_and_call(self, given);
    prepare_calls(self, calls);
    rank moved = stream_open(self);
    const rank *faces[] = {self, &moved};
    CHECK_CU(self, EventCreate, &event, CU_EVENT_DISABLE_TIMING);
    for (int i = 0; i < CALLS; i++) {
        CHECK_OK(self, call_start(faces[i % 2], &calls[i]));
        CHECK_CU(self, EventRecord, event, faces[i % 2]->stream);
        CHECK_CU(self, StreamWaitEvent, faces[1 - i % 2]->stream, event, 0);
    }
    calls_check(self, calls, CALLS);
    CHECK_CU(self, EventDestroy, event);
    CHECK_CU(self, StreamDestroy, moved.stream);
}

/* Graphs are not ordered without NCCL_GRAPH_MIXING_SUPPORT. The peers replay neither, so rank 1's
 * first cannot end before its second starts. */
static void overlap_two_calls(rank *self, const scenario *given)
{
    call calls[CALLS];
    graph graphs[2];

    connect_and_call(self, given);
    prepare_calls(self, calls);
    for (int i = 0; i < 2; i++) {
        graph_begin(self);
        CHECK_OK(self, call_start(self, &calls[i ? 3 : 0]));
        graphs[i] = graph_end(self);
        graph_instantiate(self, &graphs[i]);
    }
    if (self->number == 1) {
        rank moved = stream_open(self);
        graph_launch(self, &graphs[0]);
        graph_launch(&moved, &graphs[1]);
        call_check_failed(self, &calls[0]);
        call_check_failed(&moved, &calls[3]);
        CHECK_CU(self, StreamDestroy, moved.stream);
    }
    while (onehop_comm_status(self->comm) == ONEHOP_OK)
        sleep_ms(1);
    CHECK_STATUS(self, onehop_comm_status(self->comm), ONEHOP_ERR_MISMATCH,
                 "two calls of rank 1 ran at the same time");
    for (int i = 0; i < 2; i++)
        graph_destroy(self, &graphs[i]);
}

/* The peers must not take rank 1's next call for the one that it lost. */
static void lose_a_launch(rank *self, const scenario *given)
{
    call calls[CALLS];

    connect_and_call(self, given);
    prepare_calls(self, calls);
    if (self->number != 1)
        CHECK_OK(self, call_start(self, &calls[0]));
    rank_meet(self);
    if (self->number == 1) {
        refuse_next_launch();
        CHECK_STATUS(self, call_start(self, &calls[0]), ONEHOP_ERR_CUDA, "OUT_OF_RESOURCES");
        CHECK_STATUS(self, call_start(self, &calls[3]), ONEHOP_ERR_CUDA, "OUT_OF_RESOURCES");
    } else {
        call_check_failed(self, &calls[0]);
    }
    CHECK_STATUS(self, onehop_comm_status(self->comm), ONEHOP_ERR_CUDA, "rank 1 could not launch");
}

/* Rank 0's part of the lost call lies ready in rank 1's buffer, and has the shape of the replay's.
 */
static void replay_after_a_lost_launch(rank *self, const scenario *given)
{
    call one = {ALL_REDUCE, 64, ONEHOP_F32};

    connect_and_call(self, given);
    calls_place(self, &one, 1);
    calls_fill(self, &one, 1);
    graph made = calls_capture(self, &one, 1);
    if (self->number == 0) {
        CHECK_OK(self, call_start(self, &one));
    } else {
        sleep_ms(100);
        refuse_next_launch();
        CHECK_STATUS(self, call_start(self, &one), ONEHOP_ERR_CUDA);
        graph_launch(self, &made);
    }
    call_check_failed(self, &one);
    CHECK_STATUS(self, onehop_comm_status(self->comm), ONEHOP_ERR_CUDA, "rank 1 could not launch");
    graph_destroy(self, &made);
}

static void fill_the_device(rank *self, const scenario *given)
{
    call calls[CALLS];

    connect_and_call(self, given);
    prepare_calls(self, calls);
    calls_submit(self, calls, CALLS);
    calls_check(self, calls, CALLS);
}

const scenario stream_scenarios[] = {
    {"two communicators may be launched in opposite orders",
     launch_two_communicators_in_opposite_orders, 2, "CUDASIM_SMS=2", SHARES_BY(VMM)},
    {"two communicators may be launched in opposite orders with two shots",
     launch_two_communicators_in_opposite_orders, 3, "CUDASIM_SMS=4 ONEHOP_ALGORITHM=two-shot",
     WITH_MULTICAST(VMM)},
    {"two communicators may be launched in opposite orders on one device",
     launch_two_communicators_in_opposite_orders, 2, "CUDASIM_MACHINE=h100x1 CUDASIM_SMS=4",
     SHARES_BY(VMM), .layout = LAYOUT_THREADS},
    {"calls may alternate between streams that events order", alternate_between_streams, 3,
     WITH_MULTICAST(VMM)},
    {"calls that overlap are an error on all ranks", overlap_two_calls, 3,
     "NCCL_GRAPH_MIXING_SUPPORT=0", WITH_MULTICAST(VMM)},
    {"a refused launch is an error on all ranks", lose_a_launch, 3, WITH_MULTICAST(VMM)},
    {"no replay takes the place of a refused launch", replay_after_a_lost_launch, 2,
     SHARES_BY(VMM)},
    {"the smallest device sets the grid of all", fill_the_device, 3, .own = {[1] = "CUDASIM_SMS=2"},
     WITH_MULTICAST(VMM, " 1 lanes")},
    {"ranks on one small device share its room", fill_the_device, 3,
     "CUDASIM_MACHINE=h100x1 CUDASIM_SMS=6", SHARES_BY(VMM), .layout = LAYOUT_ONE_THREAD},
    {"a device with too little room is an error", connect_and_call, 3,
     "CUDASIM_MACHINE=h100x1 CUDASIM_SMS=2", FAILS_WITH(UNSUPPORTED, "too few for the 3 ranks")},
    {0},
};
