/* Large messages from rank 0 to rank 1, in buffers that a registration could outlive. */
#define _GNU_SOURCE
#include "check.h"

#include <malloc.h>
#include <sys/mman.h>

#define LEN (MIB / 2)

static void move(uint8_t *buffer)
{
    static unsigned seed;
    uint8_t *bytes = patterned(LEN, ++seed);

    if (rank == 0) {
        MPI_Send(memcpy(buffer, bytes, LEN), LEN, MPI_BYTE, 1, 0, WORLD);
    } else if (rank == 1) {
        MPI_Recv(memset(buffer, 0, LEN), LEN, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
        CHECK(has_pattern(buffer, LEN, seed));
    }
    free(bytes);
}

static uint8_t *map(uint8_t *at, size_t len, int flags)
{
    uint8_t *start = mmap(at, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
    CHECK(start != MAP_FAILED && (at == NULL || start == at));
    return start;
}

void one_buffer_serves_many_messages(void)
{
    uint8_t *buffer = map(NULL, LEN, 0);

    for (int i = 0; i < 10; i++) {
        move(buffer);
    }
    munmap(buffer, LEN);
}

/* A NIC would go on using the old pages. */
void buffers_with_new_pages_carry_their_new_bytes(void)
{
    uint8_t *buffer = map(NULL, LEN, 0);

    move(buffer);
    munmap(buffer, LEN);
    move(map(buffer, LEN, MAP_FIXED_NOREPLACE));
    map(buffer + LEN - 4096, 4096, MAP_FIXED);
    move(buffer);
    CHECK(madvise(buffer + 8192, 4096, MADV_DONTNEED) == 0);
    move(buffer);
    CHECK(mremap(map(NULL, LEN, 0), LEN, LEN, MREMAP_MAYMOVE | MREMAP_FIXED, buffer) == buffer);
    move(buffer);
    munmap(buffer, LEN);

    /* `free` gives pages back with munmap, and then with brk. */
    for (int i = 0; i < 4; i++) {
        mallopt(M_MMAP_THRESHOLD, i < 2 ? LEN / 4 : 4 * LEN);
        move(buffer = malloc(LEN));
        free(buffer);
        malloc_trim(0);
    }
}
