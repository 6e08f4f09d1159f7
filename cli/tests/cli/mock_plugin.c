/* An NCCL net plugin over Unix sockets, for testing `multirail bench` against something other than multirail.
 * Build with -DABI=6..12. It checks its arguments, and MULTIRAIL_TEST_FAULT makes it misbehave. */
#define _GNU_SOURCE
#include <assert.h>
#include <errno.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define DROP(...)
#define KEEP(...) __VA_ARGS__
#define FROM_7 KEEP
#define FROM_10 KEEP
#define FROM_11 KEEP
#define ONLY_10 DROP
#if ABI < 7
#undef FROM_7
#define FROM_7 DROP
#endif
#if ABI < 10
#undef FROM_10
#define FROM_10 DROP
#endif
#if ABI < 11
#undef FROM_11
#define FROM_11 DROP
#endif
#if ABI == 10
#undef ONLY_10
#define ONLY_10 KEEP
#endif
#if ABI < 8
typedef int region_size;
#else
typedef size_t region_size;
#endif
#if ABI < 9
typedef int message_size;
#else
typedef size_t message_size;
#endif

enum { WARN = 2, INFO = 3, SYSTEM_ERROR = 2, REMOTE_ERROR = 6, DEPTH = 3, FAULTY_SIZE = 256 };
typedef void logger(int level, unsigned long flags, const char *file, int line, const char *format, ...);

struct request { struct comm *comm; char *data, last_byte_before; size_t size, moved; };
struct comm { int fd, sends; char *start, *end; unsigned posted, done; struct request requests[DEPTH]; };
struct handle { socklen_t length; struct sockaddr_un address; int tried; };

static int context, open_comms;

static int fault(const char *name) {
    const char *wanted = getenv("MULTIRAIL_TEST_FAULT");
    return wanted && !strcmp(wanted, name);
}

static int is_second_process(void) {
    struct stat input;
    return !fstat(0, &input) && S_ISSOCK(input.st_mode);
}

static struct comm *new_comm(int fd, int sends) {
    struct comm *comm = calloc(1, sizeof *comm);
    *comm = (struct comm){.fd = fd, .sends = sends};
    open_comms++;
    return comm;
}

static int init(FROM_11(void **ctx, uint64_t id, int *config,) logger *log FROM_10(, void *profiler)) {
    FROM_11(*ctx = &context; assert(*config == -1);)
    FROM_10(assert(!profiler);)
    puts("mock chatter on stdout");
    fflush(stdout);
    log(INFO, 1, __FILE__, __LINE__, "pid %d on %s and %s", getpid(),
        getenv("FI_TCP_IFACE"), getenv("MULTIRAIL_INTERFACES"));
    if (!fault("init")) return 0;
    /* More arguments of each class than there are registers for. */
    log(WARN, ~0ul, __FILE__, __LINE__, "%s %d %d %d %zu %g %g %g %g %g %g %g %g %g %s\033",
        "no fabric", 1, 2, 3, (size_t)1 << 40, .5, 1.5, 2.5, 3.5, 4.5, 5.5, 6.5, 7.5, 8.5, "end");
    return SYSTEM_ERROR;
}

static int devices(int *count) { return *count = 2, 0; }
static int properties(int device, const char **name) { return *name = device ? "mock1" : "mock0", 0; }

static int listen_(FROM_11(void *ctx,) int device, struct handle *handle, struct comm **comm) {
    FROM_11(assert(ctx == &context);)
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
    *handle = (struct handle){sizeof handle->address, {AF_UNIX}};
    if (bind(fd, (void *)&handle->address, sizeof(sa_family_t)) || listen(fd, 1)) return SYSTEM_ERROR;
    getsockname(fd, (void *)&handle->address, &handle->length);
    return *comm = new_comm(fd, 0), 0;
}

static int connect_(FROM_11(void *ctx,) int device, ONLY_10(int *config,) void *bytes,
                    struct comm **comm FROM_7(, void **offload)) {
    FROM_11(assert(ctx == &context);)
    ONLY_10(assert(*config == -1);)
    FROM_7(assert(!*offload);)
    struct handle handle;
    memcpy(&handle, bytes, sizeof handle);
    /* Like real plugins it needs a second call, and keeps its state in the handle. */
    if (!handle.tried++) return memcpy(bytes, &handle, sizeof handle), *comm = NULL, 0;
    int fd = socket(AF_UNIX, SOCK_STREAM, 0);
    if (connect(fd, (void *)&handle.address, handle.length)) return SYSTEM_ERROR;
    return *comm = new_comm(fd, 1), 0;
}

static int accept_(struct comm *listener, struct comm **comm FROM_7(, void **offload)) {
    FROM_7(assert(!*offload);)
    int fd = accept(listener->fd, NULL, NULL);
    return *comm = fd < 0 ? NULL : new_comm(fd, 0), 0;
}

static int register_(struct comm *comm, char *start, region_size size, int type, void **region) {
    assert(type == 1);
    return comm->start = start, comm->end = start + size, *region = &comm->start, 0;
}

static int deregister(struct comm *comm, void *region) {
    assert(region == &comm->start && comm->posted == comm->done);
    return comm->start = NULL, 0;
}

static int post(struct comm *comm, char *data, size_t size, void *region, struct request **request) {
    assert(region == &comm->start && data >= comm->start && data + size <= comm->end);
    if (comm->posted - comm->done == DEPTH) return *request = NULL, 0;
    *request = &comm->requests[comm->posted++ % DEPTH];
    **request = (struct request){comm, data, size ? data[size - 1] : 0, size, 0};
    return 0;
}

static int isend(struct comm *comm, char *data, message_size size, int tag, void *region, FROM_10(void *profile,)
                 struct request **request) {
    FROM_10(assert(!profile);)
    if (size == FAULTY_SIZE && fault("repeat")) data = comm->start;
    return post(comm, data, size, region, request);
}

static int irecv(struct comm *comm, int count, char **data, message_size *sizes, int *tags, void **regions,
                 FROM_10(void **profiles,) struct request **request) {
    assert(count == 1 && tags[0] == 0 FROM_10(&& !profiles[0]));
    return post(comm, data[0], sizes[0], regions[0], request);
}

static void misbehave(struct request *request, int *size) {
    if (fault("flip-in-second") && is_second_process()) request->data[100] ^= 1;
    if (fault("flip-in-first") && !is_second_process()) request->data[101] ^= 1;
    if (fault("unwritten")) request->data[request->size - 1] = request->last_byte_before;
    if (fault("size")) --*size;
    if (fault("crash") && is_second_process()) raise(SIGKILL);
    if (fault("hang")) fprintf(stderr, "hanging %d\n", getpid()), sleep(300);
}

static int test(struct request *request, int *done, int *size) {
    struct comm *comm = request->comm;
    assert(request == &comm->requests[comm->done % DEPTH]);
    char *next = request->data + request->moved;
    size_t left = request->size - request->moved;
    if (left) {
        ssize_t moved = comm->sends ? send(comm->fd, next, left, MSG_DONTWAIT | MSG_NOSIGNAL)
                                    : recv(comm->fd, next, left, MSG_DONTWAIT);
        if (moved > 0) request->moved += moved;
        else if (moved == 0 || errno != EAGAIN) return REMOTE_ERROR;
    }
    if (!(*done = request->moved == request->size)) return 0;
    comm->done++;
    *size = request->size;
    if (!comm->sends && request->size == FAULTY_SIZE) misbehave(request, size);
    return 0;
}

static int close_(struct comm *comm) {
    assert(!comm->start);
    return open_comms--, close(comm->fd), free(comm), 0;
}

static int finalize(void *ctx) {
    assert(ctx == &context && open_comms == 0);
    return fault("finalize") ? SYSTEM_ERROR : 0;
}

#define PASTE(version) ncclNetPlugin_v##version
#define TABLE(version) PASTE(version)
const void *TABLE(ABI)[] = {"mock", init, devices, properties, listen_, connect_, accept_, register_, NULL, deregister,
                            isend, irecv, NULL, test, close_, close_, close_,
                            FROM_11(NULL, NULL, NULL, finalize, NULL)};
/* An older table, which must be passed over. */
FROM_7(const void *ncclNetPlugin_v6[17] = {"old"};)
