/* Loading a checkpoint, from the page cache and from the disk. */
#include "bench/suite.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "bench/llama.h"

/* Llama 2 7B, cut to 9 layers: 4.17 GB. */
static const bench_llama llama = {
    .hidden = 4096, .intermediate = 11008, .layers = 9, .vocabulary = 32000};

typedef struct model {
    bench *b;
    int fd;
    size_t file_bytes;
    char path[32];
    ferry_checkpoint *layout; /* for the baseline and the check, and not timed */
    size_t count;
    ferry_tensor **tensors;
    void **peer_tensors;
} model;

typedef struct disk_read {
    const model *m;
    size_t threads;
    size_t step;
    int fd;
    char *buffers;
    atomic_size_t next_buffer;
    atomic_size_t next_offset;
} disk_read;

static _Noreturn void die_of_errno(const char *action, const char *folder)
{
    bench_die("cannot %s a checkpoint in %s: %s", action, folder,
              strerror(errno)); // NOLINT(concurrency-mt-unsafe)
}

/* Made once, and unlinked at once, so that no way of ending leaves 4 GB behind. */
static model *get_model(bench *b)
{
    static model m;
    if (m.b != NULL)
        return &m;
    char name[PATH_MAX];
    snprintf(name, sizeof(name), "%s/tensorferry-XXXXXX", b->request->folder);
    m.b = b;
    m.fd = mkstemp(name);
    FILE *out = m.fd >= 0 && unlink(name) == 0 ? fdopen(m.fd, "wb") : NULL;
    if (out == NULL || !bench_write_llama(out, &llama) || fsync(m.fd) != 0)
        die_of_errno("write", b->request->folder);
    m.file_bytes = (size_t)ftell(out);
    snprintf(m.path, sizeof(m.path), "/proc/self/fd/%d", m.fd);

    bench_check(b, ferry_checkpoint_open(m.path, NULL, &m.layout, &b->error));
    m.count = ferry_checkpoint_count(m.layout);
    m.tensors = bench_malloc(m.count * sizeof(ferry_tensor *));
    m.peer_tensors = bench_malloc(m.count * sizeof(void *));
    return &m;
}

static char *map_file(const model *m)
{
    char *file = mmap(NULL, m->file_bytes, PROT_READ, MAP_SHARED, m->fd, 0);
    if (file == MAP_FAILED)
        die_of_errno("map", m->b->request->folder);
    return file;
}

static void run_ours(void *context)
{
    const model *m = context;
    bench *b = m->b;
    ferry_checkpoint *checkpoint = NULL;
    bench_check(b, ferry_checkpoint_open(m->path, NULL, &checkpoint, &b->error));
    bench_check(b, ferry_checkpoint_load(checkpoint, b->device, NULL, m->count, NULL, m->tensors,
                                         &b->error));
    ferry_checkpoint_close(checkpoint);
}

static void release_ours(void *context)
{
    const model *m = context;
    for (size_t i = 0; i < m->count; i++)
        ferry_tensor_release(m->tensors[i]);
}

static void check_and_release(model *m)
{
    char *file = map_file(m);
    for (size_t i = 0; i < m->count; i++) {
        const ferry_entry *entry = ferry_checkpoint_entry(m->layout, i);
        bench_expect(m->b, ferry_tensor_view(m->tensors[i])->data, file + entry->view.offset,
                     entry->bytes);
    }
    munmap(file, m->file_bytes);
    release_ours(m);
}

/* What the usual loaders do. */
static void run_mapped(void *context)
{
    const model *m = context;
    char *file = map_file(m);
    for (size_t i = 0; i < m->count; i++) {
        const ferry_entry *entry = ferry_checkpoint_entry(m->layout, i);
        m->peer_tensors[i] = m->b->peer->alloc(entry->bytes);
        m->b->peer->copy(m->peer_tensors[i], file + entry->view.offset, entry->bytes);
    }
    m->b->peer->sync();
    munmap(file, m->file_bytes);
}

/* Wiped, because our next load may be given this memory, with the right bytes in it already. */
static void release_mapped(void *context)
{
    const model *m = context;
    for (size_t i = 0; i < m->count; i++)
        m->b->peer->fill(m->peer_tensors[i], 0xa5, ferry_checkpoint_entry(m->layout, i)->bytes);
    m->b->peer->sync();
    for (size_t i = 0; i < m->count; i++)
        m->b->peer->free(m->peer_tensors[i]);
}

void bench_cached(bench *b)
{
    model *m = get_model(b);
    bench_entrant entrants[] = {
        {.run = run_ours, .context = m, .after = release_ours},
        {.run = run_mapped, .context = m, .after = release_mapped},
        bench_link_open(b, m->file_bytes, true),
    };
    bench_race(entrants, 3, (bench_schedule){7, 1, false});
    bench_link_close(&entrants[2]);
    run_ours(m);
    check_and_release(m);
    bench_report_row(b, &(bench_row){
                            .work = "4 GB checkpoint, cached",
                            .bytes = m->file_bytes,
                            .seconds = entrants[0].seconds,
                            .baseline = "mmap, then a copy for each tensor",
                            .baseline_seconds = entrants[1].seconds,
                            .link_seconds = entrants[2].seconds,
                            .target = 0.90,
                        });
}

static void evict(void *context)
{
    posix_fadvise(((const model *)context)->fd, 0, 0, POSIX_FADV_DONTNEED);
}

/* A load as another dtype, or of one rank's share. */
typedef struct selection {
    const char *work;
    ferry_dtype dtype;
    int64_t ranks;
    bool cuts_rows;
    bool is_cold;
    model *m;
    ferry_slice *slices;
} selection;

static void run_selection(void *context)
{
    const selection *s = context;
    const model *m = s->m;
    const ferry_slice **chosen = bench_malloc(m->count * sizeof(const ferry_slice *));
    for (size_t i = 0; i < m->count; i++) {
        const ferry_view *view = &ferry_checkpoint_entry(m->layout, i)->view;
        const int axis = s->cuts_rows ? view->rank - 1 : 0;
        const int64_t share = view->shape[axis] / s->ranks;
        s->slices[i] = (ferry_slice){axis, s->ranks / 2 * share, (s->ranks / 2 + 1) * share};
        chosen[i] = &s->slices[i];
    }
    const ferry_load_options options = {sizeof(options), .slices = chosen, .float_dtype = s->dtype};
    bench_check(m->b, ferry_checkpoint_load(m->layout, m->b->device, NULL, m->count, &options,
                                            m->tensors, &m->b->error));
    free((void *)chosen);
}

static void release_selection(void *context)
{
    const selection *s = context;
    release_ours(s->m);
    if (s->is_cold)
        evict(s->m);
}

/* Against the same conversion of the mapped file. Returns the stored bytes that it selects. */
static uint64_t check_selection(selection *s)
{
    model *m = s->m;
    bench *b = m->b;
    char *file = map_file(m);
    uint64_t total = 0;
    run_selection(s);
    for (size_t i = 0; i < m->count; i++) {
        int64_t shape[2];
        int64_t strides[2];
        uint64_t bytes = 0;
        ferry_view stored = ferry_checkpoint_entry(m->layout, i)->view;
        stored.file = NULL;
        stored.data = file;
        bench_check(b,
                    ferry_view_slice(&stored, &s->slices[i], shape, strides, &stored, &b->error));
        bench_check(b, ferry_view_bytes(&stored, &bytes, &b->error));
        total += bytes;

        ferry_view expected = *ferry_tensor_view(m->tensors[i]);
        bench_check(b, ferry_view_bytes(&expected, &bytes, &b->error));
        expected.data = bench_malloc(bytes);
        bench_check(b, ferry_copy(&expected, &stored, NULL, &b->error));
        bench_expect(b, ferry_tensor_view(m->tensors[i])->data, expected.data, bytes);
        free(expected.data);
    }
    munmap(file, m->file_bytes);
    release_ours(m);
    return total;
}

void bench_selections(bench *b)
{
    model *m = get_model(b);
    ferry_slice *slices = bench_malloc(m->count * sizeof(*slices));
    selection selections[] = {
        {"4 GB of bf16 as f16, cached", FERRY_F16, 1, false, false, m, slices},
        {"the same as fp8", FERRY_F8_E4M3FN, 1, false, false, m, slices},
        {"an eighth of the rows, cached", FERRY_BF16, 8, false, false, m, slices},
        {"an eighth of the columns, cached", FERRY_BF16, 8, true, false, m, slices},
        {"an eighth of the columns, cold", FERRY_BF16, 8, true, true, m, slices},
    };
    for (selection *s = selections; s < selections + sizeof(selections) / sizeof(*s); s++) {
        const uint64_t bytes = check_selection(s);
        if (s->is_cold)
            evict(m);
        bench_entrant entrants[] = {
            {.run = run_selection, .context = s, .after = release_selection},
            {.run = s->is_cold ? NULL : run_ours, .context = m, .after = release_ours}};
        bench_race(entrants, 2, (bench_schedule){s->is_cold ? 3 : 5, 1, false});
        if (s->is_cold)
            bench_report_amount(b, s->work, entrants[0].seconds, "s", 0);
        else
            bench_report_row(
                b, &(bench_row){s->work, bytes, entrants[0].seconds, "a plain load, as many bytes",
                                entrants[1].seconds * (double)bytes / (double)m->file_bytes, 0,
                                BENCH_SPEEDUP, 0});
    }
    free(slices);
}

static void *read_share(void *context)
{
    disk_read *r = context;
    char *buffer = r->buffers + r->next_buffer++ * r->step;
    for (size_t at = 0; (at = atomic_fetch_add(&r->next_offset, r->step)) < r->m->file_bytes;) {
        if (pread(r->fd, buffer, r->step, (off_t)at) <= 0)
            die_of_errno("read", r->m->b->request->folder);
    }
    return NULL;
}

static void run_disk(void *context)
{
    disk_read *r = context;
    pthread_t *threads = bench_malloc(r->threads * sizeof(*threads));
    r->next_buffer = 0;
    r->next_offset = 0;
    for (size_t i = 0; i < r->threads; i++) {
        if (pthread_create(&threads[i], NULL, read_share, r) != 0)
            bench_die("cannot start a thread");
    }
    for (size_t i = 0; i < r->threads; i++)
        pthread_join(threads[i], NULL);
    free(threads);
}

static void load_from_disk(void *context)
{
    evict(context);
    run_ours(context);
    release_ours(context);
}

void bench_cold(bench *b)
{
    model *m = get_model(b);
    const int fd = open(m->path, O_RDONLY | O_DIRECT);
    if (fd < 0) {
        fprintf(stderr, "skipped cold: %s does not allow direct reads\n", b->request->folder);
        return;
    }
    /* On huge pages, like our staging: they make for larger requests to the disk. */
    char *buffers = aligned_alloc(2 * MIB, 16 * MIB);
    if (buffers == NULL)
        bench_die("out of memory");
    madvise(buffers, 16 * MIB, MADV_HUGEPAGE);
    disk_read few = {.m = m, .threads = 4, .step = 4 * MIB, .fd = fd, .buffers = buffers};
    disk_read many = {.m = m, .threads = 16, .step = MIB, .fd = fd, .buffers = buffers};

    bench_entrant entrants[] = {
        {.run = run_ours, .context = m, .before = evict, .after = release_ours},
        {.run = run_disk, .context = &few},
        {.run = run_disk, .context = &many},
        bench_link_open(b, m->file_bytes, true),
        {.run = run_ours, .context = m, .before = load_from_disk, .after = release_ours},
    };
    bench_race(entrants, 5, (bench_schedule){3, 1, false});
    bench_link_close(&entrants[3]);
    free(buffers);
    close(fd);
    evict(m);
    run_ours(m);
    check_and_release(m);

    const bool few_win = entrants[1].seconds < entrants[2].seconds;
    bench_report_row(b, &(bench_row){
                            .work = "4 GB checkpoint, cold",
                            .bytes = m->file_bytes,
                            .seconds = entrants[0].seconds,
                            .baseline = few_win ? "direct reads, 4 threads x 4 MiB"
                                                : "direct reads, 16 threads x 1 MiB",
                            .baseline_seconds = entrants[few_win ? 1 : 2].seconds,
                            .link_seconds = entrants[3].seconds,
                            .metric = BENCH_SPEEDUP,
                            .target = 0.90,
                        });
    bench_report_row(b, &(bench_row){
                            .work = "the load after a cold one",
                            .bytes = m->file_bytes,
                            .seconds = entrants[4].seconds,
                            .baseline = "the cold load",
                            .baseline_seconds = entrants[0].seconds,
                            .link_seconds = entrants[3].seconds,
                            .target = 0.85,
                        });
}
