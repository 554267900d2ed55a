/* Captured graphs: instantiating, launching and destroying them. */
#include "graphs.h"

void graph_release(Graph *graph) {
    if (--graph->references)
        return;
    for (size_t number = 1; number <= graph->node_count; number++) {
        Work *work = graph->nodes[number].work;
        if (!work)
            continue;
        if (work->discard)
            work->discard(work);
        free(work->owned);
        free(work);
    }
    free(graph->nodes);
    free(graph->lanes); /* their streams stay, as all do: points refer to them */
    free(graph);
    announce_change();
}

static int enter_graph(Kind kind, const void *handle, Graph **graph) {
    TRY(enter());
    *graph = handle_find(kind, handle);
    if (!*graph)
        return cudaErrorInvalidValue;
    return (*graph)->lanes[0].captured->capture == *graph ? cudaErrorIllegalState : 0;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *out, cudaGraph_t handle,
                                          unsigned long long flags) {
    LOCKED;
    Graph *graph = NULL;
    RUNTIME_TRY(enter_graph(GRAPH, handle, &graph));
    if (flags & ~(cudaGraphInstantiateFlagAutoFreeOnLaunch | cudaGraphInstantiateFlagUseNodePriority))
        return report(cudaErrorInvalidValue);
    graph->references++;
    *out = handle_create(GRAPH_INSTANCE, graph);
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *out, cudaGraph_t handle, unsigned long long flags) {
    return cudaGraphInstantiateWithFlags(out, handle, flags);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t handle, cudaGraphNode_t *nodes, size_t *count) {
    LOCKED;
    const Graph *graph = handle_find(GRAPH, handle);
    if (!graph || !count)
        return report(cudaErrorInvalidValue);
    if (nodes) {
        complain("cudaGraphGetNodes: a graph's nodes can be counted, but their handles are not simulated");
        return report(cudaErrorNotSupported);
    }
    *count = 0;
    for (size_t number = 1; number <= graph->node_count; number++)
        *count += graph->nodes[number].work != NULL;
    return cudaSuccess;
}

static int destroy(Kind kind, const void *handle) {
    Graph *graph = NULL;
    TRY(enter_graph(kind, handle, &graph));
    handle_revoke(handle);
    graph_release(graph);
    return 0;
}

cudaError_t cudaGraphDestroy(cudaGraph_t handle) {
    LOCKED;
    return report(destroy(GRAPH, handle));
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t handle) {
    LOCKED;
    return report(destroy(GRAPH_INSTANCE, handle));
}

static void enqueue_nodes(const Graph *graph) {
    Point *ends = allocate((graph->node_count + 1) * sizeof *ends);
    for (size_t number = 1; number <= graph->node_count; number++) {
        const Node *node = &graph->nodes[number];
        Stream *runner = graph->lanes[node->lane].runner;
        enqueue_wait(runner, ends[node->after]);
        if (node->work) {
            size_t bytes = sizeof(Work) + node->work->data_bytes;
            Work *copy = memcpy(resize(NULL, bytes), node->work, bytes);
            copy->owned = NULL;
            (copy->enqueue ? copy->enqueue : enqueue)(runner, copy);
        }
        ends[number] = stream_end(runner);
    }
    free(ends);
}

static bool end_launch(Work *work, Stream *stream) {
    (void)stream;
    graph_release(*(Graph **)work->data);
    return true;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t handle, cudaStream_t stream_handle) {
    LOCKED;
    Graph *graph = NULL;
    Stream *stream = NULL;
    RUNTIME_TRY(enter_stream(stream_handle, &stream));
    RUNTIME_TRY(enter_graph(GRAPH_INSTANCE, handle, &graph));
    RUNTIME_TRY(capture_refuse_stream(stream));
    bracket_settle(stream);
    enqueue_wait(stream, graph->last_launch);
    /* Every other lane begins by waiting for a node, and all work is joined into the first. */
    Stream *first = graph->lanes[0].runner;
    enqueue_wait(first, stream_end(stream));
    enqueue_nodes(graph);
    enqueue_wait(stream, stream_end(first));
    Work *end = work_create(end_launch, sizeof(Graph *));
    *(Graph **)end->data = graph;
    graph->references++;
    enqueue(stream, end);
    graph->last_launch = stream_end(stream);
    return report(end_of_launch(stream));
}
