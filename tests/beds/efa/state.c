/* The settings, and the files through which the processes of a bed share their NICs. */
#include "fake_efa.h"

#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>

struct settings settings;
struct tables *tables;
struct link *links[NICS_MAX];

/* Tells this bed from others on the host, whose pids may be the same if they are in another namespace. */
static struct stat bed_identity;

void die(const char *why) {
    fprintf(stderr, "fake-efa: %s\n", why);
    abort();
}

void *fail_with(int error) {
    errno = error;
    return NULL;
}

static int setting(const char *name, int otherwise, int most) {
    const char *text = getenv(name);
    if (!text)
        return otherwise;
    char *end;
    long value = strtol(text, &end, 10);
    if (end == text || *end || value < 0 || value > most) {
        fprintf(stderr, "fake-efa: %s is \"%s\"; expected a number from 0 to %d\n", name, text, most);
        exit(2);
    }
    return value;
}

static void read_settings(void) {
    settings = (struct settings){
        .nics = setting("FAKE_EFA_DEVICES", 1, NICS_MAX),
        .generation = setting("FAKE_EFA_GEN", WITH_UNSOLICITED_WRITE, WITH_UNSOLICITED_WRITE),
        .give_up_ms = setting("FAKE_EFA_GIVE_UP", 5000, INT_MAX),
        .reorder = setting("FAKE_EFA_REORDER", 0, 1),
        .in_order = setting("FAKE_EFA_IN_ORDER", 0, 1),
        .memlock = setting("FAKE_EFA_MEMLOCK", 0, 1),
        .log = setting("FAKE_EFA_LOG", 0, 1),
    };
}

/* Whoever comes first makes the file, full of zeros. */
static void *map_file(int directory, const char *name, size_t size) {
    int file = openat(directory, name, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (file < 0 || ftruncate(file, size))
        die("cannot make a file in FAKE_EFA_STATE");
    void *mapping = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file, 0);
    if (mapping == MAP_FAILED)
        die("cannot map a file in FAKE_EFA_STATE");
    close(file);
    return mapping;
}

/* The lock is robust, because tests kill processes that may hold it. */
static void initialise_tables(void) {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&tables->lock, &attributes);
    tables->initialised = true;
}

static void join(void) {
    read_settings();
    const char *path = getenv("FAKE_EFA_STATE");
    int directory = path ? open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
    if (directory < 0 || fstat(directory, &bed_identity) || flock(directory, LOCK_EX))
        die("FAKE_EFA_STATE must name a directory; run the program through scripts/efa-bed");
    tables = map_file(directory, "tables", sizeof *tables);
    if (!tables->initialised)
        initialise_tables();
    for (int nic = 0; nic < NICS_MAX; nic++) {
        char name[16];
        snprintf(name, sizeof name, "nic%d", nic);
        links[nic] = map_file(directory, name, sizeof(struct link));
    }
    flock(directory, LOCK_UN);
    close(directory);
    /* Where Yama is on, peers that are not root need this to reach our memory. */
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
}

void join_bed(void) {
    static pthread_once_t joined = PTHREAD_ONCE_INIT;
    pthread_once(&joined, join);
}

/* An unlock wakes one waiter, which may be stopped or killed before it wakes the next. So each looks again in time. */
void lock_tables(void) {
    int error = pthread_mutex_trylock(&tables->lock);
    while (error == EBUSY || error == ETIMEDOUT) {
        struct timespec deadline;
        clock_gettime(CLOCK_REALTIME, &deadline);
        deadline.tv_nsec += 10 * 1000 * 1000;
        deadline.tv_sec += deadline.tv_nsec / 1000000000;
        deadline.tv_nsec %= 1000000000;
        error = pthread_mutex_timedlock(&tables->lock, &deadline);
    }
    if (error == EOWNERDEAD)
        pthread_mutex_consistent(&tables->lock);
}

void unlock_tables(void) {
    pthread_mutex_unlock(&tables->lock);
}

/*
 * Takes the first entry that is free or whose owner has died, and returns its index, or -1. So numbers are soon used
 * again, as on hardware. Each entry starts with its owner's pid. Needs the lock.
 */
int claim_entry(void *table, size_t entry_size, int count) {
    for (int index = 0; index < count; index++) {
        pid_t *owner = (pid_t *)((char *)table + index * entry_size);
        if (!*owner || kill(*owner, 0)) {
            *owner = getpid();
            return index;
        }
    }
    return -1;
}

/* The abstract socket that wakes whoever waits on a completion queue. */
struct sockaddr_un channel_address(int cq) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "fake-efa-%lx-%lx-%d-%d", bed_identity.st_dev,
             bed_identity.st_ino, tables->cqs[cq].owner, cq);
    return address;
}
