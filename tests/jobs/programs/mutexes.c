/* Hangs on a mutex. With "opposite" two threads deadlock, and with "fork" a child inherits one that is held. */
#include <pthread.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static pthread_mutex_t table = PTHREAD_MUTEX_INITIALIZER, log_file = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t both_hold_one;

static void *write_log(void *unused) {
    pthread_mutex_lock(&log_file);
    pthread_barrier_wait(&both_hold_one);
    pthread_mutex_lock(&table);
    return unused;
}

int main(int count, char **arguments) {
    pthread_t logger;
    pthread_barrier_init(&both_hold_one, NULL, 2);
    pthread_mutex_lock(&table);
    pthread_create(&logger, NULL, write_log, NULL);
    pthread_barrier_wait(&both_hold_one);
    if (count > 1 && strcmp(arguments[1], "fork") == 0 && fork() != 0) {
        wait(NULL);
    }
    pthread_mutex_lock(&log_file);
    return 0;
}
