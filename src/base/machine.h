/* What this process may use of the machine. */
#ifndef FERRY_BASE_MACHINE_H
#define FERRY_BASE_MACHINE_H

#include <sched.h>
#include <stdbool.h>
#include <stdint.h>

/* The CPUs of the process's main thread. */
void ferry_allowed_cpus(cpu_set_t *cpus);

/* How many CPUs the affinity mask and the cgroup's quota allow. It is at least 1. */
unsigned ferry_usable_cpu_count(void);

/* Physical memory, or the cgroup's limit if that is lower. */
uint64_t ferry_usable_memory_bytes(void);

/* What the page cache could take without swapping or passing a cgroup's limit; 0 if unknown. */
uint64_t ferry_free_memory_bytes(void);

/* The NUMA node of a PCI device such as "0000:3b:00.0", or -1. */
int ferry_pci_node(const char *bus_id);

/* The CPUs of a NUMA node. Returns false if the node is unknown. */
bool ferry_node_cpus(int node, cpu_set_t *cpus);

/* For tests: look for /proc and /sys under `root`, which must stay valid. "" undoes it. */
void ferry_machine_set_root(const char *root);

#endif
