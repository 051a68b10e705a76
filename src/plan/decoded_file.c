#include "plan/decoded_file.h"

#include "base/alloc.h"
#include "base/numbers.h"
#include "kernels/decode.h"

/* Strided views reach no further than this; see tensor/view.c. */
#define LARGEST_SIZE (UINT64_C(1) << 57)

enum {
    VALUE_BYTES = sizeof(float),
    MOST_VALUES_AT_ONCE = 2 << 20,
    /* A cold gap of this many bytes of values is a few pages of blocks. */
    COLD_GAP_BYTES = 64 << 10,
};

typedef struct decoded_file {
    ferry_file file;
    ferry_source source;     /* its own, since it is remote if any of its codes are */
    ferry_encoded **tensors; /* by offset */
    size_t count;
    size_t capacity;
    char name[];
} decoded_file;

static void destroy(ferry_file *file)
{
    decoded_file *f = (decoded_file *)file;
    for (size_t i = 0; i < f->count; i++) {
        ferry_file_close(f->tensors[i]->codes.file);
        ferry_file_close(f->tensors[i]->scales.file);
        ferry_file_close(f->tensors[i]->global.file);
        ferry_free(f->tensors[i]);
    }
    ferry_free(f->tensors);
    ferry_free(f);
}

ferry_encoded *ferry_decoded_file_find(const ferry_file *file, uint64_t offset)
{
    const decoded_file *f = (const decoded_file *)file;
    size_t low = 0;
    for (size_t high = f->count; high - low > 1;) {
        const size_t middle = low + (high - low) / 2;
        *(f->tensors[middle]->offset <= offset ? &low : &high) = middle;
    }
    return f->tensors[low];
}

/* ---- Reading ---- */

/* The decoding of `count` consecutive values, from the tensor's value `first` on. */
static void describe(const ferry_encoded *t, int64_t first, int64_t count, char *values,
                     ferry_decoding *d)
{
    const int64_t elements = t->scheme.elements;
    const int64_t skipped = first % elements;
    *d = (ferry_decoding){
        .columns = count,
        .value_stride = VALUE_BYTES,
        .blocks = {.ends = {[FERRY_DST] = {.base = (uintptr_t)values, .dtype = FERRY_F32}},
                   .offsets = {-skipped * VALUE_BYTES, first / elements, -skipped},
                   .rank = 1,
                   .axes = {{.size = ferry_divide_up(skipped + count, elements),
                             .strides = {elements * VALUE_BYTES, 1, elements}}}}};
}

static ferry_status read_values(ferry_encoded *t, int64_t first, int64_t count, char *values,
                                ferry_error *err)
{
    ferry_decoding d;
    describe(t, first, count, values, &d);
    const size_t blocks = (size_t)d.blocks.axes->size;
    const size_t code_bytes = blocks * (size_t)t->scheme.code_bytes;
    char *codes = ferry_malloc(blocks, (size_t)ferry_scheme_bytes(&t->scheme), err);
    if (codes == NULL)
        return FERRY_E_NOMEM;
    ferry_status status =
        ferry_stored_read(t->codes, (uint64_t)(d.blocks.offsets[FERRY_SRC] * t->scheme.code_bytes),
                          codes, code_bytes, err);
    if (status == FERRY_OK)
        status = ferry_encoded_read_scales(t, &d.blocks, codes + code_bytes, err);
    if (status == FERRY_OK) {
        d.scheme = ferry_encoded_scheme(t);
        ferry_decoding_redirect(&d, (uintptr_t)codes, (uintptr_t)codes + code_bytes);
        ferry_host_decode_to_memory(ferry_isa_best(), &d);
    }
    ferry_free(codes);
    return status;
}

ferry_status ferry_decoded_file_read(const ferry_file *file, uint64_t offset, void *memory,
                                     size_t bytes, ferry_error *err)
{
    if (offset > file->size || bytes > file->size - offset)
        return ferry_fail(err, FERRY_E_IO, "a read passes the end of the values of %s", file->path);
    for (size_t done = 0, step = 0; done < bytes; done += step, offset += step) {
        ferry_encoded *t = ferry_decoded_file_find(file, offset);
        const int64_t first = (int64_t)(offset - t->offset) / VALUE_BYTES;
        const size_t inside = offset % VALUE_BYTES;
        step = ferry_min(bytes - done, ferry_encoded_end(t) - offset);
        if (inside == 0 && step >= VALUE_BYTES) {
            step = ferry_min(step / VALUE_BYTES, MOST_VALUES_AT_ONCE) * VALUE_BYTES;
            FERRY_TRY(
                read_values(t, first, (int64_t)step / VALUE_BYTES, (char *)memory + done, err));
        } else { /* the range starts or ends inside this value */
            char value[VALUE_BYTES];
            FERRY_TRY(read_values(t, first, 1, value, err));
            step = ferry_min(step, VALUE_BYTES - inside);
            memcpy((char *)memory + done, value + inside, step);
        }
    }
    return FERRY_OK;
}

/* A range is judged by its first tensor. */
static bool is_cached(const ferry_file *file, uint64_t offset, uint64_t bytes)
{
    const ferry_encoded *t = ferry_decoded_file_find(file, offset);
    const uint64_t block_bytes = (uint64_t)t->scheme.elements * VALUE_BYTES;
    const uint64_t last = ferry_min(offset + ferry_max(bytes, 1), ferry_encoded_end(t)) - 1;
    return !ferry_file_is_remote(file) &&
           !ferry_encoded_is_cold(t, (int64_t)((offset - t->offset) / block_bytes),
                                  (int64_t)((last - t->offset) / block_bytes));
}

/* ---- Making ---- */

ferry_status ferry_decoded_file_create(const char *name, ferry_file **file, ferry_error *err)
{
    const size_t name_bytes = strlen(name) + 1;
    decoded_file *made = ferry_calloc(1, sizeof(*made) + name_bytes, err);
    if (made == NULL)
        return FERRY_E_NOMEM;
    made->source = (ferry_source){.destroy = destroy,
                                  .is_derived = true,
                                  .read = ferry_decoded_file_read,
                                  .is_cached = is_cached,
                                  .cold_read_bytes = (uint64_t)MOST_VALUES_AT_ONCE * VALUE_BYTES,
                                  .cold_gap_bytes = COLD_GAP_BYTES};
    made->file = (ferry_file){.source = &made->source,
                              .references = 1,
                              .path = memcpy(made->name, name, name_bytes),
                              .identity = {(uintptr_t)made}};
    *file = &made->file;
    return FERRY_OK;
}

static ferry_status make_room(decoded_file *f, const ferry_encoded *tensor, ferry_error *err)
{
    const uint64_t block_bytes = (uint64_t)tensor->scheme.elements * VALUE_BYTES;
    if ((uint64_t)tensor->block_count > (LARGEST_SIZE - f->file.size) / block_bytes)
        return ferry_fail(err, FERRY_E_FORMAT, "%s: the size of its decoded tensors overflows",
                          f->name);
    if (f->count < f->capacity)
        return FERRY_OK;
    return ferry_grow(&f->tensors, &f->capacity, f->count + 1, sizeof(ferry_encoded *), err);
}

ferry_status ferry_decoded_file_add(ferry_file *file, ferry_encoded *tensor, ferry_error *err)
{
    decoded_file *f = (decoded_file *)file;
    const ferry_status status = make_room(f, tensor, err);
    if (status != FERRY_OK) {
        ferry_free(tensor);
        return status;
    }
    const ferry_file *codes = ferry_file_retain(tensor->codes.file);
    if (codes != NULL && ferry_file_is_remote(codes)) {
        f->source.depth = codes->source->depth;
        f->source.cold_gap_bytes = codes->source->cold_gap_bytes * VALUE_BYTES;
    }
    ferry_file_retain(tensor->scales.file);
    ferry_file_retain(tensor->global.file);
    tensor->offset = file->size;
    file->size = ferry_encoded_end(tensor);
    f->tensors[f->count++] = tensor;
    return FERRY_OK;
}
