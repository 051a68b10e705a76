/*
 * A double-buffered loop. While a kernel works on one batch, the next is uploaded and the last one
 * is downloaded, all from and to ordinary host memory.
 */
#include <stdio.h>
#include <stdlib.h>

#include <tensorferry/ferry.h>

constexpr int STEPS = 16;
constexpr int COUNT = 1 << 20;
constexpr size_t BYTES = COUNT * sizeof(float);

static ferry_error err;

static void check(ferry_status status)
{
    if (status != FERRY_OK) {
        fprintf(stderr, "%s\n", err.message);
        exit(1);
    }
}

static void check(cudaError_t result)
{
    if (result != cudaSuccess) {
        fprintf(stderr, "%s\n", cudaGetErrorString(result));
        exit(1);
    }
}

__global__ void scale_and_shift(float *values)
{
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    values[i] = 2 * values[i] + 1;
}

static void run(ferry_device *gpu, const float *inputs, float *outputs)
{
    cudaStream_t compute = nullptr;
    float *buffers[2];
    check(cudaStreamCreateWithFlags(&compute, cudaStreamNonBlocking));
    for (float *&buffer : buffers)
        check(cudaMalloc(&buffer, BYTES));
    ferry_transferer *transferer = nullptr;
    check(ferry_transferer_create(gpu, &transferer, &err));
    ferry_lane *up = ferry_transferer_uploads(transferer);
    ferry_lane *down = ferry_transferer_downloads(transferer);

    ferry_ticket *emptied[2] = {nullptr, nullptr};
    for (size_t step = 0; step < STEPS; step++) {
        float *buffer = buffers[step % 2];
        ferry_ticket *filled = nullptr;
        ferry_ticket *computed = nullptr;

        /* Fill the buffer once its last result has left it. */
        if (emptied[step % 2] != nullptr)
            check(ferry_lane_follow(up, emptied[step % 2], &err));
        ferry_ticket_release(emptied[step % 2]);
        check(ferry_lane_copy_bytes(up, buffer, inputs + step * COUNT, BYTES, NULL, &err));
        check(ferry_lane_mark(up, &filled, &err));

        /* The only call that holds the host back. The GPU has the last step's kernel meanwhile. */
        check(ferry_ticket_order_stream(filled, compute, &err));
        scale_and_shift<<<COUNT / 256, 256, 0, compute>>>(buffer);
        check(cudaGetLastError());
        check(ferry_stream_mark(gpu, compute, &computed, &err));

        check(ferry_lane_follow(down, computed, &err));
        check(ferry_lane_copy_bytes(down, outputs + step * COUNT, buffer, BYTES, NULL, &err));
        check(ferry_lane_mark(down, &emptied[step % 2], &err));
        ferry_ticket_release(filled);
        ferry_ticket_release(computed);
    }
    check(ferry_lane_wait(down, FERRY_FOREVER, &err));

    for (ferry_ticket *mark : emptied)
        ferry_ticket_release(mark);
    ferry_transferer_destroy(transferer);
    for (float *buffer : buffers)
        check(cudaFree(buffer));
    check(cudaStreamDestroy(compute));
}

int main()
{
    static float inputs[STEPS * COUNT];
    static float outputs[STEPS * COUNT];
    ferry_device *gpu = nullptr;
    if (ferry_device_get("cuda", &gpu, &err) != FERRY_OK) {
        printf("skipped: %s\n", err.message);
        return 77;
    }
    for (int i = 0; i < STEPS * COUNT; i++)
        inputs[i] = static_cast<float>(i % 100003);
    run(gpu, inputs, outputs);

    int wrong = 0;
    for (int i = 0; i < STEPS * COUNT; i++)
        wrong += outputs[i] != 2 * inputs[i] + 1;
    printf("%d steps, %d wrong values\n", STEPS, wrong);
    return wrong == 0 ? 0 : 1;
}
