# Every test build compiles the targets. Only that of `make fuzz` has libFuzzer to link them with.
add_library(fuzz_invariants OBJECT invariants.c)
target_include_directories(fuzz_invariants PUBLIC ..)
target_link_libraries(fuzz_invariants PUBLIC ferry_objects)

foreach(parser header index)
  if("fuzzer-no-link" IN_LIST FERRY_SANITIZE)
    add_executable(fuzz_${parser} ${parser}.c)
    target_link_options(fuzz_${parser} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(fuzz_${parser} OBJECT ${parser}.c)
  endif()
  target_link_libraries(fuzz_${parser} PRIVATE fuzz_invariants ferry_objects)
endforeach()
