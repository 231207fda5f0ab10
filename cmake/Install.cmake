include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/norma)
install(TARGETS norma EXPORT norma)
install(DIRECTORY core/include/ layers/include/ TYPE INCLUDE)
# The library has no public dependency, so its exported target is the whole package.
install(EXPORT norma NAMESPACE norma:: FILE norma-config.cmake DESTINATION ${package_dir})
write_basic_package_version_file(norma-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/norma-config-version.cmake DESTINATION ${package_dir})
