/* Converting a box that has a file at one end or both, through a buffer that stays in the cache. */
#ifndef FERRY_ENGINE_FILE_CONVERT_H
#define FERRY_ENGINE_FILE_CONVERT_H

#include "io/direct_writer.h"
#include "kernels/convert.h"

typedef struct ferry_converter {
    ferry_isa isa;
    ferry_store store;
    ferry_writer to;  /* its file is NULL if the destination is memory */
    ferry_file *from; /* NULL if the source is memory */
    bool reads_direct;
    bool is_cold;
    char *buffers;       /* allocated when first needed */
    size_t mapped_bytes; /* of `buffers`; 0 if they are on the heap */
    uint64_t held_begin; /* the range of `from` that is in the read buffer */
    uint64_t held_end;
} ferry_converter;

/* With no files, this is ferry_host_convert(). */
ferry_status ferry_converter_run(ferry_converter *converter, const ferry_box *box,
                                 ferry_error *err);

/* The same for a box whose destination is a buffer or a slot, even if the converter writes a file.
 */
ferry_status ferry_converter_read(ferry_converter *converter, const ferry_box *box,
                                  ferry_error *err);

/*
 * Reads a range of a cold source in one request, for the boxes that follow. It has at most the
 * source's `cold_read_bytes`.
 */
ferry_status ferry_converter_hold(ferry_converter *converter, uint64_t begin, uint64_t end,
                                  ferry_error *err);

/* Completes the converter's writes if `status` is OK, and frees its buffers. */
ferry_status ferry_converter_finish(ferry_converter *converter, ferry_status status,
                                    ferry_error *err);

/* Whether to read a file through a gap, rather than stop after `useful_bytes` and read again. */
bool ferry_gap_is_worth_reading(const ferry_file *file, bool is_cold, uint64_t gap_bytes,
                                uint64_t useful_bytes);

#endif
