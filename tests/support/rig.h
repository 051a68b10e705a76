/* A rig is a device as its user drives it, without the library. Tests run on each in turn. */
#ifndef TESTS_RIG_H
#define TESTS_RIG_H

#include <tensorferry/ferry.h>

typedef struct test_rig {
    const char *name;
    bool is_gpu;
    bool (*start)(void); /* false if the machine lacks the device */
    void *(*alloc)(size_t bytes);
    void (*free)(void *memory);
    /* Between any two kinds of memory. It blocks, and waits for no stream. */
    void (*copy)(void *dst, const void *src, size_t bytes);
    /* What went wrong or was leaked since the last call, or NULL. */
    const char *(*audit)(void);

    /* GPUs only: */
    ferry_stream (*stream_create)(void);
    void (*stream_destroy)(ferry_stream stream);
    void (*stream_sync)(ferry_stream stream);
    void (*stall)(ferry_stream stream); /* later work on it waits for `resume` */
    void (*resume)(void);
    void (*queue_fill)(ferry_stream stream, void *on_device, int value, size_t bytes);
    void (*queue_copy)(ferry_stream stream, void *dst, const void *src, size_t bytes);
    void (*capture_begin)(ferry_stream stream);
    void (*capture_end)(ferry_stream stream);    /* the capture must be unharmed */
    void (*capture_launch)(ferry_stream stream); /* ends the capture, and queues its graph */
    /* `stall`, and then a kernel that fails. After that the GPU is of no use to this process. */
    void (*stall_and_fail)(ferry_stream stream);
} test_rig;

extern const test_rig cpu_rig;
extern const test_rig strict_rig;
extern const test_rig cuda_rig;

#endif
