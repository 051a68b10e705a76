/* Uploads two tensors as one batch, then fetches one of them in the background. */
#include <stdio.h>

#include <tensorferry/ferry.h>

static float weight[2][3] = {{1, 2, 3}, {4, 5, 6}};
static float bias[3] = {7, 8, 9};

static ferry_status upload(ferry_device *device, ferry_tensor *tensors[2], ferry_error *err)
{
    const ferry_view views[2] = {
        {.data = weight, .dtype = FERRY_F32, .rank = 2, .shape = (int64_t[]){2, 3}},
        {.data = bias, .dtype = FERRY_F32, .rank = 1, .shape = (int64_t[]){3}},
    };
    ferry_batch *batch = NULL;
    ferry_status status = ferry_batch_create(NULL, &batch, err);
    for (int i = 0; i < 2 && status == FERRY_OK; i++)
        status = ferry_batch_add(batch, device, &views[i], NULL, &tensors[i], err);
    if (status == FERRY_OK)
        status = ferry_batch_apply(batch, NULL, err);
    ferry_batch_destroy(batch);
    return status;
}

static ferry_status fetch(const ferry_tensor *tensor, void *result, ferry_error *err)
{
    ferry_pair pair = {.dst = *ferry_tensor_view(tensor), .src = *ferry_tensor_view(tensor)};
    pair.dst.data = result;
    ferry_ticket *ticket = NULL;
    ferry_status status = ferry_copy_many_async(&pair, 1, NULL, &ticket, err);
    /* Other work could go here. */
    if (status == FERRY_OK)
        status = ferry_ticket_wait(ticket, FERRY_DONE, FERRY_FOREVER, err);
    ferry_ticket_release(ticket);
    return status;
}

int main(void)
{
    ferry_error err;
    ferry_device *device = NULL;
    ferry_tensor *tensors[2] = {NULL, NULL};
    float result[3] = {0};

    const bool worked = ferry_device_get(NULL, &device, &err) == FERRY_OK &&
                        upload(device, tensors, &err) == FERRY_OK &&
                        fetch(tensors[1], result, &err) == FERRY_OK;
    if (worked)
        printf("bias: %g %g %g\n", result[0], result[1], result[2]);
    else
        fprintf(stderr, "%s\n", err.message);
    ferry_tensor_release(tensors[0]);
    ferry_tensor_release(tensors[1]);
    return worked ? 0 : 1;
}
