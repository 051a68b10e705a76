# The libraries with their headers, pkg-config files and CMake package, and the command.
include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tensorferry)
file(RELATIVE_PATH include_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})

# The flags for pkg-config. nvcc takes -Xlinker as the C compilers do, but does not take -Wl.
get_target_property(library_type tensorferry TYPE)
set(pc_requires "")
set(pc_libs "")
if(library_type STREQUAL STATIC_LIBRARY)
  string(REPLACE ";" ", " pc_requires "${ferry_modules}")
  string(REPLACE ">=" " >= " pc_requires "${pc_requires}")
  set(pc_libs "-lpthread -lm -ldl -Xlinker -znodelete")
elseif(NOT CMAKE_SKIP_RPATH AND NOT CMAKE_SKIP_INSTALL_RPATH)
  set(pc_libs "-Xlinker -rpath=\${libdir}") # so that a program starts, whatever the prefix
endif()

function(ferry_install_library name)
  install(TARGETS ${name} EXPORT ${name}_targets)
  install(EXPORT ${name}_targets NAMESPACE tensorferry:: DESTINATION ${package_folder})
  configure_file(cmake/${name}.pc.in ${name}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${name}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endfunction()

ferry_install_library(tensorferry)
if(TARGET tensorferry_mpi)
  ferry_install_library(tensorferry_mpi)
  install(FILES cmake/tensorferry_find_mpi.cmake DESTINATION ${package_folder})
endif()
install(DIRECTORY include/tensorferry TYPE INCLUDE)
configure_file(cmake/tensorferry-config.cmake.in package/tensorferry-config.cmake @ONLY)
write_basic_package_version_file(package/tensorferry-config-version.cmake
                                 COMPATIBILITY SameMajorVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package_folder})

if(TARGET tensorferry_cli)
  file(RELATIVE_PATH lib_from_bin ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_property(TARGET tensorferry_cli APPEND PROPERTY INSTALL_RPATH "$ORIGIN/${lib_from_bin}")
  install(TARGETS tensorferry_cli)
endif()
