/* Loads a checkpoint onto the GPU, or the CPU if there is none, and says where each tensor is. */
#include <stdio.h>
#include <stdlib.h>

#include <tensorferry/ferry.h>

int main(int argc, char **argv)
{
    if (argc != 2) {
        fprintf(stderr, "usage: %s PATH\n", argv[0]);
        return 2;
    }

    ferry_error err;
    ferry_device *device = NULL;
    ferry_checkpoint *checkpoint = NULL;
    if (ferry_device_get(NULL, &device, &err) != FERRY_OK ||
        ferry_checkpoint_open(argv[1], NULL, &checkpoint, &err) != FERRY_OK) {
        fprintf(stderr, "%s\n", err.message);
        return 1;
    }

    const size_t count = ferry_checkpoint_count(checkpoint);
    ferry_tensor **tensors = calloc(count + 1, sizeof(ferry_tensor *));
    const ferry_status status =
        ferry_checkpoint_load(checkpoint, device, NULL, count, NULL, tensors, &err);
    ferry_checkpoint_close(checkpoint);
    if (status != FERRY_OK)
        fprintf(stderr, "%s\n", err.message);

    for (size_t i = 0; i < count && status == FERRY_OK; i++) {
        printf("%s is at %p on %s\n", ferry_tensor_name(tensors[i]),
               ferry_tensor_view(tensors[i])->data, ferry_device_describe(device)->name);
        ferry_tensor_release(tensors[i]);
    }
    free(tensors);
    return status == FERRY_OK ? 0 : 1;
}
