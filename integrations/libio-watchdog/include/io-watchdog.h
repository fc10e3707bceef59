/* Lets a program steer the watchdog that it runs under. Link with -lio-watchdog.
 *
 * The calls are safe in threads and after fork, raise no signal, and leave errno alone.
 * Outside a watchdog they return EIOW_NOT_RUNNING.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#ifndef IOSTALL_IO_WATCHDOG_H
#define IOSTALL_IO_WATCHDOG_H

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    EIOW_SUCCESS = 0,
    EIOW_NOT_RUNNING = 1,
    EIOW_BAD_ARG = 2,
    EIOW_ERROR = 3
} iow_err_t;

/* Stores the timeout that is in force. */
iow_err_t io_watchdog_get_timeout(double *seconds);

/* Changes the timeout. Under a policy that kills, it never goes below that policy's own. */
iow_err_t io_watchdog_set_timeout(double seconds);

/* Counts as progress, for I/O that the kernel cannot see. */
iow_err_t io_watchdog_ping(void);

/* Describes a result. The text is static. */
const char *io_watchdog_strerror(iow_err_t error);

#ifdef __cplusplus
}
#endif

#endif
