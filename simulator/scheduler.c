/* The device: one thread that runs the streams' work in an order that only their dependencies limit.
 * Copies and the like run here. Jobs need PyTorch, and go to this process's executor in batches. Meanwhile
 * a second thread, the copy engine, runs other streams' transfers to and from the host. */
#include "timed.h"

#include <sys/prctl.h>

enum {
    BATCH_JOBS = 64,
    LINGER_NS = 500000,
    SHORTEST_SLEEP_NS = 50000,
    MESSAGE_BYTES = 1000,
    SLOW_FACTOR = 4
};

static pthread_cond_t woken = PTHREAD_COND_INITIALIZER;
static pthread_cond_t transfers_woken = PTHREAD_COND_INITIALIZER;
Stream *busy_streams; /* those that have work */
static uint64_t wakeups = 1;
static bool started, idle, hurried, computing;
static int working; /* threads that are, perhaps without the lock, in a buffer whose owner is waiting */

static char device_message[MESSAGE_BYTES]; /* of a failed assert, until a call flushes it */

void flush_device_messages(void) {
    if (*device_message)
        complain("%s", device_message);
    *device_message = 0;
}

__attribute__((destructor)) static void flush_at_exit(void) {
    flush_device_messages();
}

Work *work_create(bool (*run)(Work *, Stream *), size_t data_bytes) {
    Work *work = allocate(sizeof *work + data_bytes);
    work->run = run;
    work->data_bytes = data_bytes;
    return work;
}

static size_t job_bytes(const Job *job) {
    return sizeof *job + (job->spans * sizeof(Span)) + job->payload_bytes;
}

Work *job_create(uint32_t kind, const Span *spans, uint32_t count, const void *payload, size_t bytes) {
    Job job = {kind, count, bytes};
    Work *work = work_create(NULL, job_bytes(&job));
    work->is_job = true;
    memcpy(work->data, &job, sizeof job);
    memcpy(work->data + sizeof job, spans, count * sizeof *spans);
    memcpy(work->data + sizeof job + (count * sizeof *spans), payload, bytes);
    return work;
}

Point stream_end(Stream *stream) {
    return (Point){stream, stream->queued};
}

bool reached(Point point) {
    return !point.stream || point.stream->finished >= point.count;
}

void finish_first(Stream *stream) {
    Work *work = stream->first;
    stream->first = work->next;
    stream->finished++;
    free(work->owned);
    free(work);
    if (!stream->first) {
        Stream **link = &busy_streams;
        while (*link != stream)
            link = &(*link)->next_busy;
        *link = stream->next_busy;
    }
}

bool can_run(const Stream *stream) {
    return !stream->running && stream->first && reached(stream->first->after) && stream->stuck_at != wakeups;
}

static Stream *pick_stream(void) {
    Stream *picked = NULL;
    uint32_t candidates = 0;
    for (Stream *stream = busy_streams; stream; stream = stream->next_busy)
        if (can_run(stream) && (!machine()->hostile || roll(++candidates) == 0))
            picked = stream;
    return picked;
}

static Stream *pick_transfer(void) {
    Stream *stream = computing && !sticky_error() ? busy_streams : NULL;
    while (stream && !(can_run(stream) && stream->first->is_transfer))
        stream = stream->next_busy;
    return stream;
}

static void wake_copy_engine(void) {
    if (pick_transfer())
        pthread_cond_signal(&transfers_woken);
}

/* The executor knows offsets in the memory file, not addresses. */
static bool translate_job(Job *job, int device) {
    Span *spans = (Span *)(job + 1);
    for (Span *span = spans; span < spans + job->spans; span++)
        if (span->bytes && !translate(device, span->address, span->bytes, &span->address))
            return false;
    return true;
}

/* Called without the lock. */
static int execute(int file, const char *batch, size_t bytes, char text[MESSAGE_BYTES]) {
    static int executor = -1;
    if (executor < 0) {
        executor = service_connect(machine()->name, "executor");
        service_send_file(executor, file);
    }
    struct {
        uint32_t error, text_bytes;
    } answer;
    if (!service_send(executor, batch, bytes) || !service_receive(executor, &answer, sizeof answer) ||
        answer.text_bytes >= MESSAGE_BYTES || !service_receive(executor, text, answer.text_bytes)) {
        complain("the process that computes this device's operators has ended");
        return cudaErrorLaunchFailure;
    }
    if (answer.error && answer.error != cudaErrorAssert)
        complain("%s", text);
    return (int)answer.error;
}

void keep_device_busy(uint64_t ns) {
    release_lock();
    if (ns > SHORTEST_SLEEP_NS)
        nanosleep(&(struct timespec){(time_t)(ns / 1000000000), (long)(ns % 1000000000)}, NULL);
    else
        for (uint64_t end = now_ns() + ns; now_ns() < end;) {
        }
    take_lock();
}

static void run_jobs(Stream *stream) {
    static char *batch;
    static size_t capacity;
    uint64_t bytes = sizeof bytes;
    uint64_t cost_ns = 0;
    int count = 0;
    bool illegal = false;
    for (Work *work = stream->first; work && work->is_job && count < BATCH_JOBS; work = work->next) {
        Job *job = (Job *)work->data;
        illegal = !translate_job(job, stream->device);
        if (illegal)
            break;
        if (!batch || bytes + job_bytes(job) > capacity) {
            capacity = 2 * (bytes + job_bytes(job));
            batch = resize(batch, capacity);
        }
        memcpy(batch + bytes, job, job_bytes(job));
        bytes += job_bytes(job);
        cost_ns += job_cost(work);
        count++;
    }
    int error = 0;
    if (count) {
        int file = memory_file();
        memcpy(batch, &bytes, sizeof bytes);
        computing = true;
        wake_copy_engine();
        uint64_t start = now_ns();
        release_lock();
        char text[MESSAGE_BYTES] = {0};
        error = execute(file, batch, bytes, text);
        take_lock();
        if (error == cudaErrorAssert)
            memcpy(device_message, text, sizeof text);
        uint64_t factor = device_is_slow(stream->device) ? SLOW_FACTOR : 1;
        if (factor > 1)
            keep_device_busy((factor - 1) * (now_ns() - start));
        stream->clock_ns += factor * cost_ns;
        computing = false;
    }
    if (error || illegal)
        raise_sticky(error ? error : cudaErrorIllegalAddress);
    else
        while (count--)
            finish_first(stream);
}

bool run_work(Stream *stream) {
    Work *work = stream->first;
    uint64_t asked_at = wakeups;
    stream->running = true;
    working++;
    bool finished = !work->run || work->run(work, stream);
    if (!finished)
        stream->stuck_at = asked_at;
    working--;
    stream->running = false;
    return finished;
}

static void run_first(Stream *stream) {
    if (stream->first->is_job) {
        stream->running = true;
        run_jobs(stream);
        stream->running = false;
    } else if (run_work(stream)) {
        /* So that two events in a row differ, in a float that counts up to a second. */
        stream->clock_ns += later(stream->first->cost_ns, 125);
        finish_first(stream);
    }
    announce_change();
}

/* Running one stream for as long as it can is what exposes a missing dependency.
 * As on a GPU, work that is queued back to back takes the same time however busy the host is. So the device's
 * clock moves by modelled costs, and catches up with the host's only when a stream has had to wait. */
static void run_stream(Stream *stream) {
    static uint64_t clock_ns;
    stream->clock_ns = later(clock_ns, now_ns());
    while (can_run(stream) && !sticky_error())
        run_first(stream);
    clock_ns = stream->clock_ns;
}

static void *run_copy_engine(void *unused) {
    (void)unused;
    pthread_setname_np(pthread_self(), "sim-copies");
    take_lock();
    for (;;) {
        Stream *stream = pick_transfer();
        if (stream) {
            run_first(stream);
            hurry();
        } else {
            await_on(&transfers_woken, 0);
        }
    }
    return NULL;
}

static void *run_device(void *unused) {
    (void)unused;
    pthread_setname_np(pthread_self(), "sim-device");
    take_lock();
    for (;;) {
        Stream *stream = sticky_error() ? NULL : pick_stream();
        if (stream) {
            run_stream(stream);
            continue;
        }
        hurried = false;
        idle = true;
        await_on(&woken, 0);
        idle = false;
        /* Until somebody asks for a result, let work gather: batches grow, and copies run late. */
        if (!hurried)
            await_on(&woken, LINGER_NS);
    }
    return NULL;
}

/* It matters only where nobody is asking: a collective must be posted on time. */
static void *run_timed_device(void *unused) {
    (void)unused;
    pthread_setname_np(pthread_self(), "sim-device");
    prctl(PR_SET_TIMERSLACK, 1UL);
    take_lock();
    for (;;) {
        hurried = false;
        uint64_t next = timed_advance();
        uint64_t now = now_ns();
        if (!hurried && next > now)
            await_on(&woken, next == UINT64_MAX ? 0 : next - now);
    }
    return NULL;
}

bool poll_point(Point point) {
    if (machine()->timed)
        timed_advance();
    else if (!reached(point))
        hurry();
    return reached(point);
}

void hurry(void) {
    if (!hurried) {
        hurried = true;
        pthread_cond_signal(&woken);
    }
}

void wake_scheduler(void) {
    wakeups++;
    hurry();
}

static void append(Stream *stream, Work *work) {
    if (machine()->timed)
        timed_submit(work);
    if (stream->first) {
        stream->last->next = work;
    } else {
        stream->first = work;
        stream->next_busy = busy_streams;
        busy_streams = stream;
    }
    stream->last = work;
    stream->queued++;
    if (!started) {
        pthread_t thread;
        start_thread(&thread, machine()->timed ? run_timed_device : run_device, NULL);
        start_thread(&thread, run_copy_engine, NULL);
        started = true;
    }
    if (work->is_transfer)
        wake_copy_engine();
    if (idle && can_run(stream)) {
        idle = false;
        pthread_cond_signal(&woken);
    }
}

static void append_wait(Stream *stream, Point point) {
    if (!reached(point) && point.stream != stream) {
        Work *work = work_create(NULL, 0);
        work->after = point;
        append(stream, work);
    }
}

static void order_with_legacy_stream(Stream *stream) {
    if (stream->blocking)
        for (Stream *other = busy_streams; other; other = other->next_busy)
            if (other->device == stream->device && other->blocking && other->legacy != stream->legacy)
                append_wait(stream, stream_end(other));
}

void enqueue(Stream *stream, Work *work) {
    if (stream->capture) {
        capture_work(stream, work);
        return;
    }
    order_with_legacy_stream(stream);
    append(stream, work);
}

void enqueue_wait(Stream *stream, Point point) {
    order_with_legacy_stream(stream);
    append_wait(stream, point);
}

static int await_quietly(Point point) {
    while (!reached(point) && (!sticky_error() || working)) {
        if (machine()->timed) {
            timed_await(point);
        } else {
            hurry();
            await_change();
        }
    }
    return sticky_error();
}

int await_point(Point point) {
    int error = await_quietly(point);
    flush_device_messages();
    return error;
}

/* From when on the stream's queue takes another launch. */
static Point room_in(Stream *stream) {
    uint64_t size = (uint64_t)costs()->queue;
    return stream->capture || stream->queued < size ? (Point){0} : (Point){stream, stream->queued - size + 1};
}

bool has_room(Stream *stream) {
    if (reached(room_in(stream)))
        return true;
    hurry();
    return sticky_error();
}

int await_room(Stream *stream) {
    while (!reached(room_in(stream)))
        TRY(await_quietly(room_in(stream)));
    return 0;
}

int await_device(int device) {
    size_t count = 0;
    Point *ends = NULL;
    for (Stream *stream = busy_streams; stream; stream = stream->next_busy)
        if (stream->device == device) {
            ends = resize(ends, (count + 1) * sizeof *ends);
            ends[count++] = stream_end(stream);
        }
    for (size_t i = 0; i < count; i++)
        await_point(ends[i]);
    free(ends);
    return sticky_error();
}
