add_library(ferry_bench STATIC
  bench.c checkpoint.c copies.c engine.c llama.c many.c measure.c peer_host.c random.c report.c)
target_include_directories(ferry_bench PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(ferry_bench PUBLIC tensorferry PkgConfig::jansson PRIVATE Threads::Threads)
if(FERRY_WITH_CUDA)
  # Static, so that the command still runs where there is no toolkit.
  target_sources(ferry_bench PRIVATE peer_cuda.c)
  target_link_libraries(ferry_bench PRIVATE CUDA::cudart_static)
  target_compile_definitions(ferry_bench PRIVATE BENCH_WITH_CUDA)
endif()

add_executable(make_checkpoint make_checkpoint.c)
target_link_libraries(make_checkpoint PRIVATE ferry_bench)
