/* The part of DLPack 1.3's ABI that we use. A test compares it with the upstream header. */
#ifndef NATIVE_DLPACK_H
#define NATIVE_DLPACK_H

#include <stdint.h>

enum {
    DL_MAJOR = 1,
    DL_MINOR = 3
};

enum {
    DL_CPU = 1,
    DL_CUDA = 2,
    DL_CUDA_HOST = 3,
    DL_ROCM_HOST = 11,
    DL_CUDA_MANAGED = 13
};

enum {
    DL_INT = 0,
    DL_UINT = 1,
    DL_FLOAT = 2,
    DL_BFLOAT = 4,
    DL_COMPLEX = 5,
    DL_BOOL = 6,
    DL_F8_E4M3FN = 10,
    DL_F8_E4M3FNUZ = 11,
    DL_F8_E5M2 = 12,
    DL_F8_E5M2FNUZ = 13,
    DL_F8_E8M0FNU = 14,
    DL_F6_E2M3FN = 15,
    DL_F6_E3M2FN = 16,
    DL_F4_E2M1FN = 17
};

enum {
    DL_READ_ONLY = 1,
    DL_IS_COPIED = 2,
    DL_IS_PADDED = 4
};

typedef struct dl_version {
    uint32_t major;
    uint32_t minor;
} dl_version;

typedef struct dl_device {
    int32_t device_type;
    int32_t device_id;
} dl_device;

typedef struct dl_dtype {
    uint8_t code;
    uint8_t bits;
    uint16_t lanes;
} dl_dtype;

typedef struct dl_tensor {
    void *data;
    dl_device device;
    int32_t ndim;
    dl_dtype dtype;
    int64_t *shape;
    int64_t *strides; /* in elements; NULL for row-major */
    uint64_t byte_offset;
} dl_tensor;

/* From before version 1. */
typedef struct dl_legacy {
    dl_tensor tensor;
    void *manager_ctx;
    void (*deleter)(struct dl_legacy *self);
} dl_legacy;

typedef struct dl_managed {
    dl_version version;
    void *manager_ctx;
    void (*deleter)(struct dl_managed *self);
    uint64_t flags;
    dl_tensor tensor;
} dl_managed;

/* Its functions return 0, or set a Python exception. None of them orders any stream. */
typedef struct dl_exchange {
    dl_version version;
    const struct dl_exchange *older;
    void (*allocate)(void);
    int (*export_object)(void *object, dl_managed **tensor);
    void (*wrap)(void);
    int (*borrow)(void *object, dl_tensor *tensor); /* may be NULL */
    int (*current_stream)(int32_t device_type, int32_t device_id, void **stream);
} dl_exchange;

#endif
