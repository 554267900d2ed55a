/* CUDA graphs. A capture keeps the work that would have been queued, and each launch queues a copy. */
#ifndef MULLIGAN_SIM_GRAPHS_H
#define MULLIGAN_SIM_GRAPHS_H

#include "sim.h"

/* Nodes are numbered from 1, in the order of their capture. Each follows its lane's earlier nodes. */
typedef struct {
    size_t lane;
    size_t after; /* a node that it follows too, or 0 */
    Work *work;   /* NULL where an event was recorded or waited for */
} Node;

typedef struct {
    Stream *captured;
    Stream *runner; /* the graph's own */
} Lane;

struct Graph {
    cudaGraph_t handle;
    Node *nodes;
    Lane *lanes; /* the capture began on the first */
    size_t node_count, lane_count;
    int references; /* handles, and launches that have not ended */
    Point last_launch;

    /* During the capture. */
    Graph *next_capture;
    uint64_t id;
    enum cudaStreamCaptureMode mode;
    pthread_t thread;
    bool invalidated;
};

/* Where in a capture an event was recorded. */
typedef struct {
    uint64_t capture; /* its id, or 0 */
    size_t node;
} Mark;

Mark capture_mark(Stream *stream);
int capture_wait(Stream *stream, Mark mark);
int capture_refuse_mark(Mark mark); /* the host cannot wait for a captured event */
int capture_refuse_device(int device);
void graph_release(Graph *graph);

#endif
