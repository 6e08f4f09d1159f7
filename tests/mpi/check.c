#include "check.h"

int rank, ranks;

static uint8_t byte_at(size_t at, unsigned seed)
{
    return ((at + 1) * 0x9e3779b97f4a7c15u + seed * 0xd1342543de82ef95u) >> 56;
}

uint8_t *patterned(size_t len, unsigned seed)
{
    uint8_t *bytes = malloc(len + 1);
    CHECK(bytes != NULL);
    for (size_t at = 0; at < len; at++) {
        bytes[at] = byte_at(at, seed);
    }
    return bytes;
}

bool has_pattern(const uint8_t *bytes, size_t len, unsigned seed)
{
    size_t at = 0;
    while (at < len && bytes[at] == byte_at(at, seed)) {
        at++;
    }
    return at == len;
}

int count_of(const MPI_Status *status)
{
    int count;
    MPI_Get_count(status, MPI_BYTE, &count);
    return count;
}
