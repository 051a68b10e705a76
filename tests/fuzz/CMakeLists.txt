# Every test build compiles the targets. Only that of `make fuzz` has libFuzzer to link them with.
add_library(fuzz_invariants OBJECT invariants.c)
target_include_directories(fuzz_invariants PUBLIC ..)
target_link_libraries(fuzz_invariants PUBLIC ferry_objects)

add_executable(fuzz_format_seeds format_seeds.c ../support/format_samples.c)
target_include_directories(fuzz_format_seeds PRIVATE .. ../../src)
target_link_libraries(fuzz_format_seeds PRIVATE PkgConfig::zip)
add_custom_target(fuzzers DEPENDS fuzz_format_seeds)

# Any further arguments are definitions.
function(add_fuzzer parser source)
  if("fuzzer-no-link" IN_LIST FERRY_SANITIZE)
    add_executable(fuzz_${parser} ${source})
    target_link_options(fuzz_${parser} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(fuzz_${parser} OBJECT ${source})
  endif()
  target_compile_definitions(fuzz_${parser} PRIVATE ${ARGN})
  target_link_libraries(fuzz_${parser} PRIVATE fuzz_invariants ferry_objects)
  add_dependencies(fuzzers fuzz_${parser})
endfunction()

add_fuzzer(header header.c)
add_fuzzer(index index.c)
add_fuzzer(gguf format.c FORMAT=ferry_gguf)
add_fuzzer(npy format.c FORMAT=ferry_npy)
add_fuzzer(pickle format.c FORMAT=ferry_pytorch_legacy)
add_fuzzer(zip format.c FORMAT=ferry_archive)
