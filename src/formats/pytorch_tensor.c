#include "formats/pytorch_tensor.h"

#include "base/numbers.h"
#include "tensor/view.h"

#define REBUILD "_rebuild_"
#define META_TENSOR "meta_tensor_no_storage"

enum {
    MOST_WRAPPERS = 4,
    LONGEST_KEY = 64, /* PyTorch's are numbers */
};

/* The call that makes a tensor's data, once Parameters and subclasses are taken off. */
typedef struct rebuild {
    const char *function; /* what follows REBUILD in its name; NULL if the value is no such call */
    ferry_pickled_id arguments;
    ferry_pickled_id attributes;
} rebuild;

static bool is_named(const char *name, const char *wanted)
{
    return name != NULL && strcmp(name, wanted) == 0;
}

static const char *rebuild_function(const ferry_pickle *p, ferry_pickled_id callable)
{
    if (is_named(ferry_pickle_global_in(p, callable, "torch.nn.parameter"), "Parameter"))
        return "parameter"; /* before PyTorch 1.0 */
    const char *name = ferry_pickle_global_in(p, callable, "torch._utils");
    if (name == NULL)
        name = ferry_pickle_global_in(p, callable, "torch._tensor");
    if (name == NULL)
        name = ferry_pickle_global_in(p, callable, "torch.tensor");
    return name != NULL && strncmp(name, REBUILD, strlen(REBUILD)) == 0 ? name + strlen(REBUILD)
                                                                        : NULL;
}

static rebuild call_of(const ferry_pickle *p, ferry_pickled_id id)
{
    if (!ferry_pickle_is(p, id, FERRY_PICKLED_OBJECT))
        return (rebuild){0};
    return (rebuild){.function = rebuild_function(p, p->values[id].callable),
                     .arguments = p->values[id].arguments};
}

static rebuild unwrap(const ferry_pickle *p, ferry_pickled_id id)
{
    rebuild call = call_of(p, id);
    for (int i = 0; i < MOST_WRAPPERS; i++) {
        const char *f = call.function;
        const ferry_pickled_id first = ferry_pickle_item(p, call.arguments, 0);
        const bool is_subclass = is_named(f, "from_type") || is_named(f, "from_type_v2");
        const bool has_attributes = is_subclass || is_named(f, "parameter_with_state");
        rebuild inner = {0};
        if (is_subclass)
            inner = (rebuild){.function = rebuild_function(p, first),
                              .arguments = ferry_pickle_item(p, call.arguments, 2)};
        else if (has_attributes || is_named(f, "parameter") ||
                 is_named(f, "device_tensor_from_cpu_tensor"))
            inner = call_of(p, first);
        if (inner.function == NULL)
            break;
        inner.attributes =
            has_attributes ? ferry_pickle_item(p, call.arguments, 3) : call.attributes;
        call = inner;
    }
    return call;
}

bool ferry_torch_is_storage(const ferry_pickle *pickle, ferry_pickled_id id)
{
    return ferry_pickle_is(pickle, id, FERRY_PICKLED_PERSISTENT) &&
           ferry_pickle_text_is(pickle, ferry_pickle_item(pickle, pickle->values[id].arguments, 0),
                                "storage");
}

bool ferry_torch_is_tensor(const ferry_pickle *pickle, ferry_pickled_id id)
{
    const char *function = unwrap(pickle, id).function;
    return function != NULL ? !is_named(function, META_TENSOR) : ferry_torch_is_storage(pickle, id);
}

bool ferry_torch_is_quantized(const ferry_pickle *pickle, ferry_pickled_id id)
{
    return is_named(unwrap(pickle, id).function, "qtensor");
}

ferry_pickled_id ferry_torch_attributes(const ferry_pickle *pickle, ferry_pickled_id id)
{
    return unwrap(pickle, id).attributes;
}

ferry_short_name ferry_torch_type_name(const ferry_pickle *pickle, ferry_pickled_id id)
{
    return is_named(unwrap(pickle, id).function, META_TENSOR) ? ferry_shorten("meta tensor")
                                                              : ferry_pickle_type_name(pickle, id);
}

/* ---- Storages ---- */

static bool read_size(const ferry_pickle *p, ferry_pickled_id id, int64_t unit, int64_t *size)
{
    return ferry_pickle_is(p, id, FERRY_PICKLED_INT) && p->values[id].integer >= 0 &&
           !__builtin_mul_overflow(p->values[id].integer, unit, size);
}

/* A packed dtype has two elements in what PyTorch counts as one. */
static int64_t unit_of(ferry_dtype dtype)
{
    return ferry_divide_up(ferry_dtype_bits(dtype), 8);
}

static ferry_status refuse_type(const ferry_pickle *p, ferry_pickled_id type, ferry_error *err)
{
    return ferry_fail(err, FERRY_E_UNSUPPORTED, "its type, %s, cannot be read",
                      ferry_pickle_global_name(p, type).text);
}

typedef struct storage_type {
    const char *name;
    ferry_dtype dtype;
    int unreadable_unit; /* the bytes of an element, if there is no dtype for it; or 0 */
} storage_type;

static const storage_type *find_storage_type(const ferry_pickle *p, ferry_pickled_id type)
{
    static const storage_type types[] = {
        {.name = "FloatStorage", .dtype = FERRY_F32},
        {.name = "HalfStorage", .dtype = FERRY_F16},
        {.name = "BFloat16Storage", .dtype = FERRY_BF16},
        {.name = "DoubleStorage", .dtype = FERRY_F64},
        {.name = "LongStorage", .dtype = FERRY_I64},
        {.name = "IntStorage", .dtype = FERRY_I32},
        {.name = "ShortStorage", .dtype = FERRY_I16},
        {.name = "CharStorage", .dtype = FERRY_I8},
        {.name = "ByteStorage", .dtype = FERRY_U8},
        {.name = "UntypedStorage", .dtype = FERRY_U8},
        {.name = "_UntypedStorage", .dtype = FERRY_U8},
        {.name = "BoolStorage", .dtype = FERRY_BOOL},
        {.name = "ComplexFloatStorage", .dtype = FERRY_C64},
        {.name = "ComplexDoubleStorage", .unreadable_unit = 16},
        {.name = "QInt32Storage", .unreadable_unit = 4},
        {.name = "QInt8Storage", .unreadable_unit = 1},
        {.name = "QUInt8Storage", .unreadable_unit = 1},
        {.name = "QUInt4x2Storage", .unreadable_unit = 1},
        {.name = "QUInt2x4Storage", .unreadable_unit = 1},
    };
    static const char *const modules[] = {"torch", "torch.storage", "torch.cuda"};
    for (size_t m = 0; m < FERRY_COUNT_OF(modules); m++) {
        const char *name = ferry_pickle_global_in(p, type, modules[m]);
        for (size_t i = 0; i < FERRY_COUNT_OF(types); i++) {
            if (is_named(name, types[i].name))
                return &types[i];
        }
    }
    return NULL;
}

/* The reference is ("storage", type, key, device, elements), and before 1.6 also a part or None. */
ferry_status ferry_torch_read_storage(const ferry_pickle *pickle, ferry_pickled_id id,
                                      ferry_torch_storage *storage, ferry_error *err)
{
    const ferry_pickle *p = pickle;
    if (!ferry_torch_is_storage(p, id))
        return ferry_fail(err, FERRY_E_FORMAT, "it has no storage in the file");
    const ferry_pickled_id fields = p->values[id].arguments;
    const ferry_pickled_id type_id = ferry_pickle_item(p, fields, 1);
    const storage_type *type = find_storage_type(p, type_id);
    if (type == NULL)
        return refuse_type(p, type_id, err);
    const bool is_readable = type->unreadable_unit == 0;
    const char *key = ferry_pickle_text(p, ferry_pickle_item(p, fields, 2));
    const int64_t unit = is_readable ? unit_of(type->dtype) : type->unreadable_unit;
    int64_t bytes = 0;
    bool is_sound = key != NULL && strnlen(key, LONGEST_KEY) < LONGEST_KEY &&
                    read_size(p, ferry_pickle_item(p, fields, 4), unit, &bytes);

    const ferry_pickled_id part = ferry_pickle_item(p, fields, 5);
    int64_t part_offset = 0;
    int64_t part_bytes = bytes;
    if (is_sound && ferry_pickle_is(p, part, FERRY_PICKLED_TUPLE))
        is_sound = read_size(p, ferry_pickle_item(p, part, 1), unit, &part_offset) &&
                   read_size(p, ferry_pickle_item(p, part, 2), unit, &part_bytes) &&
                   part_offset <= bytes - part_bytes;
    if (!is_sound)
        return ferry_fail(err, FERRY_E_FORMAT, "the key or the size of its storage is damaged");
    *storage = (ferry_torch_storage){.key = key,
                                     .dtype = type->dtype,
                                     .unreadable_type = is_readable ? 0 : type_id,
                                     .bytes = (uint64_t)bytes,
                                     .part_offset = (uint64_t)part_offset,
                                     .part_bytes = (uint64_t)part_bytes};
    return FERRY_OK;
}

/* ---- Tensors ---- */

static ferry_status read_elements(const ferry_pickle *p, ferry_pickled_id id,
                                  ferry_torch_storage *storage, ferry_error *err)
{
    FERRY_TRY(ferry_torch_read_storage(p, id, storage, err));
    return storage->unreadable_type == 0 ? FERRY_OK : refuse_type(p, storage->unreadable_type, err);
}

static ferry_status read_dtype(const ferry_pickle *p, ferry_pickled_id id, ferry_dtype *dtype,
                               ferry_error *err)
{
    const char *name = ferry_pickle_global_in(p, id, "torch");
    if (is_named(name, "float4_e2m1fn_x2"))
        *dtype = FERRY_F4_E2M1;
    else if (name == NULL || ferry_dtype_get(name, dtype, NULL) != FERRY_OK ||
             ferry_dtype_bits(*dtype) < 8)
        return refuse_type(p, id, err);
    return FERRY_OK;
}

static bool read_sizes(const ferry_pickle *p, ferry_pickled_id id, int64_t unit, int64_t *sizes)
{
    FERRY_FOR_EACH_ITEM (item, p, id) {
        if (!read_size(p, item->value, unit, sizes++))
            return false;
    }
    return true;
}

/* The tuple of a shape or of strides, which may be inside a torch.Size. */
static ferry_pickled_id axes_at(const ferry_pickle *p, ferry_pickled_id arguments, size_t index)
{
    const ferry_pickled_id id = ferry_pickle_item(p, arguments, index);
    return ferry_pickle_is(p, id, FERRY_PICKLED_OBJECT)
               ? ferry_pickle_item(p, p->values[id].arguments, 0)
               : id;
}

/* The arguments start with the storage, the offset, the shape and the strides. */
static ferry_status read_geometry(const ferry_pickle *p, ferry_pickled_id arguments,
                                  ferry_dtype dtype, ferry_torch_tensor *t, ferry_error *err)
{
    const ferry_pickled_id shape = axes_at(p, arguments, 2);
    const ferry_pickled_id strides = axes_at(p, arguments, 3);
    const uint32_t rank = p->values[shape].count;
    if (rank > FERRY_MAX_RANK)
        return ferry_refuse_past_limit("it", FERRY_MAX_RANK, "axes", err);
    int64_t offset = 0;
    if (!ferry_pickle_is(p, shape, FERRY_PICKLED_TUPLE) || p->values[strides].count != rank ||
        !read_size(p, ferry_pickle_item(p, arguments, 1), unit_of(dtype), &offset) ||
        !read_sizes(p, shape, 1, t->shape) || !read_sizes(p, strides, unit_of(dtype), t->strides))
        return ferry_fail(err, FERRY_E_FORMAT, "its offset, shape or strides are damaged");
    t->view = ferry_view_of_shape(dtype, (int)rank, t->shape);
    t->view.strides = rank > 0 ? t->strides : NULL;
    t->view.offset = t->storage.part_offset + (uint64_t)offset;
    return FERRY_OK;
}

static ferry_status count_packed_elements(ferry_torch_tensor *t, ferry_error *err)
{
    const int last = t->view.rank - 1;
    if (last < 0 || (t->strides[last] != 1 && t->shape[last] > 1) || t->shape[last] > INT64_MAX / 2)
        return ferry_fail(err, FERRY_E_UNSUPPORTED,
                          "it is of 4-bit pairs, which are read only as contiguous rows");
    t->shape[last] *= 2;
    t->strides[last] = 0;
    return FERRY_OK;
}

/* The flags say that the values are the conjugates or the negatives of those that are stored. */
static ferry_status check_flags(const ferry_pickle *p, ferry_pickled_id flags, ferry_error *err)
{
    if (p->values[flags].count == 0)
        return FERRY_OK;
    return ferry_fail(err, FERRY_E_UNSUPPORTED,
                      "it is a conjugated or negated view, which cannot be read: save it after "
                      "resolve_conj() and resolve_neg()");
}

ferry_status ferry_torch_read_tensor(const ferry_pickle *pickle, ferry_pickled_id id,
                                     ferry_torch_tensor *tensor, ferry_error *err)
{
    const ferry_pickle *p = pickle;
    ferry_torch_storage *storage = &tensor->storage;
    const rebuild call = unwrap(p, id);
    if (call.function == NULL) {
        FERRY_TRY(read_elements(p, id, storage, err));
        tensor->shape[0] = (int64_t)storage->part_bytes / unit_of(storage->dtype);
        tensor->view = ferry_view_of_shape(storage->dtype, 1, tensor->shape);
        tensor->view.offset = storage->part_offset;
        return FERRY_OK;
    }
    const bool has_dtype = is_named(call.function, "tensor_v3");
    if (!has_dtype && !is_named(call.function, "tensor_v2") && !is_named(call.function, "tensor"))
        return ferry_fail(err, FERRY_E_UNSUPPORTED,
                          "it is made by " REBUILD "%s, and only plain, dense tensors can be read",
                          ferry_shorten(call.function).text);

    /* After the geometry come requires_grad, the hooks, perhaps the dtype, and the flags. */
    FERRY_TRY(read_elements(p, ferry_pickle_item(p, call.arguments, 0), storage, err));
    ferry_dtype dtype = storage->dtype;
    if (has_dtype)
        FERRY_TRY(read_dtype(p, ferry_pickle_item(p, call.arguments, 6), &dtype, err));
    FERRY_TRY(check_flags(p, ferry_pickle_item(p, call.arguments, has_dtype ? 7 : 6), err));
    FERRY_TRY(read_geometry(p, call.arguments, dtype, tensor, err));
    return dtype == FERRY_F4_E2M1 ? count_packed_elements(tensor, err) : FERRY_OK;
}
