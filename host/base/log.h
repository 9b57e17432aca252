/* Lines on stderr, each written whole, filtered by the ONEHOP_LOG setting. */
#ifndef OH_BASE_LOG_H
#define OH_BASE_LOG_H

#include <stdbool.h>

typedef enum { OH_LOG_OFF, OH_LOG_ERROR, OH_LOG_WARN, OH_LOG_INFO } oh_log_level;

/* The process's level: OH_LOG_WARN until oh_settings_read sets it. */
void oh_log_set_level(oh_log_level level);

bool oh_logs(oh_log_level level);

/* Prints "onehop rank 3: ..."; a negative rank is left out. */
void oh_log(oh_log_level level, int rank, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

#endif
