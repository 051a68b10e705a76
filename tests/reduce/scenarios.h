/* What each rank does in a test of the all-reduce, whether it is a thread or one of MPI's. */
#ifndef TESTS_REDUCE_SCENARIOS_H
#define TESTS_REDUCE_SCENARIOS_H

#include <tensorferry/ferry.h>
#include <tensorferry/reduce.h>

typedef struct world world;
struct world {
    int rank;
    int ranks;
    ferry_device *device;
    ferry_status (*create)(const world *w, const ferry_view *tensors, size_t count,
                           const ferry_reducer_options *options, ferry_reducer **reducer,
                           ferry_error *err);
};

/* A failure ends the process. Files go to the working directory. */
void scenario_steps_equal_the_model(const world *w);
void scenario_residuals_are_saved_restored_and_reset(const world *w);
void scenario_a_nan_reaches_all_and_passes(const world *w);
void scenario_mistakes_reach_all(const world *w);
void scenario_the_default_range_loses_no_column(const world *w);
void scenario_default_blocks_suit_any_shape(const world *w);
void scenario_residuals_of_version_1_0_are_all_sent(const world *w);

#endif
