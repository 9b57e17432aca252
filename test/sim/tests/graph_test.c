#include "support.h"

#include <pthread.h>
#include <semaphore.h>

#define GLOBAL CU_STREAM_CAPTURE_MODE_GLOBAL
#define THREAD_LOCAL CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
#define RELAXED CU_STREAM_CAPTURE_MODE_RELAXED

static CUcontext context;
static CUstream stream;
static CUdeviceptr words;

static void begin(CUstreamCaptureMode mode)
{
    if (!context) {
        context = use_device(0);
        stream = new_stream();
        words = new_zeros(16);
        kernel_named("store");
    }
    OK(cuStreamBeginCapture(stream, mode));
}

static CUresult end(void)
{
    CUgraph graph;
    return cuStreamEndCapture(stream, &graph);
}

static CUgraphExec instantiate(void)
{
    CUgraph graph;
    CUgraphExec executable;
    OK(cuStreamEndCapture(stream, &graph));
    OK(cuGraphInstantiate(&executable, graph, 0));
    OK(cuGraphDestroy(graph));
    return executable;
}

static void order(CUstream first, CUstream second)
{
    CUevent event = new_event();
    OK(cuEventRecord(event, first));
    OK(cuStreamWaitEvent(second, event, 0));
    OK(cuEventDestroy(event));
}

TEST(captured_work_runs_only_when_launched_and_launches_never_overlap)
{
    begin(GLOBAL);
    OK(LAUNCH(.kernel = "append", .to = words, .value = 1, .stream = stream));
    OK(LAUNCH(.kernel = "append", .to = words, .value = 2, .stream = stream));
    OK(cuMemcpyDtoDAsync(words + 4, words, 4, stream));
    CUgraphExec executable = instantiate();
    OK(cuCtxSynchronize());
    assert_int_equal(word_at(words), 0);
    for (int i = 0; i < 4; i++)
        OK(cuGraphLaunch(executable, new_stream()));
    OK(cuGraphExecDestroy(executable)); /* its launches go on */
    OK(cuCtxSynchronize());
    assert_int_equal(word_at(words + 4), 12121212);
    FAILS(INVALID_VALUE, cuGraphLaunch(executable, stream));
}

TEST(the_branches_of_a_graph_run_side_by_side)
{
    begin(GLOBAL);
    CUstream side = new_stream();
    order(stream, side);
    OK(LAUNCH(.kernel = "gather", .to = words, .from = words, .value = 2, .stream = stream));
    OK(LAUNCH(.kernel = "gather", .to = words, .from = words, .value = 2, .stream = side));
    order(side, stream);
    OK(LAUNCH(.kernel = "append", .to = words, .value = 5, .stream = stream));
    OK(cuGraphLaunch(instantiate(), NULL));
    assert_int_equal(word_at(words), 25);
}

TEST(a_context_waits_for_its_branch_of_another_contexts_graph)
{
    begin(RELAXED);
    CUcontext other = use_device(1);
    CUstream side = new_stream();
    volatile uint32_t *word = new_host_word();
    OK(cuCtxSetCurrent(context));
    order(stream, side);
    OK(cuCtxSetCurrent(other));
    OK(LAUNCH(.kernel = "store", .to = (CUdeviceptr)word, .value = 4, .stream = side));
    order(side, stream);
    OK(cuCtxSetCurrent(context));
    OK(cuGraphLaunch(instantiate(), stream));
    OK(cuCtxSynchronize_v2(other));
    assert_int_equal(*word, 4);
}

TEST(dependent_launch_starts_early_in_a_graph_too)
{
    keep_stderr();
    begin(GLOBAL);
    OK(LAUNCH(.kernel = "trigger", .to = words, .from = words, .value = 1, .stream = stream));
    OK(LAUNCH(.kernel = "store", .to = words, .stream = stream, .dependent = true));
    OK(cuGraphLaunch(instantiate(), NULL));
    FAILS(ILLEGAL_INSTRUCTION, cuCtxSynchronize());
}

TEST(a_graph_over_freed_memory_faults)
{
    keep_stderr();
    begin(GLOBAL);
    OK(cuMemsetD8Async(words, 0, 4, stream));
    CUgraphExec executable = instantiate();
    OK(cuMemFree(words));
    OK(cuGraphLaunch(executable, NULL));
    FAILS(ILLEGAL_ADDRESS, cuCtxSynchronize());
}

static CUresult allocate_here(void)
{
    CUdeviceptr address;
    return cuMemAlloc(&address, 4);
}

static void *run_with_context(void *call)
{
    OK(cuCtxSetCurrent(context));
    return (void *)(intptr_t)((CUresult(*)(void))call)();
}

static CUresult in_another_thread(CUresult (*call)(void))
{
    pthread_t thread;
    void *result;
    pthread_create(&thread, NULL, run_with_context, (void *)call);
    pthread_join(thread, &result);
    return (CUresult)(intptr_t)result;
}

TEST(each_capture_mode_forbids_allocation_to_the_right_threads)
{
    begin(GLOBAL);
    FAILS(STREAM_CAPTURE_UNSUPPORTED, in_another_thread(allocate_here));
    FAILS(STREAM_CAPTURE_INVALIDATED, LAUNCH(.kernel = "store", .stream = stream));
    FAILS(STREAM_CAPTURE_INVALIDATED, end());

    begin(THREAD_LOCAL);
    OK(in_another_thread(allocate_here));
    FAILS(STREAM_CAPTURE_UNSUPPORTED, allocate_here());
    FAILS(STREAM_CAPTURE_INVALIDATED, end());

    begin(RELAXED);
    OK(allocate_here());
    OK(in_another_thread(end));

    begin(GLOBAL);
    CUstreamCaptureMode mode = RELAXED;
    OK(cuThreadExchangeStreamCaptureMode(&mode));
    assert_int_equal(mode, GLOBAL);
    OK(allocate_here());
    FAILS(STREAM_CAPTURE_WRONG_THREAD, in_another_thread(end));
}

TEST(waiting_for_captured_work_is_forbidden_in_every_mode)
{
    begin(RELAXED);
    FAILS(STREAM_CAPTURE_UNSUPPORTED, cuStreamSynchronize(stream));
    FAILS(STREAM_CAPTURE_INVALIDATED, end());
    begin(RELAXED);
    FAILS(STREAM_CAPTURE_UNSUPPORTED, cuCtxSynchronize());
    FAILS(STREAM_CAPTURE_INVALIDATED, end());
    begin(RELAXED);
    CUevent event = new_event();
    OK(cuEventRecord(event, stream));
    FAILS(CAPTURED_EVENT, cuEventSynchronize(event));
    FAILS(STREAM_CAPTURE_INVALIDATED, end());
}

TEST(a_capture_must_be_closed_and_self_contained)
{
    begin(GLOBAL);
    CUstream side = new_stream();
    CUevent event = new_event();
    FAILS(ILLEGAL_STATE, cuStreamBeginCapture(stream, GLOBAL));
    order(stream, side);
    OK(LAUNCH(.kernel = "store", .stream = side));
    FAILS(STREAM_CAPTURE_UNJOINED, end());

    OK(cuEventRecord(event, side));
    begin(GLOBAL);
    FAILS(STREAM_CAPTURE_ISOLATION, cuStreamWaitEvent(stream, event, 0));
    FAILS(STREAM_CAPTURE_INVALIDATED, end());

    begin(GLOBAL);
    OK(cuStreamBeginCapture(side, GLOBAL));
    OK(cuEventRecord(event, side));
    FAILS(STREAM_CAPTURE_MERGE, cuStreamWaitEvent(stream, event, 0));
}

TEST(the_null_stream_cannot_capture_or_run_beside_a_blocking_capture)
{
    use_device(0);
    words = new_zeros(4);
    FAILS(STREAM_CAPTURE_UNSUPPORTED, cuStreamBeginCapture(NULL, GLOBAL));
    OK(cuStreamCreate(&stream, 0));
    OK(cuStreamBeginCapture(stream, RELAXED));
    FAILS(STREAM_CAPTURE_IMPLICIT, cuMemsetD8Async(words, 0, 4, NULL));
    FAILS(STREAM_CAPTURE_INVALIDATED, end());
}

TEST(external_event_nodes_order_a_graph_with_outside_work)
{
    begin(RELAXED);
    CUevent before = new_event();
    CUevent after = new_event();
    OK(cuStreamWaitEvent(stream, before, CU_EVENT_WAIT_EXTERNAL));
    OK(LAUNCH(.kernel = "append", .to = words, .value = 2, .stream = stream));
    OK(cuEventRecordWithFlags(after, stream, CU_EVENT_RECORD_EXTERNAL));
    CUgraphExec executable = instantiate();
    volatile uint32_t *gate = block_stream(NULL);
    OK(LAUNCH(.kernel = "append", .to = words, .value = 1));
    OK(cuEventRecord(before, NULL));
    OK(cuGraphLaunch(executable, stream));
    OK(cuStreamWaitEvent(NULL, after, 0));
    OK(LAUNCH(.kernel = "append", .to = words, .value = 3));
    assert_true(stays_busy(stream));
    *gate = 1;
    assert_int_equal(word_at(words), 123);
}

struct capture {
    cuuint64_t id;
    CUgraph graph;
    const CUgraphNode *nodes;
    size_t count;
};

static struct capture capture_of(CUstream capturing)
{
    struct capture capture;
    CUstreamCaptureStatus status;
    OK(cuStreamGetCaptureInfo(capturing, &status, &capture.id, &capture.graph, &capture.nodes, NULL,
                              &capture.count));
    assert_int_equal(status, CU_STREAM_CAPTURE_STATUS_ACTIVE);
    return capture;
}

TEST(a_capture_tells_its_id_and_what_its_next_node_follows)
{
    begin(GLOBAL);
    CUstream side = new_stream();
    cuuint64_t id = capture_of(stream).id;
    assert_int_equal(capture_of(stream).count, 0);
    order(stream, side);
    assert_int_equal(capture_of(side).id, id);
    OK(LAUNCH(.kernel = "store", .to = words, .stream = stream));
    OK(LAUNCH(.kernel = "store", .to = words, .stream = side));
    order(side, stream);
    assert_int_equal(capture_of(stream).count, 2);
    assert_ptr_equal(capture_of(stream).nodes[1], capture_of(side).nodes[0]);
    FAILS(ILLEGAL_STATE, cuGraphDestroy(capture_of(stream).graph));
    OK(end());
    begin(GLOBAL);
    assert_int_not_equal(capture_of(stream).id, id);
}

TEST(a_record_node_can_be_added_and_moved_during_a_capture)
{
    begin(RELAXED);
    CUevent event = new_event();
    CUgraphNode record;
    OK(LAUNCH(.kernel = "store", .to = words, .value = 7, .stream = stream));
    CUgraph graph = capture_of(stream).graph;
    CUgraphNode first = capture_of(stream).nodes[0];
    OK(cuGraphAddEventRecordNode(&record, graph, &first, 1, event));
    volatile uint32_t *gate = block_stream(stream);
    CUgraphNode second = capture_of(stream).nodes[0];
    FAILS(INVALID_VALUE, cuGraphAddDependencies(graph, &first, &record, NULL, 1));
    FAILS(INVALID_VALUE, cuGraphRemoveDependencies(graph, &second, &record, NULL, 1));
    OK(cuGraphRemoveDependencies(graph, &first, &record, NULL, 1));
    OK(cuGraphAddDependencies(graph, &second, &record, NULL, 1));

    CUgraphExec cyclic;
    OK(cuGraphAddDependencies(graph, &record, &first, NULL, 1));
    FAILS(INVALID_VALUE, cuGraphInstantiate(&cyclic, graph, 0));
    OK(cuGraphRemoveDependencies(graph, &record, &first, NULL, 1));

    CUgraphExec executable = instantiate();
    for (int launch = 0; launch < 2; launch++) {
        *gate = 0;
        OK(cuGraphLaunch(executable, stream));
        assert_true(stays_busy(stream));
        FAILS(NOT_READY, cuEventQuery(event));
        *gate = 1;
        OK(cuEventSynchronize(event));
    }
}

TEST(a_stream_s_id_is_never_used_again)
{
    use_device(0);
    CUstream streams[] = {NULL, CU_STREAM_LEGACY, CU_STREAM_PER_THREAD, new_stream()};
    unsigned long long ids[5];
    for (int i = 0; i < 4; i++)
        OK(cuStreamGetId(streams[i], &ids[i]));
    OK(cuStreamDestroy(streams[3]));
    FAILS(INVALID_HANDLE, cuStreamGetId(streams[3], &ids[4]));
    OK(cuStreamGetId(new_stream(), &ids[4]));
    assert_true(ids[0] == ids[1] && ids[1] != ids[2] && ids[2] != ids[3] && ids[3] != ids[4]);
}

TEST(a_graph_s_allocation_is_fresh_at_each_launch_and_gone_between_them)
{
    keep_stderr();
    begin(GLOBAL);
    CUdeviceptr scratch;
    OK(cuMemAllocAsync(&scratch, 4, stream));
    CUgraphNode allocation = capture_of(stream).nodes[0];
    OK(cuMemcpyDtoDAsync(words + 4, scratch, 4, stream));
    CUgraphNode copy = capture_of(stream).nodes[0];
    OK(LAUNCH(.kernel = "store", .to = scratch, .value = 7, .stream = stream));
    OK(cuMemcpyDtoDAsync(words, scratch, 4, stream));
    OK(cuMemFreeAsync(scratch, stream));
    FAILS(INVALID_VALUE, cuMemFreeAsync(words, stream));
    CUgraph graph = capture_of(stream).graph;
    FAILS(INVALID_VALUE, cuGraphRemoveDependencies(graph, &allocation, &copy, NULL, 1));
    OK(end());

    CUgraphExec executable;
    OK(cuGraphInstantiate(&executable, graph, 0));
    FAILS(NOT_SUPPORTED, cuGraphInstantiate(&executable, graph, 0));
    OK(cuGraphDestroy(graph));
    for (int launch = 0; launch < 2; launch++)
        OK(cuGraphLaunch(executable, NULL));
    assert_int_equal(word_at(words), 7);
    assert_int_not_equal(word_at(words + 4), 7);
    FAILS(ILLEGAL_ADDRESS, store(scratch, 1));
    assert_int_equal(cudasim_live("allocations"), 2);
    OK(cuGraphExecDestroy(executable));
    assert_int_equal(cudasim_live("allocations"), 1);
}

static void post(void *semaphore)
{
    sem_post(semaphore);
}

TEST(a_user_object_lives_as_long_as_its_graph_or_an_executable_of_that)
{
    static sem_t destroyed;
    sem_init(&destroyed, 0, 0);
    begin(GLOBAL);
    CUuserObject object;
    OK(cuUserObjectCreate(&object, &destroyed, post, 2, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC));
    OK(cuGraphRetainUserObject(capture_of(stream).graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE));
    FAILS(INVALID_VALUE, cuUserObjectRelease(object, 2));
    OK(cuUserObjectRelease(object, 1));
    OK(LAUNCH(.kernel = "store", .to = words, .value = 7, .stream = stream));
    CUgraphExec executable = instantiate();
    assert_int_equal(cudasim_live("user objects"), 1);
    OK(cuGraphLaunch(executable, stream));
    OK(cuGraphExecDestroy(executable));
    assert_int_equal(sem_wait(&destroyed), 0);
    assert_int_equal(cudasim_live("user objects"), 0);
}
