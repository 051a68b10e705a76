# The extension, and the `python` component: a package that holds the library and the command too.
if(NOT BUILD_SHARED_LIBS)
  message(FATAL_ERROR "The Python package holds the shared library: set BUILD_SHARED_LIBS=ON.")
endif()
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

add_library(ferry_native MODULE
  native/blocking.c native/checkpoint.c native/compare.c native/elements.c native/errors.c
  native/export.c
  native/index.c native/kinds.c native/layout.c native/metadata.c native/module.c
  native/numpy_memory.c native/operand.c native/overlaps.c native/plain_tree.c native/quantize.c native/rows.c
  native/parking.c native/region.c native/progress.c native/read_queue.c
  native/save.c native/settings.c native/stash.c native/stream_copy.c native/streams.c native/tensor.c
  native/ticket.c native/transfer.c native/values.c native/views.c)
target_link_libraries(ferry_native PRIVATE tensorferry Python::Module)
if(Python_SOABI MATCHES "^cpython-[0-9]+t") # free-threaded, which has no stable ABI
  set(abi ${Python_SOABI})
else()
  set(abi abi3)
  target_compile_definitions(ferry_native PRIVATE Py_LIMITED_API=0x030B0000)
endif()
# The stable ABI's type slots hold functions as `void *`, which POSIX allows and ISO C does not.
target_compile_options(ferry_native PRIVATE -Wno-pedantic)
set_target_properties(ferry_native PROPERTIES
  OUTPUT_NAME _native PREFIX "" SUFFIX .${abi}.so INSTALL_RPATH "$ORIGIN/lib")
set_property(TARGET tensorferry_cli APPEND PROPERTY INSTALL_RPATH "$ORIGIN/../lib")

set(component COMPONENT python EXCLUDE_FROM_ALL)
install(DIRECTORY tensorferry DESTINATION . ${component} PATTERN __pycache__ EXCLUDE)
install(TARGETS ferry_native DESTINATION tensorferry ${component})
install(TARGETS tensorferry_cli DESTINATION tensorferry/bin ${component})
# A wheel cannot hold links, so the library goes in under its soname.
install(PROGRAMS $<TARGET_FILE:tensorferry> DESTINATION tensorferry/lib RENAME libtensorferry.so.1
        ${component})
# auditwheel puts these libraries in the wheel, and their licences ask that this goes with them.
foreach(package libjansson4 libzip4 libzip4t64 libzip5 libbz2-1.0)
  install(FILES /usr/share/doc/${package}/copyright DESTINATION tensorferry/lib
          RENAME ${package}-copyright OPTIONAL ${component})
endforeach()
