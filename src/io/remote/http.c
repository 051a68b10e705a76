#include "io/remote/http.h"

#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "base/alloc.h"
#include "base/interrupt.h"
#include "base/numbers.h"
#include "io/remote/url.h"

enum {
    MOST_REDIRECTS = 10,
    MOST_STALLS = 2,
    /* A server that has never answered is more likely misspelt than busy. */
    MOST_FIRST_CONNECTS = 3,
    LONGEST_RETRY_AFTER_SECONDS = 300, /* the window of the hub's rate limits */
    MOST_TRIES_WHILE_CROWDED = 1000,
    LONGEST_TEXT = 64 << 20,
};

#define FIRST_BACKOFF_NS (250 * FERRY_MILLISECOND)
#define LONGEST_BACKOFF_NS (20 * FERRY_SECOND)

static bool is_redirect(const ferry_http_outcome *o)
{
    return o->fault == FERRY_HTTP_NO_FAULT && o->redirect != NULL;
}

/* One try, from the shortcut or the URL through any redirects. */
static ferry_status follow(ferry_http_request *r, ferry_http_sink *sink, ferry_http_outcome *o,
                           ferry_error *err)
{
    ferry_url_origin home;
    FERRY_TRY(ferry_url_find_origin(r->url, "the address", &home, err));
    bool was_secure = home.is_secure;
    for (int redirects = 0; redirects <= MOST_REDIRECTS; redirects++) {
        const char *url = r->shortcut != NULL ? r->shortcut : r->url;
        ferry_url_origin origin;
        if (ferry_url_find_origin(url, "", &origin, NULL) != FERRY_OK ||
            (was_secure && !origin.is_secure))
            return ferry_fail(err, FERRY_E_IO,
                              "cannot read %s: the server redirects to an address that is not %s",
                              r->name, was_secure ? "HTTPS" : "HTTP or HTTPS");
        was_secure = origin.is_secure;
        const bool is_home = strcmp(origin.text, home.text) == 0;
        FERRY_TRY(ferry_http_exchange(r->settings, url, is_home, sink, o, err));
        if (o->response.bucket_region[0] == '\0') /* a redirect may be what names the region */
            memcpy(o->response.bucket_region, r->response.bucket_region,
                   sizeof(r->response.bucket_region));
        r->response = o->response;
        if (!is_redirect(o)) {
            ferry_free(o->redirect);
            return FERRY_OK;
        }
        ferry_free(r->shortcut);
        r->shortcut = o->redirect;
    }
    return ferry_fail(err, FERRY_E_IO, "cannot read %s: the server redirects more than %d times",
                      r->name, MOST_REDIRECTS);
}

/* What the hub's client and the AWS SDKs try again. */
static bool may_pass(const ferry_http_outcome *o)
{
    const int status = o->response.status;
    if (o->fault != FERRY_HTTP_NO_FAULT)
        return o->fault != FERRY_HTTP_HOPELESS;
    return o->response.retry_after_s <= LONGEST_RETRY_AFTER_SECONDS &&
           (status == 408 || status == 429 || status == 500 || (status >= 502 && status <= 504) ||
            strcmp(o->response.error_code, "RequestTimeout") == 0);
}

static ferry_status give_up(const ferry_http_request *r, const ferry_http_outcome *o,
                            unsigned tries, ferry_error *err)
{
    char count[32] = "";
    if (tries > 1)
        snprintf(count, sizeof(count), " in %u tries", tries);
    if (o->fault != FERRY_HTTP_NO_FAULT)
        return ferry_fail(err, FERRY_E_IO, "cannot read %s%s: %s", r->name, count, o->cause);

    const int status = o->response.status;
    const char *code = o->response.error_code;
    const bool is_missing = status == 404 || status == 410 || strcmp(code, "RepoNotFound") == 0;
    const bool is_denied = status == 401 || status == 403;
    const char *hint = is_denied ? r->settings->refusal_hint : NULL;
    const char *meaning = is_missing  ? "not found"
                          : is_denied ? "access denied"
                                      : "the request failed";
    return ferry_fail(err, is_missing ? FERRY_E_NOT_FOUND : FERRY_E_IO,
                      "cannot read %s%s: %s (HTTP %d%s%s)%s%s", r->name, count, meaning, status,
                      *code != '\0' ? ", " : "", code, hint != NULL ? "; " : "",
                      hint != NULL ? hint : "");
}

/* The jitter keeps requests that failed together from coming back together. */
static uint64_t backoff_ns(unsigned failures, const ferry_http_response *response)
{
    const uint64_t most =
        ferry_min(FIRST_BACKOFF_NS << ferry_min(failures - 1, 16), LONGEST_BACKOFF_NS);
    const uint64_t jitter = (ferry_now_ns() * UINT64_C(0x9e3779b97f4a7c15) >> 16) % (most / 2);
    return ferry_max(most / 2, response->retry_after_s * FERRY_SECOND) + jitter;
}

/* Marks a response that ended properly, but without all the bytes, as dropped. */
static bool is_complete(const ferry_http_sink *sink, ferry_http_outcome *o)
{
    const bool has_ended =
        o->fault == FERRY_HTTP_NO_FAULT && ferry_http_is_answer(o->response.status);
    if (!sink->resumes)
        return has_ended;
    if (has_ended && sink->offset < sink->end) {
        o->fault = FERRY_HTTP_DROPPED;
        snprintf(o->cause, sizeof(o->cause), "the server sent less than was asked for");
    }
    return sink->offset == sink->end;
}

/* Rises whenever a request brings bytes from the URL's server, or now and then from another. */
static atomic_uint *deliveries_from(const char *url)
{
    static atomic_uint counters[64];
    const char *host = url + strcspn(url, "/");
    size_t hash = 0;
    for (host += strspn(host, "/"); *host != '\0' && *host != '/'; host++)
        hash = hash * 31 + (unsigned char)*host;
    return &counters[hash % FERRY_COUNT_OF(counters)];
}

/* The tries that have brought nothing, since the last one that did. */
typedef struct tally {
    unsigned tries;
    unsigned failures; /* those of them that count */
    unsigned stalls;
    unsigned deliveries; /* as of the last one */
} tally;

/*
 * A server that takes only a few requests at a time turns the others away. So a failure counts only
 * if the server has delivered nothing since the last one.
 */
static bool may_try_again(const ferry_http_request *r, const ferry_http_sink *sink,
                          const ferry_http_outcome *o, tally *t)
{
    const unsigned deliveries = *deliveries_from(r->url);
    const bool is_crowded = deliveries != t->deliveries && t->tries < MOST_TRIES_WHILE_CROWDED;
    t->deliveries = deliveries;
    t->tries++;
    t->failures = is_crowded ? 1 : t->failures + 1;
    t->stalls = (is_crowded ? 0 : t->stalls) + (o->fault == FERRY_HTTP_STALLED);
    return may_pass(o) && t->failures <= r->settings->retries && t->stalls < MOST_STALLS &&
           (o->fault != FERRY_HTTP_UNREACHABLE || sink->resumes ||
            t->failures < MOST_FIRST_CONNECTS);
}

ferry_status ferry_http_get(ferry_http_request *r, ferry_http_sink *sink, ferry_error *err)
{
    atomic_uint *deliveries = deliveries_from(r->url);
    for (tally t = {.deliveries = *deliveries};;) {
        const bool took_shortcut = r->shortcut != NULL;
        const uint64_t offset = sink->offset;
        ferry_http_outcome o;
        FERRY_TRY(follow(r, sink, &o, err));
        const bool is_done = is_complete(sink, &o);
        if (is_done || sink->offset > offset) {
            t = (tally){.deliveries = ++*deliveries};
            if (is_done)
                return FERRY_OK;
            continue;
        }
        ferry_free(r->shortcut);
        r->shortcut = NULL;
        if (took_shortcut && !may_pass(&o)) /* a signed URL expires */
            continue;
        if (!may_try_again(r, sink, &o, &t))
            return give_up(r, &o, t.tries, err);
        FERRY_TRY(ferry_interrupt_sleep(backoff_ns(t.failures, &o.response), err));
    }
}

/* ---- Texts ---- */

typedef struct text_sink {
    ferry_http_sink sink;
    const char *name;
    char *text;
    size_t bytes;
    size_t capacity;
} text_sink;

static ferry_status write_text(ferry_http_sink *sink, const char *data, size_t bytes,
                               ferry_error *err)
{
    text_sink *t = (text_sink *)sink;
    if (t->bytes + bytes > LONGEST_TEXT)
        return ferry_fail(err, FERRY_E_IO, "cannot read %s: the server's answer is over %d bytes",
                          t->name, LONGEST_TEXT);
    FERRY_TRY(FERRY_RESERVE(t->text, t->capacity, t->bytes + bytes + 1, err));
    memcpy(t->text + t->bytes, data, bytes);
    t->bytes += bytes;
    t->text[t->bytes] = '\0';
    return FERRY_OK;
}

static ferry_status begin_text(ferry_http_sink *sink, const ferry_http_response *response,
                               ferry_error *err)
{
    (void)response;
    ((text_sink *)sink)->bytes = 0;
    return write_text(sink, "", 0, err);
}

ferry_status ferry_http_get_text(ferry_http_request *request, char **text, size_t *bytes,
                                 ferry_error *err)
{
    text_sink t = {.sink = {.begin = begin_text, .write = write_text}, .name = request->name};
    const ferry_status status = ferry_http_get(request, &t.sink, err);
    ferry_free(request->shortcut);
    request->shortcut = NULL;
    *text = t.text;
    *bytes = t.bytes;
    return status;
}
