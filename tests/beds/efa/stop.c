/* Stopping a process. One that stopped while it held the tables' lock would stop every other process's NICs too. */
#include "fake_efa.h"

#include <glob.h>
#include <signal.h>
#include <sys/syscall.h>

static bool thread_runs(const char *stat_path) {
    char line[256] = "";
    FILE *file = fopen(stat_path, "re");
    if (!file)
        return false;
    const char *name_end = fgets(line, sizeof line, file) ? strrchr(line, ')') : NULL;
    fclose(file);
    return name_end && !strchr("TtZX", name_end[2]);
}

static bool process_runs(pid_t pid) {
    char pattern[64];
    snprintf(pattern, sizeof pattern, "/proc/%d/task/*/stat", pid);
    glob_t threads = {0};
    glob(pattern, 0, NULL, &threads);
    bool runs = false;
    for (size_t i = 0; i < threads.gl_pathc; i++)
        runs |= thread_runs(threads.gl_pathv[i]);
    globfree(&threads);
    return runs;
}

/* In place of libc's, for every program on the bed. */
int kill(pid_t pid, int signal) {
    if (signal != SIGSTOP || pid <= 0 || pid == getpid())
        return syscall(SYS_kill, pid, signal);
    join_bed();
    lock_tables();
    int result = syscall(SYS_kill, pid, signal);
    while (result == 0 && process_runs(pid))
        usleep(100);
    unlock_tables();
    return result;
}
