#include "io/remote/curl.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "base/fork.h"

struct ferry_curl ferry_curl;

static ferry_error open_failure;
static pthread_rwlock_t gate; /* calls share it; a fork and exit() take it alone */
static bool is_exiting;

static void create_gate(void)
{
    pthread_rwlockattr_t attributes;
    pthread_rwlockattr_init(&attributes);
    pthread_rwlockattr_setkind_np(&attributes, PTHREAD_RWLOCK_PREFER_WRITER_NONRECURSIVE_NP);
    pthread_rwlock_init(&gate, &attributes);
    pthread_rwlockattr_destroy(&attributes);
}

static void close_gate(void)
{
    pthread_rwlock_wrlock(&gate);
}

FERRY_AT_LOAD set_up(void)
{
    create_gate();
    ferry_fork_register(FERRY_FORK_CURL, NULL, create_gate);
    ferry_fork_register_in_parent(FERRY_FORK_CURL, close_gate, ferry_curl_leave);
}

ferry_status ferry_curl_enter(ferry_error *err)
{
    pthread_rwlock_rdlock(&gate);
    if (!is_exiting)
        return FERRY_OK;
    ferry_curl_leave();
    return ferry_fail(err, FERRY_E_UNAVAILABLE, "the process is exiting");
}

void ferry_curl_leave(void)
{
    pthread_rwlock_unlock(&gate);
}

static void refuse_calls(void)
{
    close_gate();
    is_exiting = true;
    ferry_curl_leave();
}

static ferry_status find(void *library, const char *name, void *member, ferry_error *err)
{
    void *function = dlsym(library, name);
    if (function == NULL)
        return ferry_fail(err, FERRY_E_UNAVAILABLE,
                          "libcurl is too old: it has no %s, so install version 7.66 or later",
                          name);
    memcpy(member, &function, sizeof(function));
    return FERRY_OK;
}

static ferry_status load(ferry_error *err)
{
    /* Debian's git brings only the second. */
    void *library = dlopen("libcurl.so.4", RTLD_NOW | RTLD_LOCAL);
    if (library == NULL && (library = dlopen("libcurl-gnutls.so.4", RTLD_NOW | RTLD_LOCAL)) == NULL)
        return ferry_fail(err, FERRY_E_UNAVAILABLE,
                          "a URL needs libcurl, but libcurl.so.4 cannot be loaded: install it "
                          "(libcurl4 on Debian and Ubuntu)");
#define FIND(name) FERRY_TRY(find(library, "curl_" #name, &ferry_curl.name, err));
    FERRY_CURL_FUNCTIONS(FIND)
    if (ferry_curl.global_init(CURL_GLOBAL_DEFAULT) != CURLE_OK)
        return ferry_fail(err, FERRY_E_UNAVAILABLE, "libcurl failed to start");
    /* The TLS library has registered its handler by now, and the last to be registered runs first.
     */
    (void)atexit(refuse_calls);
    return FERRY_OK;
}

static void load_once(void)
{
    load(&open_failure);
}

ferry_status ferry_curl_open(ferry_error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    /* Not within the gate: a library that registers a fork handler would wait for a fork there. */
    pthread_once(&once, load_once);
    return ferry_error_forward(err, &open_failure);
}
