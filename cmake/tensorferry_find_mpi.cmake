# Sets ferry_mpi_targets to MPI's target for each of C and C++ that is enabled, or else to nothing.
# C++ needs its own, since some <mpi.h> bring in bindings that are in a library of their own.
get_property(_ferry_languages GLOBAL PROPERTY ENABLED_LANGUAGES)
list(FILTER _ferry_languages INCLUDE REGEX "^(C|CXX)$")
set(ferry_mpi_targets "")
if(_ferry_languages)
  find_package(MPI QUIET COMPONENTS ${_ferry_languages})
endif()
foreach(_ferry_language IN LISTS _ferry_languages)
  if(MPI_${_ferry_language}_FOUND)
    list(APPEND ferry_mpi_targets MPI::MPI_${_ferry_language})
  endif()
endforeach()
