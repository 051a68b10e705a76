# Sets FERRY_WITH_CUDA and FERRY_NVTX_DIR, and provides the two ways to build .cu files.

set(FERRY_WITH_CUDA OFF)
if(FERRY_CUDA)
  find_package(CUDAToolkit 12 QUIET)
  if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
    set(FERRY_WITH_CUDA ON)
    find_path(FERRY_NVTX_DIR nvtx3/nvToolsExt.h PATHS ${CUDAToolkit_INCLUDE_DIRS} NO_DEFAULT_PATH)
  endif()
endif()
if(FERRY_CUDA AND NOT FERRY_WITH_CUDA)
  message(NOTICE "No nvcc of CUDA 12 or later was found: this build is CPU-only.")
endif()

# Machine code for each major architecture, and PTX for those to come.
set(ferry_architectures 75 80 90)
if(FERRY_ARCHITECTURES)
  set(ferry_architectures ${FERRY_ARCHITECTURES})
elseif(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND ferry_architectures 100 120)
endif()
set(ferry_nvcc_flags -O3 -std=c++17 -gencode=arch=compute_75,code=compute_75)
foreach(architecture ${ferry_architectures})
  list(APPEND ferry_nvcc_flags -gencode=arch=compute_${architecture},code=sm_${architecture})
endforeach()
if(FERRY_WERROR)
  list(APPEND ferry_nvcc_flags -Werror=all-warnings)
endif()

# Adds a .cu file that uses the CUDA runtime to a C target. It must need no C++ run-time library.
function(ferry_add_cuda_source target source)
  file(GLOB headers ${PROJECT_SOURCE_DIR}/include/tensorferry/*.h)
  set(object ${CMAKE_CURRENT_BINARY_DIR}/${source}.o)
  add_custom_command(
    OUTPUT ${object}
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -c ${ferry_nvcc_flags}
            -Xcompiler=-fPIC,-fno-exceptions,-fno-threadsafe-statics
            -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/include
            -o ${object} ${CMAKE_CURRENT_SOURCE_DIR}/${source}
    DEPENDS ${source} ${headers} ${ARGN}
    VERBATIM)
  target_sources(${target} PRIVATE ${object})
  set_target_properties(${target} PROPERTIES LINKER_LANGUAGE C)
  # Static, so that the program still runs where there is no toolkit.
  target_link_libraries(${target} PRIVATE CUDA::cudart_static)
endfunction()

# Compiles NAME.cu to a fatbin, and adds it to the target as the array ferry_NAME_fatbin.
# A fused multiply-add would give other bits than the host does.
function(ferry_embed_kernels target source)
  get_filename_component(name ${source} NAME_WE)
  set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/${name}.fatbin)
  add_custom_command(
    OUTPUT ${fatbin}
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -fatbin --no-compress -fmad=false ${ferry_nvcc_flags}
            -I${PROJECT_SOURCE_DIR}/src -I${PROJECT_SOURCE_DIR}/include
            -o ${fatbin} ${CMAKE_CURRENT_SOURCE_DIR}/${source}
    DEPENDS ${source} ${ARGN}
    VERBATIM)
  configure_file(${PROJECT_SOURCE_DIR}/cmake/fatbin.c.in ${fatbin}.c @ONLY)
  set_source_files_properties(${fatbin}.c PROPERTIES OBJECT_DEPENDS ${fatbin} COMPILE_OPTIONS -fno-lto)
  target_sources(${target} PRIVATE ${fatbin}.c)
endfunction()
