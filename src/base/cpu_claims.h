/*
 * Keeps copiers on CPUs of their own.
 *
 * Linux may put the threads that one thread wakes on that thread's CPU, and take longer than a
 * whole transfer to spread them out. Then sixteen copiers run at the speed of one. So each copier
 * that is awake claims its CPU. A worker that finds its CPU claimed moves to one that is not.
 */
#ifndef FERRY_BASE_CPU_CLAIMS_H
#define FERRY_BASE_CPU_CLAIMS_H

#include <stdbool.h>
#include <stdint.h>

/* One thread's claim. It starts as zeros. */
typedef struct ferry_cpu_claim {
    unsigned cpu;
} ferry_cpu_claim;

/* Claims the CPU that this thread is on. False if another thread has claimed it. */
bool ferry_cpu_claim_current(ferry_cpu_claim *claim);

/* The same for a thread that is not ours to move. It takes the CPU from any other claimant. */
void ferry_cpu_claim_seize(ferry_cpu_claim *claim);

/* Moves this thread to an unclaimed CPU, if its affinity allows one. The affinity is kept. */
void ferry_cpu_claim_move(ferry_cpu_claim *claim);

void ferry_cpu_claim_release(ferry_cpu_claim *claim);

/* For a forked child, which has none of the claimants. */
void ferry_cpu_claims_clear(void);

/* How many moves there have been since the process began. */
uint64_t ferry_cpu_claim_moves(void);

#endif
