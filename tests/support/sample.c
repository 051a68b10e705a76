#include "support/sample.h"

#include "tensor/view.h"

enum {
    GUARD = 64
};

int64_t count_elements(const dimensions *shape)
{
    int64_t count = 1;
    for (int axis = 0; axis < shape->rank; axis++)
        count *= shape->sizes[axis];
    return count;
}

static int64_t below(int64_t bound)
{
    return (int64_t)random_below((uint64_t)bound);
}

static void shuffle(int *order, int count)
{
    for (int i = 0; i < count; i++) {
        const int other = (int)below(i + 1);
        order[i] = other < i ? order[other] : i;
        order[other] = i;
    }
}

dimensions random_shape(int most_rank, int64_t most_elements)
{
    dimensions shape = {.rank = (int)below(most_rank + 1)};
    const bool is_round = below(2);
    int order[MOST_AXES];
    shuffle(order, shape.rank);
    for (int i = 0; i < shape.rank; i++) {
        int64_t root = 1;
        for (int64_t power = most_elements; power > 1; power >>= shape.rank - i)
            root *= 2;
        int64_t size = 1 + below(ferry_least(most_elements, root * (1 + below(3))));
        size -= is_round && size > 8 ? size % (size > 32 ? 16 : 8) : 0;
        shape.sizes[order[i]] = size;
        most_elements /= size;
    }
    return shape;
}

static sample *begin(ferry_dtype dtype, const dimensions *shape)
{
    sample *s = calloc(1, sizeof(*s));
    s->shape = *shape;
    s->view = ferry_view_of_shape(dtype, shape->rank, s->shape.sizes);
    s->view.offset = GUARD;
    return s;
}

static sample *allocate(sample *s, ferry_place place, int64_t bytes_after_first)
{
    s->b = buffer_create(place, s->view.offset + (size_t)bytes_after_first + GUARD);
    s->view.data = s->b.memory;
    s->view.file = s->b.file;
    return s;
}

static sample *create_at(ferry_place place, ferry_dtype dtype, const dimensions *shape,
                         const int64_t *strides, int64_t skew)
{
    sample *s = begin(dtype, shape);
    s->view.offset += (uint64_t)skew;
    int64_t above = ferry_dtype_bits(dtype) / 8 * (strides != NULL ? 1 : count_elements(shape));
    for (int axis = 0; strides != NULL && axis < shape->rank; axis++) {
        const int64_t reach = strides[axis] * (shape->sizes[axis] - 1);
        s->strides[axis] = strides[axis];
        s->view.strides = s->strides;
        s->view.offset += reach < 0 ? (uint64_t)-reach : 0;
        above += reach > 0 ? reach : 0;
    }
    return allocate(s, place, above);
}

sample *sample_create(ferry_place place, ferry_dtype dtype, const dimensions *shape,
                      const int64_t *strides)
{
    return create_at(place, dtype, shape, strides, 0);
}

sample *sample_with_random_strides(ferry_place place, ferry_dtype dtype, const dimensions *shape,
                                   bool is_source)
{
    const int64_t element = ferry_dtype_bits(dtype) / 8;
    const int64_t alignments[] = {1, element, 16, 0};
    const int64_t alignment = alignments[below(4)];
    int order[MOST_AXES];
    shuffle(order, shape->rank);
    const bool is_in_order = below(3) == 0;

    int64_t strides[MOST_AXES] = {0};
    int64_t span = element;
    for (int i = 0; i < shape->rank; i++) {
        const int axis = is_in_order ? shape->rank - 1 - i : order[i];
        if (is_source && below(10) == 0)
            continue;
        strides[axis] =
            span + (below(4) == 0 && (i > 0 || alignment < 16) ? below(4) * alignment : 0);
        span = strides[axis] * shape->sizes[axis];
        strides[axis] *= below(8) == 0 ? -1 : 1;
    }
    return create_at(place, dtype, shape, strides, below(8) * alignment);
}

static int stored_bits(const ferry_view *view)
{
    return view->layout != NULL && view->layout->bits != 0 ? view->layout->bits
                                                           : ferry_dtype_bits(view->dtype);
}

sample *sample_with_layout(ferry_place place, ferry_dtype dtype, const dimensions *shape,
                           const ferry_layout *layout)
{
    sample *s = begin(dtype, shape);
    s->layout = *layout;
    s->view.layout = &s->layout;
    int64_t places = 0;
    uint64_t bytes = 0;
    model_place(layout, shape, 0, &places);
    OK(ferry_view_bytes(&s->view, &bytes, &error));
    assert_int_equal(bytes, ferry_divide_up(places * stored_bits(&s->view), 8));
    return allocate(s, place, (int64_t)bytes);
}

ferry_layout named_layout(const char *name, ferry_dtype dtype, const dimensions *shape,
                          const ferry_layout_options *options)
{
    ferry_layout_options chosen = options != NULL ? *options : (ferry_layout_options){0};
    chosen.struct_size = sizeof(chosen);
    ferry_layout layout = {.struct_size = sizeof(layout)};
    const ferry_view like = ferry_view_of_shape(dtype, shape->rank, shape->sizes);
    OK(ferry_layout_get(name, &like, &chosen, &layout, &error));
    return layout;
}

void sample_destroy(sample *s)
{
    buffer_destroy(&s->b);
    free(s);
}

/* ---- The model ---- */

static void unravel(const dimensions *shape, int64_t element, int64_t *indexes)
{
    for (int axis = shape->rank; axis-- > 0; element /= shape->sizes[axis])
        indexes[axis] = element % shape->sizes[axis];
}

int64_t model_place(const ferry_layout *layout, const dimensions *shape, int64_t element,
                    int64_t *places)
{
    int64_t indexes[MOST_AXES + 8] = {0};
    int64_t sizes[MOST_AXES + 8];
    if (element > 0)
        unravel(shape, element, indexes);
    for (int axis = 0; axis < MOST_AXES + 8; axis++)
        sizes[axis] = axis < shape->rank ? shape->sizes[axis] : 1;
    for (int axis = shape->rank - 1; axis > 0; axis--) {
        if ((layout->merged_axes >> axis & 1) != 0) {
            indexes[axis - 1] = indexes[axis - 1] * sizes[axis] + indexes[axis];
            sizes[axis - 1] *= sizes[axis];
        }
    }
    const ferry_diagonal *d = &layout->diagonal;
    if (d->groups != 0) {
        indexes[d->across] += indexes[d->axis] / d->group_size % d->groups * sizes[d->across];
        sizes[d->across] *= d->groups;
    }
    const ferry_gap *gap = &layout->gap;
    indexes[gap->axis] += indexes[gap->axis] >= gap->at ? gap->size : 0;
    sizes[gap->axis] += gap->size;

    int64_t place = 0;
    *places = 1;
    for (int i = 0; i < layout->level_count;) {
        const int64_t multiple = layout->levels[i].multiple > 0 ? layout->levels[i].multiple : 1;
        int64_t index = 0;
        int64_t length = 1;
        do {
            const int axis = layout->levels[i].axis;
            const int64_t step = layout->levels[i].step > 0 ? layout->levels[i].step : 1;
            index = index * ferry_divide_up(sizes[axis], step) + indexes[axis] / step;
            length *= ferry_divide_up(sizes[axis], step);
            indexes[axis] %= step;
            sizes[axis] = step;
        } while (++i < layout->level_count && layout->levels[i].joins);
        length = ferry_divide_up(length, multiple) * multiple;
        place = place * length + index;
        *places *= length;
    }
    return place;
}

static int64_t bit_of(const ferry_view *view, const dimensions *shape, int64_t element)
{
    int64_t places = 0;
    if (view->layout != NULL)
        element = model_place(view->layout, shape, element, &places);
    if (view->strides == NULL)
        return (int64_t)view->offset * 8 + element * stored_bits(view);
    int64_t indexes[MOST_AXES];
    int64_t byte = (int64_t)view->offset;
    unravel(shape, element, indexes);
    for (int axis = 0; axis < shape->rank; axis++)
        byte += indexes[axis] * view->strides[axis];
    return byte * 8;
}

static uint64_t get(const unsigned char *memory, const ferry_view *view, int64_t bit)
{
    const int bits = stored_bits(view);
    uint64_t value = 0;
    memcpy(&value, memory + bit / 8, (size_t)(bits + 7) / 8);
    if (bits >= 8)
        return value;
    value = value >> bit % 8 & ((1U << bits) - 1);
    return view->dtype == FERRY_I8 && value >> (bits - 1) != 0 ? value + 256 - (1U << bits) : value;
}

static void put(unsigned char *memory, const ferry_view *view, int64_t bit, uint64_t value)
{
    const int bits = stored_bits(view);
    if (bits >= 8) {
        memcpy(memory + bit / 8, &value, (size_t)bits / 8);
        return;
    }
    const unsigned mask = ((1U << bits) - 1) << bit % 8;
    value = view->dtype == FERRY_BOOL ? value != 0 : value;
    memory[bit / 8] = (unsigned char)((memory[bit / 8] & ~mask) | (value << bit % 8 & mask));
}

static uint64_t saturate(ferry_dtype dtype, int bits, uint64_t byte)
{
    const int64_t most = (1 << (bits - (dtype == FERRY_I8))) - 1;
    const int64_t value = (int64_t)model_decode(dtype, byte);
    return (uint64_t)(value < -most - 1 ? -most - 1 : ferry_least(value, most));
}

static size_t channel_of(const ferry_scaling *scaling, const dimensions *shape,
                         const int64_t *indexes)
{
    if (scaling->block_shape == NULL)
        return (size_t)indexes[scaling->channel_axis];
    int64_t block = 0;
    for (int axis = 0; axis < shape->rank; axis++) {
        const int64_t offset = scaling->block_offsets != NULL ? scaling->block_offsets[axis] : 0;
        const int64_t size = scaling->block_shape[axis];
        block = block * ferry_divide_up(offset + shape->sizes[axis], size) +
                (offset + indexes[axis]) / size;
    }
    return (size_t)block;
}

static void model_convert(unsigned char *memory, const ferry_view *dst, const sample *src,
                          const ferry_scaling *scaling)
{
    const dimensions *shape = &src->shape;
    uint64_t bytes = 0;
    OK(ferry_view_bytes(dst, &bytes, &error));
    for (uint64_t bit = 0; dst->layout != NULL && bit < bytes * 8;
         bit += (uint64_t)stored_bits(dst))
        put(memory, dst, (int64_t)(dst->offset * 8 + bit), (uint64_t)dst->layout->fill);

    for (int64_t i = 0, count = count_elements(shape); i < count; i++) {
        ferry_affine affine = {1, -0.0};
        if (scaling != NULL) {
            int64_t indexes[MOST_AXES] = {0};
            unravel(shape, i, indexes);
            const size_t channel = channel_of(scaling, shape, indexes);
            if (scaling->scale_count > 0)
                affine.scale = scaling->scale[scaling->scale_count > 1 ? channel : 0];
            if (scaling->bias_count > 0)
                affine.bias = scaling->bias[scaling->bias_count > 1 ? channel : 0];
        }
        const uint64_t value = get(src->b.model, &src->view, bit_of(&src->view, shape, i));
        uint64_t result =
            model_cast(dst->dtype, src->view.dtype, value, scaling != NULL ? &affine : NULL);
        if (stored_bits(dst) < 8 && (scaling != NULL || ferry_dtype_is_float(src->view.dtype)))
            result = saturate(dst->dtype, stored_bits(dst), result);
        put(memory, dst, bit_of(dst, shape, i), result);
    }
}

ferry_pair sample_pair(sample *dst, const sample *src, const ferry_scaling *scaling)
{
    model_convert(dst->b.model, &dst->view, src, scaling);
    return (ferry_pair){dst->view, src->view, NULL, scaling};
}

void convert_and_destroy(sample *dst, sample *src, const ferry_scaling *scaling)
{
    const ferry_pair pair = sample_pair(dst, src, scaling);
    OK(ferry_copy_many(&pair, 1, NULL, &error));
    sample_destroy(dst);
    sample_destroy(src);
}

void expect_converted(const ferry_view *view, const sample *src, const ferry_scaling *scaling)
{
    uint64_t bytes = 0;
    OK(ferry_view_bytes(view, &bytes, &error));
    unsigned char *expected = calloc(bytes + 1, 1);
    model_convert(expected, view, src, scaling);
    expect_bytes(view->data, expected, bytes);
    free(expected);
}
