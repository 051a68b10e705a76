# The tests link these objects directly, to reach what the shared library hides.
add_library(ferry_objects OBJECT
  base/alloc.c base/cpu_claims.c base/error.c base/exit.c base/fork.c base/isa.c base/machine.c
  base/options.c base/pages.c base/parse_size.c base/sort.c base/thread.c base/thread_pool.c
  base/trace.c
  base/interrupt.c base/network_threads.c
  io/lock.c io/read_ahead.c io/reader_file.c io/remote/aws.c io/remote/connection.c io/remote/curl.c
  io/remote/exchange.c io/remote/http.c io/remote/http_file.c io/remote/hub.c io/remote/hub_path.c
  io/remote/hub_settings.c io/remote/s3.c io/remote/s3_listing.c io/remote/settings.c
  io/remote/url.c io/remote/web.c
  io/direct_writer.c io/file.c io/local_file.c io/memory_file.c io/page_cache.c io/path.c
  tensor/block_types.c tensor/decoding.c kernels/decode.c
  plan/decode_runs.c plan/decoded_file.c plan/encoded.c engine/decode_stage.c
  checkpoint/decoded.c checkpoint/schemes.c
  tensor/box.c tensor/describe.c tensor/dtype.c tensor/form.c tensor/layout.c tensor/mapping.c
  tensor/named_layouts.c tensor/slice.c tensor/strided_range.c tensor/view.c
  kernels/box_copy.c kernels/cast.c kernels/convert.c kernels/copy.c kernels/pack.c
  backend/device.c backend/cpu/backend.c
  memory/allocator.c memory/arena.c memory/block.c memory/device_pool.c memory/handle_slab.c
  memory/pin.c memory/pinned_pool.c memory/scratch.c memory/staging.c
  memory/tensor.c memory/upload_ring.c memory/user_memory.c
  plan/conversion.c plan/cut.c plan/footprint.c plan/locator.c plan/overlap.c plan/plan.c
  plan/planner.c plan/routes.c plan/rows.c plan/runs.c plan/shared.c plan/strided.c
  engine/actions.c engine/callbacks.c engine/counters.c engine/dependencies.c engine/dispatch.c
  engine/engine.c engine/file_convert.c engine/gpu_stage.c engine/gpu_streams.c engine/host_stage.c
  engine/remote_stage.c engine/host_task.c engine/job.c engine/scheduler.c engine/stages.c engine/submit.c engine/ticket.c
  engine/tuner.c engine/user_streams.c
  direct/codec_pipeline.c direct/copy.c direct/direct.c direct/rows.c direct/on_stream.c
  copy/batch.c copy/copy.c copy/lane.c copy/placement.c copy/reusable_plan.c copy/sync.c
  copy/row_index.c copy/row_move.c copy/rows.c
  prefetch/minibatch.c prefetch/prefetcher.c
  offload/offload.c offload/operands.c offload/restore.c offload/segments.c offload/stash.c
  offload/walk.c
  park/changes.c park/host_pages.c park/mover.c park/park.c park/parking.c park/region.c
  park/resume.c kernels/hash.c
  quantize/calls.c quantize/gpu.c quantize/host.c quantize/request.c
  formats/archive.c formats/entry_list.c formats/format.c formats/gguf.c formats/gguf_values.c
  formats/inflated_file.c formats/json.c formats/limits.c formats/npy_header.c formats/numpy.c
  formats/pickle.c formats/pytorch.c formats/pytorch_names.c formats/pytorch_tensor.c
  formats/reader.c formats/safetensors.c formats/swapped_file.c formats/zip.c
  checkpoint/extract.c checkpoint/iterator.c checkpoint/metadata.c checkpoint/split.c
  checkpoint/checkpoint.c checkpoint/convention.c checkpoint/dequantize.c checkpoint/folder.c
  checkpoint/index.c checkpoint/listing.c checkpoint/load.c checkpoint/names.c checkpoint/open.c
  checkpoint/scale_grid.c checkpoint/scales.c checkpoint/save/cleanup.c checkpoint/save/companions.c
  checkpoint/save/destination.c checkpoint/save/journal.c checkpoint/save/manifest.c
  checkpoint/save/replace.c checkpoint/save/save.c checkpoint/save/save_lock.c
  checkpoint/save/serialize.c checkpoint/save/snapshot.c checkpoint/save/temp_file.c
  checkpoint/pieces.c checkpoint/save/sharded.c plan/joined_file.c
  checkpoint/save/transposed.c)
target_include_directories(ferry_objects PUBLIC . ../include)
target_include_directories(ferry_objects SYSTEM PRIVATE ${ferry_curl_INCLUDE_DIRS}) # opened at run time
set(dependencies PkgConfig::ferry_libraries Threads::Threads m ${CMAKE_DL_LIBS})
target_link_libraries(ferry_objects PUBLIC ${dependencies})
# The planner's inner loop calls exported functions, which nobody replaces.
target_compile_options(ferry_objects PRIVATE -fno-semantic-interposition)

# The compiler vectorises these. Fusing a multiply and an add would change the bits.
function(ferry_add_loops isa)
  set(sources kernels/loops_${isa}.c kernels/packing/${isa}.c)
  if(NOT isa STREQUAL neon) # every 64-bit Arm has NEON, so the portable build of these uses it
    list(APPEND sources kernels/decoder/${isa}.c kernels/quantizer/${isa}_32.c
                        kernels/quantizer/${isa}_64.c)
  endif()
  target_sources(ferry_objects PRIVATE ${sources})
  set_property(SOURCE ${sources} PROPERTY COMPILE_OPTIONS ${loop_options} ${ARGN})
endfunction()

set(loop_options -O3 -ffp-contract=off -fno-trapping-math -fno-math-errno -fno-lto)
if("address" IN_LIST FERRY_SANITIZE) # unrolled and instrumented, they take minutes to compile
  list(APPEND loop_options -O1)
endif()
set_property(SOURCE kernels/hash.c kernels/pack.c PROPERTY COMPILE_OPTIONS ${loop_options})
ferry_add_loops(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(ferry_objects PRIVATE kernels/copy_avx2.c kernels/copy_avx512.c)
  ferry_add_loops(avx2 -mavx2 -mf16c)
  ferry_add_loops(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  ferry_add_loops(neon)
endif()

if(FERRY_WITH_CUDA)
  target_sources(ferry_objects PRIVATE
    backend/cuda/backend.c backend/cuda/context.c backend/cuda/decode.c backend/cuda/driver.c
    backend/cuda/kernels.c backend/cuda/quantize.c backend/cuda/strips.c backend/cuda/tiles.c)
  target_include_directories(ferry_objects SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_definitions(ferry_objects PRIVATE FERRY_WITH_CUDA
                             $<$<BOOL:${FERRY_NVTX_DIR}>:FERRY_WITH_NVTX>)
  ferry_embed_kernels(ferry_objects backend/cuda/move.cu backend/move.h)
  ferry_embed_kernels(ferry_objects backend/cuda/rows.cu backend/row_copy.h)
  ferry_embed_kernels(ferry_objects backend/cuda/decode.cu backend/cuda/decode.h
                      backend/cuda/divisor.h kernels/decoder/block.h kernels/element.h
                      tensor/block_types.h tensor/scheme.h)
  ferry_embed_kernels(ferry_objects backend/cuda/strips.cu backend/cuda/strips.h
                      backend/cuda/divisor.h kernels/element.h tensor/affine.h)
  ferry_embed_kernels(ferry_objects backend/cuda/tiles.cu backend/cuda/tiles.h
                      backend/cuda/divisor.h)
  ferry_embed_kernels(ferry_objects backend/cuda/packing.cu backend/cuda/packing.h
                      kernels/packing/segment.h)
  ferry_embed_kernels(ferry_objects backend/cuda/hash.cu backend/cuda/packing.h kernels/hash.h
                      kernels/packing/segment.h)
  file(GLOB quantizer_headers backend/cuda/quantize_launch.h kernels/quantizer/*.h)
  foreach(width 32 64)
    ferry_embed_kernels(ferry_objects backend/cuda/quantize${width}.cu ${quantizer_headers}
                        backend/cuda/divisor.h kernels/element.h)
  endforeach()
endif()

# If it is shared, it exports what `map` lists, and its soname changes only if compatibility breaks.
function(ferry_add_library name alias map)
  add_library(${name} ${ARGN})
  add_library(tensorferry::${alias} ALIAS ${name})
  target_include_directories(${name} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                            $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  set_target_properties(${name} PROPERTIES EXPORT_NAME ${alias})
  if(BUILD_SHARED_LIBS)
    target_link_options(${name} PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/${map}
                                        LINKER:--no-undefined-version)
    set_target_properties(${name} PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 1
                          LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/${map})
  endif()
endfunction()

ferry_add_library(tensorferry tensorferry exports.map $<TARGET_OBJECTS:ferry_objects>)
target_link_libraries(tensorferry PRIVATE ${dependencies})
# nodelete: the engine's threads must not outlive their code, whichever shared object holds it.
if(BUILD_SHARED_LIBS)
  target_link_options(tensorferry PRIVATE LINKER:-z,nodelete LINKER:-Bsymbolic-functions)
else()
  target_link_options(tensorferry INTERFACE $<HOST_LINK:LINKER:-z,nodelete>)
endif()

# The tests run the all-reduce between threads too, so only its transport needs MPI.
add_library(ferry_collective OBJECT EXCLUDE_FROM_ALL collective/consensus.c collective/allreduce.c
            collective/reducer.c collective/plain.c collective/residuals.c collective/stripes.c)
target_include_directories(ferry_collective PUBLIC . ../include)
if(FERRY_WITH_MPI)
  ferry_add_library(tensorferry_mpi mpi collective/exports.map collective/mpi.c
                    $<TARGET_OBJECTS:ferry_collective>)
  if(BUILD_SHARED_LIBS) # the core hides these
    target_sources(tensorferry_mpi PRIVATE base/alloc.c base/error.c base/options.c base/thread.c)
  endif()
  target_include_directories(tensorferry_mpi PRIVATE .)
  # The installed package finds MPI anew, for the languages of the project that uses it.
  target_link_libraries(tensorferry_mpi PUBLIC tensorferry $<BUILD_INTERFACE:MPI::MPI_C>
                        PRIVATE Threads::Threads)
  if(MPI::MPI_CXX IN_LIST ferry_mpi_targets)
    target_link_libraries(tensorferry_mpi INTERFACE $<BUILD_INTERFACE:MPI::MPI_CXX>)
  endif()
  set_target_properties(tensorferry_mpi PROPERTIES INSTALL_RPATH "$ORIGIN")
endif()
