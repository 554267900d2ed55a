// CUDA graphs. A graph is the records that a capture would otherwise have logged, in their order.
//
// Each captured stream becomes a lane: a stream that only graphs use. The first lane stands for the stream
// that the graph is launched on. A graph cannot be edited, so its executable form is the same object.
#pragma once
#include "shim.h"

// Nodes that involve the host. They are carried out at each launch, and never reach the log as they are.
typedef enum { NODE_COPY = MG_OP_COUNT, NODE_RECORD, NODE_WAIT, NODE_CALLBACK } host_node_kind;
typedef struct {
    mg_record record;
    void *target;       // destination, event or function
    const void *source; // or the function's argument
    size_t bytes;
} host_node;

typedef struct retained retained;
typedef struct {
    uint64_t magic, id;
    int references;
    char *records;
    size_t bytes, capacity, nodes;
    uint32_t origin;  // the first lane
    bool needs_host;  // or other ranks: it is then logged node by node
    uint64_t kept_at; // otherwise: 1 + where the catalog has it
    uint32_t last_slot;
    uint64_t last_ticket; // of its latest launch
    retained *objects;
} graph;

// An event's place in a capture.
typedef struct {
    uint64_t capture;
    uint32_t mark;
} captured_event;

// graphs.c
graph *new_graph(void);
void release_graph(graph *released);

// capture.c. Those that return bool say whether the stream is capturing, and do nothing if it is not.
extern uint32_t captures_active;
extern THREAD_LOCAL bool node_is_open;
void *begin_node(int op, size_t bytes, uint32_t stream); // NULL if it is not
void end_node(void);
bool capture_host_node(host_node_kind kind, uint32_t stream, void *target, const void *source, size_t bytes);
bool capture_group(const char *records, size_t bytes, cudaError_t *status);
bool capture_event(uint32_t stream, captured_event *event);
bool is_being_captured(const captured_event *event);
cudaError_t join_capture(uint32_t stream, const captured_event *event);
uint64_t capture_id(uint32_t stream);
// For what needs the device's answer now. These fail the capture, as the vendor's calls do.
cudaError_t forbid_capture(uint32_t stream);
cudaError_t forbid_own_captures(void);
