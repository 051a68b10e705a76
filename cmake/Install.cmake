# The libraries, their headers and pkg-config files, and the command.
file(RELATIVE_PATH lib_from_bin ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set(library_folders "$ORIGIN/${lib_from_bin}" "$ORIGIN/../lib") # the Python package has the second
set_target_properties(tensorferry_cli PROPERTIES INSTALL_RPATH "${library_folders}")
install(TARGETS tensorferry tensorferry_cli)
install(DIRECTORY include/tensorferry TYPE INCLUDE)

file(RELATIVE_PATH include_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/tensorferry.pc.in tensorferry.pc @ONLY)
if(TARGET tensorferry_mpi)
  install(TARGETS tensorferry_mpi)
  configure_file(cmake/tensorferry_mpi.pc.in tensorferry_mpi.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/tensorferry_mpi.pc
          DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endif()
install(FILES ${PROJECT_BINARY_DIR}/tensorferry.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
