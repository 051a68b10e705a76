/* Makes a reducer from C++, with no MPI running. */
#include <mpi.h>

#include <tensorferry/ferry.h>
#include <tensorferry/reduce.h>

int main()
{
    const MPI_Comm world = MPI_COMM_WORLD;
    const ferry_view scalar = ferry_view_of(nullptr, FERRY_F32, 0, nullptr);
    ferry_device *cpu = nullptr;
    ferry_reducer *reducer = nullptr;
    ferry_status status = ferry_device_get("cpu", &cpu, nullptr);
    if (status == FERRY_OK)
        status = ferry_reducer_create(&world, cpu, &scalar, 1, nullptr, &reducer, nullptr);
    return status == FERRY_E_UNAVAILABLE ? 0 : 1;
}
