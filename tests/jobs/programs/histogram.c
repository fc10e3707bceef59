/* Two threads fill a histogram for 14 s. With an argument, one returns while it holds the spin lock. */
#include <pthread.h>
#include <stdio.h>
#include <time.h>

static pthread_spinlock_t lock;
static long bins[64], samples;
static int keeps_lock;

static void *fill(void *seed)
{
    unsigned long state = *(unsigned long *)seed;
    for (time_t end = time(NULL) + 14; time(NULL) < end;) {
        for (int round = 0; round < 200; round++)
            state = (state ^ state >> 29) * 6364136223846793005UL + 1;
        pthread_spin_lock(&lock);
        if (++samples == 100000 && keeps_lock)
            return NULL;
        bins[state >> 58]++;
        pthread_spin_unlock(&lock);
    }
    return NULL;
}

int main(int argc, char **argv)
{
    pthread_t threads[2];
    unsigned long seeds[2] = {1, 2};
    keeps_lock = argc > 1;
    pthread_spin_init(&lock, PTHREAD_PROCESS_PRIVATE);
    for (int i = 0; i < 2; i++)
        pthread_create(&threads[i], NULL, fill, &seeds[i]);
    for (int i = 0; i < 2; i++)
        pthread_join(threads[i], NULL);
    printf("%s: %ld of %ld samples in the first bin\n", argv[0], bins[0], samples);
    return 0;
}
