#include "backend/device.h"

#include <ctype.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

#include "base/exit.h"
#include "base/fork.h"
#include "base/numbers.h"
#include "base/wait_marks.h"

#ifdef FERRY_WITH_CUDA
static const ferry_backend *gpu_backend = &ferry_cuda_backend;
#else
static const ferry_backend *gpu_backend;
#endif

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* for listing and opening GPUs */
static ferry_device cpu = {.backend = &ferry_cpu_backend, .is_open = true};
static ferry_device gpus[FERRY_MAX_GPUS];
static atomic_int gpu_count; /* 0 until they are listed */
static atomic_bool driver_is_in_use;
static bool gpus_are_lost;

static void after_fork_in_child(void)
{
    pthread_mutex_init(&lock, NULL);
    gpus_are_lost = driver_is_in_use;
}

FERRY_AT_LOAD set_up(void)
{
    ferry_fork_register(FERRY_FORK_DEVICES, NULL, after_fork_in_child);
}

static void describe_cpu(void)
{
    (void)cpu.backend->describe(0, &cpu.info, NULL);
}

void ferry_use_gpu_backend(const ferry_backend *backend)
{
    gpu_backend = backend;
}

ferry_device *ferry_cpu(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT; /* not at load, since it reads files */
    pthread_once(&once, describe_cpu);
    return &cpu;
}

ferry_device *ferry_gpu(int index)
{
    return &gpus[index];
}

size_t ferry_device_number(const ferry_device *device)
{
    return device->info.is_gpu ? (size_t)device->index : FERRY_CPU_NUMBER;
}

bool ferry_device_is_lost(const ferry_device *device)
{
    return gpus_are_lost && device->info.is_gpu;
}

static ferry_status refuse_after_fork(ferry_error *err)
{
    return ferry_fail(err, FERRY_E_UNAVAILABLE,
                      "CUDA cannot be used in a process that was forked after CUDA started: start "
                      "workers with spawn or exec, or fork before using a GPU");
}

static ferry_status list_gpus_locked(ferry_error *err)
{
    int count = 0;
    FERRY_TRY(gpu_backend->count(&count, err));
    driver_is_in_use = true;
    ferry_exit_guard_driver();
    count = count < FERRY_MAX_GPUS ? count : FERRY_MAX_GPUS;
    for (int i = 0; i < count; i++) {
        FERRY_TRY(gpu_backend->describe(i, &gpus[i].info, err));
        snprintf(gpus[i].info.name, sizeof(gpus[i].info.name), "cuda:%d", i);
        gpus[i].info.is_gpu = true;
        gpus[i].backend = gpu_backend;
        gpus[i].index = i;
    }
    gpu_count = count;
    return FERRY_OK;
}

static ferry_status list_gpus(ferry_error *err)
{
    if (gpus_are_lost)
        return refuse_after_fork(err);
    if (gpu_count > 0)
        return FERRY_OK;
    if (gpu_backend == NULL)
        return ferry_fail(err, FERRY_E_UNAVAILABLE,
                          "this build of TensorFerry is CPU-only: it was built without CUDA's "
                          "nvcc. To use a GPU, build it again with nvcc 12 or later on the PATH");
    pthread_mutex_lock(&lock);
    const ferry_status status = gpu_count > 0 ? FERRY_OK : list_gpus_locked(err);
    pthread_mutex_unlock(&lock);
    return status;
}

static ferry_status find_gpu(long index, ferry_device **device, ferry_error *err)
{
    FERRY_TRY(list_gpus(err));
    if (index >= gpu_count)
        return ferry_fail(err, FERRY_E_UNAVAILABLE, "there is no cuda:%ld: the last GPU is cuda:%d",
                          index, gpu_count - 1);
    *device = &gpus[index];
    return FERRY_OK;
}

ferry_status ferry_gpu_count(int *count, ferry_error *err)
{
    FERRY_REQUIRE(count, err);
    FERRY_TRY(list_gpus(err));
    *count = gpu_count;
    return FERRY_OK;
}

/* -1 if the name is not a GPU's. */
static long parse_gpu_name(const char *name)
{
    static const char prefix[] = "cuda:";
    if (strcmp(name, "cuda") == 0)
        return 0;
    if (strncmp(name, prefix, strlen(prefix)) != 0 || !isdigit((unsigned char)name[strlen(prefix)]))
        return -1;
    char *end = NULL;
    const long index = strtol(name + strlen(prefix), &end, 10);
    return *end == '\0' ? index : -1;
}

ferry_status ferry_device_get(const char *name, ferry_device **device, ferry_error *err)
{
    FERRY_REQUIRE(device, err);
    if (name == NULL)
        name = list_gpus(NULL) == FERRY_OK ? "cuda" : "cpu";
    if (strcmp(name, "cpu") == 0) {
        *device = ferry_cpu();
        return FERRY_OK;
    }
    const long index = parse_gpu_name(name);
    if (index < 0)
        return ferry_fail(err, FERRY_E_INVALID, "\"%s\" is not a device: use cpu, cuda or cuda:N",
                          name);
    return find_gpu(index, device, err);
}

const ferry_device_info *ferry_device_describe(const ferry_device *device)
{
    return device != NULL ? &device->info : NULL;
}

static ferry_status open_locked(ferry_device *gpu, ferry_error *err)
{
    if (!gpu->is_open)
        FERRY_TRY(gpu->backend->open(gpu, err));
    if (!gpu->is_open || gpu->may_load_kernels) {
        const ferry_status status = gpu->backend->load_kernels(gpu, &gpu->kernels_error);
        gpu->has_kernels = status == FERRY_OK;
        gpu->may_load_kernels = status != FERRY_OK && status != FERRY_E_UNSUPPORTED;
    }
    gpu->is_open = true;
    return FERRY_OK;
}

ferry_status ferry_device_open(ferry_device *device, ferry_error *err)
{
    if (ferry_device_is_lost(device))
        return refuse_after_fork(err);
    if (device->is_open && !device->may_load_kernels)
        return FERRY_OK;
    pthread_mutex_lock(&lock);
    const ferry_status status = open_locked(device, err);
    pthread_mutex_unlock(&lock);
    return status;
}

static bool can_reach(ferry_device *device, ferry_device *peer)
{
    const uint64_t bit = UINT64_C(1) << peer->index;
    if ((device->peers_tried & bit) == 0) {
        const ferry_status status = device->backend->connect(device, peer);
        if (status == FERRY_OK)
            device->peers |= bit;
        if (status != FERRY_E_NOMEM)
            device->peers_tried |= bit;
    }
    return (device->peers & bit) != 0;
}

bool ferry_are_peers(ferry_device *a, ferry_device *b)
{
    return ferry_device_open(a, NULL) == FERRY_OK && ferry_device_open(b, NULL) == FERRY_OK &&
           can_reach(a, b) && can_reach(b, a);
}

bool ferry_has_kernels(ferry_device *gpu)
{
    return ferry_device_open(gpu, NULL) != FERRY_OK || gpu->has_kernels;
}

void ferry_suspend_kernels(ferry_device *gpu)
{
    pthread_mutex_lock(&lock);
    ferry_error_set(&gpu->kernels_error, FERRY_E_NOMEM, "%s is out of memory", gpu->info.name);
    gpu->has_kernels = gpu->can_move = false;
    gpu->may_load_kernels = true;
    pthread_mutex_unlock(&lock);
}

ferry_status ferry_fail_for_kernels(const ferry_device *gpu, const char *what, ferry_error *err)
{
    if (gpu->has_kernels)
        return ferry_fail(err, FERRY_E_NOMEM, "%s is out of memory: %s takes a buffer there",
                          gpu->info.name, what);
    pthread_mutex_lock(&lock);
    const ferry_error failure = gpu->kernels_error;
    pthread_mutex_unlock(&lock);
    if (gpu->may_load_kernels)
        return ferry_fail(err, failure.status, "%s takes kernels, which cannot be loaded now: %s",
                          what, failure.message);
    return ferry_fail(err, FERRY_E_UNSUPPORTED,
                      "%s on %s takes kernels, which need compute capability 7.5 and a driver as "
                      "new as the CUDA toolkit that built TensorFerry",
                      what, gpu->info.name);
}

/* With no driver to ask, Linux can still say whether touching the address would crash. */
static int error_of_reading(uint64_t address)
{
    char byte = 0;
    const struct iovec to = {.iov_base = &byte, .iov_len = 1};
    const struct iovec from = {.iov_base = ferry_pointer(address), .iov_len = 1};
    return process_vm_readv(getpid(), &to, 1, &from, 1, 0) < 0 ? errno : 0;
}

ferry_status ferry_find_region(uint64_t address, ferry_region *region, ferry_error *err)
{
    *region = (ferry_region){.place = FERRY_PLACE_PAGEABLE};
    if (gpus_are_lost)
        return error_of_reading(address) == EFAULT ? refuse_after_fork(err) : FERRY_OK;
    if (gpu_backend == NULL)
        return FERRY_OK;
    ferry_error failure;
    const ferry_status status = gpu_backend->locate(address, region, &failure);
    if (status == FERRY_E_UNAVAILABLE && error_of_reading(address) != EFAULT)
        return FERRY_OK; /* host memory still works with a broken driver, and during exit */
    if (status != FERRY_OK)
        return ferry_error_forward(err, &failure);
    ferry_device *device = NULL;
    return region->place != FERRY_PLACE_PAGEABLE ? find_gpu(region->gpu, &device, err) : FERRY_OK;
}

ferry_status ferry_locate(const void *pointer, ferry_place *place, ferry_device **device,
                          ferry_error *err)
{
    ferry_region region;
    FERRY_TRY(ferry_find_region((uintptr_t)pointer, &region, err));
    if (place != NULL)
        *place = region.place;
    if (device != NULL)
        *device = region.place == FERRY_PLACE_DEVICE ? &gpus[region.gpu] : ferry_cpu();
    return FERRY_OK;
}

ferry_status ferry_thread_relax_capture_mode(ferry_device *device, ferry_error *err)
{
    FERRY_REQUIRE(device, err);
    if (!device->info.is_gpu)
        return FERRY_OK;
    FERRY_TRY(ferry_device_open(device, err));
    return device->backend->relax_capture_mode(device, err);
}

ferry_status ferry_stream_device(ferry_stream stream, ferry_device **device, ferry_error *err)
{
    int gpu = -1;
    if (stream != NULL) {
        FERRY_TRY(list_gpus(err));
        FERRY_TRY(gpu_backend->stream_owner(stream, &gpu, err));
    }
    *device = NULL;
    return gpu >= 0 ? find_gpu(gpu, device, err) : FERRY_OK;
}

ferry_status ferry_stream_check(ferry_device *gpu, ferry_stream stream, ferry_error *err)
{
    FERRY_TRY(ferry_device_open(gpu, err));
    ferry_device *owner = NULL;
    FERRY_TRY(ferry_stream_device(stream, &owner, err));
    if (owner != NULL && owner != gpu)
        return ferry_fail(
            err, FERRY_E_INVALID,
            "the stream belongs to %s, not to %s: give a stream of the GPU that has the memory",
            owner->info.name, gpu->info.name);
    return gpu->backend->stream_check(gpu, stream, err);
}

ferry_status ferry_stream_query(ferry_device *device, ferry_stream stream, bool *is_idle,
                                ferry_error *err)
{
    FERRY_REQUIRE(device, err);
    FERRY_REQUIRE(is_idle, err);
    const bool has_work = device->info.is_gpu && stream != FERRY_STREAM_NONE;
    if (has_work)
        FERRY_TRY(ferry_stream_check(device, stream, err));
    *is_idle = !has_work || device->backend->stream_is_idle(device, stream);
    return FERRY_OK;
}

ferry_status ferry_stream_sync(ferry_device *device, ferry_stream stream, ferry_error *err)
{
    FERRY_REQUIRE(device, err);
    if (!device->info.is_gpu || stream == FERRY_STREAM_NONE)
        return FERRY_OK;
    FERRY_TRY(ferry_stream_check(device, stream, err));
    return FERRY_WAIT(host_for_users_stream, device->backend->stream_sync(device, stream, err));
}

ferry_status ferry_stream_recognise(ferry_device *gpu, ferry_stream stream, uint64_t id,
                                    ferry_error *err)
{
    uint64_t id_now = 0;
    FERRY_TRY(gpu->backend->stream_identify(gpu, stream, &id_now, err));
    if (id_now == id)
        return FERRY_OK;
    return ferry_fail(err, FERRY_E_INVALID,
                      "it was taken for another thread's per-thread stream, or for a stream that "
                      "has been destroyed: free it on that thread, while the stream exists");
}

ferry_status ferry_stream_follow(ferry_device *gpu, ferry_stream stream, ferry_stream other,
                                 ferry_error *err)
{
    ferry_event event = NULL;
    FERRY_TRY(gpu->backend->event_record(gpu, other, &event, err));
    const ferry_status status = gpu->backend->stream_wait(gpu, stream, event, err);
    gpu->backend->event_destroy(gpu, event);
    return status;
}
