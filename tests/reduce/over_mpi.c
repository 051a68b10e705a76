/* mpirun ferry_mpi_tests DEVICE: the all-reduce's scenarios, with a process for each rank. */
#include <mpi.h>
#include <stdio.h>

#include <tensorferry/ferry.h>

#include "reduce/scenarios.h"

enum {
    SKIPPED = 77
};

static MPI_Comm backwards;

static ferry_status create(const world *w, const ferry_view *tensors, size_t count,
                           const ferry_reducer_options *options, ferry_reducer **reducer,
                           ferry_error *err)
{
    /* Both ways to give the communicator, which must mean the same one. */
    if (w->rank % 2 == 0)
        return ferry_reducer_create(backwards, w->device, tensors, count, options, reducer, err);
    return ferry_reducer_create(&backwards, w->device, tensors, count, options, reducer, err);
}

static bool needs_mpi_running(const world *w)
{
    ferry_reducer *reducer = NULL;
    return create(w, &(ferry_view){.dtype = FERRY_F32}, 1, NULL, &reducer, NULL) ==
           FERRY_E_UNAVAILABLE;
}

#pragma GCC diagnostic ignored "-Wunused-result"

/* The values are their own codes, so the mean is exact. */
static bool the_manuals_example_works(ferry_device *device)
{
    static const float values[] = {1, -1, -1, 1};
    float mean[4] = {0};
    ferry_error err = {0};
    ferry_tensor *tensor = NULL;
    ferry_reducer *reducer = NULL;
    ferry_stream stream = NULL;
    const size_t count = 1;
    ferry_tensor_create(device, FERRY_F32, 1, (int64_t[]){4}, &tensor, &err);
    const ferry_view *gradients = ferry_tensor_view(tensor);
    ferry_copy_bytes(gradients->data, values, sizeof(values), NULL, &err);
#include "manual/compression_2.inc"
    ferry_copy_bytes(mean, gradients->data, sizeof(mean), NULL, &err);
    ferry_reducer_destroy(reducer);
    ferry_tensor_release(tensor);
    return err.status == FERRY_OK && mean[0] == 1 && mean[2] == -1;
}

int main(int argc, char **argv)
{
    world w = {.create = create};
    if (ferry_device_get(argc > 1 ? argv[1] : "cpu", &w.device, NULL) != FERRY_OK) {
        printf("skipped: there is no GPU\n");
        return SKIPPED;
    }
    if (!needs_mpi_running(&w))
        return 1;

    int threading = 0;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &threading);
    MPI_Comm_rank(MPI_COMM_WORLD, &w.rank);
    MPI_Comm_split(MPI_COMM_WORLD, 0, -w.rank, &backwards);
    MPI_Comm_rank(backwards, &w.rank);
    MPI_Comm_size(backwards, &w.ranks);
    scenario_steps_equal_the_model(&w);
    scenario_residuals_are_saved_restored_and_reset(&w);
    scenario_a_nan_reaches_all_and_passes(&w);
    scenario_mistakes_reach_all(&w);
    scenario_the_default_range_loses_no_column(&w);
    scenario_default_blocks_suit_any_shape(&w);
    scenario_residuals_of_version_1_0_are_all_sent(&w);
    if (!the_manuals_example_works(w.device))
        return 1;
    MPI_Comm_free(&backwards);
    MPI_Finalize();
    printf("rank %d of %d passed on %s\n", w.rank, w.ranks, ferry_device_describe(w.device)->name);
    return needs_mpi_running(&w) ? 0 : 1;
}
