/* Reusable plans. */
#include "support/lanes.h"

enum {
    PAGES = 5,
    MOST_LAYERS = 24,
};

typedef struct cache {
    buffer dst;
    buffer src;
    size_t layers;
    int64_t page_bytes;
    ferry_copy_plan *plan;
} cache;

static size_t offset_of(const cache *c, size_t layer, size_t page)
{
    return (layer * PAGES + page) * (size_t)c->page_bytes;
}

static cache open_cache(ferry_place to, ferry_place from, size_t layers, int64_t page_bytes)
{
    const size_t bytes = layers * PAGES * (size_t)page_bytes;
    cache c = {buffer_create(to, bytes), buffer_create(from, bytes), layers, page_bytes, NULL};
    ferry_pair pairs[MOST_LAYERS];
    for (size_t i = 0; i < layers; i++)
        pairs[i] = (ferry_pair){buffer_view(&c.dst, offset_of(&c, i, 0), &page_bytes),
                                buffer_view(&c.src, offset_of(&c, i, 0), &page_bytes), NULL, NULL};
    const uint64_t last = offset_of(&c, 0, PAGES - 1);
    const ferry_copy_plan_options options = {sizeof(options), to != FERRY_PLACE_FILE ? last : 0,
                                             from != FERRY_PLACE_FILE ? last : 0};
    OK(ferry_copy_plan_create(pairs, layers, &options, &c.plan, &error));
    buffer_check(&c.dst);
    return c;
}

static void close_cache(cache *c)
{
    ferry_copy_plan_release(c->plan);
    buffer_destroy(&c->dst);
    buffer_destroy(&c->src);
}

/* Picks a source page for the destination page, and gives the offsets. */
static void pick_pages(cache *c, size_t to, uint64_t offsets[2])
{
    to = c->dst.file != NULL ? 0 : to;
    const size_t from = c->src.file != NULL ? 0 : random_below(PAGES);
    for (size_t i = 0; i < c->layers; i++)
        buffer_pair(&c->dst, offset_of(c, i, to), &c->src, offset_of(c, i, from), &c->page_bytes);
    offsets[0] = offset_of(c, 0, to);
    offsets[1] = offset_of(c, 0, from);
}

static void move_pages(cache *c, const lanes *l)
{
    uint64_t at[2];
    ferry_ticket *ticket = NULL;
    pick_pages(c, PAGES - 1, at);
    OK(ferry_copy_plan_run(c->plan, at[0], at[1], NULL, &error));
    buffer_check(&c->dst);
    pick_pages(c, 1, at);
    OK(ferry_copy_plan_run_async(c->plan, at[0], at[1], NULL, &ticket, &error));
    finish(ticket);
    buffer_check(&c->dst);

    ferry_lane *lane = c->dst.place == FERRY_PLACE_DEVICE ? l->up : l->down;
    if (c->dst.place != FERRY_PLACE_DEVICE && c->src.place != FERRY_PLACE_DEVICE)
        return;
    for (int i = 0; i < 6; i++) {
        pick_pages(c, random_below(PAGES), at);
        OK(ferry_lane_run(lane, c->plan, at[0], at[1], NULL, &error));
    }
    lane_wait(lane);
}

TEST(a_plan_moves_any_page_to_any_other_on_every_route)
{
    use_small_staging();
    const lanes l = lanes_create(device);
    for (int route = 0; route < PLACES * PLACES; route++) {
        for (int form = 0; form < 3; form++) {
            cache c = open_cache((ferry_place)(route / PLACES), (ferry_place)(route % PLACES),
                                 (size_t[]){1, 2, MOST_LAYERS}[form],
                                 (int64_t[]){999, 270001, 4099}[form]);
            move_pages(&c, &l);
            close_cache(&c);
        }
    }
    ferry_transferer_destroy(l.transferer);
}

TEST(a_plan_outlasts_a_change_of_staging)
{
    const lanes l = lanes_create(device);
    cache c = open_cache(FERRY_PLACE_DEVICE, FERRY_PLACE_PAGEABLE, 4, 1500000);
    move_pages(&c, &l);
    use_small_staging();
    move_pages(&c, &l);
    OK(ferry_configure(NULL, &error));
    move_pages(&c, &l);
    ferry_transferer_destroy(l.transferer);
    close_cache(&c);
}

TEST(runs_go_on_together_after_their_plan_is_destroyed)
{
    use_small_staging();
    cache c = open_cache(FERRY_PLACE_PAGEABLE, FERRY_PLACE_DEVICE, MOST_LAYERS, 30000);
    ferry_ticket *tickets[PAGES];
    for (size_t page = 0; page < PAGES; page++) {
        uint64_t at[2];
        pick_pages(&c, page, at);
        OK(ferry_copy_plan_run_async(c.plan, at[0], at[1], NULL, &tickets[page], &error));
    }
    ferry_copy_plan_release(c.plan);
    c.plan = NULL;
    for (size_t page = 0; page < PAGES; page++)
        finish(tickets[page]);
    close_cache(&c);
}

static ferry_status try_plan(ferry_pair pair, uint64_t max_dst_offset, uint64_t max_src_offset)
{
    const ferry_copy_plan_options options = {sizeof(options), max_dst_offset, max_src_offset};
    ferry_copy_plan *plan = NULL;
    const ferry_status status = ferry_copy_plan_create(&pair, 1, &options, &plan, &error);
    ferry_copy_plan_release(plan);
    return status;
}

TEST(every_allowed_offset_is_checked_beforehand)
{
    const int64_t bytes = 100;
    buffer there = buffer_create(FERRY_PLACE_DEVICE, 1000);
    buffer here = buffer_create(FERRY_PLACE_PAGEABLE, 1000);
    buffer file = buffer_create(FERRY_PLACE_FILE, 1000);
    const ferry_view low = buffer_view(&there, 0, &bytes);
    const ferry_view high = buffer_view(&there, 500, &bytes);
    const ferry_pair up = {low, buffer_view(&here, 0, &bytes), "k", NULL};

    OK(try_plan(up, 900, 900));
    if (rig->is_gpu)
        FAILS(try_plan(up, 901, 0), FERRY_E_INVALID, "\"k\": destination: it runs 1 bytes past");
    FAILS(try_plan(up, 0, UINT64_MAX), FERRY_E_INVALID, "past the end of memory");
    OK(try_plan((ferry_pair){low, high, NULL, NULL}, 400, 400));
    FAILS(try_plan((ferry_pair){low, high, NULL, NULL}, 401, 0), FERRY_E_INVALID, "overlaps");
    FAILS(try_plan((ferry_pair){high, low, NULL, NULL}, 0, 401), FERRY_E_INVALID, "overlaps");
    FAILS(try_plan((ferry_pair){low, low, NULL, NULL}, 0, 100), FERRY_E_INVALID, "overlaps");
    FAILS(try_plan((ferry_pair){low, buffer_view(&file, 0, &bytes), NULL, NULL}, 0, 1),
          FERRY_E_UNSUPPORTED, "offset to a file");
    buffer_destroy(&there);
    buffer_destroy(&here);
    buffer_destroy(&file);
}

TEST(a_run_past_the_checked_offsets_is_refused)
{
    cache c = open_cache(FERRY_PLACE_DEVICE, FERRY_PLACE_PINNED, 2, 100);
    FAILS(ferry_copy_plan_run(c.plan, 401, 0, NULL, &error), FERRY_E_INVALID,
          "dst_offset is 401; the plan was checked for at most 400");
    FAILS(ferry_copy_plan_run(c.plan, 0, 401, NULL, &error), FERRY_E_INVALID, "src_offset");
    FAILS(ferry_copy_plan_run(NULL, 0, 0, NULL, &error), FERRY_E_INVALID, "plan is NULL");
    close_cache(&c);

    OK(ferry_copy_plan_create(NULL, 0, NULL, &c.plan, &error));
    OK(ferry_copy_plan_run(c.plan, 0, 0, NULL, &error));
    ferry_copy_plan_release(c.plan);
}

SUITE(reuse, CASE(a_plan_moves_any_page_to_any_other_on_every_route),
      CASE(a_plan_outlasts_a_change_of_staging),
      CASE(runs_go_on_together_after_their_plan_is_destroyed),
      CASE(every_allowed_offset_is_checked_beforehand),
      CASE(a_run_past_the_checked_offsets_is_refused))
