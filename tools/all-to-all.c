// Times MPI_Alltoall, and checks every word that it delivers.
//
//   mpirun all-to-all BYTES SECONDS      prints the Gbit/s that each rank sends to the others
//
// BYTES go to each rank in each round. Filling and checking are outside the time.
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static uint64_t word(int round, int from, int to, size_t index) {
    return ((uint64_t)round << 48 ^ (uint64_t)from << 40 ^ (uint64_t)to << 32 ^ index) * 0x9E3779B97F4A7C15;
}

int main(int argc, char **argv) {
    if (argc != 3) return fprintf(stderr, "usage: all-to-all BYTES SECONDS\n"), 2;
    int rank, ranks, rounds = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    size_t words = strtoul(argv[1], NULL, 10) / 8;
    uint64_t *out = calloc(words * ranks, 8), *in = calloc(words * ranks, 8);
    if (!out || !in) MPI_Abort(MPI_COMM_WORLD, 1);

    double seconds = 0;
    // Round 0 makes the connections, and is not timed.
    for (int round = 0; seconds < atof(argv[2]); rounds = round++) {
        for (size_t i = 0; i < words * ranks; i++) out[i] = word(round, rank, i / words, i % words);
        MPI_Barrier(MPI_COMM_WORLD);
        double took = -MPI_Wtime();
        MPI_Alltoall(out, words, MPI_UINT64_T, in, words, MPI_UINT64_T, MPI_COMM_WORLD);
        took += MPI_Wtime();
        MPI_Allreduce(MPI_IN_PLACE, &took, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
        if (round) seconds += took;
        for (size_t i = 0; i < words * ranks; i++) {
            if (in[i] == word(round, i / words, rank, i % words)) continue;
            fprintf(stderr, "rank %d got a wrong word from rank %zu in round %d\n", rank, i / words, round);
            MPI_Abort(MPI_COMM_WORLD, 1);
        }
    }
    if (!rank) printf("%.4f\n", rounds * (ranks - 1) * words * 64e-9 / seconds);
    return MPI_Finalize();
}
