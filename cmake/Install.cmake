# The libraries with their headers, pkg-config files and CMake package, and the command.
include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tensorferry)
file(RELATIVE_PATH lib_from_bin ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
file(RELATIVE_PATH include_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})

function(install_library name)
  install(TARGETS ${name} EXPORT ${name}_targets)
  install(EXPORT ${name}_targets NAMESPACE tensorferry:: DESTINATION ${package_folder})
  configure_file(cmake/${name}.pc.in ${name}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${name}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endfunction()

install_library(tensorferry)
if(TARGET tensorferry_mpi)
  install_library(tensorferry_mpi)
endif()
install(DIRECTORY include/tensorferry TYPE INCLUDE)
write_basic_package_version_file(tensorferry-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/tensorferry-config.cmake ${PROJECT_BINARY_DIR}/tensorferry-config-version.cmake
        DESTINATION ${package_folder})

set(library_folders "$ORIGIN/${lib_from_bin}" "$ORIGIN/../lib") # the Python package has the second
set_target_properties(tensorferry_cli PROPERTIES INSTALL_RPATH "${library_folders}")
install(TARGETS tensorferry_cli)
