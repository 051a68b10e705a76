# A project outside ours, which ../install.sh builds against the installed package.
cmake_minimum_required(VERSION 3.18)
project(consumer LANGUAGES C CXX)
find_package(tensorferry 1.0 REQUIRED OPTIONAL_COMPONENTS mpi)

add_executable(from_c load_checkpoint.c)
add_executable(from_cpp transpose.cpp)
target_link_libraries(from_c PRIVATE tensorferry::tensorferry)
target_link_libraries(from_cpp PRIVATE tensorferry::tensorferry)
if(tensorferry_mpi_FOUND)
  add_executable(with_mpi train_digits.c)
  target_link_libraries(with_mpi PRIVATE tensorferry::mpi m)
endif()
