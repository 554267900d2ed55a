// One record, or one query, to the vendor's libraries.
#include "internal.h"

static outcome upload(const mg_upload *call, cudaStream_t on, uint64_t ticket) {
    loan_kind loan = loan_of(call);
    const char *source = loan == NO_LOAN ? (const char *)(call + 1) : in_proxy(call->lent);
    uint64_t bytes = call->bytes;
    staging staged = {0};
    if (loan == LOAN_MUST_WAIT)
        return BLOCKED;
    if (loan != DIRECT_LOAN) {
        if (!stage(bytes, &staged))
            return FAILED;
        if (!staged.memory)
            return BLOCKED;
        memcpy(staged.memory, source, bytes);
    }
    if (loan == NO_LOAN && !has_sound_bytes(call, staged.memory, bytes))
        return FAILED;
    note_work(call->record.stream, ticket);
    begin_trace(&call->record);
    bool is_queued = CALL(RUNTIME, cudaMemcpyAsync, (void *)call->dst, staged.memory ? staged.memory : source,
                          bytes, cudaMemcpyHostToDevice, on);
    if (!end_trace(&call->record, is_queued))
        return FAILED;
    if (loan != NO_LOAN)
        take_loan(state.cursor, source, bytes);
    return as_outcome(add_fence(call->record.stream, 0, staged.memory ? &staged : NULL, NULL));
}

static bool record_event(const mg_event_record *call, cudaStream_t on) {
    cudaEvent_t event;
    return real_event(call->event, call->record.device, &event) && CALL(RUNTIME, cudaEventRecord, event, on);
}

static bool wait_event(const mg_event_wait *call, cudaStream_t on) {
    cudaEvent_t event;
    return real_event(call->event, (int)call->event_device, &event) &&
           (!event || CALL(RUNTIME, cudaStreamWaitEvent, on, event, 0));
}

static bool enqueue(const mg_record *record, cudaStream_t on) {
    const mg_copy *copy = (const mg_copy *)record;
    const mg_copy_2d *rows = (const mg_copy_2d *)record;
    switch (record->op) {
    case MG_OP_copy:
        // Between devices that are not peers, only this call can copy mapped memory.
        if (copy->dst_device != copy->src_device)
            return CALL(RUNTIME, cudaMemcpyPeerAsync, (void *)copy->dst, mg_ordinal(copy->dst_device),
                        (void *)copy->src, mg_ordinal(copy->src_device), copy->bytes, on);
        return CALL(RUNTIME, cudaMemcpyAsync, (void *)copy->dst, (void *)copy->src, copy->bytes,
                    cudaMemcpyDeviceToDevice, on);
    case MG_OP_copy_2d:
        return CALL(RUNTIME, cudaMemcpy2DAsync, (void *)rows->dst, rows->dpitch, (void *)rows->src,
                    rows->spitch, rows->width, rows->height, cudaMemcpyDeviceToDevice, on);
    case MG_OP_matmul:
        return execute_matmul((const mg_matmul *)record, on);
    case MG_OP_math:
        return execute_math((const mg_math *)record, on);
    case MG_OP_event_record:
        return record_event((const mg_event_record *)record, on);
    case MG_OP_event_wait:
        return wait_event((const mg_event_wait *)record, on);
    default:
        return execute_generated(record, on);
    }
}

outcome enqueue_device_work(const mg_record *record, cudaStream_t on) {
    if (record->op == MG_OP_launch)
        return execute_launch((const mg_launch *)record, on);
    if (record->op == MG_OP_variable_copy)
        return copy_variable((const mg_variable_copy *)record, on);
    return as_outcome(enqueue(record, on));
}

static outcome work(const mg_record *record, cudaStream_t on) {
    if (touches_no_memory(record))
        return enqueue_device_work(record, on);
    state.work_step = state.step;
    if (!before_work(record, on) || !meter_before(record, on))
        return FAILED;
    outcome result;
    if (record->op == MG_OP_graph_launch) {
        result = execute_graph((const mg_graph_launch *)record);
    } else {
        begin_trace(record);
        result = enqueue_device_work(record, on);
        end_trace(record, result == EXECUTED);
    }
    return result == EXECUTED ? as_outcome(meter_after(record, on) && after_work(record, on)) : result;
}

static outcome execute_on_stream(mg_record *record, uint64_t ticket) {
    cudaStream_t on;
    if (would_delay_answer(record->stream))
        return BLOCKED;
    if (!real_stream(record->stream, &on))
        return FAILED;
    if (record->op == MG_OP_upload)
        return upload((const mg_upload *)record, on, ticket);
    if (record->op == MG_OP_download)
        return execute_download((mg_download *)record, on, ticket);
    outcome result = record->op == MG_OP_fence ? EXECUTED : work(record, on);
    if (result == EXECUTED || result == FAILED)
        note_work(record->stream, ticket);
    if (result != EXECUTED || (record->op != MG_OP_fence && record->op != MG_OP_event_record))
        return result;
    const mg_event_record *event = (const mg_event_record *)record;
    return as_outcome(add_fence(
        record->stream, record->op == MG_OP_event_record && event->timed ? event->event : 0, NULL, NULL));
}

static outcome carry_out(mg_record *record, uint64_t ticket) {
    bool completed;
    if (is_rejected(record))
        return EXECUTED;
    if (record->flags & MG_ON_STREAM)
        return execute_on_stream(record, ticket);
    switch (record->op) {
    case MG_OP_group: {
        restart_timing_count();
        const mg_record *receive = bubble_of(record);
        if (receive && !fence_all())
            return FAILED;
        outcome result = execute_group(record, ticket);
        if (result == EXECUTED && receive && !fence_bubble(receive->stream))
            return FAILED;
        return result == EXECUTED ? as_outcome(keep_messages(record)) : result;
    }
    case MG_OP_observed:
        if (!has_completed((uint32_t)((mg_observed *)record)->slot, ((mg_observed *)record)->ticket,
                           &completed))
            return FAILED;
        return completed ? EXECUTED : BLOCKED;
    case MG_OP_graph_end:
        return as_outcome(end_graph(((mg_graph_end *)record)->kept_at));
    case MG_OP_forget:
        return as_outcome(forget_object(((mg_forget *)record)->kept_at));
    case MG_OP_host_state:
        state.host_state_at = ticket - record->size;
        return EXECUTED;
    case MG_OP_release:
        release_guards(((mg_release *)record)->address, ((mg_release *)record)->bytes);
        release_weights(((mg_release *)record)->address);
        return EXECUTED;
    default:
        return as_outcome(unknown_record());
    }
}

// The vendor reads the arguments from the log, and may first wait for room in its queue.
outcome execute(mg_record *record, uint64_t ticket) {
    outcome result = carry_out(record, ticket);
    if (!is_unchanged(record, ticket))
        return FAILED;
    if (result == EXECUTED)
        meter_traffic(record);
    return result;
}

outcome serve(const mg_record *request) {
    LOADING;
    if (request->op == MG_OP_occupancy)
        return serve_occupancy((const mg_occupancy *)request);
    if (request->op == MG_OP_tensor_map)
        return as_outcome(serve_tensor_map((const mg_tensor_map *)request));
    if (request->op == MG_OP_set_limit)
        return as_outcome(set_limit((const mg_set_limit *)request));
    return as_outcome(serve_generated(request));
}
