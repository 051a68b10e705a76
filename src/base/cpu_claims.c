#include "base/cpu_claims.h"

#include <sched.h>
#include <stdatomic.h>
#include <stddef.h>

static _Atomic(ferry_cpu_claim *) claimants[CPU_SETSIZE];
static _Atomic uint64_t moves;

static bool holds(const ferry_cpu_claim *claim, unsigned cpu)
{
    return atomic_load_explicit(&claimants[cpu], memory_order_relaxed) == claim;
}

static bool try_to_claim(ferry_cpu_claim *claim, unsigned cpu)
{
    ferry_cpu_claim *nobody = NULL;
    claim->cpu = cpu;
    return holds(nobody, cpu) && atomic_compare_exchange_strong(&claimants[cpu], &nobody, claim);
}

void ferry_cpu_claim_release(ferry_cpu_claim *claim)
{
    if (holds(claim, claim->cpu))
        atomic_compare_exchange_strong(&claimants[claim->cpu], &claim, NULL);
}

bool ferry_cpu_claim_current(ferry_cpu_claim *claim)
{
    const unsigned cpu = (unsigned)sched_getcpu();
    if (cpu >= CPU_SETSIZE || holds(claim, cpu))
        return true;
    ferry_cpu_claim_release(claim);
    return try_to_claim(claim, cpu);
}

void ferry_cpu_claim_seize(ferry_cpu_claim *claim)
{
    if (!ferry_cpu_claim_current(claim))
        atomic_store(&claimants[claim->cpu], claim);
}

void ferry_cpu_claim_move(ferry_cpu_claim *claim)
{
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0)
        return;
    const unsigned from = claim->cpu;
    for (unsigned step = 1; step < CPU_SETSIZE; step++) {
        const unsigned cpu = (from + step) % CPU_SETSIZE;
        if (!CPU_ISSET(cpu, &allowed) || !try_to_claim(claim, cpu))
            continue;
        /* The first call migrates the thread, and after the second it has no reason to go back. */
        cpu_set_t only;
        CPU_ZERO(&only);
        CPU_SET(cpu, &only);
        if (sched_setaffinity(0, sizeof(only), &only) == 0) {
            sched_setaffinity(0, sizeof(allowed), &allowed);
            moves++;
        }
        return;
    }
}

void ferry_cpu_claims_clear(void)
{
    for (unsigned cpu = 0; cpu < CPU_SETSIZE; cpu++)
        claimants[cpu] = NULL;
}

uint64_t ferry_cpu_claim_moves(void)
{
    return moves;
}
