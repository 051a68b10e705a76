# Sets FERRY_WITH_CUDA and FERRY_NVTX_DIR, and provides ferry_embed_kernels().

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

# Compiles NAME.cu to a fatbin, and adds it to the target as the array ferry_NAME_fatbin.
function(ferry_embed_kernels target source)
  # Machine code for each major architecture, and PTX for those to come.
  set(architectures 75 80 90)
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND architectures 100 120)
  endif()
  set(flags -gencode=arch=compute_75,code=compute_75)
  foreach(architecture ${architectures})
    list(APPEND flags -gencode=arch=compute_${architecture},code=sm_${architecture})
  endforeach()
  if(FERRY_WERROR)
    list(APPEND flags -Werror=all-warnings)
  endif()

  get_filename_component(name ${source} NAME_WE)
  set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/${name}.fatbin)
  add_custom_command(
    OUTPUT ${fatbin}.c
    COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} -fatbin -O3 -std=c++17 --no-compress ${flags}
            -I${PROJECT_SOURCE_DIR}/src -o ${fatbin} ${CMAKE_CURRENT_SOURCE_DIR}/${source}
    COMMAND ${CMAKE_COMMAND} -DINPUT=${fatbin} -DSYMBOL=ferry_${name}_fatbin
            -P ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake
    DEPENDS ${source} ${ARGN} ${PROJECT_SOURCE_DIR}/cmake/Embed.cmake
    VERBATIM)
  target_sources(${target} PRIVATE ${fatbin}.c)
endfunction()
