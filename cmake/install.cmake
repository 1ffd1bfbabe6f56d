include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_DATADIR}/cmake/lowprec)
write_basic_package_version_file(${PROJECT_BINARY_DIR}/lowprec-config-version.cmake
  COMPATIBILITY AnyNewerVersion ARCH_INDEPENDENT)

install(DIRECTORY include/lowprec TYPE INCLUDE)
install(TARGETS lowprec EXPORT lowprec-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT lowprec-targets NAMESPACE lowprec:: DESTINATION ${package_dir})
install(FILES cmake/lowprec-config.cmake cmake/cuda_target.cmake cmake/kernels_target.cmake
  ${PROJECT_BINARY_DIR}/lowprec-config-version.cmake
  DESTINATION ${package_dir})
install(DIRECTORY src DESTINATION ${package_dir})
install(FILES LICENSE TYPE DOC)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME lowprec-${PROJECT_VERSION}) # one archive serves every system
  set(CPACK_SOURCE_IGNORE_FILES "^${PROJECT_SOURCE_DIR}/(build|[.]git/|[.]deps/)")
  set(CPACK_VERBATIM_VARIABLES ON)
  include(CPack)
endif()
