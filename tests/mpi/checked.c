/* Collective and one-sided MPI operations from 1 byte to 16 MiB, with every byte checked.
 * Rank 0 then prints "checked", and all wait until the file "finish" exists. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST = 16 << 20 };

static int rank, ranks;
static unsigned char *mine, *all_xored, *arrived, *exposed;

static unsigned char byte_of(int source, int at) { return (source + 1) * (at + 1) + (at >> 8) * 5 + (at >> 16); }

/* Checks that `found` holds `source`'s bytes from `offset` on, or everyone's XORed, and clears it. */
enum { EVERYONE = -1 };
static void expect(const char *what, unsigned char *found, int size, int source, int offset) {
    for (int at = 0; at < size; at++) {
        if (found[at] != (source == EVERYONE ? all_xored[at] : byte_of(source, offset + at))) {
            fprintf(stderr, "rank %d: byte %d of %d is wrong after %s\n", rank, at, size, what);
            MPI_Abort(MPI_COMM_WORLD, 1);
        }
    }
    memset(found, 0, size);
}

static void collectives(int size) {
    MPI_Allreduce(mine, arrived, size, MPI_BYTE, MPI_BXOR, MPI_COMM_WORLD);
    expect("all-reduce", arrived, size, EVERYONE, 0);

    int share = (size + ranks - 1) / ranks;
    MPI_Alltoall(mine, share, MPI_BYTE, arrived, share, MPI_BYTE, MPI_COMM_WORLD);
    for (int source = 0; source < ranks; source++)
        expect("all-to-all", arrived + source * share, share, source, rank * share);

    int root = size % ranks;
    MPI_Bcast(rank == root ? mine : arrived, size, MPI_BYTE, root, MPI_COMM_WORLD);
    if (rank != root)
        expect("broadcast", arrived, size, root, 0);
}

/* Each rank's partner is on the other host, if there are two. */
static void one_sided(MPI_Win window, int size) {
    int partner = (rank + ranks / 2) % ranks;
    MPI_Win_fence(0, window);
    MPI_Put(mine, size, MPI_BYTE, partner, 0, size, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    MPI_Get(arrived, size, MPI_BYTE, partner, 0, size, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    expect("put", exposed, size, partner, 0);
    expect("get", arrived, size, rank, 0);

    MPI_Win_fence(0, window);
    MPI_Accumulate(mine, size, MPI_BYTE, 0, 0, size, MPI_BYTE, MPI_BXOR, window);
    MPI_Win_fence(0, window);
    if (rank == 0)
        expect("accumulate", exposed, size, EVERYONE, 0);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    unsigned char **buffers[] = {&mine, &all_xored, &arrived, &exposed};
    for (int i = 0; i < 4; i++)
        *buffers[i] = calloc(1, MOST + ranks);
    for (int at = 0; at < MOST + ranks; at++) {
        mine[at] = byte_of(rank, at);
        for (int source = 0; source < ranks; source++)
            all_xored[at] ^= byte_of(source, at);
    }

    MPI_Win window;
    MPI_Win_create(exposed, MOST, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    for (int size = 1; size <= MOST; size *= 16) {
        collectives(size);
        one_sided(window, size);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        printf("checked %d ranks\n", ranks);
        fflush(stdout);
    }
    while (access("finish", F_OK))
        usleep(10000);
    MPI_Win_free(&window);
    MPI_Finalize();
}
