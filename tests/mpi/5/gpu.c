/* Two ranks send from and into GPU memory. With the argument `direct`, no long message may be copied through the host. */
#include "../check.h"

int cuInit(unsigned flags);
int cuMemAlloc_v2(uint8_t **start, size_t len);
int cuMemFree_v2(uint8_t *start);
uint8_t *gpu_view(const uint8_t *address);
size_t gpu_bytes_copied(void);

#define ROOM (2 * MIB)

/* Rank 0 sends `len` bytes into a receive of `room`, which names its source or does not. */
static void move(uint8_t *from, uint8_t *to, size_t len, size_t room, int source)
{
    static unsigned seed;
    uint8_t *bytes = patterned(len, ++seed);
    size_t fitting = len < room ? len : room;
    MPI_Status status;

    if (rank == 0) {
        memcpy(gpu_view(from), bytes, len);
        CHECK(MPI_Send(from, len, MPI_BYTE, 1, 0, WORLD) == MPI_SUCCESS);
    } else {
        memset(gpu_view(to), 0, room + 1);
        CHECK((MPI_Recv(to, room, MPI_BYTE, source, 0, WORLD, &status) == MPI_SUCCESS) == (len <= room));
        /* A few bytes are not worth a transfer from the GPU, when the receive has failed anyway. */
        fitting = len > room && room <= 512 && count_of(&status) == 0 ? 0 : fitting;
        CHECK((size_t) count_of(&status) == fitting && has_pattern(gpu_view(to), fitting, seed) && gpu_view(to)[fitting] == 0);
    }
    free(bytes);
}

int main(int argc, char **argv)
{
    size_t lens[] = {0, 8, 20000, 256 << 10, (256 << 10) + 1, ROOM}, count = sizeof lens / sizeof *lens;
    uint8_t *host = malloc(ROOM + 1), *gpu;

    cuInit(0);
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    /* The second allocation is likely to have the address of the first. */
    for (int allocation = 0; allocation < 2; allocation++) {
        CHECK(cuMemAlloc_v2(&gpu, ROOM + 1) == 0);
        size_t before = gpu_bytes_copied();
        move(gpu, gpu, ROOM, ROOM, 0);
        move(gpu, host, MIB, ROOM, 0);
        move(host, gpu, MIB, ROOM, 0);
        CHECK(gpu_bytes_copied() - before == (strcmp(argv[1], "direct") == 0 ? 0 : ROOM + MIB));

        for (size_t i = 0; i < count * count; i++) {
            move(gpu, gpu, lens[i / count], lens[i % count], allocation == 0 ? 0 : MPI_ANY_SOURCE);
        }
        memset(gpu_view(gpu), 7, MIB);
        CHECK(MPI_Sendrecv(gpu, MIB, MPI_BYTE, rank, 1, gpu + MIB, MIB, MPI_BYTE, rank, 1, WORLD, MPI_STATUS_IGNORE) == MPI_SUCCESS);
        CHECK(memcmp(gpu_view(gpu), gpu_view(gpu + MIB), MIB) == 0);
        cuMemFree_v2(gpu);
    }
    MPI_Barrier(WORLD);
    printf("passed: gpu\n");
    return MPI_Finalize();
}
