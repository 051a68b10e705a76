/*
 * Brute-force nearest-neighbour search. Each of its three arrays may be on the host or the device,
 * and queries on the host are paged through the device, so they need not fit there.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <tensorferry/ferry.h>

#include "nearest.h"

enum {
    PAGE_ROWS = 4096
};

typedef struct search {
    ferry_device *device;
    ferry_stream stream;
    const float *base;
    int64_t base_count;
    const float *queries;
    int64_t count;
    int32_t *labels;
} search;

/* For a search whose arrays are all on its device. */
static ferry_status label(const search *s, ferry_error *err)
{
    if (!ferry_device_describe(s->device)->is_gpu) {
        for (int64_t i = 0; i < s->count; i++)
            s->labels[i] = nearest_to(s->queries + i * DIMENSIONS, s->base, s->base_count);
        return FERRY_OK;
    }
#ifdef WITH_CUDA
    if (label_on_gpu(s->stream, s->queries, s->count, s->base, s->base_count, s->labels))
        return FERRY_OK;
#endif
    *err = (ferry_error){FERRY_E_DEVICE, "cannot launch the search kernel"};
    return err->status;
}

static ferry_view rows_at(const float *data, const int64_t shape[2])
{
    return ferry_view_of(data, FERRY_F32, 2, shape);
}

/* The producer: its search is the queries that are left. */
static ferry_status next_page(void *context, ferry_minibatch *page, ferry_error *err)
{
    search *left = context;
    const int64_t shape[] = {left->count < PAGE_ROWS ? left->count : PAGE_ROWS, DIMENSIONS};
    if (shape[0] == 0)
        return FERRY_END;
    const ferry_view rows = rows_at(left->queries, shape);
    left->queries += shape[0] * DIMENSIONS;
    left->count -= shape[0];
    return ferry_minibatch_add(page, "queries", &rows, NULL, err);
}

static ferry_status label_in_pages(search s, ferry_error *err)
{
    search left = s;
    ferry_prefetcher *pages = NULL;
    ferry_minibatch *page = NULL;
    ferry_status status = ferry_prefetcher_create(s.device, next_page, &left, NULL, &pages, err);
    while (status == FERRY_OK && (status = ferry_prefetcher_next(pages, s.stream, FERRY_FOREVER,
                                                                 &page, err)) == FERRY_OK) {
        const ferry_view *rows = ferry_minibatch_find(page, "queries");
        s.queries = rows->data;
        s.count = rows->shape[0];
        status = label(&s, err);
        if (status == FERRY_OK)
            status = ferry_prefetcher_give_back(pages, page, err);
        s.labels += s.count;
    }
    ferry_prefetcher_destroy(pages);
    return status == FERRY_END ? FERRY_OK : status;
}

/* Labels on the host are ready when it returns; on the device, in the order of the stream. */
static ferry_status find_nearest(search s, ferry_error *err)
{
    const int64_t base_shape[] = {s.base_count, DIMENSIONS};
    const ferry_view base = rows_at(s.base, base_shape);
    const ferry_view labels = {
        .data = s.labels, .shape = (int64_t[]){s.count}, .rank = 1, .dtype = FERRY_I32};
    const ferry_placement_options input = {sizeof(input), s.stream, FERRY_PLACEMENT_TEMPORARY, 0};
    const ferry_placement_options output = {sizeof(output), s.stream,
                                            FERRY_PLACEMENT_TEMPORARY | FERRY_PLACEMENT_OUTPUT, 0};
    const ferry_copy_options after_kernels = {.struct_size = sizeof(after_kernels),
                                              .stream = s.stream};

    ferry_device *home_of_queries = NULL;
    ferry_tensor *base_there = NULL;
    ferry_tensor *labels_there = NULL;
    ferry_status status = ferry_locate(s.queries, NULL, &home_of_queries, err);
    if (status == FERRY_OK)
        status = ferry_ensure_on_device(s.device, &base, &input, &base_there, err);
    if (status == FERRY_OK)
        status = ferry_ensure_on_device(s.device, &labels, &output, &labels_there, err);
    if (status == FERRY_OK) {
        s.base = ferry_tensor_view(base_there)->data;
        s.labels = ferry_tensor_view(labels_there)->data;
        status = home_of_queries == s.device ? label(&s, err) : label_in_pages(s, err);
    }
    if (status == FERRY_OK)
        status = ferry_copy_out(&labels, labels_there, &after_kernels, err);
    ferry_tensor_release(base_there);
    ferry_tensor_release(labels_there);
    return status;
}

/* ---- A trial: each query is a row of the base, slightly moved. ---- */

enum {
    BASE_ROWS = 200,
    QUERIES = 5 * PAGE_ROWS + 77,
};

static float base_rows[BASE_ROWS][DIMENSIONS];
static float query_rows[QUERIES][DIMENSIONS];
static int32_t expected[QUERIES];

static void make_data(void)
{
    unsigned seed = 1;
    for (int i = 0; i < BASE_ROWS * DIMENSIONS; i++)
        base_rows[i / DIMENSIONS][i % DIMENSIONS] = (float)(rand_r(&seed) % 100);
    for (int q = 0; q < QUERIES; q++) {
        expected[q] = rand_r(&seed) % BASE_ROWS;
        for (int i = 0; i < DIMENSIONS; i++)
            query_rows[q][i] = base_rows[expected[q]][i] + (float)(rand_r(&seed) % 3 - 1);
    }
}

/* Bit N of `on_device` says where array N is to be. */
static ferry_status try_search(ferry_device *device, int on_device, int *wrong, ferry_error *err)
{
    static int32_t found[QUERIES];
    memset(found, -1, sizeof(found));
    const ferry_view views[] = {
        rows_at(base_rows[0], (int64_t[]){BASE_ROWS, DIMENSIONS}),
        rows_at(query_rows[0], (int64_t[]){QUERIES, DIMENSIONS}),
        {.data = found, .shape = (int64_t[]){QUERIES}, .rank = 1, .dtype = FERRY_I32},
    };
    ferry_tensor *arrays[3] = {NULL, NULL, NULL};
    ferry_status status = FERRY_OK;
    for (int i = 0; i < 3 && status == FERRY_OK; i++)
        status = on_device >> i & 1
                     ? ferry_ensure_on_device(device, &views[i], NULL, &arrays[i], err)
                     : ferry_ensure_on_host(&views[i], NULL, &arrays[i], err);
    if (status == FERRY_OK)
        status = find_nearest((search){device, NULL, ferry_tensor_view(arrays[0])->data, BASE_ROWS,
                                       ferry_tensor_view(arrays[1])->data, QUERIES,
                                       ferry_tensor_view(arrays[2])->data},
                              err);
    if (status == FERRY_OK)
        status = ferry_copy_out(&views[2], arrays[2], NULL, err);
    for (int i = 0; i < 3; i++)
        ferry_tensor_release(arrays[i]);
    for (int q = 0; q < QUERIES; q++)
        *wrong += found[q] != expected[q];
    return status;
}

int main(void)
{
    ferry_error err;
    ferry_device *device = NULL;
    int wrong = 0;
    make_data();
    ferry_status status = ferry_device_get(NULL, &device, &err);
    for (int on_device = 0; on_device < 8 && status == FERRY_OK; on_device++)
        status = try_search(device, on_device, &wrong, &err);
    if (status != FERRY_OK) {
        fprintf(stderr, "%s\n", err.message);
        return 1;
    }
    printf("8 searches on %s, %d wrong labels\n", ferry_device_describe(device)->name, wrong);
    return wrong == 0 ? 0 : 1;
}
