/* From C++: saves the transpose of a matrix as bfloat16, with a handle in a unique_ptr. */
#include <array>
#include <iostream>
#include <memory>

#include <tensorferry/ferry.h>

namespace
{

using tensor_ptr = std::unique_ptr<ferry_tensor, decltype(&ferry_tensor_release)>;

ferry_status save_transposed(const char *path, ferry_error &err)
{
    const std::array<float, 6> values = {1, 2, 3, 4, 5, 6};
    const std::array<int64_t, 2> shape = {3, 2};
    const std::array<int64_t, 2> strides = {sizeof(float), 3 * sizeof(float)};
    ferry_view transposed = ferry_view_of(values.data(), FERRY_F32, 2, shape.data());
    transposed.strides = strides.data();

    ferry_device *device = nullptr;
    ferry_tensor *created = nullptr;
    ferry_status status = ferry_device_get(nullptr, &device, &err);
    if (status == FERRY_OK)
        status = ferry_tensor_create(device, FERRY_BF16, 2, shape.data(), &created, &err);
    if (status != FERRY_OK)
        return status;

    const tensor_ptr tensor(created, ferry_tensor_release);
    const ferry_entry entry = {"transposed", *ferry_tensor_view(tensor.get()), 0};
    status = ferry_copy(&entry.view, &transposed, nullptr, &err);
    return status == FERRY_OK ? ferry_checkpoint_save(path, &entry, 1, nullptr, &err) : status;
}

} // namespace

int main(int argc, char **argv)
{
    if (argc != 2) {
        std::cerr << "usage: transpose FILE\n";
        return 2;
    }
    ferry_error err;
    if (save_transposed(argv[1], err) == FERRY_OK)
        return 0;
    std::cerr << err.message << '\n';
    return 1;
}
