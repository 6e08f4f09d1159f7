/*
 * Accelerator memory: addresses that fault when the CPU touches them, whose bytes are in a second mapping.
 * Tests find the strict_* functions with dlsym.
 */
#include "strict.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>

struct allocation {
    LIST_ENTRY(allocation) in_all;
    char *start, *view;
    char *bus; /* Where a NIC writes. Apart from `view` under posted-writes. */
    size_t len;
    int fd, iface, device;
    bool is_alias;
};

/* A write that has completed, and that the accelerator cannot see yet. */
struct posted {
    TAILQ_ENTRY(posted) in_line;
    struct domain *by;
    char *start;
    size_t len;
};

static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static LIST_HEAD(, allocation) allocations;
static TAILQ_HEAD(, posted) posted = TAILQ_HEAD_INITIALIZER(posted);
atomic_long counters[COUNTERS];

static struct allocation *find(const void *address)
{
    struct allocation *it;
    pthread_mutex_lock(&lock);
    LIST_FOREACH(it, &allocations, in_all)
        if ((uintptr_t)address - (uintptr_t)it->start < it->len)
            break;
    pthread_mutex_unlock(&lock);
    return it;
}

/* `iface` is 1 for CUDA, 2 for ROCm and 4 for Neuron. The memory starts as zeroes. */
void *strict_gpu_alloc(size_t len, int iface, int device)
{
    struct allocation *it = NEW(allocation);
    *it = (struct allocation){.len = len, .iface = iface, .device = device};
    it->fd = memfd_create("accelerator", MFD_CLOEXEC);
    if (ftruncate(it->fd, len))
        abort();
    /* It starts a page of the GPU's. The addresses that this skips stay reserved. */
    char *reserved = mmap(NULL, len + GPU_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    it->start = reserved + -(uintptr_t)reserved % GPU_PAGE;
    it->bus = it->view = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_SHARED, it->fd, 0);
    if (option("posted-writes"))
        it->bus = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pthread_mutex_lock(&lock);
    LIST_INSERT_HEAD(&allocations, it, in_all);
    pthread_mutex_unlock(&lock);
    return it->start;
}

/* Gives an allocation a second address, which the caller has reserved. Freeing that leaves the first. */
void strict_gpu_alias(void *start, void *original)
{
    struct allocation *it = NEW(allocation);
    *it = *find(original);
    it->start = start;
    it->is_alias = true;
    pthread_mutex_lock(&lock);
    LIST_INSERT_HEAD(&allocations, it, in_all);
    pthread_mutex_unlock(&lock);
}

void strict_gpu_free(void *start)
{
    struct allocation *it = find(start);
    pthread_mutex_lock(&lock);
    LIST_REMOVE(it, in_all);
    pthread_mutex_unlock(&lock);
    if (!it->is_alias) {
        if (it->bus != it->view)
            munmap(it->bus, it->len);
        munmap(it->view, it->len);
        munmap(it->start, it->len);
        close(it->fd);
    }
    free(it);
}

/* The bytes at `address` as the accelerator sees them. Host memory is its own view. */
void *strict_gpu_view(void *address)
{
    struct allocation *it = find(address);
    return it ? it->view + ((char *)address - it->start) : address;
}

/* -1 for host memory. */
int strict_gpu_device(const void *address)
{
    struct allocation *it = find(address);
    return it ? it->device : -1;
}

/* A new descriptor for the whole allocation. The caller closes it. */
int strict_gpu_dmabuf(const void *address)
{
    return fcntl(find(address)->fd, F_DUPFD_CLOEXEC, 0);
}

/* Makes every NIC's writes visible, as CUDA's flush does. */
void strict_gpu_flush(void)
{
    dma_drain(NULL);
}

/* "registrations", "domains" and "pinnings" count what is open, and the others what has happened so far. */
long strict_count(const char *what)
{
    static const char *const names[COUNTERS] = {
        [REGISTRATIONS] = "registrations", [DMABUFS] = "dmabufs", [READS] = "reads", [GPU_WRITES] = "gpu writes",
        [ORDERED_ENDPOINTS] = "ordered endpoints", [DOMAINS] = "domains", [ADDRESSES] = "addresses",
        [PINNINGS] = "pinnings"};
    for (int i = 0; i < COUNTERS; i++)
        if (!strcmp(what, names[i]))
            return counters[i];
    breach("nothing counts %s", what);
}

int iface_of(const void *address)
{
    struct allocation *it = find(address);
    return it ? it->iface : FI_HMEM_SYSTEM;
}

/* Whether this thread has a current context, if the process has a CUDA driver to ask. */
bool has_cuda_context(void)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    int device, (*current_device)(int *) = driver ? dlsym(driver, "cuCtxGetDevice") : NULL;
    return !current_device || !current_device(&device);
}

void check_dmabuf(const struct dmabuf *dmabuf)
{
    struct allocation *it = find(dmabuf->base);
    struct stat given, own;
    /* NCCL exports parts of an allocation, so the base need not be its start. */
    RULE(it, "a dmabuf's base is in no allocation");
    RULE(!fstat(dmabuf->fd, &given) && !fstat(it->fd, &own) && given.st_ino == own.st_ino && given.st_dev == own.st_dev,
         "descriptor %d is not that memory's dmabuf", dmabuf->fd);
}

/* Null stands for every domain. */
void dma_drain(struct domain *domain)
{
    pthread_mutex_lock(&lock);
    for (struct posted *next, *write = TAILQ_FIRST(&posted); write; write = next) {
        next = TAILQ_NEXT(write, in_line);
        if (domain && write->by != domain)
            continue;
        if (find(write->start))
            memcpy(strict_gpu_view(write->start), dma_sink(write->start), write->len);
        TAILQ_REMOVE(&posted, write, in_line);
        free(write);
    }
    pthread_mutex_unlock(&lock);
}

char *dma_source(struct domain *domain, char *address)
{
    /* On the bus, a read cannot pass the same NIC's writes. */
    if (find(address))
        dma_drain(domain);
    return strict_gpu_view(address);
}

char *dma_sink(char *address)
{
    struct allocation *it = find(address);
    return it ? it->bus + (address - it->start) : address;
}

void dma_written(struct domain *domain, char *address, size_t len)
{
    struct allocation *it = find(address);
    counters[GPU_WRITES] += !!it;
    if (it && it->bus != it->view) {
        struct posted *write = NEW(posted);
        *write = (struct posted){.by = domain, .start = address, .len = len};
        pthread_mutex_lock(&lock);
        TAILQ_INSERT_TAIL(&posted, write, in_line);
        pthread_mutex_unlock(&lock);
    }
}
