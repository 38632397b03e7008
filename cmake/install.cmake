# What "cmake --install" leaves: the library, its headers, its package files and the command.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/sparsesync)
# A program written against one release keeps working with every later one.
write_basic_package_version_file(sparsesyncConfigVersion.cmake COMPATIBILITY AnyNewerVersion)

install(TARGETS sparsesync EXPORT sparsesyncTargets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS sparsesync_main)
install(DIRECTORY include/sparsesync TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
install(EXPORT sparsesyncTargets NAMESPACE sparsesync:: DESTINATION ${package_folder})
install(FILES cmake/libraries.cmake cmake/sparsesyncConfig.cmake
  ${PROJECT_BINARY_DIR}/sparsesyncConfigVersion.cmake DESTINATION ${package_folder})
