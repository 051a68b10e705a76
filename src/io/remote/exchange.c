#include "io/remote/exchange.h"

#include <ctype.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "base/numbers.h"
#include "io/remote/connection.h"

enum {
    /* Few system calls, and yet the bytes are still in the core's cache when they are copied out.
     */
    RECEIVE_BUFFER_BYTES = 128 << 10,
    /* CURLOPT_QUICK_EXIT of libcurl 7.87, without which a cancelled request waits for DNS. */
    OPTION_QUICK_EXIT = 322,
    /* CURLOPT_AWS_SIGV4 of libcurl 7.75. */
    OPTION_AWS_SIGV4 = 10305,
    /* CURLINFO_CAPATH of libcurl 7.84. */
    INFO_CA_FOLDER = CURLINFO_STRING + 62,
};

/* S3 wants the payload's hash as a header, which libcurl before 8.0 leaves out. A GET has none. */
#define EMPTY_SHA256 "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"

typedef struct exchange {
    ferry_connection *connection;
    ferry_http_sink *sink;
    ferry_http_response *response;
    struct curl_slist *headers;
    uint64_t content_length;
    bool has_headers;
    bool has_hung_up;
    bool skips_bundle;
    CURLcode code;
    ferry_status status; /* the sink's */
    ferry_error *err;
    char curl_message[CURL_ERROR_SIZE];
    size_t refusal_bytes;
    char refusal[4096]; /* the start of a body that is not for the sink */
} exchange;

/* ---- The response ---- */

/* The number at `*text`, which it moves past; or FERRY_HTTP_UNKNOWN. */
static uint64_t read_number(const char **text)
{
    if (!isdigit((unsigned char)**text))
        return FERRY_HTTP_UNKNOWN;
    char *end = NULL;
    const unsigned long long number = strtoull(*text, &end, 10);
    *text = end;
    return number <= INT64_MAX ? number : FERRY_HTTP_UNKNOWN;
}

static uint64_t number_after(const char *text, const char *mark)
{
    const char *found = strcasestr(text, mark);
    return found != NULL ? read_number(&(const char *){found + strlen(mark)}) : FERRY_HTTP_UNKNOWN;
}

/* A message quotes the word, so it is cut at anything that could carry more than a name. */
static void copy_word(char *word, size_t room, const char *text)
{
    size_t length = 0;
    while (isalnum((unsigned char)text[length]) || text[length] == '.' || text[length] == '-')
        length++;
    snprintf(word, room, "%.*s", (int)length, text);
}

static void read_header(exchange *x, const char *name, const char *value)
{
    ferry_http_response *r = x->response;
    if (strcasecmp(name, "content-range") == 0) {
        r->first_byte = number_after(value, "bytes ");
        r->file_size = number_after(value, "/");
    } else if (strcasecmp(name, "content-length") == 0) {
        x->content_length = read_number(&value);
    } else if (strcasecmp(name, "content-encoding") == 0) {
        /* Some S3 clients store "aws-chunked" with an object, which says only how they sent it. */
        r->is_encoded = *value != '\0' && strcasecmp(value, "identity") != 0 &&
                        strcasecmp(value, "aws-chunked") != 0;
    } else if (strcasecmp(name, "etag") == 0) {
        snprintf(r->etag, sizeof(r->etag), "%s", value);
    } else if (strcasecmp(name, "last-modified") == 0) {
        snprintf(r->last_modified, sizeof(r->last_modified), "%s", value);
    } else if (strcasecmp(name, "x-amz-bucket-region") == 0) {
        copy_word(r->bucket_region, sizeof(r->bucket_region), value);
    } else if (strcasecmp(name, "x-error-code") == 0) {
        copy_word(r->error_code, sizeof(r->error_code), value);
    } else if (strcasecmp(name, "ratelimit") == 0 && r->status == 429) { /* the hub's */
        const uint64_t reset = number_after(value, "t=");
        if (number_after(value, "r=") == 0 && reset != FERRY_HTTP_UNKNOWN)
            r->retry_after_s = reset;
    }
}

/* Returns what a callback of libcurl's should: anything but `bytes` ends the request. */
static size_t go_on(exchange *x, size_t bytes)
{
    x->has_hung_up |= x->status != FERRY_OK || x->sink->is_full;
    return x->has_hung_up ? 0 : bytes;
}

static void end_headers(exchange *x)
{
    ferry_http_response *r = x->response;
    x->has_headers = true;
    if (r->status == 200) {
        r->first_byte = 0;
        r->file_size = x->content_length;
    }
    if (ferry_http_is_answer(r->status))
        x->status = x->sink->begin(x->sink, r, x->err);
}

static size_t on_header(char *data, size_t one, size_t bytes, void *context)
{
    (void)one;
    exchange *x = context;
    x->connection->heard_at_ns = ferry_now_ns();
    if (x->has_headers) /* a trailer */
        return bytes;
    char line[512];
    size_t length = ferry_min(bytes, sizeof(line) - 1);
    while (length > 0 && isspace((unsigned char)data[length - 1]))
        length--;
    snprintf(line, sizeof(line), "%.*s", (int)length, data);

    char *colon = strchr(line, ':');
    if (strncmp(line, "HTTP/", strlen("HTTP/")) == 0) {
        *x->response = (ferry_http_response){.status = (int)ferry_min(number_after(line, " "), 999),
                                             .first_byte = FERRY_HTTP_UNKNOWN,
                                             .file_size = FERRY_HTTP_UNKNOWN};
        x->content_length = FERRY_HTTP_UNKNOWN;
    } else if (colon != NULL) {
        *colon = '\0';
        read_header(x, line, colon + 1 + strspn(colon + 1, " \t"));
    } else if (length == 0 && x->response->status >= 200) {
        end_headers(x);
    }
    return go_on(x, bytes);
}

static size_t on_body(char *data, size_t one, size_t bytes, void *context)
{
    (void)one;
    exchange *x = context;
    x->connection->heard_at_ns = ferry_now_ns();
    if (x->has_headers && ferry_http_is_answer(x->response->status)) {
        x->status = x->sink->write(x->sink, data, bytes, x->err);
    } else {
        const size_t kept = ferry_min(bytes, sizeof(x->refusal) - 1 - x->refusal_bytes);
        memcpy(x->refusal + x->refusal_bytes, data, kept);
        x->refusal_bytes += kept;
        x->has_hung_up = kept < bytes;
    }
    return go_on(x, bytes);
}

/* ---- The request ---- */

static int on_socket(void *context, curl_socket_t socket, curlsocktype purpose)
{
    (void)context, (void)purpose;
    fcntl(socket, F_SETFD, FD_CLOEXEC);
    return CURL_SOCKOPT_OK;
}

#define SET(option, value)                                                                         \
    (ferry_curl.easy_setopt(x->connection->easy, (CURLoption)(option), (value)) == CURLE_OK)

static bool add_header(exchange *x, const char *start, const char *rest)
{
    char *line = ferry_format(NULL, "%s%s", start, rest);
    struct curl_slist *longer = line != NULL ? ferry_curl.slist_append(x->headers, line) : NULL;
    ferry_free(line);
    if (longer != NULL)
        x->headers = longer;
    return longer != NULL;
}

static ferry_status set_credentials(exchange *x, const ferry_http_settings *s, ferry_error *err)
{
    bool is_set =
        s->bearer_token == NULL || add_header(x, "Authorization: Bearer ", s->bearer_token);
    if (s->access_key != NULL) {
        char scheme[128];
        snprintf(scheme, sizeof(scheme), "aws:amz:%s:s3", s->region);
        if (!SET(OPTION_AWS_SIGV4, scheme))
            return ferry_fail(err, FERRY_E_UNAVAILABLE,
                              "signing a request for S3 needs libcurl 7.75 or later");
        is_set =
            is_set && SET(CURLOPT_USERNAME, s->access_key) &&
            SET(CURLOPT_PASSWORD, s->secret_key) &&
            add_header(x, "x-amz-content-sha256: ", EMPTY_SHA256) &&
            (s->session_token == NULL || add_header(x, "x-amz-security-token: ", s->session_token));
    }
    return is_set ? FERRY_OK : ferry_fail(err, FERRY_E_NOMEM, "out of host memory for a request");
}

/*
 * libcurl trusts both a folder of certificates and a bundle. OpenSSL 3.0 takes 50 ms to parse the
 * bundle for each new connection, so that is left out until the folder has failed to suffice.
 */
static atomic_bool needs_bundle;

static bool set_authorities(exchange *x, const ferry_http_settings *s)
{
    const char *folder = NULL;
    if (s->ca_folder != NULL && SET(CURLOPT_CAPATH, s->ca_folder))
        folder = s->ca_folder;
    else
        ferry_curl.easy_getinfo(x->connection->easy, (CURLINFO)INFO_CA_FOLDER, &folder);
    x->skips_bundle = folder != NULL && !needs_bundle;
    if (x->skips_bundle)
        return SET(CURLOPT_CAINFO, (char *)NULL);
    return s->ca_file == NULL || SET(CURLOPT_CAINFO, s->ca_file);
}

static ferry_status set_options(exchange *x, const ferry_http_settings *s, const char *url,
                                ferry_error *err)
{
    char range[48];
    snprintf(range, sizeof(range), "%" PRIu64 "-%" PRIu64, x->sink->offset, x->sink->end - 1);
    (void)SET(OPTION_QUICK_EXIT, 1L);
    /* HTTP/2 would gain nothing, since each request has a connection to itself. */
    const bool is_set =
        SET(CURLOPT_URL, url) && SET(CURLOPT_PATH_AS_IS, (long)(s->region != NULL)) &&
        SET(CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1) && SET(CURLOPT_NOSIGNAL, 1L) &&
        SET(CURLOPT_USERAGENT, "tensorferry/" FERRY_VERSION) &&
        SET(CURLOPT_BUFFERSIZE, (long)RECEIVE_BUFFER_BYTES) &&
        SET(CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L) && SET(CURLOPT_SOCKOPTFUNCTION, on_socket) &&
        SET(CURLOPT_HEADERFUNCTION, on_header) && SET(CURLOPT_HEADERDATA, x) &&
        SET(CURLOPT_WRITEFUNCTION, on_body) && SET(CURLOPT_WRITEDATA, x) &&
        SET(CURLOPT_ERRORBUFFER, x->curl_message) &&
        (x->sink->end == 0 || SET(CURLOPT_RANGE, range)) && set_authorities(x, s) &&
        add_header(x, "Accept-Encoding: ", "identity") && SET(CURLOPT_HTTPHEADER, x->headers);
    return is_set ? FERRY_OK : ferry_fail(err, FERRY_E_NOMEM, "out of host memory for a request");
}

/* ---- The outcome ---- */

static ferry_http_fault classify(CURLcode code)
{
    switch (code) {
    case CURLE_OK:
        return FERRY_HTTP_NO_FAULT;
    case CURLE_OPERATION_TIMEDOUT:
        return FERRY_HTTP_STALLED;
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_CONNECT:
    case CURLE_SSL_CONNECT_ERROR:
        return FERRY_HTTP_UNREACHABLE;
    case CURLE_PARTIAL_FILE:
    case CURLE_GOT_NOTHING:
    case CURLE_SEND_ERROR:
    case CURLE_RECV_ERROR:
    case CURLE_SEND_FAIL_REWIND:
        return FERRY_HTTP_DROPPED;
    default:
        return FERRY_HTTP_HOPELESS;
    }
}

/* libcurl's detailed message may quote a proxy's URL, so it is shown only where it cannot. */
static void explain(const exchange *x, CURLcode code, uint64_t timeout_ns, ferry_http_outcome *o)
{
    const bool is_detailed =
        x->curl_message[0] != '\0' &&
        (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_RECV_ERROR ||
         code == CURLE_COULDNT_CONNECT || code == CURLE_SSL_CONNECT_ERROR ||
         code == CURLE_COULDNT_RESOLVE_HOST || code == CURLE_SSL_CACERT_BADFILE);
    if (code == CURLE_OPERATION_TIMEDOUT)
        snprintf(o->cause, sizeof(o->cause), "timed out: the server sent nothing for %" PRIu64 " s",
                 timeout_ns / FERRY_SECOND);
    else if (code == CURLE_PARTIAL_FILE || code == CURLE_GOT_NOTHING)
        snprintf(o->cause, sizeof(o->cause), "the server closed the connection early");
    else
        snprintf(o->cause, sizeof(o->cause), "%s",
                 is_detailed ? x->curl_message : ferry_curl.easy_strerror(code));
}

static ferry_status conclude(exchange *x, CURLcode code, uint64_t timeout_ns, ferry_http_outcome *o,
                             ferry_error *err)
{
    FERRY_TRY(x->status);
    if (code == CURLE_OUT_OF_MEMORY)
        return ferry_fail(err, FERRY_E_NOMEM, "libcurl is out of memory");
    if (x->has_hung_up)
        code = CURLE_OK;
    else if (code == CURLE_OK && !x->has_headers)
        code = CURLE_PARTIAL_FILE;
    o->fault = classify(code);
    explain(x, code, timeout_ns, o);

    /* The rest of an S3 error repeats the request, with its token. */
    const char *s3_code = strstr(x->refusal, "<Code>");
    if (s3_code != NULL)
        copy_word(o->response.error_code, sizeof(o->response.error_code),
                  s3_code + strlen("<Code>"));
    curl_off_t retry_after = 0;
    ferry_curl.easy_getinfo(x->connection->easy, CURLINFO_RETRY_AFTER, &retry_after);
    if (retry_after > 0)
        o->response.retry_after_s = (uint64_t)retry_after;
    const char *redirect = NULL;
    ferry_curl.easy_getinfo(x->connection->easy, CURLINFO_REDIRECT_URL, &redirect);
    if (redirect != NULL && (o->redirect = ferry_format(err, "%s", redirect)) == NULL)
        return FERRY_E_NOMEM;
    return FERRY_OK;
}

static ferry_status run(exchange *x, const ferry_http_settings *settings, const char *url,
                        bool sends_credentials, ferry_http_outcome *outcome, ferry_error *err)
{
    *outcome = (ferry_http_outcome){0};
    x->response = &outcome->response;
    x->sink->is_full = false;
    FERRY_TRY(ferry_connection_take(&x->connection, err));
    ferry_status status = sends_credentials ? set_credentials(x, settings, err) : FERRY_OK;
    if (status == FERRY_OK)
        status = set_options(x, settings, url, err);
    if (status == FERRY_OK)
        status = ferry_connection_run(x->connection, settings->timeout_ns, &x->code, err);
    if (status == FERRY_OK)
        status = conclude(x, x->code, settings->timeout_ns, outcome, err);
    ferry_connection_give_back(x->connection);
    ferry_curl.slist_free_all(x->headers);
    return status;
}

ferry_status ferry_http_exchange(const ferry_http_settings *settings, const char *url,
                                 bool sends_credentials, ferry_http_sink *sink,
                                 ferry_http_outcome *outcome, ferry_error *err)
{
    exchange x = {.sink = sink, .err = err};
    FERRY_TRY(run(&x, settings, url, sends_credentials, outcome, err));
    if (!x.skips_bundle ||
        (x.code != CURLE_PEER_FAILED_VERIFICATION && x.code != CURLE_SSL_CACERT_BADFILE))
        return FERRY_OK;
    needs_bundle = true;
    x = (exchange){.sink = sink, .err = err};
    return run(&x, settings, url, sends_credentials, outcome, err);
}
