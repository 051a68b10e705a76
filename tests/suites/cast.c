/* Casts, against the model: every 8- and 16-bit value, and wider ones at their edges. */
#include <fenv.h>
#include <math.h>

#include "base/isa.h"
#include "support/sample.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

typedef struct values {
    ferry_dtype dtype;
    size_t count;
    uint64_t bits[1 << 17];
} values;

static void add_with_neighbours(values *v, uint64_t bits)
{
    for (uint64_t near = bits - 2; near != bits + 3; near++)
        v->bits[v->count++] = near & (UINT64_MAX >> (64 - ferry_dtype_bits(v->dtype)));
}

static void add_both_signs(values *v, long double value)
{
    add_with_neighbours(v, model_encode(v->dtype, value));
    add_with_neighbours(v, model_encode(v->dtype, -value));
}

/* Around each power of two: the ties of every narrower float, where rounding twice goes wrong. */
static void add_edges(values *v)
{
    static const int mantissas[] = {1, 2, 3, 7, 10, 23, 52};
    const bool is_float = ferry_dtype_is_float(v->dtype);
    for (int exponent = is_float ? -152 : 0; exponent <= (is_float ? 129 : 64); exponent++) {
        add_both_signs(v, ldexpl(1, exponent));
        for (size_t i = 0; i < FERRY_COUNT_OF(mantissas); i++) {
            const long double half = ldexpl(1, -mantissas[i] - 1);
            const long double ties[] = {1 + half, 1 + 3 * half, 2 - half, 2 - 3 * half};
            for (size_t k = 0; k < FERRY_COUNT_OF(ties); k++)
                add_both_signs(v, ldexpl(ties[k], exponent));
        }
    }
    add_both_signs(v, 0);
    add_both_signs(v, INFINITY);
    add_both_signs(v, NAN);
    for (int i = 0; i < 2000; i++)
        add_with_neighbours(v, random_below(UINT64_MAX) >> random_below(2) * random_below(64));
}

static void list_values(values *v, ferry_dtype dtype)
{
    v->dtype = dtype;
    v->count = 0;
    if (ferry_dtype_bits(dtype) > 16)
        add_edges(v);
    for (; ferry_dtype_bits(dtype) <= 16 && v->count >> ferry_dtype_bits(dtype) == 0; v->count++)
        v->bits[v->count] = v->count;
}

/* Within the device, so that a GPU does the casting itself. */
static void cast_on_device(ferry_dtype to, const values *v, const ferry_affine *affine,
                           uint64_t *results)
{
    const size_t to_bytes = (size_t)ferry_dtype_bits(to) / 8;
    const size_t from_bytes = (size_t)ferry_dtype_bits(v->dtype) / 8;
    unsigned char *bytes = malloc(v->count * ferry_max(to_bytes, from_bytes));
    for (size_t i = 0; i < v->count; i++)
        memcpy(bytes + i * from_bytes, &v->bits[i], from_bytes);
    void *src = rig->alloc(v->count * from_bytes);
    void *dst = rig->alloc(v->count * to_bytes);
    rig->copy(src, bytes, v->count * from_bytes);

    const int64_t count = (int64_t)v->count;
    ferry_scaling scaling = {0};
    if (affine != NULL)
        scaling = (ferry_scaling){sizeof(scaling), .scale = &affine->scale, .scale_count = 1,
                                  .bias = &affine->bias, .bias_count = 1};
    const ferry_pair pair = {{.data = dst, .shape = &count, .rank = 1, .dtype = to},
                             {.data = src, .shape = &count, .rank = 1, .dtype = v->dtype},
                             .scaling = &scaling};
    OK(ferry_copy_many(&pair, 1, NULL, &error));
    rig->copy(bytes, dst, v->count * to_bytes);
    for (size_t i = 0; i < v->count; i++) {
        results[i] = 0;
        memcpy(&results[i], bytes + i * to_bytes, to_bytes);
    }
    rig->free(src);
    rig->free(dst);
    free(bytes);
}

static void check_cast(ferry_dtype to, const values *v, const ferry_affine *affine)
{
    static uint64_t expected[FERRY_COUNT_OF(v->bits)];
    static uint64_t results[FERRY_COUNT_OF(v->bits)];
    for (size_t i = 0; i < v->count; i++)
        expected[i] = model_cast(to, v->dtype, v->bits[i], affine);
    ferry_isa_set_limit(FERRY_ISA_COUNT);
    for (int isa = rig->is_gpu ? 0 : (int)ferry_isa_best(); isa >= 0; isa--) {
        ferry_isa_set_limit((ferry_isa)isa);
        cast_on_device(to, v, affine, results);
        for (size_t i = 0; i < v->count; i++) {
            if (results[i] != expected[i])
                fail_msg("%s %#llx gave %s %#llx, not %#llx (%s)", ferry_dtype_name(v->dtype),
                         (unsigned long long)v->bits[i], ferry_dtype_name(to),
                         (unsigned long long)results[i], (unsigned long long)expected[i],
                         ferry_isa_name((ferry_isa)isa));
        }
    }
}

static values listed;

TEST(every_pair_of_dtypes)
{
    skip_unless(!UNDER_TSAN); /* it is slow there, and has no threads of its own to check */
    for (int from = 0; from < CASTING_DTYPES; from++) {
        list_values(&listed, casting_dtypes[from]);
        for (int to = 0; to < CASTING_DTYPES; to++)
            check_cast(casting_dtypes[to], &listed, NULL);
    }
}

TEST(every_pair_of_dtypes_with_scaling)
{
    const ferry_affine affines[] = {
        {1 / 255.0 / 0.229, -0.485 / 0.229}, {0, -0.0}, {-1e30, INFINITY}};
    for (int from = 0; from < CASTING_DTYPES; from++) {
        list_values(&listed, casting_dtypes[from]);
        const size_t all = listed.count;
        listed.count = ferry_min(all, 2000);
        for (size_t i = 0; all > listed.count && i < listed.count; i++)
            listed.bits[i] = listed.bits[i + random_below(all - i)];
        for (size_t i = 0; i < CASTING_DTYPES * FERRY_COUNT_OF(affines); i++)
            check_cast(casting_dtypes[i % CASTING_DTYPES], &listed, &affines[i / CASTING_DTYPES]);
    }
}

/* These also check the model. */
TEST(the_documented_examples)
{
    static const struct {
        ferry_dtype from;
        uint64_t bits;
        ferry_dtype to;
        uint64_t result;
    } cases[] = {
        {FERRY_F32, 0x3f808000, FERRY_BF16, 0x3f80},         /* a tie goes to even */
        {FERRY_F64, 0x3ff0100000000001, FERRY_BF16, 0x3f81}, /* a tie once it is a float */
        {FERRY_I32, 0x01010001, FERRY_BF16, 0x4b81},         /* likewise */
        {FERRY_F32, 0x477ff000, FERRY_F16, 0x7c00},          /* 65520 */
        {FERRY_F32, 0x33000001, FERRY_F16, 0x0001},
        {FERRY_F32, 0x80000000, FERRY_F8_E5M2, 0x80},
        {FERRY_F32, 0x43e80000, FERRY_F8_E4M3FN, 0x7e}, /* 464 gives 448 */
        {FERRY_F32, 0x43e80001, FERRY_F8_E4M3FN, 0x7f},
        {FERRY_F32, 0xff800000, FERRY_F8_E4M3FN, 0xff},
        {FERRY_F32, 0x47700000, FERRY_F8_E5M2, 0x7c}, /* 61440 */
        {FERRY_F32, 0x7f800001, FERRY_BF16, 0x7fc0},
        {FERRY_F32, 0x7fc00000, FERRY_I32, 0},
        {FERRY_F32, 0xbff33333, FERRY_I8, 0xff}, /* -1.9 */
        {FERRY_F32, 0x43960000, FERRY_U8, 255},  /* 300 */
        {FERRY_F64, 0x43e0000000000000, FERRY_I64, INT64_MAX},
        {FERRY_I32, 300, FERRY_U8, 44},
        {FERRY_I8, 0xff, FERRY_U16, 0xffff},
        {FERRY_I32, 256, FERRY_BOOL, 1},
        {FERRY_F16, 0x8000, FERRY_BOOL, 0},
        {FERRY_BOOL, 7, FERRY_F16, 0x3c00},
    };
    for (size_t i = 0; i < FERRY_COUNT_OF(cases); i++) {
        assert_int_equal(model_cast(cases[i].to, cases[i].from, cases[i].bits, NULL),
                         cases[i].result);
        listed.dtype = cases[i].from;
        listed.count = 1;
        listed.bits[0] = cases[i].bits;
        check_cast(cases[i].to, &listed, NULL);
    }
}

TEST(the_callers_rounding_mode_is_ignored_and_kept)
{
    const dimensions shape = {1, {300000}};
    sample *dst = sample_create(FERRY_PLACE_PAGEABLE, FERRY_F32, &shape, NULL);
    sample *src = sample_create(FERRY_PLACE_PAGEABLE, FERRY_F64, &shape, NULL);
    const ferry_pair pair = sample_pair(dst, src, NULL);
    fenv_t before;
    fegetenv(&before);
    fesetround(FE_UPWARD);
#if defined(__x86_64__)
    _MM_SET_FLUSH_ZERO_MODE(_MM_FLUSH_ZERO_ON);
#elif defined(__aarch64__)
    __asm__ volatile("mrs x9, fpcr; orr x9, x9, 1 << 24; msr fpcr, x9" ::: "x9"); /* flush to 0 */
#endif
    const ferry_status status = ferry_copy_many(&pair, 1, NULL, &error);
    const int mode = fegetround();
    fesetenv(&before);
    OK(status);
    assert_int_equal(mode, FE_UPWARD);
    sample_destroy(dst);
    sample_destroy(src);
}

TEST(dtypes_by_name)
{
    for (ferry_dtype dtype = 0, found = 0; ferry_dtype_name(dtype) != NULL; dtype++) {
        OK(ferry_dtype_get(ferry_dtype_name(dtype), &found, &error));
        assert_int_equal(found, dtype);
    }
    ferry_dtype found = FERRY_U8;
    OK(ferry_dtype_get("bf16", &found, &error));
    assert_int_equal(found, FERRY_BF16);
    FAILS(ferry_dtype_get("float17", &found, &error), FERRY_E_INVALID,
          "\"float17\" is not a dtype");
}

SUITE(cast, CASE(every_pair_of_dtypes), CASE(every_pair_of_dtypes_with_scaling),
      CASE(the_documented_examples), CASE(the_callers_rounding_mode_is_ignored_and_kept),
      CASE(dtypes_by_name))
