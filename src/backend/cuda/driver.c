#include "backend/cuda/driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <string.h>

#include "base/numbers.h"

ferry_cuda_driver ferry_cu;

static pthread_once_t once = PTHREAD_ONCE_INIT;
static ferry_error load_error;

static void load(void)
{
    static const struct {
        const char *name;
        int version;
        size_t offset;
    } calls[] = {
#define ROW(name, version) {"cu" #name, version, offsetof(ferry_cuda_driver, name)},
        FERRY_CUDA_CALLS(ROW)
#undef ROW
    };

    /* Not libcuda.so, which may be the toolkit's stub. */
    void *library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    if (library == NULL) {
        ferry_error_set(&load_error, FERRY_E_UNAVAILABLE, "no NVIDIA driver was found (%s)",
                        dlerror()); // NOLINT(concurrency-mt-unsafe): it is per thread in glibc
        return;
    }
    PFN_cuGetProcAddress_v12000 find = NULL;
    void *address = dlsym(library, "cuGetProcAddress_v2");
    memcpy(&find, &address, sizeof(find));

    for (size_t i = 0; i < FERRY_COUNT_OF(calls); i++) {
        if (find == NULL ||
            find(calls[i].name, &address, calls[i].version, CU_GET_PROC_ADDRESS_LEGACY_STREAM,
                 NULL) != CUDA_SUCCESS ||
            address == NULL) {
            ferry_error_set(&load_error, FERRY_E_UNAVAILABLE,
                            "the NVIDIA driver has no %s: version 525 or later is needed",
                            find != NULL ? calls[i].name : "cuGetProcAddress_v2");
            return;
        }
        memcpy((char *)&ferry_cu + calls[i].offset, &address, sizeof(address));
    }
}

ferry_status ferry_cuda_load(ferry_error *err)
{
    pthread_once(&once, load);
    return ferry_error_forward(err, &load_error);
}

/*
 * Sticky errors come from earlier work, perhaps another library's. Every later call reports them.
 */
static bool is_sticky(CUresult result)
{
    static const int sticky[] = {226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911};
    for (size_t i = 0; i < FERRY_COUNT_OF(sticky); i++) {
        if ((int)result == sticky[i])
            return true;
    }
    return false;
}

ferry_status ferry_cuda_fail(ferry_error *err, const char *who, const char *call, CUresult result)
{
    if (result == CUDA_ERROR_DEINITIALIZED)
        return ferry_fail(err, FERRY_E_UNAVAILABLE, "%s: the process is exiting", who);
    const char *name = NULL;
    const char *meaning = NULL;
    if (ferry_cu.GetErrorName(result, &name) != CUDA_SUCCESS ||
        ferry_cu.GetErrorString(result, &meaning) != CUDA_SUCCESS)
        name = meaning = "unknown error";
    if (is_sticky(result))
        return ferry_fail(err, FERRY_E_DEVICE,
                          "%s: earlier work on this GPU failed, and it is unusable until the "
                          "process restarts: %s (%s)",
                          who, meaning, name);
    const ferry_status status = result == CUDA_ERROR_OUT_OF_MEMORY ? FERRY_E_NOMEM : FERRY_E_DEVICE;
    return ferry_fail(err, status, "%s: cu%s failed: %s (%s)", who, call, meaning, name);
}

ferry_status ferry_cuda_fail_as_unavailable(ferry_error *err, const char *who, const char *call,
                                            CUresult result)
{
    (void)ferry_cuda_fail(err, who, call, result);
    if (err != NULL)
        err->status = FERRY_E_UNAVAILABLE;
    return FERRY_E_UNAVAILABLE;
}
