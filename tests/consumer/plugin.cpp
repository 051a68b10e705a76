/* A plug-in that starts a transfer from a static initialiser, and waits for it later. */
#include <cstdio>
#include <vector>

#include <tensorferry/ferry.h>

#if !FERRY_VERSION_AT_LEAST(1, 0, 0) || !FERRY_VERSION_AT_LEAST(0, 99, 99) ||                      \
    FERRY_VERSION_AT_LEAST(FERRY_VERSION_MAJOR, FERRY_VERSION_MINOR, FERRY_VERSION_PATCH + 1) ||   \
    FERRY_VERSION_AT_LEAST(FERRY_VERSION_MAJOR, FERRY_VERSION_MINOR + 1, 0)
#error "FERRY_VERSION_AT_LEAST is wrong"
#endif

namespace
{

const int64_t count = 1 << 20;
const std::vector<float> source(count, 7);
std::vector<float> destination(count);
ferry_error err;

ferry_ticket *start()
{
    ferry_pair pair{};
    pair.dst = ferry_view_of(destination.data(), FERRY_F32, 1, &count);
    pair.src = ferry_view_of(source.data(), FERRY_F32, 1, &count);
    ferry_ticket *ticket = nullptr;
    return ferry_copy_many_async(&pair, 1, nullptr, &ticket, &err) == FERRY_OK ? ticket : nullptr;
}

ferry_ticket *const ticket = start();

} // namespace

extern "C" bool finish()
{
    const uint64_t a_minute_ns = 60000000000;
    const bool has_arrived =
        ticket != nullptr && ferry_ticket_wait(ticket, FERRY_DONE, a_minute_ns, &err) == FERRY_OK;
    ferry_ticket_release(ticket);
    std::printf("%d.%d.%d %s%s\n", FERRY_VERSION_MAJOR, FERRY_VERSION_MINOR, FERRY_VERSION_PATCH,
                ferry_version(), err.message);
    return has_arrived && destination == source;
}
