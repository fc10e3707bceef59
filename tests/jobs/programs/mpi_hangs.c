/* Three common mistakes on two ranks. The argument chooses one. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>

static double field[1 << 18];

/* A small message is buffered, but a large one waits for its receiver. */
static void send_first(int rank)
{
    for (int size = 8; size <= 1 << 18; size *= 8) {
        printf("rank %d exchanges %d values\n", rank, size);
        MPI_Send(field, size, MPI_DOUBLE, 1 - rank, 0, MPI_COMM_WORLD);
        MPI_Recv(field, size, MPI_DOUBLE, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
}

/* Each rank tests its own residual instead of the sum. */
static void leave_early(int rank)
{
    for (double residual = 1 + 9 * rank, sum; residual > 0.1; residual /= 2) {
        MPI_Allreduce(&residual, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
        printf("rank %d: residual %f\n", rank, sum);
    }
}

static void wrong_tag(int rank)
{
    if (rank == 1) {
        MPI_Send(field, 1, MPI_DOUBLE, 0, 1, MPI_COMM_WORLD);
        return;
    }
    printf("collecting the results\n");
    for (int has_arrived = 0; !has_arrived;)
        MPI_Iprobe(MPI_ANY_SOURCE, 2, MPI_COMM_WORLD, &has_arrived, MPI_STATUS_IGNORE);
}

int main(int argc, char **argv)
{
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (strcmp(argv[1], "send-first") == 0)
        send_first(rank);
    else if (strcmp(argv[1], "leave-early") == 0)
        leave_early(rank);
    else
        wrong_tag(rank);
    return MPI_Finalize();
}
