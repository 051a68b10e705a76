#include "io/remote/connection.h"

#include "base/alloc.h"
#include "base/fork.h"
#include "base/interrupt.h"
#include "io/file.h"
#include "io/lock.h"

/* Guarded by ferry_sources_lock. */
static ferry_connection *idle;
static size_t idle_count;
static size_t users;

/* Closing a parent's connection would end its TLS session, so a forked child only forgets it. */
static void destroy(ferry_connection *connection)
{
    if (connection->fork_count == ferry_fork_count() && ferry_curl_enter(NULL) == FERRY_OK) {
        ferry_curl.easy_cleanup(connection->easy);
        ferry_curl.multi_cleanup(connection->multi);
        ferry_curl_leave();
    }
    ferry_free(connection);
}

static ferry_status create(ferry_connection **connection, ferry_error *err)
{
    ferry_connection *made = ferry_calloc(1, sizeof(*made), err);
    if (made == NULL)
        return FERRY_E_NOMEM;
    made->fork_count = ferry_fork_count();
    ferry_status status = ferry_curl_enter(err);
    if (status == FERRY_OK) {
        made->easy = ferry_curl.easy_init();
        made->multi = ferry_curl.multi_init();
        if (made->easy == NULL || made->multi == NULL)
            status =
                ferry_fail(err, FERRY_E_NOMEM, "out of memory or descriptors for a connection");
        else /* a server, and the one that it redirects to */
            ferry_curl.multi_setopt(made->multi, CURLMOPT_MAXCONNECTS, 2L);
        ferry_curl_leave();
    }
    if (status == FERRY_OK)
        *connection = made;
    else
        destroy(made);
    return status;
}

static ferry_connection *take_idle(bool only_if_unused)
{
    pthread_mutex_lock(&ferry_sources_lock);
    ferry_connection *connection = only_if_unused && users > 0 ? NULL : idle;
    if (connection != NULL) {
        idle = connection->next;
        idle_count--;
    }
    pthread_mutex_unlock(&ferry_sources_lock);
    return connection;
}

void ferry_connections_retain(void)
{
    pthread_mutex_lock(&ferry_sources_lock);
    users++;
    pthread_mutex_unlock(&ferry_sources_lock);
}

void ferry_connections_release(void)
{
    pthread_mutex_lock(&ferry_sources_lock);
    users--;
    pthread_mutex_unlock(&ferry_sources_lock);
    for (ferry_connection *connection; (connection = take_idle(true)) != NULL;)
        destroy(connection);
}

ferry_status ferry_connection_take(ferry_connection **connection, ferry_error *err)
{
    FERRY_TRY(ferry_curl_open(err));
    while ((*connection = take_idle(false)) != NULL) {
        if ((*connection)->fork_count == ferry_fork_count())
            return FERRY_OK;
        destroy(*connection);
    }
    return create(connection, err);
}

void ferry_connection_give_back(ferry_connection *connection)
{
    if (ferry_curl_enter(NULL) == FERRY_OK) {
        ferry_curl.easy_reset(connection->easy);
        ferry_curl_leave();
    }
    pthread_mutex_lock(&ferry_sources_lock);
    const bool is_kept = users > 0 && idle_count < FERRY_MAX_DEPTH;
    if (is_kept) {
        connection->next = idle;
        idle = connection;
        idle_count++;
    }
    pthread_mutex_unlock(&ferry_sources_lock);
    if (!is_kept)
        destroy(connection);
}

/* Moves what bytes there are, without waiting. */
static ferry_status advance(ferry_connection *connection, bool *has_ended, CURLcode *code,
                            ferry_error *err)
{
    FERRY_TRY(ferry_curl_enter(err));
    int count = 0;
    const CURLMcode outcome = ferry_curl.multi_perform(connection->multi, &count);
    const CURLMsg *ending = ferry_curl.multi_info_read(connection->multi, &count);
    *has_ended = ending != NULL;
    if (*has_ended)
        *code = ending->data.result;
    ferry_curl_leave();
    return outcome == CURLM_OK ? FERRY_OK
                               : ferry_fail(err, FERRY_E_NOMEM, "libcurl is out of memory");
}

static ferry_status drive(ferry_connection *connection, uint64_t timeout_ns, CURLcode *code,
                          ferry_error *err)
{
    connection->heard_at_ns = ferry_now_ns();
    *code = CURLE_OPERATION_TIMEDOUT;
    for (bool has_ended = false;;) {
        FERRY_TRY(ferry_interrupt_check(err));
        FERRY_TRY(advance(connection, &has_ended, code, err));
        if (has_ended || ferry_now_ns() - connection->heard_at_ns > timeout_ns)
            return FERRY_OK;
        ferry_curl.multi_poll(connection->multi, NULL, 0,
                              (int)(FERRY_INTERRUPT_POLL_NS / FERRY_MILLISECOND), NULL);
    }
}

ferry_status ferry_connection_run(ferry_connection *connection, uint64_t timeout_ns, CURLcode *code,
                                  ferry_error *err)
{
    FERRY_TRY(ferry_curl_enter(err));
    const CURLMcode added = ferry_curl.multi_add_handle(connection->multi, connection->easy);
    ferry_curl_leave();
    if (added != CURLM_OK)
        return ferry_fail(err, FERRY_E_NOMEM, "libcurl is out of memory");
    const ferry_status status = drive(connection, timeout_ns, code, err);
    FERRY_TRY(ferry_curl_enter(err));
    ferry_curl.multi_remove_handle(connection->multi, connection->easy);
    ferry_curl_leave();
    return status;
}
