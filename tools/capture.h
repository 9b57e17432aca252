/* Making a graph of a program's calls. */
#ifndef OH_TOOLS_CAPTURE_H
#define OH_TOOLS_CAPTURE_H

#include "driver/cuda.h"

static inline onehop_status oh_capture_start(CUstream stream)
{
    return OH_CU(StreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
}

/* Ends the capture whatever `status`, that of the calls, is; and if they were made, instantiates
 * it. */
static inline onehop_status oh_capture_end(CUstream stream, onehop_status status, CUgraphExec *made)
{
    CUgraph graph = NULL;
    CUresult ended = oh_cu.StreamEndCapture(stream, &graph);

    if (!status)
        status = oh_cuda_check("StreamEndCapture", ended);
    if (!status)
        status = OH_CU(GraphInstantiateWithFlags, made, graph, 0);
    if (graph)
        oh_cu.GraphDestroy(graph);
    return status;
}

#endif
