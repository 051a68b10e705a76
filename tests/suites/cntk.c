/* The quantizer against outputs of CNTK's own, which FERRY_CNTK_VECTORS names the folder of. */
#include <glob.h>
#include <math.h>

#include "support/gradient.h"

static const char *metadata(const ferry_checkpoint *file, const char *wanted)
{
    const char *key = NULL;
    const char *value = "";
    for (size_t i = 0; ferry_checkpoint_metadata(file, i, &key, &value); i++) {
        if (strcmp(key, wanted) == 0)
            return value;
    }
    fail_msg("the file has no %s", wanted);
    return value;
}

/* Into the model. A negative step is for a tensor that has none. */
static void read_step(const ferry_checkpoint *file, const char *name, int step, numbers *into)
{
    const ferry_entry *entry = ferry_checkpoint_find(file, name);
    assert_non_null(entry);
    ferry_view src = entry->view;
    ferry_view dst = into->view;
    dst.data = into->b.model;
    if (step >= 0) {
        src.offset += (uint64_t)step * (entry->bytes / (uint64_t)src.shape[0]);
        src.shape++;
        src.rank--;
    }
    OK(ferry_copy(&dst, &src, NULL, &error));
}

/* How far the value is from where CNTK's code for it would change to `code`. */
static double distance_to_code(const gradient *cntk, int64_t index, double value, uint64_t code)
{
    const double lower = gradient_range(cntk, index / cntk->kind.rows, false);
    const double upper = gradient_range(cntk, index / cntk->kind.rows, true);
    const uint64_t theirs = gradient_code(cntk, index);
    const uint64_t higher = ferry_max(code, theirs);
    const double steps = cntk->kind.bits == 1 ? 2 : ldexp(1, cntk->kind.bits) - 1;
    assert_int_equal(higher - ferry_min(code, theirs), 1);
    return fabs(lower + (upper - lower) / steps * (double)higher - value);
}

static void compare_encoding(const gradient *ours, const gradient *cntk)
{
    const double precision = ours->kind.dtype == FERRY_F64 ? 1e-14 : 4e-6;
    for (int64_t i = 0; i < ours->kind.count; i++) {
        const int64_t column = i / ours->kind.rows;
        const double ends[] = {gradient_range(cntk, column, 0), gradient_range(cntk, column, 1)};
        const double allowed = precision * fmax(fabs(ends[0]), fabs(ends[1]));
        for (int end = 0; end < 2; end++)
            assert_true(fabs(gradient_range(ours, column, end) - ends[end]) <= allowed);
        const uint64_t code = gradient_code(ours, i);
        const double value = number_at(&ours->values, i) + number_at(&ours->residual, i);
        if (code == gradient_code(cntk, i))
            assert_true(fabs(number_at(&ours->new_residual, i) - number_at(&cntk->residual, i)) <=
                        allowed);
        else
            assert_true(distance_to_code(cntk, i, value, code) <= allowed);
    }
}

static void check_case(const ferry_checkpoint *file, ferry_place packed_in)
{
    const ferry_view *inputs = &ferry_checkpoint_find(file, "input")->view;
    const bool uses_zero = strchr("1tT", metadata(file, "zero_threshold")[0]) != NULL;
    gradient_kind kind = {inputs->dtype,
                          (int)strtol(metadata(file, "bits"), NULL, 10),
                          uses_zero ? FERRY_RANGE_RMS : FERRY_RANGE_RMS_MEAN_THRESHOLD,
                          inputs->shape[2],
                          inputs->shape[1] * inputs->shape[2],
                          .packed_in = packed_in};
    gradient *cntk = gradient_create(kind);
    gradient *sum = gradient_create(kind);
    kind.residual = RESIDUAL_APART;
    gradient *ours = gradient_create(kind);
    for (int64_t i = 0; i < kind.count; i++)
        set_number(&ours->residual, i, 0);

    for (int step = 0; step < inputs->shape[0]; step++) {
        read_step(file, "input", step, &ours->values);
        publish(&ours->values);
        publish(&ours->residual);
        gradient_quantize(ours);
        read_step(file, "packed", step, &cntk->packed);
        read_step(file, "residual", step, &cntk->residual);
        compare_encoding(ours, cntk);
        read_step(file, "residual", step, &ours->residual);

        publish(&cntk->packed);
        OK(ferry_unquantize(&cntk->matrix, 1, &cntk->options, &error));
        read_step(file, "unquantized", step, &cntk->values);
        buffer_check(&cntk->values.b);
        read_step(file, "packed", step, &sum->packed);
        publish(&sum->packed);
        gradient_unquantize(sum, step > 0, 1);
    }
    read_step(file, "accumulated", -1, &sum->values);
    publish(&ours->residual);
    publish(&cntk->residual);
    gradient_destroy(ours);
    gradient_destroy(sum);
    gradient_destroy(cntk);
}

TEST(decoding_is_exact_and_encoding_is_within_rounding)
{
    const char *folder = getenv("FERRY_CNTK_VECTORS"); // NOLINT(concurrency-mt-unsafe)
    skip_unless(folder != NULL);
    char pattern[4096];
    glob_t found;
    snprintf(pattern, sizeof(pattern), "%s/*.safetensors", folder);
    assert_int_equal(glob(pattern, 0, NULL, &found), 0); // NOLINT(concurrency-mt-unsafe)
    for (size_t i = 0; i < found.gl_pathc; i++) {
        ferry_checkpoint *file = NULL;
        OK(ferry_checkpoint_open(found.gl_pathv[i], NULL, &file, &error));
        check_case(file, FERRY_PLACE_DEVICE);
        check_case(file, FERRY_PLACE_PAGEABLE);
        ferry_checkpoint_close(file);
    }
    print_message("%zu cases\n", found.gl_pathc);
    globfree(&found);
}

SUITE(cntk, CASE(decoding_is_exact_and_encoding_is_within_rounding))
