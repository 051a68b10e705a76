/*
 * Choosing a column's range. The host's loops and the CUDA kernels share this.
 *
 * A few thousand values are gathered into a `partial`, in their own type and by short sums. If that
 * overflows, they are gathered again, shrunk by a power of two. It then becomes a tally: doubles
 * that are scaled down so far that adding those of a whole column cannot overflow either.
 */
#ifndef FERRY_KERNELS_QUANTIZER_RANGE_H
#define FERRY_KERNELS_QUANTIZER_RANGE_H

#include "kernels/quantizer/coder.h"

#define TALLY_WEIGHT 0x1p-64
/* Narrower than this, the number of steps over the width could overflow. */
#define LEAST_WIDTH 0x1p-100

typedef struct partial {
    real low;
    real high;
    real count; /* of the low side. For the extremes, NaN unless all is finite */
} partial;

FERRY_INLINE partial partial_of_none(ferry_statistic statistic)
{
    const real far = statistic == FERRY_EXTREMES ? REAL_MAX : 0;
    const partial none = {far, 0 - far, 0};
    return none;
}

FERRY_INLINE partial partial_join(ferry_statistic statistic, partial a, partial b)
{
    if (statistic == FERRY_EXTREMES) {
        a.low = b.low < a.low ? b.low : a.low;
        a.high = b.high > a.high ? b.high : a.high;
    } else {
        a.low += b.low;
    }
    if (statistic == FERRY_SIDES)
        a.high += b.high;
    if (statistic == FERRY_SIDES || statistic == FERRY_EXTREMES)
        a.count += b.count;
    return a;
}

/* `shrink` is 1 or REAL_SHRINK. */
FERRY_INLINE partial partial_add(ferry_statistic statistic, partial so_far, real value, real mean,
                                 real shrink)
{
    const real shrunk = value * shrink;
    partial one = {shrunk, 0, 0};
    if (statistic == FERRY_SQUARES) {
        one.low = shrunk * shrunk;
    } else if (statistic == FERRY_SIDES) {
        one.low = value < 0 ? shrunk : 0;
        one.high = value < 0 ? 0 : shrunk;
        one.count = value < 0 ? 1 : 0;
    } else if (statistic == FERRY_DEVIATIONS) {
        one.low = real_abs(shrunk - mean * shrink);
    } else if (statistic == FERRY_EXTREMES) {
        one.low = one.high = value;
        one.count = value * 0;
    }
    return partial_join(statistic, so_far, one);
}

FERRY_INLINE bool may_have_overflowed(partial p)
{
    return !(real_abs(p.low) <= REAL_MAX && real_abs(p.high) <= REAL_MAX);
}

/* A sum of shrunk squares is not scaled back, but kept apart in `high`. */
FERRY_INLINE ferry_tally tally_of(ferry_statistic statistic, partial p, bool is_shrunk)
{
    const double weight = statistic == FERRY_EXTREMES ? 1
                          : is_shrunk                 ? TALLY_WEIGHT / REAL_SHRINK
                                                      : TALLY_WEIGHT;
    const ferry_tally weighed = {p.low * weight, p.high * weight, p.count};
    const ferry_tally shrunk_squares = {0, p.low, 0};
    return statistic == FERRY_SQUARES && is_shrunk ? shrunk_squares : weighed;
}

FERRY_INLINE double root_mean_square(ferry_tally t, double rows)
{
    if (t.high == 0)
        return sqrt(t.low / rows / TALLY_WEIGHT);
    return sqrt((t.high + t.low * (REAL_SHRINK / TALLY_WEIGHT) * REAL_SHRINK) / rows) / REAL_SHRINK;
}

FERRY_INLINE real within(double value, double limit)
{
    return (real)(value < -limit ? -limit : value > limit ? limit : value);
}

typedef struct range {
    real lower;
    real upper;
} range;

/* Whether the width and every level are finite. The top level is half a step past `upper`. */
FERRY_INLINE bool levels_are_finite(double lower, double upper, int bits)
{
    const double step = (upper - lower) / (double)top_code(bits);
    return upper - lower + step <= REAL_MAX && upper + step <= REAL_MAX;
}

/*
 * Chooses the range from the tally of all `row_count` rows. For FERRY_SUM, both ends are the mean.
 * The ends stay near enough to zero that the width and every decoded value are finite.
 */
FERRY_INLINE range range_of(ferry_statistic statistic, int bits, ferry_tally t, int64_t row_count,
                            real mean)
{
    const double rows = (double)row_count;
    double lower = t.low;
    double upper = t.high;
    if (!(fabs(t.low) <= DBL_MAX && fabs(t.high) <= DBL_MAX && t.count >= 0)) {
        lower = upper = (double)NAN;
    } else if (statistic == FERRY_SQUARES) {
        upper = 4 * root_mean_square(t, rows);
        lower = 0 - upper;
    } else if (statistic == FERRY_SUM) {
        lower = upper = t.low / rows / TALLY_WEIGHT;
    } else if (statistic == FERRY_SIDES) {
        const double below = t.low / (t.count > 0 ? t.count : 1);
        const double above = t.high / (t.count < rows ? rows - t.count : 1);
        const double centre = 0.5 * (below + above);
        lower = (centre - 2 * (above - centre)) / TALLY_WEIGHT;
        upper = (centre + 2 * (above - centre)) / TALLY_WEIGHT;
    } else if (statistic == FERRY_DEVIATIONS) {
        lower = (mean * TALLY_WEIGHT - 2 * (t.low / rows)) / TALLY_WEIGHT;
        upper = (mean * TALLY_WEIGHT + 2 * (t.low / rows)) / TALLY_WEIGHT;
    } else if (upper > lower && upper - lower < LEAST_WIDTH) {
        upper = lower + LEAST_WIDTH;
    }
    double limit = REAL_MAX * (statistic == FERRY_SUM ? 1 : bits == 1 ? 0.5 : 0.375);
    if (statistic == FERRY_EXTREMES && bits > 1 && (lower < -limit || upper > limit) &&
        levels_are_finite(lower, upper, bits))
        limit = REAL_MAX;
    const range chosen = {within(lower, limit), within(upper, limit)};
    return chosen;
}

#endif
