#include "kernels/decode.h"

#include <fenv.h>

#include "base/numbers.h"
#include "kernels/convert.h"
#include "kernels/decoder/host.h"

enum {
    SMALL_TILE_ELEMENTS = 4096,
    BAND_COLUMNS = 128, /* enough to fill the vectors of the loops */
};

static void fill_tile(const ferry_decoder *decoder, const ferry_decoding *d)
{
    ferry_decode_loop *decode = ferry_decode_loop_for(decoder->isa);
    const ferry_scheme *scheme = &d->scheme;
    const int64_t row_blocks = d->blocks.axes->size;
    float *values = decoder->tile;
    ferry_cursor at;
    ferry_cursor_begin(&at, &d->blocks);
    do {
        const int64_t first = at.offsets[FERRY_SRC];
        decode(scheme, ferry_pointer(d->codes + (uint64_t)(first * scheme->code_bytes)),
               ferry_pointer(d->scales + (uint64_t)(first * scheme->scale_bytes)),
               (size_t)row_blocks, values);
        values += row_blocks * scheme->elements;
    } while (ferry_cursor_next(&at, &d->blocks, 1));
}

static ferry_status decode_band(const ferry_decoder *decoder, const ferry_decoding *d,
                                const ferry_box *band, ferry_error *err)
{
    const int64_t total = ferry_box_elements(band);
    const int64_t most = decoder->tile_elements / d->scheme.elements;
    ferry_decoding tile;
    ferry_decoding_copy(&tile, d);
    for (int64_t done = 0; done < total;) {
        done += ferry_box_take(band, done, ferry_least(most, total - done), &tile.blocks);
        fill_tile(decoder, &tile);
        ferry_box values;
        ferry_decoding_values(&tile, (uintptr_t)decoder->tile, &values);
        FERRY_TRY(decoder->store(decoder->context, &values, err));
    }
    return FERRY_OK;
}

/* For a transposed destination the blocks go in narrow bands, so that each tile has many rows. */
static ferry_status decode_bands(const ferry_decoder *decoder, const ferry_decoding *d,
                                 ferry_error *err)
{
    const int64_t row_blocks = d->blocks.axes->size;
    const int64_t width = ferry_decoding_densest_axis(d) == 0
                              ? row_blocks
                              : ferry_divide_up(BAND_COLUMNS, d->scheme.elements);
    for (int64_t start = 0; start < row_blocks; start += width) {
        ferry_box band;
        ferry_box_copy(&band, &d->blocks);
        ferry_box_narrow(&band, 0, start, ferry_least(width, row_blocks - start));
        FERRY_TRY(decode_band(decoder, d, &band, err));
    }
    return FERRY_OK;
}

ferry_status ferry_host_decode(const ferry_decoder *decoder, const ferry_decoding *d,
                               ferry_error *err)
{
    /* The thread may be the caller's, and set to flush subnormals, round otherwise, or trap. */
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    const ferry_status status = decode_bands(decoder, d, err);
    fesetenv(&callers);
    return status;
}

static ferry_status store_in_memory(void *isa, const ferry_box *values, ferry_error *err)
{
    (void)err;
    ferry_host_convert(*(const ferry_isa *)isa, FERRY_STORE_CACHED, values);
    return FERRY_OK;
}

void ferry_host_decode_to_memory(ferry_isa isa, const ferry_decoding *d)
{
    _Alignas(FERRY_CACHE_LINE) float tile[SMALL_TILE_ELEMENTS];
    const ferry_decoder decoder = {.isa = isa,
                                   .tile = tile,
                                   .tile_elements = SMALL_TILE_ELEMENTS,
                                   .store = store_in_memory,
                                   .context = &isa};
    (void)ferry_host_decode(&decoder, d, NULL);
}
