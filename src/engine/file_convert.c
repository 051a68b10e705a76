#include "engine/file_convert.h"

#include "base/alloc.h"
#include "base/numbers.h"
#include "base/pages.h"

enum {
    /* Under the size for which malloc() maps fresh pages. */
    CACHED_BUFFER_BYTES = 96 << 10,
    REMOTE_WRITE_BUFFER_BYTES = 4 << 20,
    /* Copying this many bytes is quicker than a system call. */
    FREE_CACHED_GAP = 256,
    WASTE_DIVISOR = 8,
    READS_WORTH_A_DUPLICATE = 32,
};

bool ferry_gap_is_worth_reading(const ferry_file *file, bool is_cold, uint64_t gap_bytes,
                                uint64_t useful_bytes)
{
    return gap_bytes < (is_cold ? file->source->cold_gap_bytes : FREE_CACHED_GAP) ||
           gap_bytes <= useful_bytes / WASTE_DIVISOR;
}

static int64_t buffer_bytes(const ferry_converter *c)
{
    return c->is_cold ? (int64_t)c->from->source->cold_read_bytes : CACHED_BUFFER_BYTES;
}

/* Each filling of the buffer is read apart from the next, which from a remote file is a request. */
static size_t write_buffer_bytes(const ferry_converter *c)
{
    return c->from != NULL && ferry_file_is_remote(c->from) ? REMOTE_WRITE_BUFFER_BYTES
                                                            : CACHED_BUFFER_BYTES;
}

/* malloc() would keep a remote read's large buffer in each of its many arenas. */
static ferry_status allocate_buffers(ferry_converter *c, size_t bytes, ferry_error *err)
{
    if (c->from == NULL || !ferry_file_is_remote(c->from))
        return (c->buffers = ferry_malloc(1, bytes, err)) != NULL ? FERRY_OK : FERRY_E_NOMEM;
    void *memory = NULL;
    FERRY_TRY(ferry_pages_map(bytes, -1, &memory, err));
    c->buffers = memory;
    c->mapped_bytes = bytes;
    return FERRY_OK;
}

/* One allocation holds the read buffer, with room to align a direct read, and the write buffer. */
static ferry_status find_buffer(ferry_converter *c, ferry_role role, char **buffer,
                                ferry_error *err)
{
    const size_t for_reading =
        c->from != NULL ? (size_t)buffer_bytes(c) + 3 * FERRY_DIRECT_ALIGNMENT : 0;
    if (c->buffers == NULL)
        FERRY_TRY(allocate_buffers(
            c, for_reading + (c->to.file != NULL ? write_buffer_bytes(c) : 0), err));
    *buffer = c->buffers +
              (role == FERRY_DST ? for_reading : -(uintptr_t)c->buffers % FERRY_DIRECT_ALIGNMENT);
    return FERRY_OK;
}

/* How many elements one read should cover. The box's axes must be in the source's order. */
static int64_t count_per_read(const ferry_converter *c, const ferry_box *box)
{
    const int64_t per_byte = box->ends[FERRY_SRC].packed_bits != 0 ? 8 : 1;
    const int64_t room = (buffer_bytes(c) - 1) * per_byte;
    int64_t span = ferry_end_step(&box->ends[FERRY_SRC]);
    int64_t elements = 1;
    for (const ferry_axis *axis = box->axes; axis < box->axes + box->rank; axis++) {
        const int64_t stride = axis->strides[FERRY_SRC];
        if (stride > span &&
            !ferry_gap_is_worth_reading(c->from, c->is_cold, (uint64_t)((stride - span) / per_byte),
                                        (uint64_t)(span / per_byte)))
            break;
        if (stride > 0 && (room - span) / stride + 1 < axis->size)
            return elements * ((room - span) / stride + 1);
        elements *= axis->size;
        span += stride * (axis->size - 1);
    }
    return elements;
}

static ferry_status read_range(const ferry_file *from, uint64_t begin, uint64_t end, void *memory,
                               ferry_error *err)
{
    const ferry_file_range range = {.offset = begin, .memory = memory, .bytes = end - begin};
    return ferry_file_fetch(from, &range, 1, err);
}

static ferry_status fill_buffer(ferry_converter *c, const ferry_file *from, uint64_t begin,
                                uint64_t end, ferry_error *err)
{
    char *buffer = NULL;
    c->held_begin = c->held_end = 0;
    FERRY_TRY(find_buffer(c, FERRY_SRC, &buffer, err));
    buffer += begin % FERRY_DIRECT_ALIGNMENT;
    FERRY_TRY(c->reads_direct ? from->source->read_direct(from, begin, buffer, end - begin, err)
                              : read_range(from, begin, end, buffer, err));
    c->held_begin = begin;
    c->held_end = end;
    return FERRY_OK;
}

ferry_status ferry_converter_hold(ferry_converter *converter, uint64_t begin, uint64_t end,
                                  ferry_error *err)
{
    return fill_buffer(converter, converter->from, begin, end, err);
}

static bool needs_no_buffer(const ferry_converter *c, const ferry_box *box)
{
    return !c->reads_direct && ferry_box_is_raw(box) && ferry_box_is_dense(box, FERRY_SRC) &&
           ferry_box_is_dense(box, FERRY_DST);
}

static ferry_status read_part(ferry_converter *c, const ferry_file *from, ferry_store store,
                              ferry_box *part, ferry_error *err)
{
    uint64_t begin = 0;
    uint64_t end = 0;
    ferry_box_extent(part, FERRY_SRC, &begin, &end);
    if (begin < c->held_begin || end > c->held_end) {
        if (c->is_cold && !c->reads_direct)
            ferry_file_fill_cache(from, begin, end - begin);
        if (needs_no_buffer(c, part))
            return read_range(from, begin, end, ferry_pointer(ferry_box_address(part, FERRY_DST)),
                              err);
        FERRY_TRY(fill_buffer(c, from, begin, end, err));
    }
    char *buffer = NULL;
    FERRY_TRY(find_buffer(c, FERRY_SRC, &buffer, err));
    part->ends[FERRY_SRC].base +=
        (uintptr_t)buffer + c->held_begin % FERRY_DIRECT_ALIGNMENT - c->held_begin;
    ferry_host_convert(c->isa, store, part);
    return FERRY_OK;
}

/* Converts a box whose destination is memory. */
static ferry_status read_box(ferry_converter *c, ferry_store store, const ferry_box *box,
                             ferry_error *err)
{
    if (c->from == NULL) {
        ferry_host_convert(c->isa, store, box);
        return FERRY_OK;
    }
    ferry_box whole;
    ferry_box_copy(&whole, box);
    ferry_box_order(&whole, FERRY_SRC);
    const int64_t elements = ferry_box_elements(&whole);
    const int64_t most = needs_no_buffer(c, &whole) ? elements : count_per_read(c, &whole);
    const bool is_short_reads = !c->is_cold && elements / most >= READS_WORTH_A_DUPLICATE;
    const ferry_source *source = c->from->source;
    ferry_file *own =
        is_short_reads && source->duplicate != NULL ? source->duplicate(c->from) : NULL;
    ferry_status status = FERRY_OK;
    for (int64_t done = 0; done < elements && status == FERRY_OK;) {
        ferry_box part;
        done += ferry_box_take(&whole, done, ferry_least(most, elements - done), &part);
        status = read_part(c, own != NULL ? own : c->from, store, &part, err);
    }
    ferry_file_close(own);
    return status;
}

static ferry_status write_box(ferry_converter *c, const ferry_box *box, ferry_error *err)
{
    ferry_box whole;
    ferry_box_copy(&whole, box);
    ferry_box_order(&whole, FERRY_DST);
    char *buffer = NULL;
    FERRY_TRY(find_buffer(c, FERRY_DST, &buffer, err));
    const int64_t unit = ferry_end_bytes(&whole.ends[FERRY_DST]);
    const int64_t elements = ferry_box_elements(&whole);
    const int64_t most =
        ferry_least(ferry_box_stretch(&whole, FERRY_DST), (int64_t)write_buffer_bytes(c) / unit);
    for (int64_t done = 0, count = 0; done < elements; done += count) {
        ferry_box part;
        count = ferry_box_take(&whole, done, ferry_least(most, elements - done), &part);
        const uint64_t offset = ferry_box_address(&part, FERRY_DST);
        ferry_box_redirect(&part, FERRY_DST, (uintptr_t)buffer, true);
        FERRY_TRY(read_box(c, FERRY_STORE_CACHED, &part, err));
        FERRY_TRY(ferry_writer_put(&c->to, offset, buffer, (size_t)(count * unit), err));
    }
    return FERRY_OK;
}

ferry_status ferry_converter_run(ferry_converter *converter, const ferry_box *box, ferry_error *err)
{
    return converter->to.file != NULL ? write_box(converter, box, err)
                                      : read_box(converter, converter->store, box, err);
}

ferry_status ferry_converter_read(ferry_converter *converter, const ferry_box *box,
                                  ferry_error *err)
{
    return read_box(converter, FERRY_STORE_CACHED, box, err);
}

ferry_status ferry_converter_finish(ferry_converter *converter, ferry_status status,
                                    ferry_error *err)
{
    if (converter->mapped_bytes > 0)
        ferry_pages_unmap(converter->buffers, converter->mapped_bytes);
    else
        ferry_free(converter->buffers);
    return ferry_writer_finish(&converter->to, status, err);
}
