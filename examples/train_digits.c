/*
 * Trains a small classifier with data parallelism, sending gradients whole and at 1 bit.
 *
 *     python examples/save_digits.py digits.safetensors
 *     mpirun -n 4 train_digits digits.safetensors
 */
#include <math.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <tensorferry/ferry.h>
#include <tensorferry/reduce.h>

enum {
    IMAGES = 1797,
    TRAINING_IMAGES = 1437, /* the rest are for the test */
    PIXELS = 64,
    HIDDEN = 64,
    CLASSES = 10,
    BATCH = 16, /* on each rank */
    STEPS = 600,
    SEEDS = 5,
};

/* Each row ends with its bias. */
typedef struct network {
    float hidden[HIDDEN][PIXELS + 1];
    float output[CLASSES][HIDDEN + 1];
} network;

typedef enum method {
    WHOLE,
    ONE_BIT,
    ONE_BIT_WITHOUT_FEEDBACK,
    METHODS
} method;

static float images[IMAGES][PIXELS];
static int32_t labels[IMAGES];
static int rank, ranks;
static ferry_error err;

static void check(ferry_status status)
{
    if (status != FERRY_OK) {
        fprintf(stderr, "%s\n", err.message);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static ferry_view matrix_at(void *data, const int64_t shape[2])
{
    return (ferry_view){data, .shape = shape, .rank = 2, .dtype = FERRY_F32};
}

static void load_digits(const char *path)
{
    const ferry_target targets[] = {
        {"images", .view = matrix_at(images, (int64_t[]){IMAGES, PIXELS})},
        {"labels", .view = {labels, .shape = (int64_t[]){IMAGES}, .rank = 1, .dtype = FERRY_I32}},
    };
    ferry_checkpoint *file = NULL;
    check(ferry_checkpoint_open(path, NULL, &file, &err));
    check(ferry_checkpoint_load_into(file, targets, 2, NULL, &err));
    ferry_checkpoint_close(file);
}

/* From 0 up to 1. */
static float random_fraction(uint64_t *state)
{
    *state = *state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (float)(*state >> 40) * 0x1p-24F;
}

static float weigh(const float *row, const float *inputs, int count)
{
    float sum = row[count];
    for (int i = 0; i < count; i++)
        sum += row[i] * inputs[i];
    return sum;
}

static void add_gradient(float *row, const float *inputs, int count, float slope)
{
    for (int i = 0; i < count; i++)
        row[i] += slope * inputs[i];
    row[count] += slope;
}

/* Gives the likeliest class. Unless `gradient` is NULL, it adds that of the loss. */
static int classify(const network *net, int image, network *gradient)
{
    float hidden[HIDDEN];
    float scores[CLASSES];
    int best = 0;
    for (int h = 0; h < HIDDEN; h++)
        hidden[h] = fmaxf(weigh(net->hidden[h], images[image], PIXELS), 0);
    for (int c = 0; c < CLASSES; c++) {
        scores[c] = weigh(net->output[c], hidden, HIDDEN);
        best = scores[c] > scores[best] ? c : best;
    }
    if (gradient == NULL)
        return best;

    float total = 0;
    float slopes[HIDDEN] = {0};
    for (int c = 0; c < CLASSES; c++)
        total += expf(scores[c] - scores[best]);
    for (int c = 0; c < CLASSES; c++) {
        const float slope = expf(scores[c] - scores[best]) / total - (float)(c == labels[image]);
        add_gradient(gradient->output[c], hidden, HIDDEN, slope);
        for (int h = 0; h < HIDDEN; h++)
            slopes[h] += hidden[h] > 0 ? slope * net->output[c][h] : 0;
    }
    for (int h = 0; h < HIDDEN; h++)
        add_gradient(gradient->hidden[h], images[image], PIXELS, slopes[h]);
    return best;
}

/* Gives the share of the test images that it then gets right. */
static double train(method how, uint64_t seed)
{
    enum {
        WEIGHTS = sizeof(network) / sizeof(float)
    };
    static union {
        network layers;
        float flat[WEIGHTS];
    } net, gradient;
    for (int i = 0; i < WEIGHTS; i++)
        net.flat[i] = (random_fraction(&seed) - 0.5F) / 4;

    const ferry_view tensors[] = {
        matrix_at(gradient.layers.hidden, (int64_t[]){HIDDEN, PIXELS + 1}),
        matrix_at(gradient.layers.output, (int64_t[]){CLASSES, HIDDEN + 1})};
    const ferry_reducer_options options = {sizeof(options), .bits = 1,
                                           .flags = how == ONE_BIT ? 0 : FERRY_REDUCE_NO_FEEDBACK};
    ferry_device *cpu = NULL;
    ferry_reducer *reducer = NULL;
    check(ferry_device_get("cpu", &cpu, &err));
    if (how != WHOLE)
        check(ferry_reducer_create(NULL, cpu, tensors, 2, &options, &reducer, &err));

    for (int step = 0; step < STEPS; step++) {
        memset(&gradient, 0, sizeof(gradient));
        for (int i = 0; i < BATCH * ranks; i++) {
            const int image = (int)(random_fraction(&seed) * (TRAINING_IMAGES - 0.5F));
            if (i % ranks == rank)
                classify(&net.layers, image, &gradient.layers);
        }
        if (how == WHOLE)
            MPI_Allreduce(MPI_IN_PLACE, gradient.flat, WEIGHTS, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        else
            check(ferry_allreduce(reducer, tensors, 2, NULL, &err));
        const float rate = 0.5F * (1 - (float)step / STEPS) / (float)(BATCH * ranks);
        for (int i = 0; i < WEIGHTS; i++)
            net.flat[i] -= rate * gradient.flat[i];
    }
    ferry_reducer_destroy(reducer);

    int right = 0;
    for (int image = TRAINING_IMAGES; image < IMAGES; image++)
        right += classify(&net.layers, image, NULL) == labels[image];
    return (double)right / (IMAGES - TRAINING_IMAGES);
}

int main(int argc, char **argv)
{
    static const char *const names[METHODS] = {"uncompressed", "1 bit", "1 bit, no error feedback"};
    if (argc != 2) {
        fprintf(stderr, "usage: mpirun -n 4 %s DIGITS.safetensors\n", argv[0]);
        return 2;
    }
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    load_digits(argv[1]);
    for (method how = WHOLE; how < METHODS; how++) {
        double accuracy = 0;
        for (uint64_t seed = 1; seed <= SEEDS; seed++)
            accuracy += train(how, seed) / SEEDS;
        if (rank == 0)
            printf("%s: %.2f%%\n", names[how], 100 * accuracy);
    }
    MPI_Finalize();
    return 0;
}
