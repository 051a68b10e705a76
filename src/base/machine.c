#include "base/machine.h"

#include <ctype.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/numbers.h"

enum {
    TEXT_BYTES = 4096
};

#define NO_LIMIT UINT64_MAX

static const char *machine_root = "";

void ferry_machine_set_root(const char *root)
{
    machine_root = root;
}

/* Gives "" for a file that cannot be read. */
__attribute__((format(printf, 2, 3))) static char *read_text(char text[TEXT_BYTES],
                                                             const char *format, ...)
{
    char path[PATH_MAX];
    const size_t root_length = (size_t)snprintf(path, sizeof(path), "%s", machine_root);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path + root_length, sizeof(path) - root_length, format, arguments);
    va_end(arguments);

    ssize_t length = 0;
    const int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd >= 0) {
        length = read(fd, text, TEXT_BYTES - 1);
        close(fd);
    }
    text[length > 0 ? length : 0] = '\0';
    return text;
}

/* The kernel writes "max" or "-1" where there is no limit. */
static uint64_t parse_limit(const char *text)
{
    return isdigit((unsigned char)text[0]) ? strtoull(text, NULL, 10) : NO_LIMIT;
}

/* Rounded down, because a cgroup that exceeds its quota has all its threads paused. */
static uint64_t whole_cpus(uint64_t quota, uint64_t period)
{
    return quota == NO_LIMIT || period == NO_LIMIT || period == 0 ? NO_LIMIT : quota / period;
}

static uint64_t cpu_limit_of(const char *group, bool unified)
{
    char text[TEXT_BYTES];
    if (unified) {
        const char *period = strchr(read_text(text, "/sys/fs/cgroup%s/cpu.max", group), ' ');
        return period != NULL ? whole_cpus(parse_limit(text), parse_limit(period + 1)) : NO_LIMIT;
    }
    const uint64_t quota =
        parse_limit(read_text(text, "/sys/fs/cgroup/cpu%s/cpu.cfs_quota_us", group));
    return whole_cpus(
        quota, parse_limit(read_text(text, "/sys/fs/cgroup/cpu%s/cpu.cfs_period_us", group)));
}

static uint64_t memory_limit_of(const char *group, bool unified)
{
    char text[TEXT_BYTES];
    if (unified)
        return parse_limit(read_text(text, "/sys/fs/cgroup%s/memory.max", group));
    return parse_limit(read_text(text, "/sys/fs/cgroup/memory%s/memory.limit_in_bytes", group));
}

/* The number after `name` in a file of such lines, or 0. */
static uint64_t field_of(const char *text, const char *name)
{
    const char *at = strstr(text, name);
    return at != NULL ? strtoull(at + strlen(name), NULL, 10) : 0;
}

/* A cgroup's cached files count as room, since the kernel drops them before it passes the limit. */
static uint64_t memory_room_of(const char *group, bool unified)
{
    const uint64_t limit = memory_limit_of(group, unified);
    if (limit == NO_LIMIT)
        return NO_LIMIT;
    char text[TEXT_BYTES];
    const char *folder = unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory";
    const uint64_t used = strtoull(
        read_text(text, "%s%s/memory.%s", folder, group, unified ? "current" : "usage_in_bytes"),
        NULL, 10);
    read_text(text, "%s%s/memory.stat", folder, group);
    const uint64_t cached = field_of(text, unified ? "\nactive_file " : "\ntotal_active_file ") +
                            field_of(text, unified ? "\ninactive_file " : "\ntotal_inactive_file ");
    return limit - ferry_min(used - ferry_min(cached, used), limit);
}

static bool lists(char *controllers, const char *controller)
{
    for (const char *name = NULL; (name = strsep(&controllers, ",")) != NULL;) {
        if (strcmp(name, controller) == 0)
            return true;
    }
    return false;
}

/* The lowest limit of our cgroup and its ancestors. Lines read "id:controllers:/group". */
static uint64_t cgroup_limit(const char *controller, uint64_t (*limit_of)(const char *, bool))
{
    char text[TEXT_BYTES];
    char *rest = read_text(text, "/proc/self/cgroup");
    uint64_t limit = NO_LIMIT;
    for (char *group = NULL; (group = strsep(&rest, "\n")) != NULL;) {
        strsep(&group, ":");
        char *controllers = strsep(&group, ":");
        if (group == NULL)
            continue;
        const bool unified = controllers[0] == '\0';
        if (!unified && !lists(controllers, controller))
            continue;
        for (char *end = strchr(group, '\0'); end != NULL; end = strrchr(group, '/')) {
            *end = '\0';
            limit = ferry_min(limit, limit_of(group, unified));
        }
    }
    return limit;
}

void ferry_allowed_cpus(cpu_set_t *cpus)
{
    if (sched_getaffinity(getpid(), sizeof(*cpus), cpus) != 0)
        CPU_ZERO(cpus);
}

unsigned ferry_usable_cpu_count(void)
{
    cpu_set_t cpus;
    ferry_allowed_cpus(&cpus);
    /* The mask is empty on a machine with more CPUs than a cpu_set_t holds. */
    const uint64_t allowed = CPU_COUNT(&cpus) > 0 ? (uint64_t)CPU_COUNT(&cpus) : CPU_SETSIZE;
    return (unsigned)ferry_clamp(cgroup_limit("cpu", cpu_limit_of), 1, allowed);
}

uint64_t ferry_usable_memory_bytes(void)
{
    const uint64_t physical = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    return ferry_min(physical, cgroup_limit("memory", memory_limit_of));
}

uint64_t ferry_free_memory_bytes(void)
{
    char text[TEXT_BYTES];
    const uint64_t available =
        field_of(read_text(text, "/proc/meminfo"), "MemAvailable:") * FERRY_KIB;
    return ferry_min(available, cgroup_limit("memory", memory_room_of));
}

int ferry_pci_node(const char *bus_id)
{
    char lower[32] = "";
    for (size_t i = 0; bus_id[i] != '\0' && i + 1 < sizeof(lower); i++)
        lower[i] = (char)tolower((unsigned char)bus_id[i]);
    char text[TEXT_BYTES];
    const uint64_t node = parse_limit(read_text(text, "/sys/bus/pci/devices/%s/numa_node", lower));
    return node <= INT_MAX ? (int)node : -1;
}

bool ferry_node_cpus(int node, cpu_set_t *cpus)
{
    char text[TEXT_BYTES];
    char *at = read_text(text, "/sys/devices/system/node/node%d/cpulist", node);
    CPU_ZERO(cpus);
    while (isdigit((unsigned char)*at)) {
        const unsigned long first = strtoul(at, &at, 10);
        const unsigned long last = *at == '-' ? strtoul(at + 1, &at, 10) : first;
        for (unsigned long cpu = first; cpu <= last && cpu < CPU_SETSIZE; cpu++)
            CPU_SET(cpu, cpus);
        if (*at == ',')
            at++;
    }
    return CPU_COUNT(cpus) > 0;
}
