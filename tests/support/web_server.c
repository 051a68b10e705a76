#include "support/web_server.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <unistd.h>

static void answer(const web_server *server, int client)
{
    char request[4096] = "";
    for (size_t length = 0; strstr(request, "\r\n\r\n") == NULL;) {
        const ssize_t got = recv(client, request + length, sizeof(request) - 1 - length, 0);
        if (got <= 0)
            return;
        length += (size_t)got;
    }
    const char *range = strstr(request, "bytes=");
    char *dash = NULL;
    const size_t first = range != NULL ? strtoul(range + strlen("bytes="), &dash, 10) : 0;
    const size_t end =
        ferry_min(dash != NULL ? strtoul(dash + 1, NULL, 10) + 1 : SIZE_MAX, server->bytes);
    char head[256];
    snprintf(head, sizeof(head),
             "HTTP/1.1 206 Partial Content\r\nConnection: close\r\nETag: \"1\"\r\n"
             "Content-Length: %zu\r\nContent-Range: bytes %zu-%zu/%zu\r\n\r\n",
             end - first, first, end - 1, server->bytes);
    send(client, head, strlen(head), MSG_NOSIGNAL);
    send(client, (const char *)server->data + first,
         ferry_min(end - first, server->drops_after != 0 ? server->drops_after : SIZE_MAX),
         MSG_NOSIGNAL);
}

static void *serve(void *context)
{
    const web_server *server = context;
    for (int client; (client = accept(server->listener, NULL, NULL)) >= 0; close(client))
        answer(server, client);
    return NULL;
}

void web_server_start(web_server *server)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof(address);
    server->listener = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(bind(server->listener, (struct sockaddr *)&address, length), 0);
    assert_int_equal(listen(server->listener, 256), 0);
    assert_int_equal(getsockname(server->listener, (struct sockaddr *)&address, &length), 0);
    snprintf(server->url, sizeof(server->url), "http://127.0.0.1:%d/file", ntohs(address.sin_port));
    setenv("no_proxy", "127.0.0.1", true);
    assert_int_equal(pthread_create(&server->thread, NULL, serve, server), 0);
}

void web_server_stop(web_server *server)
{
    shutdown(server->listener, SHUT_RDWR);
    pthread_join(server->thread, NULL);
    close(server->listener);
}
