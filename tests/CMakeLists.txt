pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)

set(unit_suites base plan struct_sizes view)
set(device_suites batch blocks capture cast cntk convert copy counters fairness faults file_formats
                  fork formats forms hardship iterator lane_order lanes load manual offload offload_views
                  omissions on_stream order park park_regions pinned placement prefetch quantize quantize_calls reduce
                  refusal reuse save save_async rows scales scratch serialize slices soak strided
                  remote sharded sync threads)
set(format_suites crash folder header)

add_executable(ferry_tests
  main.c reduce/scenarios.c soak/worker.c support/arithmetic.c support/buffer.c support/disk.c
  support/failure.c support/feed.c support/files.c support/format_samples.c support/gradient.c
  support/harness.c support/rig_cpu.c support/rig_strict.c support/sample.c support/schedule.c
  support/strict_backend.c support/strict_memory.c support/strict_queue.c support/weights.c
  support/parking.c support/web_server.c)
foreach(suite ${unit_suites} ${device_suites} ${format_suites})
  target_sources(ferry_tests PRIVATE suites/${suite}.c)
endforeach()
include(manual.cmake)
target_include_directories(ferry_tests PRIVATE . ${CMAKE_CURRENT_BINARY_DIR})
list(JOIN FERRY_SANITIZE , sanitizers)
target_compile_definitions(ferry_tests PRIVATE SANITIZERS="${sanitizers}"
                                               EMULATOR="${CMAKE_CROSSCOMPILING_EMULATOR}")
target_link_libraries(ferry_tests PRIVATE ferry_objects ferry_collective PkgConfig::cmocka)
# See support/disk.c.
foreach(call fallocate64 fsync linkat mincore openat64 pread64 pwrite64 renameat unlinkat)
  target_link_options(ferry_tests PRIVATE LINKER:--wrap=${call})
endforeach()

add_subdirectory(fuzz)

# The sanitizers are slow. They skip the longest of the CPU's suites, whose routes other suites take
# on the strict device. ThreadSanitizer also skips what is about arithmetic or parsing.
set(not_sanitized "^cpu[.](blocks|copy|crash|faults|file_formats|remote|rows|scales)$")
if("thread" IN_LIST FERRY_SANITIZE)
  string(APPEND not_sanitized "|^cpu[.](convert|load|offload|on_stream|reuse|slices)$"
         "|[.](blocks|cast|cntk|file_formats|folder|formats|forms|header|park|plan|scales|view)$")
endif()

function(add_suites rig)
  foreach(suite ${ARGN})
    if(FERRY_SANITIZE AND ${rig}.${suite} MATCHES "${not_sanitized}")
      continue()
    endif()
    add_test(NAME ${rig}.${suite} COMMAND ferry_tests ${rig} ${suite})
    set_tests_properties(${rig}.${suite} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300)
  endforeach()
endfunction()

add_suites(cpu ${unit_suites} ${format_suites} ${device_suites})
add_suites(strict ${device_suites})
add_suites(cuda ${device_suites})
if(FERRY_WITH_CUDA)
  target_sources(ferry_tests PRIVATE support/lockstep.c support/rig_cuda.c suites/cuda.c)
  target_link_libraries(ferry_tests PRIVATE CUDA::cudart_static)
  target_compile_definitions(ferry_tests PRIVATE TESTS_WITH_CUDA)
  add_suites(cuda cuda)
  add_test(NAME double_buffer COMMAND double_buffer)
  set_tests_properties(double_buffer PROPERTIES SKIP_RETURN_CODE 77)
endif()
if(FERRY_WITH_CUDA AND FERRY_NVTX_DIR)
  add_library(test_profiler MODULE support/profiler.c)
  target_include_directories(test_profiler SYSTEM PRIVATE ${FERRY_NVTX_DIR})
  add_test(NAME ranges COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/ranges.sh $<TARGET_FILE:test_profiler>
                               $<TARGET_FILE:ferry_tests>)
endif()

if(TARGET tensorferry_mpi)
  add_executable(ferry_mpi_tests reduce/over_mpi.c reduce/scenarios.c)
  target_include_directories(ferry_mpi_tests PRIVATE . ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(ferry_mpi_tests PRIVATE tensorferry_mpi)
  foreach(run cpu.1 cpu.2 cpu.3 cpu.4 cuda.2)
    string(REPLACE . ";" parts ${run})
    list(POP_FRONT parts device ranks)
    add_test(NAME mpi.${run} COMMAND ${PROJECT_SOURCE_DIR}/scripts/mpirun.sh ${ranks}
                                     $<TARGET_FILE:ferry_mpi_tests> ${device})
    set_tests_properties(mpi.${run} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 120)
  endforeach()
endif()

if(NOT "thread" IN_LIST FERRY_SANITIZE)
  add_test(NAME command COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/command.sh $<TARGET_FILE:tensorferry_cli>
                                ${PROJECT_BINARY_DIR}/examples)
endif()
if(NOT FERRY_SANITIZE)
  add_test(NAME install COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/install.sh ${PROJECT_BINARY_DIR})
  add_test(NAME embed COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/embed.sh)
endif()
if(BUILD_SHARED_LIBS AND NOT FERRY_SANITIZE)
  add_test(NAME released COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/released.sh ${PROJECT_BINARY_DIR})
  set_tests_properties(released PROPERTIES SKIP_RETURN_CODE 77)
endif()
