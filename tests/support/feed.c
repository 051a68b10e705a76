#include "support/feed.h"

enum {
    SKEWS = 101
};

static const char *const names[FEED_TENSORS] = {"viewed", "reused", "written", NULL};

feed feed_create(ferry_place place, size_t most_bytes, size_t count)
{
    return (feed){buffer_create(place, most_bytes + SKEWS), count, .reused = malloc(most_bytes)};
}

void feed_destroy(feed *f)
{
    buffer_destroy(&f->source);
    free(f->reused);
}

const unsigned char *feed_model(const feed *f, size_t number, size_t index, size_t *bytes)
{
    const size_t most = f->source.bytes - SKEWS;
    *bytes = f->keeps_sizes ? most : 1 + (number * 7 + index * 3) % 11 * (most - 1) / 10;
    if (names[index] == NULL)
        *bytes = 0;
    return f->source.model + (number * FEED_TENSORS + index) % SKEWS;
}

static ferry_status add(feed *f, size_t number, size_t index, ferry_minibatch *minibatch,
                        ferry_error *err)
{
    size_t bytes = 0;
    const unsigned char *model = feed_model(f, number, index, &bytes);
    const int64_t size = (int64_t)bytes;
    ferry_view src = buffer_view(&f->source, (size_t)(model - f->source.model), &size);
    if (index == 1)
        src = (ferry_view){.data = memcpy(f->reused, model, bytes), .shape = &size, .rank = 1};
    if (index < 2)
        return ferry_minibatch_add(minibatch, names[index], &src, NULL, err);

    void *data = NULL;
    const ferry_status status =
        ferry_minibatch_alloc(minibatch, names[index], FERRY_U8, 1, &size, NULL, &data, err);
    if (status == FERRY_OK && bytes > 0)
        memcpy(data, model, bytes);
    return status;
}

ferry_status feed_produce(void *context, ferry_minibatch *minibatch, ferry_error *err)
{
    feed *f = context;
    const size_t number = f->calls++;
    if (number >= f->count)
        return f->ending != FERRY_OK ? f->ending : FERRY_END;
    ferry_status status = FERRY_OK;
    for (size_t index = 0; index < FEED_TENSORS && status == FERRY_OK; index++)
        status = add(f, number, index, minibatch, err);
    return status;
}

void feed_check(const feed *f, size_t number, const ferry_minibatch *minibatch)
{
    assert_int_equal(ferry_minibatch_count(minibatch), FEED_TENSORS);
    assert_null(ferry_minibatch_view(minibatch, FEED_TENSORS));
    assert_null(ferry_minibatch_find(minibatch, "absent"));
    assert_null(ferry_minibatch_name(minibatch, FEED_TENSORS - 1));
    for (size_t index = 0; index < FEED_TENSORS; index++) {
        size_t bytes = 0;
        const unsigned char *model = feed_model(f, number, index, &bytes);
        const ferry_view *view = ferry_minibatch_view(minibatch, index);
        assert_true(view->rank == 1 && view->shape[0] == (int64_t)bytes && view->file == NULL);
        assert_int_equal((uintptr_t)view->data % 256, 0);
        expect_bytes(view->data, model, bytes);
        if (names[index] != NULL) {
            assert_string_equal(ferry_minibatch_name(minibatch, index), names[index]);
            assert_ptr_equal(ferry_minibatch_find(minibatch, names[index]), view);
        }
    }
}
