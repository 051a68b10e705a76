/** Statuses, error messages and the library's version. */
#ifndef TENSORFERRY_STATUS_H
#define TENSORFERRY_STATUS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define FERRY_VERSION "1.1.0"
#define FERRY_VERSION_MAJOR 1
#define FERRY_VERSION_MINOR 1
#define FERRY_VERSION_PATCH 0

/** For #if: whether these headers are of that version or a later one. */
#define FERRY_VERSION_AT_LEAST(major, minor, patch)                                                \
    (FERRY_VERSION_MAJOR != (major)   ? FERRY_VERSION_MAJOR > (major)                              \
     : FERRY_VERSION_MINOR != (minor) ? FERRY_VERSION_MINOR > (minor)                              \
                                      : FERRY_VERSION_PATCH >= (patch))

#define FERRY_API __attribute__((visibility("default")))
#define FERRY_NODISCARD __attribute__((warn_unused_result))

#ifdef __cplusplus
#define FERRY_BEGIN_DECLS extern "C" {
#define FERRY_END_DECLS }
#else
#define FERRY_BEGIN_DECLS
#define FERRY_END_DECLS
#endif

FERRY_BEGIN_DECLS

typedef enum ferry_status {
    FERRY_OK = 0,
    FERRY_E_INVALID = 1,     /**< A bad argument. Nothing was written. */
    FERRY_E_NOMEM = 2,       /**< Out of host, pinned or device memory, or of threads. */
    FERRY_E_NOT_FOUND = 3,   /**< No such file or tensor. */
    FERRY_E_IO = 4,          /**< A file could not be opened, read or written. */
    FERRY_E_FORMAT = 5,      /**< Not a well-formed checkpoint. */
    FERRY_E_UNSUPPORTED = 6, /**< A meaningful request that the library cannot serve. */
    FERRY_E_UNAVAILABLE = 7, /**< No such GPU or driver, or none after fork() or in exit(). */
    FERRY_E_DEVICE = 8,      /**< The driver reported a failure. */
    FERRY_E_BUSY = 9,        /**< Not now: transfers are in flight, or all minibatches are taken. */
    FERRY_E_TIMEOUT = 10,    /**< The wait ended; the transfer goes on. */
    FERRY_E_CANCELLED = 11,
    FERRY_END = 12 /**< No failure: a prefetcher's data has come to its end. */
} ferry_status;

/** Why a call failed. The caller owns it, and it needs no set-up or clean-up. */
typedef struct ferry_error {
    ferry_status status;
    char message[1020]; /**< One line, safe to print: control characters are escaped. */
} ferry_error;

/** A static name such as "FERRY_E_IO". */
FERRY_API const char *ferry_status_name(ferry_status status);

/** The FERRY_VERSION of the library that is loaded. */
FERRY_API const char *ferry_version(void);

FERRY_END_DECLS

#endif
