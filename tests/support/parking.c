#include "support/parking.h"

#include <pthread.h>
#include <unistd.h>

unsigned char *packable_bytes(size_t bytes, ferry_dtype dtype)
{
    unsigned char *values = random_bytes(bytes);
    const size_t width = dtype == FERRY_F32 ? 4 : 2;
    /* All but one in 64 get a sign and one of four exponents. */
    const unsigned mask = dtype == FERRY_F16 ? 0x8f : 0x81;
    for (size_t at = width - 1; at < bytes; at += width) {
        if (values[at - 1] % 64 != 0)
            values[at] = (unsigned char)((values[at] & mask) | 0x30);
    }
    return values;
}

buffer packable_buffer(ferry_place place, size_t bytes, ferry_dtype dtype)
{
    buffer b = buffer_create(place, bytes);
    free(b.model);
    b.model = packable_bytes(bytes, dtype);
    rig->copy(b.memory, b.model, bytes);
    return b;
}

static pthread_t resumer;

static void *resume_soon(void *unused)
{
    usleep(30000);
    rig->resume();
    return unused;
}

void stall_briefly(ferry_stream stream)
{
    rig->stall(stream);
    assert_int_equal(pthread_create(&resumer, NULL, resume_soon, NULL), 0);
}

void end_of_stall(void)
{
    pthread_join(resumer, NULL);
}
