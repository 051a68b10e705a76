add_library(ferry_bench STATIC
  bench.c checkpoint.c conversions.c copies.c engine.c lanes.c llama.c many.c measure.c on_stream.c
  peer_host.c plans.c prefetch.c quantizer.c random.c report.c scalar_quantizer.c scratch.c)
target_include_directories(ferry_bench PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(ferry_bench PUBLIC tensorferry PkgConfig::ferry_jansson PRIVATE Threads::Threads m)
if(FERRY_WITH_CUDA)
  target_sources(ferry_bench PRIVATE peer_cuda.c)
  ferry_add_cuda_source(ferry_bench compute.cu compute.h)
  target_compile_definitions(ferry_bench PRIVATE BENCH_WITH_CUDA)
endif()

add_executable(make_checkpoint make_checkpoint.c)
target_link_libraries(make_checkpoint PRIVATE ferry_bench)

if(TARGET tensorferry_mpi)
  add_executable(bench_allreduce allreduce.c)
  target_link_libraries(bench_allreduce PRIVATE ferry_bench tensorferry_mpi)
endif()
