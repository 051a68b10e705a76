/* The transport on MPI. Its handle is the communicator's Fortran handle, which is an integer. */
#include <mpi.h>

#include "base/numbers.h"
#include "collective/reducer.h"

enum {
    PEERS_AT_ONCE = 32,
    MOST_MESSAGE_BYTES = 1 << 30, /* MPI counts in an int */
};

static MPI_Comm communicator_of(const ferry_transport *t)
{
    return MPI_Comm_f2c((MPI_Fint)t->handle);
}

static ferry_status check(int code, const char *call, ferry_error *err)
{
    if (code == MPI_SUCCESS)
        return FERRY_OK;
    char text[MPI_MAX_ERROR_STRING] = "";
    int length = 0;
    MPI_Error_string(code, text, &length);
    return ferry_fail(err, FERRY_E_IO, "%s failed: %s", call, text);
}

static ferry_status check_running(ferry_error *err)
{
    int is_initialised = 0;
    int is_finalised = 0;
    MPI_Initialized(&is_initialised);
    MPI_Finalized(&is_finalised);
    if (is_initialised && !is_finalised)
        return FERRY_OK;
    return ferry_fail(err, FERRY_E_UNAVAILABLE,
                      "MPI has %s: use a reducer only between MPI_Init() and MPI_Finalize()",
                      is_finalised ? "been finalised" : "not been initialised");
}

/* The size of a message's next part after `done` bytes, within what one MPI call can send. */
static int part_bytes(const ferry_message *message, size_t done)
{
    return (int)ferry_min(message->bytes - ferry_min(done, message->bytes), MOST_MESSAGE_BYTES);
}

/*
 * Exchanges one part of the messages with up to PEERS_AT_ONCE peers. Each rank sends to the ranks
 * that are `first` or more ahead of it, and so receives from those as far behind.
 */
static ferry_status exchange_part(const ferry_transport *t, const ferry_message *sends,
                                  const ferry_message *receives, int first, size_t done,
                                  int *messages, ferry_error *err)
{
    MPI_Request requests[2 * PEERS_AT_ONCE];
    int code = MPI_SUCCESS;
    int count = 0;
    for (int apart = first; apart < t->ranks && apart - first < PEERS_AT_ONCE; apart++) {
        const int from = (t->rank + t->ranks - apart) % t->ranks;
        const int to = (t->rank + apart) % t->ranks;
        if (code == MPI_SUCCESS && part_bytes(&receives[from], done) > 0) {
            code = MPI_Irecv(receives[from].data + done, part_bytes(&receives[from], done),
                             MPI_BYTE, from, 0, communicator_of(t), &requests[count]);
            count += code == MPI_SUCCESS;
        }
        if (code == MPI_SUCCESS && part_bytes(&sends[to], done) > 0) {
            code = MPI_Isend(sends[to].data + done, part_bytes(&sends[to], done), MPI_BYTE, to, 0,
                             communicator_of(t), &requests[count]);
            count += code == MPI_SUCCESS;
        }
    }
    *messages = count;
    /* Even after a failure, so that MPI is left holding none of the memory. */
    // NOLINTNEXTLINE(clang-analyzer-optin.mpi.MPI-Checker): it ignores the count
    const int waited = MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
    FERRY_TRY(check(code, "MPI_Isend or MPI_Irecv", err));
    return check(waited, "MPI_Waitall", err);
}

static ferry_status exchange(const ferry_transport *t, const ferry_message *sends,
                             const ferry_message *receives, ferry_error *err)
{
    for (int first = 1; first < t->ranks; first += PEERS_AT_ONCE) {
        int messages = 1;
        for (size_t done = 0; messages > 0; done += MOST_MESSAGE_BYTES)
            FERRY_TRY(exchange_part(t, sends, receives, first, done, &messages, err));
    }
    return FERRY_OK;
}

static ferry_status take_greatest(const ferry_transport *t, uint64_t *numbers, size_t count,
                                  ferry_error *err)
{
    FERRY_TRY(check_running(err));
    /* As signed numbers in the same order, since some MPIs compare unsigned ones as signed. */
    for (size_t i = 0; i < count; i++)
        numbers[i] ^= UINT64_C(1) << 63;
    const int code =
        MPI_Allreduce(MPI_IN_PLACE, numbers, (int)count, MPI_INT64_T, MPI_MAX, communicator_of(t));
    for (size_t i = 0; i < count; i++)
        numbers[i] ^= UINT64_C(1) << 63;
    return check(code, "MPI_Allreduce", err);
}

static void close_communicator(const ferry_transport *t)
{
    if (check_running(NULL) != FERRY_OK)
        return;
    MPI_Comm own = communicator_of(t);
    MPI_Comm_free(&own);
}

#undef ferry_reducer_create /* the macro that also takes an MPI_Comm by value */

ferry_status ferry_reducer_create(const void *communicator, ferry_device *device,
                                  const ferry_view *tensors, size_t count,
                                  const ferry_reducer_options *options, ferry_reducer **reducer,
                                  ferry_error *err)
{
    FERRY_TRY(check_running(err));
    MPI_Comm given = communicator != NULL ? *(const MPI_Comm *)communicator : MPI_COMM_WORLD;
    int is_between_groups = 0;
    if (given != MPI_COMM_NULL)
        FERRY_TRY(
            check(MPI_Comm_test_inter(given, &is_between_groups), "MPI_Comm_test_inter", err));
    if (given == MPI_COMM_NULL || is_between_groups)
        return ferry_fail(err, FERRY_E_INVALID,
                          "the communicator is null, or between two groups: give an "
                          "intra-communicator, or NULL for MPI_COMM_WORLD");

    MPI_Comm own = MPI_COMM_NULL;
    FERRY_TRY(check(MPI_Comm_dup(given, &own), "MPI_Comm_dup", err));
    MPI_Comm_set_errhandler(own, MPI_ERRORS_RETURN);
    ferry_transport t = {.handle = (uint64_t)MPI_Comm_c2f(own),
                         .exchange = exchange,
                         .take_greatest = take_greatest,
                         .close = close_communicator};
    int threading = MPI_THREAD_SINGLE;
    MPI_Comm_rank(own, &t.rank);
    MPI_Comm_size(own, &t.ranks);
    MPI_Query_thread(&threading);
    t.allows_threads = threading == MPI_THREAD_MULTIPLE;
    return ferry_reducer_open(&t, device, tensors, count, options, reducer, err);
}
