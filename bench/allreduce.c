/* mpirun bench_allreduce [DEVICE]: the all-reduce of 64 MiB at 1 bit, against MPI_Allreduce(). */
#include <math.h>
#include <mpi.h>
#include <stdlib.h>

#include <tensorferry/reduce.h>

#include "bench/random.h"
#include "bench/suite.h"

enum {
    ROWS = 4096,
    VALUES = ROWS * ROWS,
};

typedef struct subject {
    bench b;
    ferry_reducer *reducer;
    ferry_view tensor;
    float *inputs;
    float *sums; /* MPI's */
} subject;

static void refill(void *context)
{
    subject *s = context;
    bench_check(&s->b, ferry_copy_bytes(s->tensor.data, s->inputs, VALUES * sizeof(float), NULL,
                                        &s->b.error));
    MPI_Barrier(MPI_COMM_WORLD);
}

/* Each ends with a barrier, so that the time is the slowest rank's. */
static void run_ours(void *context)
{
    subject *s = context;
    bench_check(&s->b, ferry_allreduce(s->reducer, &s->tensor, 1, NULL, &s->b.error));
    MPI_Barrier(MPI_COMM_WORLD);
}

static void run_mpi(void *context)
{
    const subject *s = context;
    MPI_Allreduce(s->inputs, s->sums, VALUES, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
}

/* Adds `weight` times the view's values. */
static void add_view(subject *s, const ferry_view *view, float weight, float *total)
{
    ferry_tensor *on_host = NULL;
    bench_check(&s->b, ferry_ensure_on_host(view, NULL, &on_host, &s->b.error));
    const float *values = ferry_tensor_view(on_host)->data;
    for (int64_t i = 0; i < view->shape[0] * (view->rank == 2 ? ROWS : 1); i++)
        total[i] += weight * values[i];
    ferry_tensor_release(on_host);
}

/* After one step, the result and all the residuals add up to MPI's sum. */
static void check(subject *s, int ranks)
{
    refill(s);
    run_ours(s);
    run_mpi(s);
    const ferry_entry *residuals = ferry_reducer_residuals(s->reducer, NULL);
    int64_t stripe_end = 0;
    MPI_Scan(residuals[1].view.shape, &stripe_end, 1, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
    float *total = calloc(VALUES, sizeof(float));
    add_view(s, &s->tensor, 1.0F / (float)ranks, total);
    add_view(s, &residuals[0].view, 1, total);
    add_view(s, &residuals[1].view, 1, total + stripe_end - residuals[1].view.shape[0]);
    MPI_Allreduce(MPI_IN_PLACE, total, VALUES, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    for (size_t i = 0; i < VALUES; i++) {
        if (!(fabsf(total[i] - s->sums[i]) < 1e-4F))
            bench_die("wrong result: value %zu and its residuals are not MPI's sum", i);
    }
    free(total);
}

int main(int argc, char **argv)
{
    int rank = 0;
    int ranks = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    subject s = {.inputs = bench_malloc(VALUES * sizeof(float)),
                 .sums = bench_malloc(VALUES * sizeof(float))};
    ferry_error *err = &s.b.error;
    ferry_tensor *tensor = NULL;
    bench_randomise_floats(s.inputs, VALUES, (uint64_t)rank);
    bench_check(&s.b, ferry_device_get(argc > 1 ? argv[1] : "cpu", &s.b.device, err));
    bench_check(
        &s.b, ferry_tensor_create(s.b.device, FERRY_F32, 2, (int64_t[]){ROWS, ROWS}, &tensor, err));
    s.tensor = *ferry_tensor_view(tensor);
    bench_check(&s.b, ferry_reducer_create(NULL, s.b.device, &s.tensor, 1, NULL, &s.reducer, err));
    check(&s, ranks);

    bench_entrant entrants[] = {{run_ours, &s, .before = refill}, {run_mpi, &s, .before = refill}};
    bench_race(entrants, 2, (bench_schedule){5, 1, false});
    ferry_reducer_stats stats = {.struct_size = sizeof(stats)};
    bench_check(&s.b, ferry_reducer_get_stats(s.reducer, &stats, err));
    if (rank == 0)
        printf("{\"ranks\": %d, \"device\": \"%s\", \"seconds\": %.6f, \"mpi_seconds\": %.6f, "
               "\"bytes_sent\": %.0f, \"bytes_as_floats\": %.0f}\n",
               ranks, ferry_device_describe(s.b.device)->name, entrants[0].seconds,
               entrants[1].seconds, (double)stats.bytes_sent / (double)stats.steps,
               2.0 * (ranks - 1) / ranks * VALUES * sizeof(float));
    ferry_reducer_destroy(s.reducer);
    ferry_tensor_release(tensor);
    free(s.inputs);
    free(s.sums);
    MPI_Finalize();
    return 0;
}
