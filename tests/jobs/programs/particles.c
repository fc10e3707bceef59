/* Sums pair energies with OpenMP for 14 s. With an argument, one path forgets to release the lock. */
#include <math.h>
#include <omp.h>
#include <stdio.h>

enum { PARTICLES = 1000 };

int main(int argc, char **argv)
{
    double total = 0, end = omp_get_wtime() + 14;
    omp_lock_t lock;
    omp_init_lock(&lock);
    printf("%s: %d particles\n", argv[0], PARTICLES);
    fflush(stdout);
    for (int step = 0; omp_get_wtime() < end; step++) {
#pragma omp parallel for
        for (int i = 0; i < PARTICLES; i++) {
            double energy = 0;
            for (int j = 0; j < PARTICLES; j++)
                energy += exp(-0.01 * fabs(i - j + 0.5)) * cos(step + j);
            omp_set_lock(&lock);
            if (argc > 1 && step == 3 && i == 100)
                continue;
            total += energy;
            omp_unset_lock(&lock);
        }
    }
    printf("energy %f\n", total);
    return 0;
}
