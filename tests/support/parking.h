/* What the tests of parkings and of regions share. */
#ifndef TESTS_PARKING_H
#define TESTS_PARKING_H

#include "support/buffer.h"

/* Random values that pack as weights do, if `dtype` packs at all. The caller frees them. */
unsigned char *packable_bytes(size_t bytes, ferry_dtype dtype);

/* A buffer of such values. */
buffer packable_buffer(ferry_place place, size_t bytes, ferry_dtype dtype);

/* Stalls the stream for a moment. Another thread lets it go on, which the second call waits for. */
void stall_briefly(ferry_stream stream);
void end_of_stall(void);

#endif
