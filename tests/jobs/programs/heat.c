/* Solves the heat equation on two ranks for 14 s. The arguments are the ranks' numbers of cells. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
    int rank, is_over = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    int cells = atoi(argv[1 + rank]), other = 1 - rank;
    double *now = calloc(cells + 2, sizeof *now), *next = calloc(cells + 2, sizeof *next);
    for (int i = 1; i <= cells; i++)
        now[i] = 1 + i % 7;
    double end = MPI_Wtime() + 14;
    while (!is_over) {
        MPI_Sendrecv(&now[1], 1, MPI_DOUBLE, other, 0, &now[cells + 1], 1, MPI_DOUBLE, other, 0, MPI_COMM_WORLD,
                     MPI_STATUS_IGNORE);
        MPI_Sendrecv(&now[cells], 1, MPI_DOUBLE, other, 1, &now[0], 1, MPI_DOUBLE, other, 1, MPI_COMM_WORLD,
                     MPI_STATUS_IGNORE);
        for (int i = 1; i <= cells; i++)
            next[i] = now[i] + 0.25 * (now[i - 1] - 2 * now[i] + now[i + 1]);
        double *previous = now;
        now = next;
        next = previous;
        is_over = MPI_Wtime() > end;
        MPI_Allreduce(MPI_IN_PLACE, &is_over, 1, MPI_INT, MPI_LOR, MPI_COMM_WORLD);
    }
    printf("rank %d: %f\n", rank, now[1]);
    return MPI_Finalize();
}
