/* Starting, placing and stopping the teams' threads. */
#include "base/team_state.h"

#include <stdlib.h>
#include <string.h>

#include "base/machine.h"
#include "base/thread.h"

enum {
    MOST_DEFAULT_COPIERS = 16, /* more than fill any link */
    DISK_THREADS = 8,
};

static ferry_team *const copiers = &ferry_teams[FERRY_COPIERS];

static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_mutex_t roster_lock; /* for starting and stopping threads, and the two below */
static unsigned chosen_copiers;
static cpu_set_t near_cpus;

/* Also runs in a forked child, which inherits none of the threads and must forget their work. */
static void clear_teams(void)
{
    memset(ferry_teams, 0, sizeof(ferry_teams));
    for (ferry_team *t = ferry_teams; t < ferry_teams + FERRY_TEAM_COUNT; t++)
        pthread_mutex_init(&t->posting_lock, NULL);
    pthread_mutex_init(&roster_lock, NULL);
}

static void set_up(void)
{
    clear_teams();
    pthread_atfork(NULL, NULL, clear_teams);
}

static void *work(void *t)
{
    ferry_team_work(t);
    return NULL;
}

/* With the roster locked, as for the next three. */
static ferry_status count_copiers(unsigned *count, ferry_error *err)
{
    const char *text = getenv("TENSORFERRY_THREADS"); // NOLINT(concurrency-mt-unsafe)
    if (chosen_copiers != 0) {
        *count = chosen_copiers;
    } else if (text == NULL || text[0] == '\0') {
        *count = (unsigned)ferry_min(ferry_usable_cpu_count(), MOST_DEFAULT_COPIERS);
    } else {
        char *end = NULL;
        const unsigned long number = strtoul(text, &end, 10);
        if (*end != '\0' || number < 1 || number > FERRY_MAX_THREADS)
            return ferry_fail(err, FERRY_E_INVALID,
                              "TENSORFERRY_THREADS is \"%s\"; it must be a number from 1 to %d",
                              text, FERRY_MAX_THREADS);
        *count = (unsigned)number;
    }
    return FERRY_OK;
}

/* Always set, since a new thread would inherit the affinity of whichever caller came first. */
static void settle(const ferry_team *t)
{
    cpu_set_t allowed;
    cpu_set_t near;
    ferry_allowed_cpus(&allowed);
    CPU_AND(&near, &allowed, &near_cpus);
    const cpu_set_t *cpus = (unsigned)CPU_COUNT(&near) > copiers->workers ? &near : &allowed;
    for (unsigned i = 0; i < t->workers; i++)
        pthread_setaffinity_np(t->threads[i], sizeof(*cpus), cpus);
}

static ferry_status start(ferry_team *t, ferry_error *err)
{
    unsigned wanted = DISK_THREADS;
    if (t == copiers) {
        FERRY_TRY(count_copiers(&wanted, err));
        wanted = wanted > 1 ? wanted - 1 : 1; /* one CPU is the guest's */
    }

    const char *name = t == copiers ? "ferry-copy" : "ferry-disk";
    FERRY_TRY(ferry_thread_start(&t->threads[0], name, work, t, err));
    unsigned started = 1;
    while (started < wanted &&
           ferry_thread_start(&t->threads[started], name, work, t, NULL) == FERRY_OK)
        started++;
    t->workers = started;
    settle(t);
    return FERRY_OK;
}

static void stop(ferry_team *t)
{
    atomic_store(&t->stopping, true);
    ferry_bell_ring(&t->worker_bell, FERRY_EVERYONE);
    for (unsigned i = 0; i < t->workers; i++)
        pthread_join(t->threads[i], NULL);
    t->workers = 0;
    atomic_store(&t->stopping, false);
}

static void lock_roster(void)
{
    pthread_once(&once, set_up);
    pthread_mutex_lock(&roster_lock);
}

ferry_status ferry_team_start(ferry_team_id id, ferry_error *err)
{
    lock_roster();
    const ferry_status status =
        ferry_teams[id].workers > 0 ? FERRY_OK : start(&ferry_teams[id], err);
    pthread_mutex_unlock(&roster_lock);
    return status;
}

void ferry_teams_reset(unsigned copier_count)
{
    lock_roster();
    for (ferry_team *t = ferry_teams; t < ferry_teams + FERRY_TEAM_COUNT; t++)
        stop(t);
    chosen_copiers = copier_count;
    CPU_ZERO(&near_cpus);
    pthread_mutex_unlock(&roster_lock);
}

ferry_status ferry_copier_count(unsigned *count, ferry_error *err)
{
    lock_roster();
    const ferry_status status = count_copiers(count, err);
    pthread_mutex_unlock(&roster_lock);
    return status;
}

unsigned ferry_running_copiers(void)
{
    return copiers->workers + 1;
}

void ferry_teams_prefer_node(int node)
{
    cpu_set_t cpus;
    if (!ferry_node_cpus(node, &cpus))
        return;
    lock_roster();
    CPU_OR(&near_cpus, &near_cpus, &cpus);
    for (const ferry_team *t = ferry_teams; t < ferry_teams + FERRY_TEAM_COUNT; t++)
        settle(t);
    pthread_mutex_unlock(&roster_lock);
}
